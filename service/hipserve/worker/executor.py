"""Puts plans on a device and enqueues them.

loaded = Executor(device).load(plan, binaries)
binding = loaded.bind({position: address})      # or loaded.unbound
binding.enqueue(handle, workspace, addresses)   # of the ports left unbound
loaded.finish(handle)
"""

from __future__ import annotations

import threading
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from hipserve.errors import InvalidRequest, TooLarge
from hipserve.planner.plan import ROW_MAJOR, STATUS, WORKSPACE, Call, Plan, Pointer
from hipserve.runtime import STATUS_WORDS, Capture, Device, Handle, Kernel
from hipserve.target import Binary

CaptureKey = tuple["Binding", int, tuple[int, ...]]


class Executor:
    """Holds what the plans of one device share: kernels by digest, and a bounded number of captures. Thread-safe."""

    def __init__(self, device: Device, captures_per_handle: int = 128) -> None:
        self.device, self.captures_per_handle = device, captures_per_handle
        self.kernels: dict[str, Kernel] = {}
        self._users: Counter[str] = Counter()
        # Least recently used first. None stands for addresses that were seen once.
        self._captures: defaultdict[Handle, OrderedDict[CaptureKey, Capture | None]] = defaultdict(OrderedDict)
        self._kernel_lock, self._capture_lock = threading.RLock(), threading.Lock()

    @property
    def capture_count(self) -> int:
        with self._capture_lock:
            return sum(capture is not None for captures in self._captures.values() for capture in captures.values())

    def load(self, plan: Plan, binaries: Mapping[str, Binary]) -> LoadedPlan:
        """`binaries` holds those of `plan.kernels` that are not in `self.kernels` yet."""
        if len(plan.checks) > STATUS_WORDS:
            raise TooLarge(f"the plan checks {len(plan.checks)} kinds of index; the most is {STATUS_WORDS}")
        held: list[str] = []
        with self._kernel_lock:
            try:
                for digest in plan.kernels:
                    if digest not in self.kernels:
                        self.kernels[digest] = self.device.load(binaries[digest])
                    self._users[digest] += 1
                    held.append(digest)
            except BaseException:
                self._release_kernels(held)
                raise
        return LoadedPlan(self, plan)

    def _release_kernels(self, digests: Iterable[str]) -> None:
        with self._kernel_lock:
            for digest in digests:
                self._users[digest] -= 1
                if not self._users[digest]:
                    del self._users[digest]
                    self.device.unload(self.kernels.pop(digest))

    def _enqueue(self, handle: Handle, key: CaptureKey) -> None:
        """Launch at the first sight of a key, capture at the second, and replay from then on."""
        binding, workspace, addresses = key
        with self._capture_lock:
            captures = self._captures[handle]
            seen = key in captures
            capture = captures.setdefault(key)
            captures.move_to_end(key)
            evicted = captures.popitem(last=False)[1] if len(captures) > self.captures_per_handle else None
        if evicted is not None:
            handle.synchronize()
            self.device.destroy_capture(evicted)
        if capture is None:
            launch_all = partial(binding._launch_all, handle, workspace, addresses)
            if not seen:
                return launch_all()
            capture = self.device.capture(handle.stream, launch_all)
            with self._capture_lock:
                captures[key] = capture
        self.device.replay(capture, handle.stream)

    def _forget(self, stale: Callable[[Binding], bool]) -> None:
        with self._capture_lock:
            for captures in self._captures.values():
                for key in [key for key in captures if stale(key[0])]:
                    if (capture := captures.pop(key)) is not None:
                        self.device.destroy_capture(capture)


class LoadedPlan:
    def __init__(self, executor: Executor, plan: Plan) -> None:
        self.executor, self.plan = executor, plan
        self.ports = plan.ports
        self.calls = [call for step in plan.steps for call in step.calls]
        self.unbound = self.bind({})

    def bind(self, addresses: Mapping[int, int]) -> Binding:
        """Fix the addresses of some ports, by their positions in `plan.ports`."""
        return Binding(self, addresses)

    def finish(self, handle: Handle) -> None:
        """Wait for the handle's work, and raise `InvalidRequest` if a kernel met a bad index.

        Call it after every run, a failed one too: it clears the status words for the handle's next user.
        """
        handle.synchronize()
        if self.plan.checks and (status := handle.status[: len(self.plan.checks)]).any():
            first = status.nonzero()[0][0]
            status.fill(0)
            raise InvalidRequest(self.plan.checks[first])

    def unload(self) -> None:
        """Ends its bindings too. No run of the plan may be unfinished."""
        self.executor._forget(lambda binding: binding.loaded is self)
        self.executor._release_kernels(self.plan.kernels)


class Binding:
    """A plan with some ports fixed. A replay costs the same however many those are.

    In its methods, `addresses` are those of the other ports, in the order of `self.open_ports`.
    """

    def __init__(self, loaded: LoadedPlan, bound: Mapping[int, int]) -> None:
        self.loaded, self.bound = loaded, dict(bound)
        self.open_ports = tuple(position for position in range(len(loaded.ports)) if position not in bound)
        self._open_index = {position: index for index, position in enumerate(self.open_ports)}

    def enqueue(self, handle: Handle, workspace: int, addresses: tuple[int, ...]) -> None:
        """`workspace` is the address of `plan.workspace_bytes`, or 0 where that is 0."""
        if self.loaded.calls:
            self.loaded.executor._enqueue(handle, (self, workspace, addresses))

    def relayout(self, handle: Handle, position: int, row_major: int, addresses: tuple[int, ...]) -> None:
        """Enqueue the `relayout` of a port that has one: from `row_major` for an input, to it for an output."""
        call = self.loaded.ports[position].relayout
        assert call is not None
        self._launch(call, handle, {ROW_MAJOR: row_major, STATUS: handle.status_address}, addresses)

    def close(self) -> None:
        """Drop its captures before they age out. No run of the binding may be unfinished."""
        self.loaded.executor._forget(lambda binding: binding is self)

    def _launch_all(self, handle: Handle, workspace: int, addresses: tuple[int, ...]) -> None:
        regions = {WORKSPACE: workspace, STATUS: handle.status_address}
        for call in self.loaded.calls:
            self._launch(call, handle, regions, addresses)

    def _launch(self, call: Call, handle: Handle, regions: Mapping[int, int], addresses: tuple[int, ...]) -> None:
        def start(region: int) -> int:
            if region < 0:
                return regions[region]
            return self.bound[region] if region in self.bound else addresses[self._open_index[region]]

        args = [start(arg.region) + arg.offset if isinstance(arg, Pointer) else arg for arg in call.args]
        executor = self.loaded.executor
        executor.device.prepare(executor.kernels[call.kernel], call.grid, args)(handle.stream)
