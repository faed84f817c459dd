"""Large tensors are cut into chunks. With tiny chunks, small graphs cross every boundary."""

import tracemalloc

import pytest

from hipserve.graph import Graph
from hipserve.verify import compare, random_inputs, reference
from hipserve_kernels.numpy import attention, chunks, convolution, matmul, pooling, quantize, scores
from tests.cases import FAMILIES

SMALL = {
    (chunks, "CHUNK"): 50,
    (quantize, "CHUNK"): 50,
    (chunks.chunks, "__defaults__"): (50, None),
    (pooling, "GATHERED"): 40,
    (matmul, "TILE"): 24,
    (convolution, "UNFOLDED"): 200,
    (convolution, "POSITIONS"): 5,
    (scores, "CACHED"): 1000,
    (scores, "ROWS"): 13,
    (attention, "LARGEST"): 999,
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seed", range(1000, 1032))
def test_the_size_of_chunks_does_not_change_a_result(cpu, monkeypatch, family, seed):
    graph, inputs = FAMILIES[family](seed)
    expected = reference(graph, inputs)
    for (owner, name), value in SMALL.items():
        monkeypatch.setattr(owner, name, value)
    assert not compare(graph, expected, cpu(graph, inputs))


def image(g, *dims):
    return g.tensor(dim=dims)


# Unfolded whole, each would take more than 200 MB.
UNFOLDING = {
    "convolution": lambda g: [g.conv_fprop(image(g, 1, 4, 512, 512), image(g, 2, 4, 9, 9))],
    "data gradient": lambda g: [g.conv_dgrad(image(g, 1, 2, 504, 504), image(g, 2, 4, 9, 9))],
    "attention": lambda g: g.sdpa(*[image(g, 1, 1, 8192, 8)] * 3, causal_mask=True)[:1],
    "pooling": lambda g: g.resample_fwd(image(g, 1, 4, 256, 256), "maxpool", 15, True, stride=1),
    "vast padding": lambda g: [g.conv_fprop(image(g, 1, 1, 4, 4), image(g, 1, 1, 1, 1), padding=10**6, stride=10**5)],
}


@pytest.mark.parametrize("name", UNFOLDING)
def test_temporary_memory_stays_small(cpu, name):
    graph = Graph()
    for output in UNFOLDING[name](graph):
        output.set_output()
    drafted = cpu.draft(graph)
    with cpu.load(drafted.plan, drafted.sources) as resident:
        resident.upload(random_inputs(graph))
        tracemalloc.start()
        resident.enqueue()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 64 * 2**20
