"""Runs a graph on a device in this process, with no server. Engine tests and benchmarks go through it."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np

from hipserve.engines.toolchain import compile_kernel
from hipserve.planner import Options, draft, normalize
from hipserve.runtime import Handle, find_devices, open_device
from hipserve.worker.executor import Executor

POISON = 0xFF  # NaN in every float type that has one, and -1 in integers

_binaries = {}


@functools.cache
def device_names():
    """The CPU, the interpreter and the first GPU, or those that HIPSERVE_TEST_DEVICES lists."""
    if listed := os.environ.get("HIPSERVE_TEST_DEVICES"):
        return listed.split(",")
    return list(dict.fromkeys(["cpu", "interpreter", find_devices()[0]]))


def compile_all(sources, target, threads=1):
    """Binaries by digest. Each kernel is compiled once in a process."""

    def compile_once(source):
        if (source.digest, target.name) not in _binaries:
            _binaries[source.digest, target.name] = compile_kernel(source, target)
        return _binaries[source.digest, target.name]

    with ThreadPoolExecutor(threads) as pool:
        return dict(zip(sources, pool.map(compile_once, sources.values()), strict=True))


class Runner:
    """`runner(graph, inputs)` gives the outputs. Both are logical arrays by label."""

    def __init__(self, device_name):
        self.device_name = device_name
        self.device = open_device(device_name)
        self.executor = Executor(self.device)
        self.handle = Handle(self.device)

    def draft(self, graph, engine=None, knobs=None, choices=None):
        graph.validate()
        options = normalize(Options(engine=engine, knobs=knobs or {}))
        return draft(graph, self.device.target, options, choices or {})

    def plan(self, graph, engine=None, knobs=None):
        return self.draft(graph, engine, knobs).plan

    def load(self, plan, sources):
        """The plan with memory of its own, as a context manager."""
        needed = {digest: sources[digest] for digest in plan.kernels}
        return Resident(self, plan, compile_all(needed, self.device.target))

    def __call__(self, graph, inputs, engine=None, knobs=None):
        drafted = self.draft(graph, engine, knobs)
        with self.load(drafted.plan, drafted.sources) as resident:
            resident.upload(inputs)
            first, second = resident.run(), resident.run()  # the second is captured and replayed
        for name in first:
            assert first[name].tobytes() == second[name].tobytes(), f"{name} differs between two runs"
        return first


class Resident(ExitStack):
    """A loaded plan. Each port has an allocation of its exact size, so the interpreter sees any overrun."""

    def __init__(self, runner, plan, binaries):
        super().__init__()
        self.plan, self.device, self.handle = plan, runner.device, runner.handle
        self.loaded = runner.executor.load(plan, binaries)
        self.callback(self.loaded.unload)
        self.addresses = [self._allocate(port.nbytes) for port in plan.ports]
        self.workspace = self._allocate(plan.workspace_bytes)
        self.binding = self.loaded.bind(dict(enumerate(self.addresses)))

    def upload(self, inputs):
        # A ragged tensor's relayout reads its offsets.
        for position, port in sorted(enumerate(self.plan.inputs), key=lambda item: item[1].ragged):
            array = np.asarray(inputs[port.name])
            assert array.size == np.prod(port.dims), f"{port.name} has the shape {array.shape}, not {port.dims}"
            array = np.ascontiguousarray(array.astype(port.data_type.numpy))
            staging = self._allocate(array.nbytes) if port.relayout else self.addresses[position]
            self.device.copy(staging, array.ctypes.data, array.nbytes, self.handle.stream)
            if port.relayout:
                self.binding.relayout(self.handle, position, staging, ())
            self.loaded.finish(self.handle)

    def enqueue(self):
        self.binding.enqueue(self.handle, self.workspace, ())

    def download(self):
        outputs = {}
        for position, port in enumerate(self.plan.outputs, len(self.plan.inputs)):
            array = outputs[port.name] = np.empty(port.dims, port.data_type.numpy)
            staging = self._allocate(array.nbytes) if port.relayout else self.addresses[position]
            if port.relayout:
                self.binding.relayout(self.handle, position, staging, ())
            self.device.copy(array.ctypes.data, staging, array.nbytes, self.handle.stream)
        self.loaded.finish(self.handle)
        return outputs

    def run(self):
        """Poison the outputs and the workspace, run, and download."""
        for port, address in zip(self.plan.outputs, self.addresses[len(self.plan.inputs) :], strict=True):
            self.device.fill(address, POISON, port.nbytes, self.handle.stream)
        self.device.fill(self.workspace, POISON, self.plan.workspace_bytes, self.handle.stream)
        self.enqueue()
        self.loaded.finish(self.handle)
        return self.download()

    def _allocate(self, nbytes):
        address = self.device.allocate(nbytes)
        self.callback(self.device.free, address)
        self.device.fill(address, POISON, nbytes, self.handle.stream)
        return address
