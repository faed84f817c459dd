"""Times a step's candidates on scratch memory, never on a user's buffers, and picks the fastest that is right."""

import statistics
from collections.abc import Mapping
from contextlib import ExitStack

import ml_dtypes
import numpy as np

from hipserve.planner.plan import Plan, Port, Trial
from hipserve.runtime import Device, Handle
from hipserve.target import Binary
from hipserve.worker.executor import Binding, Executor

_RUNS = 7
_CACHE_BYTES = 96 * 2**20  # written between runs, so that inputs come from memory and not from the cache
_MARGIN = 1.01  # a candidate must beat the default by more than noise
_PATTERN = 2**20 + 7  # elements of random data, repeated through an input
_SAMPLES, _SAMPLE_BYTES = 16, 2**17


def choose(device: Device, trial: Trial, binaries: Mapping[str, Binary]) -> int:
    results = measure(device, trial, binaries)
    return min(results, key=lambda choice: results[choice] * (_MARGIN if choice else 1))


def measure(device: Device, trial: Trial, binaries: Mapping[str, Binary]) -> dict[int, float]:
    """The seconds of each candidate that compiled and whose outputs agree with the first one's."""
    with ExitStack() as cleanup:
        bench = _Bench(device, trial, cleanup)
        plans = {choice: plan for choice, plan in enumerate(trial.candidates) if plan.kernels <= binaries.keys()}
        loaded = {choice: bench.load(plan, binaries) for choice, plan in plans.items()}
        outputs = {choice: bench.outputs(binding) for choice, binding in loaded.items()}
        right = [choice for choice in loaded if all(map(_agree, outputs[0], outputs[choice]))]
        # In turns, so that a clock that drifts under load favours none. The first turn captures them.
        turns = [{choice: bench.time(loaded[choice]) for choice in right} for _ in range(_RUNS + 1)][1:]
    return {choice: statistics.median(turn[choice] for turn in turns) for choice in right}


class _Bench:
    def __init__(self, device: Device, trial: Trial, cleanup: ExitStack) -> None:
        self._device, self._cleanup, self._executor, self._handle = device, cleanup, Executor(device), Handle(device)
        cleanup.callback(self._handle.close)
        self._events = device.create_event(), device.create_event()
        for event in self._events:
            cleanup.callback(device.destroy_event, event)
        first, random = trial.candidates[0], np.random.default_rng(0)
        self._addresses = [self._allocate(port.nbytes) for port in first.ports]
        self._workspace = self._allocate(max(plan.workspace_bytes for plan in trial.candidates))
        self._cache = self._allocate(_CACHE_BYTES)
        for port, address in zip(first.inputs, self._addresses, strict=False):
            if port.data_type.is_float:  # integers stay zero, which is a valid index
                pattern = random.uniform(-1, 1, min(_PATTERN, port.nbytes)).astype(port.data_type.numpy)
                self._repeat(pattern, address, port.nbytes)

    def load(self, plan: Plan, binaries: Mapping[str, Binary]) -> Binding:
        """Made-up indices may fail a check. Nobody looks: the handle's status words end with it."""
        loaded = self._executor.load(plan, binaries)
        self._cleanup.callback(loaded.unload)
        return loaded.bind(dict(enumerate(self._addresses)))

    def outputs(self, binding: Binding) -> list[np.ndarray]:
        plan = binding.loaded.plan
        outputs = list(zip(plan.outputs, self._addresses[len(plan.inputs) :], strict=True))
        for port, address in outputs:
            self._device.fill(address, 0xFF, port.nbytes, self._handle.stream)
        self.time(binding)
        return [self._sample(port, address) for port, address in outputs]

    def time(self, binding: Binding) -> float:
        device, stream, (start, end) = self._device, self._handle.stream, self._events
        device.fill(self._cache, 0, _CACHE_BYTES, stream)
        device.record(start, stream)
        binding.enqueue(self._handle, self._workspace, ())
        device.record(end, stream)
        self._handle.synchronize()
        return device.elapsed(start, end)

    def _allocate(self, nbytes: int) -> int:
        address = self._device.allocate(nbytes)
        self._cleanup.callback(self._device.free, address)
        self._device.fill(address, 0, nbytes, self._handle.stream)
        return address

    def _repeat(self, pattern: np.ndarray, address: int, nbytes: int) -> None:
        filled = min(pattern.nbytes, nbytes)
        self._device.copy(address, pattern.ctypes.data, filled, self._handle.stream)
        while filled < nbytes:
            self._device.copy(address + filled, address, min(filled, nbytes - filled), self._handle.stream)
            filled *= 2
        self._handle.synchronize()

    def _sample(self, port: Port, address: int) -> np.ndarray:
        """Stretches spread evenly from an output's first byte to its last."""
        length = min(port.nbytes, _SAMPLE_BYTES)
        starts = np.unique(np.linspace(0, port.nbytes - length, _SAMPLES).astype(np.int64) // 8 * 8)
        sample = np.empty((len(starts), length), np.uint8)
        for stretch, start in zip(sample, starts.tolist(), strict=True):
            self._device.copy(stretch.ctypes.data, address + start, length, self._handle.stream)
        self._handle.synchronize()
        return sample if port.data_type.bits <= 8 else sample.view(port.data_type.numpy)


def _agree(expected: np.ndarray, found: np.ndarray) -> bool:
    """Sums in another order differ in their last bits, and those may tip a rare comparison or rounding."""
    if expected.dtype.kind in "iu":
        return bool(np.mean(expected != found) < 0.01)
    tolerance = max(4 * float(ml_dtypes.finfo(expected.dtype).eps), 1e-3)
    with np.errstate(all="ignore"):
        expected, found = expected.astype(np.float64), found.astype(np.float64)
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        return bool(np.isclose(found, expected, rtol=0, atol=tolerance * scale, equal_nan=True).all())
