"""The engines of a service, and the split of a graph among them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points

from hipserve.engines import arena
from hipserve.engines.contract import BENCHMARKING, WORKSPACE_LIMIT, Declined, Engine, Knob, Launch
from hipserve.engines.dataflow import Dataflow
from hipserve.errors import UnknownEngine, UnsupportedGraph
from hipserve.graph import Graph, Node
from hipserve.target import Target

ENTRY_POINTS = "hipserve.engines"
# In order of preference. Plugins come before them.
BUILT_IN = (
    "hipserve.engines.contraction.engines:ConvolutionEngine",
    "hipserve.engines.contraction.engines:MatmulEngine",
    "hipserve.engines.fusion.engine:FusedEngine",
    "hipserve.engines.attention:AttentionEngine",
    "hipserve.engines.hip_direct:HipDirectEngine",
    "hipserve.engines.numpy:NumpyEngine",
)


@dataclass(frozen=True)
class Claim:
    """One step: an engine, its nodes, and the ways it can run them. There are several only when tuning."""

    engine: Engine
    nodes: Sequence[Node]
    candidates: Sequence[Sequence[Launch]]


@dataclass(frozen=True)
class ExecutionContext:
    flow: Dataflow
    claims: Sequence[Claim]


@dataclass(frozen=True)
class EngineDetails:
    name: str
    id: int
    knobs: tuple[Knob, ...]


class EngineManager:
    def __init__(self, engines: Iterable[Engine] = ()) -> None:
        self.engines: list[Engine] = []
        self.failures: dict[str, str] = {}  # plugins that did not load, with the reason
        for engine in engines:
            self.add(engine)

    @staticmethod
    @functools.cache
    def default() -> EngineManager:
        manager = EngineManager(EntryPoint("", path, "").load()() for path in BUILT_IN)
        built_in = len(manager.engines)
        for plugin in sorted(entry_points(group=ENTRY_POINTS), key=lambda plugin: plugin.name):
            try:
                manager.add(plugin.load()())
            except Exception as error:  # one broken plugin must not stop the others
                manager.failures[plugin.name] = f"{type(error).__name__}: {error}"
        manager.engines = manager.engines[built_in:] + manager.engines[:built_in]
        return manager

    def add(self, engine: Engine) -> None:
        if engine.id in [other.id for other in self.engines]:
            raise ValueError(f"there is already an engine named {engine.name}")
        self.engines.append(engine)

    def find(self, key: str | int) -> Engine:
        """By name or by id: signed as hipDNN has it or unsigned, in decimal or with 0x."""
        for engine in self.engines:
            spellings = (
                engine.name.lower(),
                str(engine.id),
                str(engine.id - 2**64),
                hex(engine.id),
                f"{engine.id:#018x}",
            )
            if str(key).lower() in spellings:
                return engine
        known = ", ".join(engine.name for engine in self.engines)
        raise UnknownEngine(f"unknown engine {key!r}; the engines are {known}")

    def details(self, key: str | int) -> EngineDetails:
        engine = self.find(key)
        return EngineDetails(engine.name, engine.id, engine.knobs)

    def applicable(self, graph: Graph, target: Target) -> list[int]:
        """The ids of the engines that can run the whole graph."""
        return [engine.id for engine in self.engines if self.refusal(engine.id, graph, target) is None]

    def refusal(self, key: str | int, graph: Graph, target: Target) -> str | None:
        try:
            self.context(graph, target, key)
        except UnsupportedGraph as error:
            return str(error)
        return None

    def max_workspace(self, key: str | int, graph: Graph, target: Target, knobs: Mapping[str, int] = {}) -> int:
        """The workspace of the engine's plan, were tuning to choose each step's largest candidate."""
        context = self.context(graph, target, key, knobs)
        largest = [max(claim.candidates, key=lambda way: _scratch(way, context.flow)) for claim in context.claims]
        return arena.pack(list(itertools.chain(*largest)), context.flow.is_port)[1]

    def context(
        self, graph: Graph, target: Target, key: str | int | None = None, knobs: Mapping[str, int] = {}
    ) -> ExecutionContext:
        """Split the graph into steps, among all engines or for the one named.

        The first node that has not run is offered to each engine in turn. A claim holds only nodes whose inputs are
        at hand, so no merge can close a cycle.
        """
        preferred = (graph.preferred_engine_id or 0) % 2**64
        engines = sorted(self.engines, key=lambda engine: engine.id != preferred) if key is None else [self.find(key)]
        flow = Dataflow(graph, target, knobs)
        claims = []
        for root in flow.order:
            if root not in flow.done:
                claims.append(_offer(root, flow, engines))
                flow.done.update(claims[-1].nodes)
        return ExecutionContext(flow, claims)


def _offer(root: Node, flow: Dataflow, engines: Sequence[Engine]) -> Claim:
    reasons = []
    for engine in engines:
        nodes = engine.claim(root, flow)
        if isinstance(nodes, Declined):
            reasons.append(f"\n  {engine.name}: {nodes.reason}")
            continue
        ways = _within_limits(engine.lower(nodes, flow), flow)
        if candidates := list(ways if flow.knob(BENCHMARKING) else itertools.islice(ways, 1)):
            return Claim(engine, nodes, candidates)
        reasons.append(
            f"\n  {engine.name}: needs a larger grid than the device has, or more scratch memory than "
            f"{WORKSPACE_LIMIT.name}, which is {flow.knob(WORKSPACE_LIMIT)}"
        )
    position = flow.graph.nodes.index(root)
    raise UnsupportedGraph(f"no engine can run node {position}, {root}, on {flow.target.name}" + "".join(reasons))


def _within_limits(ways: Iterator[Sequence[Launch]], flow: Dataflow) -> Iterator[Sequence[Launch]]:
    limit = flow.knob(WORKSPACE_LIMIT)
    for way in ways:
        if all(_fits_grid(launch, flow.target) for launch in way) and (
            limit == WORKSPACE_LIMIT.default or _scratch(way, flow) <= limit
        ):
            yield way


def _fits_grid(launch: Launch, target: Target) -> bool:
    return launch.grid[0] <= target.most_blocks(launch.source.block) and max(launch.grid[1:]) < 2**16


def _scratch(way: Sequence[Launch], flow: Dataflow) -> int:
    """The memory that a step needs besides the graph's tensors."""
    return arena.pack(way, lambda slot: flow.is_port(slot) or slot in flow.writer)[1]
