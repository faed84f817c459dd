"""The engines, and what each says of a whole graph."""

from hipserve.engines import Engine, EngineManager
from hipserve.errors import UnsupportedGraph
from hipserve.graph import Graph
from hipserve.planner.options import Options, normalize
from hipserve.protocol import EngineAnswer, EngineInfo
from hipserve.target import Target


def describe_engine(engine: Engine) -> EngineInfo:
    return EngineInfo(engine.name, f"{engine.id:#018x}", engine.knobs)


def query(graph: Graph, target: Target, options: Options) -> list[EngineAnswer]:
    manager, options = EngineManager.default(), normalize(options)
    answers = []
    for engine in [manager.find(options.engine)] if options.engine else manager.engines:
        try:
            reason, workspace = None, manager.max_workspace(engine.id, graph, target, options.knobs)
        except UnsupportedGraph as error:
            reason, workspace = str(error), 0
        info = describe_engine(engine)
        answers.append(EngineAnswer(info.name, info.id, info.knobs, not reason, reason, workspace))
    return answers
