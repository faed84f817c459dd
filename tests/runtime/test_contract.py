"""One suite for every device. test_hip.py runs it again on the HIP runtime, over a stub library."""

import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from hipserve.errors import OutOfMemory, UnknownDevice
from hipserve.runtime import ALIGNMENT, HandlePool, open_device
from tests.runtime.support import download, load_add_scalar, upload

COUNT, GRID, BIG = 300, (3, 1, 1), -(2**40) - 1
NUMBERS = np.arange(COUNT)


@pytest.fixture
def device(device_name):
    return open_device(device_name)


@pytest.fixture
def stream(device):
    stream = device.create_stream()
    yield stream
    device.destroy_stream(stream)


@pytest.fixture
def kernel(device):
    kernel = load_add_scalar(device)
    yield kernel
    device.unload(kernel)


def test_describes_itself(device, device_name):
    free, total = device.memory()
    assert (device.name, device.target.backend) == (device_name, device_name.partition(":")[0])
    assert device.product.isprintable() and device.product
    assert 0 < free <= total


@pytest.mark.parametrize("name", ["gpu", "cuda", "hip:-1", "cpu:0"])
def test_unknown_name_lists_the_known_forms(name):
    with pytest.raises(UnknownDevice, match="hip:N, cuda:N, cpu or interpreter"):
        open_device(name)


@pytest.mark.parametrize("nbytes", [0, 1, 1000, 3 << 20])
def test_allocations_are_aligned_and_apart(device, nbytes):
    first, second = device.allocate(nbytes), device.allocate(nbytes)
    assert first % ALIGNMENT == second % ALIGNMENT == 0
    assert abs(first - second) >= max(nbytes, 1)
    device.free(first)
    device.free(second)


def test_running_out_of_memory_harms_nothing(device, stream):
    with pytest.raises(OutOfMemory, match=device.name):
        device.allocate(1 << 50)
    assert (download(device, stream, upload(device, stream, NUMBERS), COUNT) == NUMBERS).all()


def test_fills_and_copies_run_in_order(device, stream):
    first, second = upload(device, stream, np.arange(16, dtype=np.uint8)), device.allocate(16)
    device.fill(first + 3, 0xFF, 2, stream)
    device.copy(second, first + 1, 8, stream)
    device.fill(first, 0, 0, stream)
    device.copy(second, first, 0, stream)
    assert download(device, stream, second, 8, np.uint8).tolist() == [1, 2, 255, 255, 5, 6, 7, 8]


def test_prepared_launch_can_be_repeated(device, stream, kernel):
    x = upload(device, stream, NUMBERS)
    launch = device.prepare(kernel, GRID, [x, x, COUNT, BIG])
    launch(stream)
    launch(stream)
    assert (download(device, stream, x, COUNT) == NUMBERS + 2 * BIG).all()


def test_copies_and_kernels_reach_pinned_memory(device, stream, kernel):
    host = np.frombuffer(mmap.mmap(-1, 8192), np.int64)
    host[:COUNT] = NUMBERS
    mapped, x = device.pin(host.ctypes.data, host.nbytes), device.allocate(NUMBERS.nbytes)
    device.copy(x, host.ctypes.data, NUMBERS.nbytes, stream)
    device.prepare(kernel, GRID, [x, mapped + 4096, COUNT, 5])(stream)
    device.synchronize(stream)
    device.unpin(host.ctypes.data)
    assert (host[512 : 512 + COUNT] == NUMBERS + 5).all()


def test_capture_runs_only_when_replayed(device, stream, kernel):
    x, y = upload(device, stream, NUMBERS), device.allocate(NUMBERS.nbytes)

    def enqueue():
        device.prepare(kernel, GRID, [x, x, COUNT, 1])(stream)
        device.copy(y, x, NUMBERS.nbytes, stream)
        device.fill(y, 0, 8, stream)

    capture = device.capture(stream, enqueue)
    assert (download(device, stream, x, COUNT) == NUMBERS).all()
    for _ in range(3):
        device.replay(capture, stream)
    assert download(device, stream, y, COUNT).tolist() == [0, *(NUMBERS + 3)[1:]]
    device.destroy_capture(capture)


def test_failed_capture_leaves_the_stream_usable(device, stream):
    x = upload(device, stream, NUMBERS)

    def enqueue():
        device.fill(x, 0, NUMBERS.nbytes, stream)
        raise KeyError

    with pytest.raises(KeyError):
        device.capture(stream, enqueue)
    assert (download(device, stream, x, COUNT) == NUMBERS).all()


def test_events_give_seconds(device, stream):
    start, end, address = device.create_event(), device.create_event(), device.allocate(1 << 24)
    device.record(start, stream)
    device.fill(address, 1, 1 << 24, stream)
    device.record(end, stream)
    assert 0 < device.elapsed(start, end) < 5
    device.destroy_event(start)
    device.destroy_event(end)
    device.free(address)


def test_threads_allocate_capture_and_launch_at_once(device, kernel):
    handles = HandlePool(device, 3)

    def work(scalar):
        with handles.borrow() as handle:
            x = upload(device, handle.stream, NUMBERS)
            launch = device.prepare(kernel, GRID, [x, x, COUNT, scalar])
            capture = device.capture(handle.stream, lambda: launch(handle.stream))
            device.replay(capture, handle.stream)
            result = download(device, handle.stream, x, COUNT)
            device.destroy_capture(capture)
            device.free(x)
        return (result - NUMBERS).tolist()

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, range(48))) == [[scalar] * COUNT for scalar in range(48)]
    handles.close()
