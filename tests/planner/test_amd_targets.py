"""Generated kernels through Triton's real AMD compiler. `compile_kernel` refuses one that exceeds shared memory."""

import re

import pytest

from benchmarks.kernels import contraction, memory  # noqa: F401  (they register their cases)
from benchmarks.kernels.case import FAMILIES as BENCHMARKS
from benchmarks.kernels.case import build
from hipserve.engines.layout import channels_last
from hipserve.engines.toolchain import assembly, compile_kernel
from hipserve.graph import Graph
from hipserve.planner import Options, draft
from hipserve.target import TARGETS, Target
from hipserve.verify import suite
from tests.cases import FAMILIES
from tests.cases.dag import dag
from tests.devices.test_generated_kernels import DAGS, SEEDS

AMD = [name for name, target in TARGETS.items() if target.backend == "hip"]


def sources(graph, target, **knobs):
    return list(draft(graph, Target.named(target), Options(knobs=knobs)).sources.values())


def assert_compiles(graph, target):
    for source in sources(graph, target):
        assert compile_kernel(source, Target.named(target)).shared_bytes <= Target.named(target).shared_bytes


def product_assembly(graph, target, **knobs):
    (source,) = [source for source in sources(graph, target, **knobs) if source.name == "product"]
    return assembly(source, Target.named(target))


@pytest.mark.parametrize("target", AMD)
@pytest.mark.parametrize("name", [name for name in suite() if "sdpa" not in name and "attention" not in name])
def test_every_node_type_compiles(name, target):
    assert_compiles(suite()[name], target)


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", AMD)
@pytest.mark.parametrize("family", [*SEEDS, "dag"])
def test_every_seeded_graph_compiles(family, target):
    for seed in range(SEEDS.get(family, DAGS)[0]):
        assert_compiles(FAMILIES.get(family, dag)(seed)[0], target)


@pytest.mark.parametrize("name", [name for name, family in BENCHMARKS.items() if family in ("memory", "contraction")])
def test_the_benchmarks_kernels_spill_nothing_on_gfx942(name):
    binaries = [compile_kernel(source, Target.named("gfx942")) for source in sources(build(name).graph, "gfx942")]
    assert [binary.spilled_bytes for binary in binaries] == [0] * len(binaries)


@pytest.mark.parametrize("target", AMD)
@pytest.mark.parametrize("name", ["matmul-bias-gelu", "conv3x3-dgrad", "conv3x3-wgrad", "moe"])
def test_products_use_matrix_instructions_and_vector_loads(name, target):
    text = product_assembly(build(name).graph, target)
    assert re.search("v_mfma" if target.startswith("gfx9") else "v_wmma", text)
    assert re.search(r"(global|buffer)_load_(lds_)?(dwordx4|b128)", text)


def test_float32_products_are_ieee_on_gfx942_unless_asked():
    graph = Graph(io_data_type="float32")
    graph.matmul(graph.tensor("a", (256, 256)), graph.tensor("b", (256, 256))).set_output()
    assert "xf32" not in product_assembly(graph.validate(), "gfx942")
    assert "xf32" in product_assembly(graph, "gfx942", allow_tf32=1)


def embedding_gradient(g):
    return g.scatter_add(g.tensor("dy", (8192, 768)), g.tensor("tokens", (8192,), None, "int64"), 0, (50257, 768))


def depthwise_weight_gradient(g):
    dims = (64, 144, 56, 56)
    dy, x = (g.tensor(name, dims, channels_last(dims)) for name in ("dy", "x"))
    return g.conv_wgrad(dy, x, (144, 1, 3, 3), padding=1)


@pytest.mark.parametrize("target", AMD)
@pytest.mark.parametrize("node", [embedding_gradient, depthwise_weight_gradient])
def test_kernels_that_only_large_inputs_get(node, target):
    node(graph := Graph(io_data_type="bfloat16")).set_output()
    binaries = [compile_kernel(source, Target.named(target)) for source in sources(graph.validate(), target)]
    assert len(binaries) > 1 and not any(binary.spilled_bytes for binary in binaries if target == "gfx942")


@pytest.mark.parametrize("target", [*AMD, "sm_80", "sm_90"])
@pytest.mark.parametrize("data_type", ["bfloat16", "float32"])
def test_a_bundle_of_small_groups_compiles(target, data_type):
    graph, dims, channels = Graph(io_data_type=data_type), (64, 128, 28, 28), (1, 128, 1, 1)
    y = graph.conv_fprop(graph.tensor("x", dims, channels_last(dims)), graph.tensor("w", (128, 4, 3, 3)), padding=1)
    scale, bias = (graph.tensor(name, channels, data_type="float32") for name in ("scale", "bias"))
    graph.batchnorm(y, scale, bias)[0].set_output()
    assert any("sums_to_nan" in source.text for source in sources(graph.validate(), target))
    assert_compiles(graph, target)


def odd_runs(g):
    dims = (64, 128, 7, 7)
    return g.identity(g.tensor("x", dims)).set_stride(channels_last(dims))


def steps_of_two(g):
    dy, w = g.tensor("dy", (32, 128, 16, 16)), g.tensor("w", (128, 128, 3, 3))
    return g.conv_dgrad(dy, w, (32, 128, 32, 32), stride=2, padding=1)


@pytest.mark.parametrize("target", [*AMD, "sm_80", "sm_90"])
@pytest.mark.parametrize("node, access", [(odd_runs, "load_down"), (steps_of_two, "store_down")])
def test_an_access_down_the_columns_compiles(node, access, target):
    node(graph := Graph(io_data_type="float16")).set_output()
    assert any(access in source.text for source in sources(graph.validate(), target))
    assert_compiles(graph, target)
