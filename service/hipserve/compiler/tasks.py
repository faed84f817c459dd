"""What the pools run: all that decodes, plans, compiles or touches the disk."""

import hashlib
import logging
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

import msgspec
from msgspec.msgpack import decode, encode

from hipserve import planner
from hipserve.compiler.artifact import Artifact, Record
from hipserve.compiler.disk_cache import DiskCache, Key
from hipserve.engines import EngineManager, Source, toolchain
from hipserve.graph import Graph, GraphLimits
from hipserve.logs import log
from hipserve.planner import Options, Plan
from hipserve.planner.plan import Trial
from hipserve.protocol import EngineInfo
from hipserve.target import Binary, Target

RECORD_KEY = {"format": "1"}


@dataclass(frozen=True)
class Store:
    """The disk cache as one target uses it. Plans for the interpreter hold Python, so they never go there."""

    disk: DiskCache
    target: Target

    @property
    def _toolchain(self) -> Key:
        return {"target": self.target.name, **toolchain.fingerprint(self.target), "plugins": plugins_digest()}

    def get(self, kind: str, name: str) -> bytes | None:
        return None if self.target.backend == "interpreter" else self.disk.get(kind, name, self._toolchain)

    def put(self, kind: str, name: str, content: bytes, replace: bool = True) -> None:
        if self.target.backend != "interpreter":
            self.disk.put(kind, name, self._toolchain, content, replace)

    def kernel(self, digest: str) -> Binary | None:
        return decode(entry, type=Binary) if (entry := self.get("kernels", digest)) else None


@dataclass(frozen=True)
class Choices(Mapping[str, int]):
    """What tuning chose: just now, or at any time on the disk."""

    store: Store
    fresh: dict[str, int]

    def __getitem__(self, key: str) -> int:
        return int(entry) if (entry := self.store.get("tuning", key)) else self.fresh[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.fresh)

    def __len__(self) -> int:
        return len(self.fresh)


@dataclass(frozen=True)
class Drafted:
    plan: bytes
    kernels: set[str]  # of the plan; the others are candidates of its trials
    binaries: dict[str, Binary]
    missing: dict[str, Source]
    trials: list[Trial]


@cache
def plugins_digest() -> str:
    """Of the code of the engines that are not ours, which shapes plans as ours does."""
    digest = hashlib.sha256()
    for engine in EngineManager.default().engines:
        if (package := type(engine).__module__.partition(".")[0]) != "hipserve":
            file = Path(sys.modules[package].__file__ or sys.modules[type(engine).__module__].__file__ or "")
            for part in sorted(file.parent.rglob("*")) if file.stem == "__init__" else [file]:
                if part.is_file() and part.suffix != ".pyc":
                    digest.update(part.read_bytes())
    return digest.hexdigest()[:16]


def list_engines() -> list[EngineInfo]:
    manager = EngineManager.default()
    for name, reason in manager.failures.items():
        log("engine plugin not loaded", logging.ERROR, plugin=name, reason=reason)
    return [planner.describe_engine(engine) for engine in manager.engines]


@lru_cache(1)
def decode_graph(graph: bytes, limits: GraphLimits) -> Graph:
    """A pool reuses its latest process, so the task that plans a graph mostly finds it here."""
    return Graph.deserialize(graph, limits)


def query_engines(graph: bytes, options: Options, target: Target, limits: GraphLimits) -> bytes:
    return msgspec.json.encode(planner.query(decode_graph(graph, limits), target, options))


def read_graph(graph: bytes, options: Options, limits: GraphLimits) -> tuple[str, Options]:
    options = planner.normalize(options)
    return planner.plan_id(decode_graph(graph, limits), options), options


def find_record(disk: DiskCache, id: str) -> Record | None:
    return decode(entry, type=Record) if (entry := disk.get("graphs", id, RECORD_KEY)) else None


def keep_record(disk: DiskCache, record: Record) -> None:
    if disk.get("graphs", record.id, RECORD_KEY) is None:
        disk.put("graphs", record.id, RECORD_KEY, encode(record))


def find_plan(store: Store, record: Record) -> Artifact | None:
    if not (entry := store.get("plans", record.id)):
        return None
    plan = decode(entry, type=Plan)
    binaries = {digest: binary for digest in plan.kernels if (binary := store.kernel(digest))}
    if len(binaries) < len(plan.kernels):
        return None
    keep_record(store.disk, record)
    return Artifact.link(record, plan, binaries)


def plan_graph(store: Store, record: Record, limits: GraphLimits, choices: dict[str, int]) -> Drafted:
    for key, choice in choices.items():
        store.put("tuning", key, b"%d" % choice, replace=False)
    graph = decode_graph(record.graph, limits)
    draft = planner.draft(graph, store.target, record.options, Choices(store, choices))
    binaries, missing = {}, {}
    for digest, source in draft.sources.items():
        if binary := store.kernel(digest):
            binaries[digest] = binary
        else:
            missing[digest] = source
    return Drafted(encode(draft.plan), draft.plan.kernels, binaries, missing, draft.trials)


def compile_kernels(store: Store, sources: dict[str, Source]) -> dict[str, Binary]:
    binaries = {}
    for digest, source in sources.items():
        binaries[digest] = toolchain.compile_kernel(source, store.target)
        store.put("kernels", digest, encode(binaries[digest]))
    return binaries


def link_plan(store: Store, record: Record, plan: bytes, binaries: dict[str, Binary]) -> Artifact:
    keep_record(store.disk, record)
    store.put("plans", record.id, plan)
    return Artifact.link(record, decode(plan, type=Plan), binaries)


def forget_plan(disk: DiskCache, id: str) -> None:
    disk.remove("graphs", id)
    disk.remove("plans", id)
