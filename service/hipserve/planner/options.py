"""What a request may ask of the planner, and the id that it gives a plan."""

import hashlib

import msgspec

from hipserve.engines import EngineManager
from hipserve.errors import InvalidRequest
from hipserve.graph import Graph


class Options(msgspec.Struct, frozen=True):
    engine: str | None = None
    knobs: dict[str, int] = {}


def normalize(options: Options) -> Options:
    """One spelling for one meaning: the engine by name, and only the knobs that are not at their defaults."""
    manager = EngineManager.default()
    declared = {knob.name: knob for engine in manager.engines for knob in engine.knobs}
    for name, value in options.knobs.items():
        if name not in declared:
            raise InvalidRequest(f"no engine has a knob {name!r}; the knobs are {', '.join(declared)}")
        if not declared[name].minimum <= value <= declared[name].maximum:
            raise InvalidRequest(
                f"knob {name} is {value}; it takes {declared[name].minimum} to {declared[name].maximum}"
            )
    knobs = {name: value for name, value in sorted(options.knobs.items()) if value != declared[name].default}
    return Options(None if options.engine is None else manager.find(options.engine).name, knobs)


def plan_id(graph: Graph, options: Options) -> str:
    return hashlib.sha256(msgspec.json.encode((graph.digest(), normalize(options)))).hexdigest()[:32]
