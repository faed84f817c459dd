"""What each engine says of a whole graph."""

from msgspec import Struct

from hipserve.engines import EngineManager, Knob
from hipserve.errors import UnsupportedGraph
from hipserve.graph import Graph
from hipserve.planner.options import Options, normalize
from hipserve.target import Target


class Applicability(Struct, frozen=True):
    name: str
    id: str
    applicable: bool
    reason: str | None
    workspace_bytes: int
    knobs: tuple[Knob, ...]


def query(graph: Graph, target: Target, options: Options) -> list[Applicability]:
    manager, options = EngineManager.default(), normalize(options)
    answers = []
    for engine in [manager.find(options.engine)] if options.engine else manager.engines:
        try:
            reason, workspace = None, manager.max_workspace(engine.id, graph, target, options.knobs)
        except UnsupportedGraph as error:
            reason, workspace = str(error), 0
        answers.append(Applicability(engine.name, f"{engine.id:#018x}", not reason, reason, workspace, engine.knobs))
    return answers
