"""TRITON_ATTENTION against the float64 reference. Tests marked `gpu` are too long for the interpreter."""

import numpy as np
import pytest
import torch

from hipserve.engines.attention import tiles
from hipserve.engines.numpy import reference
from hipserve.engines.toolchain.triton_aot import compile_triton
from hipserve.errors import InvalidRequest, UnsupportedGraph
from hipserve.graph import Graph
from hipserve.planner import Options, draft
from hipserve.target import TARGETS
from hipserve.verify import compare, random_inputs
from tests.cases import attention as cases
from tests.conftest import runner

ENGINE = "TRITON_ATTENTION"
TYPES = ["bfloat16", "float16", "float32"]
AMD = [name for name, target in TARGETS.items() if target.backend == "hip"]
GRADIENTS = ("dq", "dk", "dv")


@pytest.fixture
def copy_engine(monkeypatch):
    """Offers its tiles for short sequences too."""
    monkeypatch.setattr(tiles, "LEAST_TMA_ROWS", 256)


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def build(queries, keys, size=16, heads=(1, 1), batch=1, dtype="bfloat16", backward=False, extra=None, **fields):
    """`extra` gives the dims and type of more inputs, by field.

    Backward reads o and stats as inputs: where a query sees few keys, one rounding step in o shows in its gradient,
    so the reference must be given the very same o. With `backward="chained"` it reads forward's own.
    """
    graph = Graph(io_data_type=dtype, compute_data_type="float32")
    q = graph.tensor("q", (batch, heads[0], queries, size))
    k, v = (graph.tensor(name, (batch, heads[1], keys, size)) for name in "kv")
    fields |= {name: graph.tensor(name, dims, data_type=kind) for name, (dims, kind) in (extra or {}).items()}
    o, stats = graph.sdpa(q, k, v, generate_stats=True, **fields)
    outputs = {"o": o, "stats": stats}
    if backward:
        if backward != "chained":
            o, stats = graph.tensor("saved_o", q.dims), graph.tensor("saved_stats", q.dims[:3], data_type="float32")
        if "attn_mask" in fields:
            outputs["dbias"] = fields["dbias"] = graph.virtual()
        gradients = graph.sdpa_backward(q, k, v, o, graph.tensor("do", q.dims), stats, **fields)
        outputs |= dict(zip(GRADIENTS, gradients, strict=True))
    for name, tensor in outputs.items():
        tensor.set_name(name).set_output()
    return graph.validate()


def check(run, graph, inputs):
    outputs = run(graph, inputs, ENGINE)
    assert not compare(graph, reference(graph, inputs), outputs)
    return outputs


@pytest.mark.parametrize("seed, feature", list(enumerate(cases.FORWARD)))
def test_forward_feature_alone(run_gpu, seed, feature):
    check(run_gpu, *cases.attention(seed, TYPES[seed % 2], [feature]))


@pytest.mark.parametrize("seed, feature", list(enumerate(cases.SHARED)))
def test_backward_feature_alone(run_gpu, seed, feature):
    check(run_gpu, *cases.attention_backward(seed, TYPES[seed % 2], [feature]))


@pytest.mark.parametrize("seed", [*range(100, 106), *map(on_gpu, range(106, 148))])
@pytest.mark.parametrize("family", [cases.attention, cases.attention_backward])
def test_features_in_combination(run_gpu, family, seed):
    check(run_gpu, *family(seed, TYPES[seed % 3]))


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param({"queries": 3, "keys": 1100, "heads": (6, 1), "causal_mask_bottom_right": True}, id="decode"),
        pytest.param({"queries": 260, "keys": 260, "size": 72, "causal_mask": True, "backward": True}, id="causal"),
        pytest.param({"queries": 200, "keys": 330, "heads": (2, 1), "left_bound": 150, "right_bound": 1}, id="window"),
        pytest.param({"queries": 40, "keys": 70, "size": 256, "backward": True}, id="wide-heads"),
        *(
            on_gpu({"queries": 1024, "keys": keys, "size": size, "heads": (8, 2), "backward": True, **band})
            for size in (64, 128, 256)
            for keys, band in ((1024, {"causal_mask": True}), (1100, {}))
        ),
    ],
)
def test_every_candidate_of_the_tuner(run_gpu, copy_engine, shape):
    graph = build(**shape)
    inputs, knobs = random_inputs(graph), {"global.benchmarking": 1}
    expected, trials = reference(graph, inputs), run_gpu.draft(graph, ENGINE, knobs).trials
    for index in range(max(len(trial.candidates) for trial in trials)):
        choices = {trial.key: index % len(trial.candidates) for trial in trials}
        drafted = run_gpu.draft(graph, ENGINE, knobs, choices)
        with run_gpu.load(drafted.plan, drafted.sources) as resident:
            resident.upload(inputs)
            assert not compare(graph, expected, resident.run()), index


