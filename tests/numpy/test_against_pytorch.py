"""The reference, and the engine on real memory, against PyTorch in float64."""

import pytest

from hipserve.graph import Node
from hipserve.verify import compare, reference
from hipserve_kernels.numpy import KERNELS
from tests.cases import FAMILIES
from tests.numpy.oracle import oracle

SEEDS = {"pointwise": 47 * 6, "conversion": 21 * 8, "attention": 16 * 8, "conv": 150, "pooling": 150}
CASES = [(family, seed) for family in FAMILIES for seed in range(SEEDS.get(family, 100))]


@pytest.mark.parametrize(("family", "seed"), CASES)
def test_node_agrees_with_pytorch(cpu, family, seed):
    graph, inputs = FAMILIES[family](seed)
    expected = oracle(graph, inputs)
    assert not compare(graph, expected, reference(graph, inputs))
    assert not compare(graph, expected, cpu(graph, inputs))


def test_the_cases_cover_every_node_type():
    covered = {type(family(seed)[0].nodes[0]).__name__ for family in FAMILIES.values() for seed in range(8)}
    declared = {kind.__name__ for kind in Node.by_wire_name.values()}
    assert covered == declared - {"CustomOp"} == set(KERNELS) - {"Copy"}
