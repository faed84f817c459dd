"""Runs one case on the GPU: ours and the peers on the same inputs, timed in the same way."""

import functools
import statistics
import time

import torch

from hipserve.graph import DataType
from hipserve.runtime import Handle, find_devices, open_device
from hipserve.worker.executor import Executor

RUNS = 20
REST = 0.1  # seconds, so that no timing inherits the clock that the last one throttled
TORCH_NAMES = {DataType.FP8_E8M0: "uint8"}

torch.backends.cudnn.benchmark = True
torch.backends.cudnn.allow_tf32 = False


def torch_type(data_type):
    return getattr(torch, TORCH_NAMES.get(data_type, data_type.numpy.name))


def allocate(tensor, device="cuda"):
    return torch.empty_strided(tensor.dims, tensor.strides, dtype=torch_type(tensor.data_type), device=device)


def random_inputs(case, device="cuda"):
    torch.manual_seed(0)
    inputs = []
    for tensor in case.inputs:
        noise = torch.randn(tensor.dims, device=device)
        values = case.fills[tensor](noise, *inputs) if tensor in case.fills else noise
        inputs.append(allocate(tensor, device).copy_(values))
    return inputs


def compiled(function):
    torch._dynamo.reset()
    return torch.compile(function, dynamic=False)


class Gpu:
    def __init__(self):
        self.device = open_device(find_devices()[0])
        self.executor, self.handle = Executor(self.device), Handle(self.device)
        torch.cuda.set_stream(torch.cuda.ExternalStream(int(self.handle.stream)))
        self._cache = torch.zeros(2**26, device="cuda")

    def time(self, replay, runs=RUNS):
        """Median microseconds between device events. Reading a large buffer first leaves the cache cold and clean."""
        pairs = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(runs)]
        torch.cuda.synchronize()
        time.sleep(REST)
        for start, end in pairs:
            self._cache.sum()
            start.record()
            replay()
            end.record()
        torch.cuda.synchronize()
        return round(statistics.median(start.elapsed_time(end) for start, end in pairs) * 1000, 1)

    def time_peer(self, function, inputs):
        for _ in range(2):
            function(*inputs)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            function(*inputs)
        return self.time(graph.replay)

    def time_plan(self, case, plan, binaries, inputs, expected, runs=RUNS):
        """Microseconds, and the error of the same runs."""
        outputs = [allocate(tensor) for tensor in case.outputs]
        workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device="cuda")
        for tensor in (*outputs, workspace):
            tensor.untyped_storage().fill_(0xFF)
        memory = {own.name: data for own, data in zip(case.inputs + case.outputs, inputs + outputs, strict=True)}
        loaded = self.executor.load(plan, binaries)
        binding = loaded.bind({position: memory[port.name].data_ptr() for position, port in enumerate(plan.ports)})
        replay = functools.partial(binding.enqueue, self.handle, workspace.data_ptr(), ())
        replay(), replay()
        microseconds = self.time(replay, runs)
        loaded.finish(self.handle)
        loaded.unload()
        return microseconds, max(map(relative_error, outputs, expected))

    @functools.cached_property
    def bandwidth(self):
        """Bytes a microsecond, of a kernel that reads two tensors and writes one."""
        a, b = torch.zeros(2, 2**28, device="cuda")
        return 3 * a.nbytes / self.time_peer(torch.add, (a, b))

    @functools.cached_property
    def rate(self):
        """Operations a microsecond, of the vendor's bfloat16 matmul."""
        a, b = torch.randn(2, 4096, 4096, device="cuda", dtype=torch.bfloat16)
        return 2 * 4096**3 / self.time_peer(torch.matmul, (a, b.T))

    def floor(self, case):
        moved = sum(tensor.nbytes for tensor in case.graph.inputs + case.outputs) + case.extra_bytes
        return round(max(moved / self.bandwidth, case.operations / self.rate), 1)


def reference(case, inputs):
    results = (case.reference or case.function)(
        *(each.double() if each.is_floating_point() else each for each in inputs)
    )
    return [results] if torch.is_tensor(results) else list(results)


def tolerance(case):
    """Of `relative_error`."""
    return max(2**-6 if tensor.data_type.bits <= 16 else 1e-4 for tensor in case.outputs)


def relative_error(found, expected):
    """The largest difference over the largest magnitude; infinite if anything is NaN."""
    expected = expected.double().reshape(found.shape)
    error = ((found.double() - expected).abs().max() / expected.abs().max()).nan_to_num(float("inf"))
    return float(f"{error.item():.2g}")


def error_of_arrays(case, inputs, outputs):
    """The largest `relative_error` of NumPy outputs, which are given by name."""
    found = [torch.from_numpy(outputs[own.name].astype("float64")).to(inputs[0].device) for own in case.outputs]
    return max(relative_error(*pair) for pair in zip(found, reference(case, inputs), strict=True))