def test_copy_engine_stops_at_each_sequences_end(run_gpu, copy_engine):
    lengths = dict.fromkeys(("seq_len_q", "seq_len_kv"), ((3, 1, 1, 1), "int32"))
    graph = build(256, 256, 128, (2, 1), batch=3, backward="chained", extra=lengths)
    inputs = random_inputs(graph)
    inputs["seq_len_q"].flat, inputs["seq_len_kv"].flat = [70, 0, 9], [100, 5, 0]
    for name in ("q", "k", "v", "do"):
        inputs[name][:, :, 100:] = np.nan
    check(run_gpu, graph, inputs)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("length", [96, on_gpu(1024)])
def test_error_is_within_twice_pytorchs(run_gpu, dtype, length):
    graph = build(length, length, 64, dtype=dtype, causal_mask=True, backward="chained")
    inputs = random_inputs(graph)

    def pytorch(kind):
        q, k, v, do = (torch.tensor(inputs[name].astype(float), dtype=kind) for name in ("q", "k", "v", "do"))
        o = torch.nn.functional.scaled_dot_product_attention(*(x.requires_grad_() for x in (q, k, v)), is_causal=True)
        results = (o, *torch.autograd.grad(o, (q, k, v), do))
        return dict(zip(("o", *GRADIENTS), (x.detach().double().numpy() for x in results), strict=True))

    ours, theirs = run_gpu(graph, inputs, ENGINE), pytorch(getattr(torch, dtype))
    for name, exact in pytorch(torch.float64).items():
        assert np.linalg.norm(ours[name].astype(float) - exact) <= 2 * np.linalg.norm(theirs[name] - exact), name


def test_row_with_no_visible_key_gives_zeros(run_gpu):
    # The band hides every key from rows 0 to 3, and the bias from row 7.
    extra = {"attn_mask": ((24, 20), "float32")}
    graph = build(24, 20, backward="chained", extra=extra, causal_mask_bottom_right=True)
    inputs = random_inputs(graph)
    inputs["attn_mask"][7] = -np.inf
    outputs, hidden = check(run_gpu, graph, inputs), [0, 1, 2, 3, 7]
    assert (outputs["stats"][0, 0, hidden] == -np.inf).all()
    assert not any(outputs[name][..., hidden, :].any() for name in ("o", "dq", "dbias"))


@pytest.mark.interpreter
@pytest.mark.parametrize("dtype", ["fp8_e4m3", "fp8_e5m2", "fp8_e4m3_fnuz", "fp8_e5m2_fnuz"])
def test_fp8_output_rounds_to_nearest_and_saturates(dtype):
    """With one key, o is v. The interpreter has all four types, which no NVIDIA GPU has."""
    graph = build(1, 1, 256, dtype="float32")
    graph.nodes[0].o.set_data_type(dtype)
    inputs = random_inputs(graph)
    inputs["v"].flat = [0, np.nan, *np.geomspace(1e-7, 1e6, 254) * np.resize([1, -1], 254)]
    found, wanted = runner("interpreter")(graph, inputs, ENGINE)["o"], reference(graph, inputs)["o"]
    np.testing.assert_array_equal(found.astype(float), wanted.astype(float))


def test_bias_of_the_lowest_float_does_not_overflow(run_gpu):
    graph = build(4, 20, extra={"attn_mask": ((4, 20), "float32")})
    inputs = random_inputs(graph)
    inputs["attn_mask"][0] = inputs["attn_mask"][1, 5:] = np.finfo(np.float32).min
    check(run_gpu, graph, inputs)


def test_nan_spreads_from_a_visible_key_and_not_from_padding(run_gpu):
    lengths = dict.fromkeys(("seq_len_q", "seq_len_kv"), ((2, 1, 1, 1), "int32"))
    graph = build(20, 20, batch=2, backward="chained", extra=lengths)
    inputs = random_inputs(graph) | {name: np.full((2, 1, 1, 1), 9, np.int32) for name in lengths}
    for name in ("q", "k", "v", "do"):
        inputs[name][:, :, 9:] = np.nan
    assert not any(np.isnan(array).any() for array in check(run_gpu, graph, inputs).values())
    inputs["k"][1, 0, 3, 0] = np.nan
    assert np.isnan(run_gpu(graph, inputs, ENGINE)["o"]).all(axis=(1, 3)).sum(axis=1).tolist() == [0, 9]


@pytest.mark.parametrize("bad", [-1, 2**31 - 1])
@pytest.mark.parametrize(
    "family, feature, name",
    [
        (cases.attention, "padding", "seq_len_q"),
        (cases.attention, "paged", "page_table_k"),
        (cases.attention, "paged", "page_table_v"),
        (cases.attention_backward, "padding", "seq_len_kv"),
    ],
)
def test_length_or_page_out_of_range_fails_the_request(run_gpu, family, feature, name, bad):
    graph, inputs = family(1, "float16", [feature])
    inputs["seq_len_kv"][0] = graph.nodes[0].key_length
    inputs[name].flat[0] = bad
    with pytest.raises(InvalidRequest, match=name):
        run_gpu(graph, inputs, ENGINE)


