"""The EngineManager, with fake engines."""

import pytest

from hipserve.engines import Declined, Engine, EngineManager, Knob, Launch, Slot, Source
from hipserve.engines.contract import BENCHMARKING, WORKSPACE_LIMIT
from hipserve.errors import UnknownEngine, UnsupportedGraph
from hipserve.graph import Graph
from hipserve.target import Target

TARGET = Target.named("gfx942")
SCRATCH = Knob("scratch", "Blocks of 256 bytes.", 1, maximum=100)


class Fake(Engine):
    knobs = (SCRATCH,)

    def __init__(self, name, *ops):
        self.name, self.ops = name, ops

    def claim(self, root, flow):
        return [root] if root.op in self.ops else Declined(f"takes only {self.ops}")

    def lower(self, nodes, flow):
        tensors = [flow.operand(tensor) for tensor in nodes[0].inputs + nodes[0].outputs]
        for blocks in (flow.knob(SCRATCH), 8, 0):
            scratch = [Slot(256 * blocks)] * bool(blocks)
            yield [Launch(Source("hip", self.name, "", ()), (1, 1, 1), [*tensors, *scratch])]


def chain(*ops):
    graph = Graph(io_data_type="float32")
    x = graph.tensor("x", (4,))
    for op in ops:
        x = getattr(graph, op)(x)
    x.set_output()
    return graph.validate()


@pytest.fixture
def manager():
    return EngineManager([Fake("FIRST", "abs"), Fake("SECOND", "abs", "neg"), Fake("THIRD", "exp")])


def engines_of(context):
    return [claim.engine.name for claim in context.claims]


@pytest.mark.parametrize(
    "name, signed", [("MIOPEN_ENGINE", 1563989756945604898), ("MIOPEN_ENGINE_DETERMINISTIC", -6748551569128940061)]
)
def test_ids_are_hipdnns_in_every_spelling(name, signed):
    engine = Fake(name)
    assert engine.id == signed % 2**64
    for key in (name, name.lower(), signed, str(signed), engine.id, f"0x{engine.id:X}"):
        assert EngineManager([Fake("OTHER"), engine]).find(key) is engine


@pytest.mark.parametrize(
    "ops, names", [(["abs"], ["FIRST", "SECOND"]), (["abs", "neg"], ["SECOND"]), (["abs", "exp"], []), (["log"], [])]
)
def test_an_applicable_engine_runs_the_whole_graph(manager, ops, names):
    assert manager.applicable(chain(*ops), TARGET) == [Fake(name).id for name in names]


def test_details(manager):
    details = manager.details(Fake("SECOND").id)
    assert (details.name, details.id, details.knobs) == ("SECOND", Fake("SECOND").id, (SCRATCH,))


@pytest.mark.parametrize(
    "knobs, expected",
    [({}, 256), ({"scratch": 3}, 768), ({BENCHMARKING.name: 1}, 2048), ({WORKSPACE_LIMIT.name: 255}, 0)],
)
def test_the_largest_workspace_follows_the_knobs(manager, knobs, expected):
    assert manager.max_workspace("FIRST", chain("abs"), TARGET, knobs) == expected


def test_a_graph_is_split_among_engines_in_their_order(manager):
    assert engines_of(manager.context(chain("abs", "exp", "neg"), TARGET)) == ["FIRST", "THIRD", "SECOND"]


def test_a_preferred_engine_only_moves_to_the_front(manager):
    graph = chain("abs", "exp")
    graph.preferred_engine_id = Fake("SECOND").id - 2**64
    assert engines_of(manager.context(graph, TARGET)) == ["SECOND", "THIRD"]


def test_a_refusal_gives_each_engines_reason(manager):
    with pytest.raises(UnsupportedGraph, match=r"(?s)node 1.*gfx942.*FIRST: takes only.*SECOND: .*THIRD: "):
        manager.context(chain("abs", "log"), TARGET)


def test_an_unknown_id_is_an_error_everywhere(manager):
    graph = chain("abs")
    for use in (
        lambda: manager.details(7),
        lambda: manager.refusal(7, graph, TARGET),
        lambda: manager.max_workspace(7, graph, TARGET),
        lambda: manager.context(graph, TARGET, 7),
    ):
        with pytest.raises(UnknownEngine, match="7; the engines are FIRST, SECOND, THIRD"):
            use()


def test_a_name_is_added_once(manager):
    with pytest.raises(ValueError, match="FIRST"):
        manager.add(Fake("FIRST"))
