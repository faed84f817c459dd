"""The Triton engines against the float64 reference, on seeded graphs. A real GPU gets many more of them."""

from dataclasses import replace

import pytest

from hipserve.engines.contraction import factors, product, tiles
from hipserve.engines.contraction.engines import ConvolutionEngine, MatmulEngine
from hipserve.engines.contraction.epilogue import Epilogue
from hipserve.engines.fusion import grids
from hipserve.engines.fusion.engine import FusedEngine
from hipserve.engines.fusion.style import FRUGAL
from hipserve.engines.numpy import reference
from hipserve.graph import DataType, Graph
from hipserve.target import Target
from hipserve.verify import compare, random_inputs
from tests.cases import FAMILIES
from tests.cases.case import Case
from tests.cases.dag import dag
from tests.conftest import is_gpu

# Seeds on the interpreter and on a GPU
SEEDS = {
    "pointwise": (47, 141),
    "integer_pointwise": (24, 48),
    "conversion": (42, 126),
    "reduction": (18, 54),
    "integer_reduction": (9, 18),
    "norms": (16, 64),
    "pooling": (18, 72),
    "quantize": (16, 64),
    "custom": (15, 50),
    "conv": (24, 150),
    "matmul": (8, 60),
    "moe": (8, 40),
}


DAGS = (40, 300)


def seeded(everywhere, on_a_gpu):
    return [pytest.param(seed, marks=[pytest.mark.gpu] * (seed >= everywhere)) for seed in range(on_a_gpu)]


def assert_right(run, graph, inputs):
    """A kernel may round a virtual half, as the reference does, or keep it in float32. Either is right."""
    outputs = run(graph, inputs)
    if compare(graph, reference(graph, inputs), outputs):
        unrounded = Graph.deserialize(graph.serialize())
        for tensor in unrounded.tensors:
            if tensor.virtual and tensor.data_type in (DataType.HALF, DataType.BFLOAT16):
                tensor.data_type = DataType.FLOAT
        assert not compare(graph, reference(unrounded, inputs), outputs)


@pytest.mark.parametrize(
    "family, seed",
    [pytest.param(family, *seed.values, marks=seed.marks) for family in SEEDS for seed in seeded(*SEEDS[family])],
)
def test_single_nodes(run_gpu, family, seed):
    assert_right(run_gpu, *FAMILIES[family](seed))


@pytest.mark.parametrize("seed", seeded(*DAGS))
def test_random_graphs(run_gpu, seed):
    assert_right(run_gpu, *dag(seed))


@pytest.mark.parametrize("seed", seeded(3, 100))
def test_random_graphs_large_enough_to_split_and_loop(run_gpu, seed):
    assert_right(run_gpu, *dag(seed, elements=70_000, products=is_gpu(run_gpu.device_name)))


@pytest.mark.parametrize("transposed", ["", "a", "b", "ab"])
def test_a_matmul_whose_rows_are_not_whole_vectors(run_gpu, transposed):
    graph, (m, k, n) = Graph(io_data_type="bfloat16"), (131, 133, 136 if transposed == "a" else 135)
    a = graph.tensor("a", (m, k), (1, m) if "a" in transposed else None)
    graph.relu(graph.matmul(a, graph.tensor("b", (k, n), (1, k) if "b" in transposed else None))).set_output()
    assert run_gpu.plan(graph).workspace_bytes  # it multiplies aligned copies
    assert_right(run_gpu, graph, random_inputs(graph))


@pytest.mark.parametrize("rows", [4096, 4000], ids=["equal-parts", "a-short-part"])
def test_parts_that_are_themselves_added_up_in_parts(run_gpu, monkeypatch, rows):
    """As happens to the sums for a batchnorm after a large convolution."""
    monkeypatch.setattr(grids, "_WORTH_SPLITTING", 16)
    graph, channels = Graph(io_data_type="float32"), (1, 16, 1)
    y = graph.conv_fprop(graph.tensor("x", (1, 16, rows)), graph.tensor("w", (16, 16, 1)))
    graph.batchnorm(y, graph.tensor("scale", channels), graph.tensor("bias", channels))[0].set_output()
    assert sum(len(step.calls) for step in run_gpu.plan(graph).steps) > 3
    assert_right(run_gpu, graph, random_inputs(graph))


def test_a_program_that_loops_over_tiles(run_gpu):
    graph, rows = Graph(io_data_type="float16"), 300 * run_gpu.device.target.processors
    graph.relu(graph.matmul(graph.tensor("a", (rows, 256)), graph.tensor("b", (256, 512)))).set_output()
    assert (
        any("flatten" in source.text for source in run_gpu.draft(graph).sources.values())
        or "hip" in run_gpu.device_name
    )
    assert_right(run_gpu, graph, random_inputs(graph))


@pytest.fixture
def plain_arithmetic(monkeypatch):
    """As RDNA multiplies float32."""
    monkeypatch.setattr(Target, "has_float64_cores", False)


