"""The executor, on plans written by hand."""

import dataclasses

import numpy as np
import pytest

from hipserve.errors import InvalidRequest
from hipserve.graph import DataType
from hipserve.planner.plan import ROW_MAJOR, STATUS, WORKSPACE, Call, Plan, Pointer, Port, Step
from hipserve.runtime import Handle, open_device
from hipserve.worker.executor import Executor
from tests.runtime.support import compiled, download, upload

NUMBERS = np.arange(4)


def add(source, destination, scalar, count=4):
    return Call("add", "add_scalar", (1, 1, 1), 128, (source, destination, count, scalar))


def plan_of(*calls, inputs=1, relayout=None, checks=()):
    ports = [Port(f"t{uid}", uid, DataType.INT64, (4,), (1,), 32, 16, relayout) for uid in range(inputs + 1)]
    return Plan("id", "any", tuple(ports[:-1]), (ports[-1],), (Step("TEST", (), (), calls, 0),), 64, checks)


ADD_ELEVEN = plan_of(add(Pointer(0), Pointer(WORKSPACE, 32), 1), add(Pointer(WORKSPACE, 32), Pointer(1), 10))


@dataclasses.dataclass
class Bench:
    executor: Executor
    handle: Handle
    workspace: int

    def load(self, plan):
        return self.executor.load(plan, {"add": compiled(self.executor.device.target)})

    def upload(self, array):
        return upload(self.executor.device, self.handle.stream, array)

    def download(self, address):
        return download(self.executor.device, self.handle.stream, address, 4).tolist()


@pytest.fixture
def bench(gpu_name):
    device = open_device(gpu_name)
    handle = Handle(device)
    yield Bench(Executor(device, captures_per_handle=4), handle, device.allocate(64))
    handle.close()


def test_captures_on_second_use_and_by_address(bench):
    loaded, y = bench.load(ADD_ELEVEN), bench.upload(NUMBERS)
    inputs = {start: bench.upload(NUMBERS + start) for start in (0, 100)}
    counts = []
    for start in (0, 100, 0, 100, 0):
        loaded.unbound.enqueue(bench.handle, bench.workspace, (inputs[start], y))
        assert bench.download(y) == (NUMBERS + start + 11).tolist()
        counts.append(bench.executor.capture_count)
    assert counts == [0, 0, 1, 2, 2]


def test_captures_are_bounded_and_end_with_their_owner(bench):
    loaded, x = bench.load(ADD_ELEVEN), bench.upload(NUMBERS)
    bindings = [loaded.bind({1: bench.upload(NUMBERS)}) for _ in range(7)]
    for binding in bindings:
        for _ in range(2):
            binding.enqueue(bench.handle, bench.workspace, (x,))
        assert bench.download(binding.bound[1]) == [11, 12, 13, 14]
    assert bench.executor.capture_count == 4
    bindings[-1].close()
    assert bench.executor.capture_count == 3
    loaded.unload()
    assert bench.executor.capture_count == 0


def test_replay_never_looks_at_bound_ports(bench):
    x, y = bench.upload(NUMBERS), bench.upload(NUMBERS)
    loaded = bench.load(plan_of(add(Pointer(999), Pointer(1000), 1), inputs=1000))
    binding = loaded.bind(dict.fromkeys(range(1000), x))
    for _ in range(2):
        binding.enqueue(bench.handle, 0, (y,))
    binding.bound = loaded.ports = None
    bench.executor.device.fill(x, 0, 32, bench.handle.stream)
    binding.enqueue(bench.handle, 0, (y,))
    assert bench.download(y) == [1, 1, 1, 1]


def test_plans_share_a_kernel_until_the_last_is_unloaded(bench):
    first = bench.load(ADD_ELEVEN)
    second = bench.executor.load(ADD_ELEVEN, {})
    first.unload()
    assert list(bench.executor.kernels) == ["add"]
    second.unload()
    assert not bench.executor.kernels


def test_failed_load_keeps_no_kernel(bench):
    calls = [Call(digest, "add_scalar", (1, 1, 1), 128, ()) for digest in ("add", "absent")]
    with pytest.raises(KeyError):
        bench.load(plan_of(*calls))
    assert not bench.executor.kernels


def test_relayout_reads_the_row_major_address(bench):
    loaded = bench.load(plan_of(relayout=add(Pointer(ROW_MAJOR), Pointer(0), 7)))
    x = bench.upload(NUMBERS * 0)
    loaded.unbound.relayout(bench.handle, 0, bench.upload(NUMBERS), (x, 0))
    assert bench.download(x) == [7, 8, 9, 10]


def test_status_word_fails_its_own_run_only(bench):
    plan = plan_of(add(Pointer(0), Pointer(STATUS), 0, count=1), checks=("low word", "high word"))
    loaded = bench.load(plan)
    good, bad = bench.upload(NUMBERS), bench.upload(np.array([1 << 32]))
    for _ in range(3):
        loaded.unbound.enqueue(bench.handle, 0, (bad, 0))
        with pytest.raises(InvalidRequest, match="high word"):
            loaded.finish(bench.handle)
        assert not bench.handle.status.any()
        loaded.unbound.enqueue(bench.handle, 0, (good, 0))
        loaded.finish(bench.handle)
