"""The plans that are on a device, bounded in bytes. The front process sends one again when it is gone."""

import threading
from collections import OrderedDict
from dataclasses import dataclass, field

import msgspec

from hipserve.worker.executor import Executor, LoadedPlan
from hipserve.worker.messages import Executable
from hipserve.worker.program import Program

PROGRAMS_PER_PLAN = 256


@dataclass
class CachedPlan:
    loaded: LoadedPlan
    nbytes: int
    users: int = 0
    programs: OrderedDict[int, Program] = field(default_factory=OrderedDict)  # by layout, oldest first

    def remember(self, layout_key: int, program: Program) -> None:
        self.programs[layout_key] = program
        if len(self.programs) > PROGRAMS_PER_PLAN:
            self.programs.popitem(last=False)


class PlanCache:
    """Safe for threads. The plan used least recently goes first, but never one that is running."""

    def __init__(self, executor: Executor, budget: int) -> None:
        self.executor, self.budget = executor, budget
        self._plans: OrderedDict[int, CachedPlan] = OrderedDict()
        self._lock, self._loading = threading.Lock(), threading.Lock()

    def __len__(self) -> int:
        return len(self._plans)

    def acquire(self, key: int) -> CachedPlan | None:
        with self._lock:
            if plan := self._plans.get(key):
                self._plans.move_to_end(key)
                plan.users += 1
            return plan

    def release(self, plan: CachedPlan) -> None:
        with self._lock:
            plan.users -= 1

    def load(self, key: int, encoded: bytes) -> CachedPlan:
        """Acquires the plan too."""
        with self._loading:
            if plan := self.acquire(key):
                return plan
            self.shrink(self.budget - len(encoded))
            executable = msgspec.msgpack.decode(encoded, type=Executable)
            plan = CachedPlan(self.executor.load(executable.plan, executable.binaries), len(encoded), users=1)
            with self._lock:
                self._plans[key] = plan
            return plan

    def shrink(self, budget: int = 0) -> None:
        with self._lock:
            excess = sum(plan.nbytes for plan in self._plans.values()) - budget
            evicted = []
            for key, plan in list(self._plans.items()):
                if excess > 0 and not plan.users:
                    evicted.append(self._plans.pop(key))
                    excess -= plan.nbytes
        for plan in evicted:
            plan.loaded.unload()