@pytest.mark.parametrize("offsets", [[-16, 0, 16], [0, 64, 32], [0, 2**20, 2**21], [0, 2**62, 2**63 - 1]])
def test_bad_ragged_offsets_fail_a_run_on_resident_memory(run_gpu, offsets):
    graph = build(4, 4, batch=2)
    graph.nodes[0].k.set_ragged_offset(graph.tensor("offsets", (3, 1, 1, 1), data_type="int64"))
    drafted = run_gpu.draft(graph, ENGINE)
    with run_gpu.load(drafted.plan, drafted.sources) as resident:
        resident.upload(random_inputs(graph))
        position, array = [port.name for port in drafted.plan.inputs].index("offsets"), np.array(offsets)
        resident.device.copy(resident.addresses[position], array.ctypes.data, array.nbytes, resident.handle.stream)
        with pytest.raises(InvalidRequest, match="ragged offsets"):
            resident.run()


def test_workspace_grows_with_the_length_and_not_its_square():
    graph = build(65536, 65536, 128, heads=(8, 8), causal_mask=True, backward=True)
    assert draft(graph, TARGETS["gfx942"], Options()).plan.workspace_bytes == 2 * 4 * 8 * 65536


@pytest.mark.gpu
def test_runs_both_ways_on_65536_tokens(run_gpu):
    """Under a causal mask, only the last queries see the last keys, so they alone decide those gradients."""
    graph = build(65536, 65536, 64, causal_mask=True, backward="chained")
    inputs = random_inputs(graph)
    outputs = run_gpu(graph, inputs, ENGINE)
    tail = build(64, 65536, 64, causal_mask_bottom_right=True, backward="chained")
    expected = reference(tail, inputs | {name: inputs[name][:, :, -64:] for name in ("q", "do")})
    for name, whole in expected.items():
        wanted, found = whole[:, :, -64:].astype(float), outputs[name][:, :, -64:].astype(float)
        assert np.linalg.norm(found - wanted) < 2**-7 * np.linalg.norm(wanted), name


@pytest.mark.gpu
@pytest.mark.parametrize("batch, heads", [(70000, 1), (1, 70000)])
def test_extents_past_a_grid_axis(run_gpu, batch, heads):
    graph = build(2, 3, 4, (heads, heads), batch, "float32", backward=True)
    check(run_gpu, graph, random_inputs(graph))


@pytest.mark.gpu
def test_offsets_past_32_bits(run_gpu):
    graph = build(40, 80, backward=True)
    graph.nodes[0].k.set_stride((0, 0, 2**25, 1))
    check(run_gpu, graph, random_inputs(graph))


def compiled(graph, target, knobs=None):
    sources = draft(graph, TARGETS[target], Options(ENGINE, knobs or {})).sources.values()
    return [(source.name, *compile_triton(source, TARGETS[target])) for source in sources if "attention" in source.name]


@pytest.mark.parametrize("target", AMD)
def test_compiles_to_amd_matrix_instructions(target):
    graph = build(1024, 1024, 128, (64, 16), causal_mask=True, backward=True)
    for name, binary, assembly in compiled(graph, target):
        assert ("v_mfma" if TARGETS[target].warp_size == 64 else "v_wmma") in assembly, name
        assert binary.shared_bytes <= TARGETS[target].shared_bytes


@pytest.mark.parametrize(
    "target, feature",
    list(zip([*AMD, "sm_90"], ["paged", "fp8", "dropout", "ragged", "block_mask", "fp8"], strict=True)),
)
def test_features_compile(target, feature):
    graph, _ = cases.attention(3, "float16", [feature, "bias", "alibi", "sink"])
    assert all(binary.image for _, binary, _ in compiled(graph, target))


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", [*AMD, "sm_80", "sm_90"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("queries", [8, 512])
def test_every_candidate_fits_shared_memory(target, dtype, size, queries):
    extra = {"attn_mask": ((queries, 2048), "float32")}
    graph = build(queries, 2048, size, (4, 1), 64, dtype, backward=True, extra=extra)
    for _, binary, _ in compiled(graph, target, {"global.benchmarking": 1}):
        assert binary.shared_bytes <= TARGETS[target].shared_bytes


@pytest.mark.parametrize(
    "options, reason",
    [
        ({"size": 320}, r"k \(.*\) has head size 320; the largest is 256"),
        ({"dtype": "float64"}, r"q \(.*\) is DOUBLE"),
        ({"extra": {"attn_mask": ((4,), "fp4_e2m1")}}, r"attn_mask \(.*\) is FP4_E2M1"),
        ({"extra": {"attn_mask": ((4,), "fp8_e4m3_fnuz")}}, "FP8_E4M3_FNUZ, which it cannot convert on sm_90"),
    ],
)
def test_declines_by_the_fields_name(options, reason):
    with pytest.raises(UnsupportedGraph, match=reason):
        draft(build(4, 4, **options), TARGETS["sm_90"], Options(ENGINE))