@pytest.mark.parametrize("other", ["float64", "float32", "bfloat16", "fp8_e4m3", "int8"])
@pytest.mark.parametrize("own", ["float64", "float32"])
def test_a_wide_factor_beside_each_width(run_gpu, own, other):
    graph = Graph(io_data_type=own, compute_data_type=own)
    graph.matmul(graph.tensor("a", (70, 300)), graph.tensor("b", (300, 90), data_type=other)).set_output()
    assert_right(run_gpu, graph, random_inputs(graph.validate()))


@pytest.mark.usefixtures("plain_arithmetic")
@pytest.mark.parametrize("rows, columns, copied", [(130, 97, 97), (7, 1030, 7)], ids=["weights", "skinny"])
def test_a_float32_factor_that_lies_along_the_sum_is_transposed(run_gpu, rows, columns, copied):
    graph, depth = Graph(io_data_type="float32"), 101 * run_gpu.device.target.processors
    c = graph.matmul(graph.tensor("a", (rows, depth)), graph.tensor("b", (depth, columns), (1, depth)))
    graph.relu(graph.add(c, graph.tensor("bias", (columns,)))).set_output()
    graph.reduction(c, "add", axes=[0]).set_output()
    if run_gpu.device.target.warp_size == 32:
        assert run_gpu.plan(graph).workspace_bytes >= 4 * depth * copied
    assert_right(run_gpu, graph, random_inputs(graph.validate()))


@pytest.mark.usefixtures("plain_arithmetic")
@pytest.mark.parametrize("seed", seeded(24, 90))
def test_float32_products_with_a_transposed_factor(run_gpu, monkeypatch, seed):
    monkeypatch.setattr(factors, "_WORTH_A_LAUNCH", 0)
    assert_right(run_gpu, *FAMILIES["conv" if seed % 4 else "matmul"](seed, "float32"))


@pytest.mark.parametrize("seed", seeded(16, 80))
def test_random_graphs_with_their_epilogues_apart(run_gpu, monkeypatch, seed):
    monkeypatch.setattr(product, "_WORTH_A_PASS", 0)
    monkeypatch.setattr(Epilogue, "is_faster_apart", lambda *_: True)
    assert_right(run_gpu, *dag(1000 + seed))


@pytest.mark.parametrize("seed", seeded(8, 40))
def test_random_graphs_that_save_scratch_memory(run_gpu, monkeypatch, seed):
    for engine in (FusedEngine, MatmulEngine, ConvolutionEngine):
        monkeypatch.setattr(engine, "styles", [FRUGAL])
    assert_right(run_gpu, *dag(2000 + seed))


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("seed", seeded(8, 40))
def test_sums_over_a_product_in_either_orientation(run_gpu, monkeypatch, seed, is_transposed):
    case, ranked = Case(seed, "bfloat16"), tiles.ranked

    def any_one(*arguments):
        unsplit = [each for each in ranked(*arguments) if each.splits == 1]
        return [replace(unsplit[seed % len(unsplit)], is_transposed=is_transposed, persistent=0)]

    monkeypatch.setattr(tiles, "ranked", any_one)
    graph, (batch, channels, filters), stride = case.graph, case.dims(3, 2, 40), case.between(1, 2)
    image, w = (batch % 4 + 2, channels, 9, 11), case.input("w", (filters, channels, 3, 3))
    if seed % 2:
        y = graph.conv_fprop(case.input("x", image), w, stride=stride, padding=1)
        y = graph.batchnorm(y, *(case.input(name, (1, filters, 1, 1)) for name in ("scale", "bias")))[0]
    else:
        dy = case.input("dy", (image[0], filters, 8 // stride + 1, 10 // stride + 1))
        y = graph.mul(graph.conv_dgrad(dy, w, image, stride=stride, padding=1), case.input("gate", image))
        case.output("total", graph.reduction(y, "add", axes=[0, 2, 3]))
    case.output("y", y)
    assert_right(run_gpu, *case.finish())


@pytest.mark.parametrize("seed", seeded(16, 64))
def test_a_concat_between_other_nodes(run_gpu, seed):
    """A piece's formula is worked out beyond its own edges too. There it must neither load nor leak a NaN."""
    case = Case(seed)
    graph, dims, axis = case.graph, list(case.dims(3, 2, 9)), case.between(0, 2)
    pieces = []
    for number in range(case.between(2, 5)):
        dims[axis] = case.between(1, 9)
        x = case.input(f"x{number}", tuple(dims))
        pieces.append(case.pick([graph.identity, graph.neg, lambda x: graph.div(x, x)])(x))
    joined = graph.concat(pieces, axis)
    case.output("y", graph.mul(joined, case.input("scale", joined.dims[1:])))
    case.output("total", graph.reduction(joined, "add", axes=[case.between(0, 2)]))
    assert_right(run_gpu, *case.finish())
