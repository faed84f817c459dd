import time

import pytest

from hipserve.errors import OutOfMemory
from hipserve.runtime import BufferPool, HandlePool, open_device
from hipserve.runtime.buffer_pool import size_class

MIB = 1 << 20


@pytest.fixture
def device():
    return open_device("cpu")


def test_size_class_wastes_at_most_an_eighth():
    for nbytes in [0, 1, *(2**power + extra for power in range(8, 38) for extra in (-1, 0, 1, 2 ** (power - 1) + 1))]:
        assert max(nbytes, 1) <= size_class(nbytes) <= max(nbytes * 9 / 8, nbytes + 256)
        assert size_class(size_class(nbytes)) == size_class(nbytes)


def test_block_released_last_is_reused_first(device):
    pool = BufferPool(device, MIB)
    first, second = pool.allocate(1000), pool.allocate(1000)
    pool.release(first)
    pool.release(second)
    assert (pool.allocate(900), pool.allocate(1024)) == (second, first)
    assert (pool.used_bytes, pool.idle_bytes) == (2048, 0)


def test_idle_blocks_make_room_and_used_ones_do_not(device):
    pool = BufferPool(device, 4 * MIB)
    old, new, used = pool.allocate(MIB), pool.allocate(MIB), pool.allocate(MIB)
    pool.release(old)
    pool.release(new)
    big = pool.allocate(2 * MIB)
    assert sorted(device.ranges) == sorted([new.address, used.address, big.address])
    with pytest.raises(OutOfMemory, match=f"{3 * MIB} of its budget of {4 * MIB}"):
        pool.allocate(2 * MIB)


def test_idle_blocks_are_given_up_when_the_device_is_full(device, monkeypatch):
    pool, allocate = BufferPool(device, 100 * MIB), device.allocate
    pool.release(pool.allocate(MIB))
    monkeypatch.setattr(device, "allocate", lambda nbytes: allocate(1 << 50 if device.ranges else nbytes))
    pool.allocate(2 * MIB)
    assert (list(device.ranges.values()), pool.idle_bytes) == ([2 * MIB], 0)


def test_trim_spares_blocks_used_lately(device, monkeypatch):
    pool = BufferPool(device, MIB)
    old, new = pool.allocate(256), pool.allocate(512)
    pool.release(old)
    later = time.monotonic() + 60
    monkeypatch.setattr(time, "monotonic", lambda: later)
    pool.release(new)
    pool.trim(idle_seconds=30)
    assert (list(device.ranges), pool.idle_bytes) == ([new.address], 512)


def test_lone_borrower_keeps_getting_one_handle(device):
    pool = HandlePool(device, 3)
    with pool.borrow() as first, pool.borrow() as second:
        assert first.stream != second.stream
    with pool.borrow() as again:
        assert again is first
    pool.close()
    assert not device.ranges
