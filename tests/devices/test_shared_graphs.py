"""Graph files written by hipDNN's developers, where a folder of them lies beside the project."""

import json
import re
from functools import reduce
from pathlib import Path

import pytest

from hipserve.errors import InvalidGraph
from hipserve.graph import Graph, row_major
from hipserve.verify import compare, random_inputs, reference

FOLDER = Path(__file__).parents[3] / "shared/hipdnn/graphs"
pytestmark = pytest.mark.skipif(not FOLDER.exists(), reason="needs hipDNN's sample graphs")

LONG = "golden_sdpa_fwd_causal_gqa4.json"
# Its two sequence lengths and rank-2 page tables fit no batch of 1.
CONTRADICTORY = "sample_sdpa_paged.json"
FILES = [path.name for path in sorted(FOLDER.glob("*.json")) if path.name != CONTRADICTORY]


def tensors(*specifications):
    entries = enumerate(specifications)
    return [{"uid": uid, "dims": dims, "strides": row_major(dims), "data_type": kind} for uid, (dims, kind) in entries]


def conv_activation(operation, lower=None, upper=None):
    unset = ["act_elu_alpha", "act_relu_lower_clip_slope", "act_softplus_beta", "act_swish_beta"]
    attributes = dict.fromkeys(unset) | {"act_relu_lower_clip": lower, "act_relu_upper_clip": upper}
    attributes |= {"act_operation": operation, "conv_compute": "float", "conv_mode": "CROSS_CORRELATION"}
    attributes |= {"dilation": [1, 1], "pre_padding": [1, 1], "post_padding": [1, 1], "stride": [1, 1]}
    y = (2, 8, 6, 6)
    return {
        "io_data_type": "half",
        "intermediate_data_type": "float",
        "override_shape": False,
        "attributes": attributes | {"conv_y_virtual": True},
        "tensors": tensors((y, "float"), (y, "half"), ((8, 4, 3, 3), "half"), ((2, 4, 6, 6), "half")),
    }


def mx_matmul(narrow):
    a, b = (16, 64), (64, 24)
    operands = (a, "float"), (b, "float"), ((16, 24), "half"), (a, narrow), (b, narrow)
    return {"io_data_type": "half", "tensors": tensors(*operands, ((16, 2), "fp8_e8m0"), ((2, 24), "fp8_e8m0"))}


# Cases of our own for the templates that come with no sweep.
OWN_CASES = {
    "conv_activation": [conv_activation("relu_fwd", 0.1, 0.9), conv_activation("swish_fwd")],
    "mx_matmul": [mx_matmul(narrow) for narrow in ("fp8_e4m3", "fp6_e3m2", "fp4_e2m1")],
}


def expand(template, values):
    if isinstance(template, list):
        return [expand(item, values) for item in template]
    if isinstance(template, dict):
        own = next((entry for entry in values["tensors"] if entry["uid"] == template.get("uid")), {})
        return {key: expand(item, values | own) for key, item in template.items()}
    placeholder = re.fullmatch(r"\$\{case\.(.+)\}", str(template))
    return reduce(dict.get, placeholder[1].split("."), values) if placeholder else template


def template_cases():
    for template in sorted(FOLDER.glob("*/graph.template.json")):
        name, sweep = template.parent.name, template.with_name("sweep.json")
        cases = (
            [case["values"] for case in json.loads(sweep.read_text())["cases"]] if sweep.exists() else OWN_CASES[name]
        )
        for number, values in enumerate(cases):
            yield pytest.param(json.dumps(expand(json.loads(template.read_text()), values)), id=f"{name}-{number}")


def check(run, data):
    graph = Graph.deserialize(data)
    inputs = random_inputs(graph)
    assert not compare(graph, reference(graph, inputs), run(graph, inputs))


def shortened(text, extents):
    """The graph with some extents replaced, and row-major strides."""
    graph = json.loads(text)
    for tensor in graph["tensors"]:
        tensor["dims"] = [extents.get(extent, extent) for extent in tensor["dims"]]
        tensor["strides"] = row_major(tensor["dims"])
    return json.dumps(graph)


@pytest.mark.parametrize("name", FILES)
def test_a_file_runs(run, name):
    text = (FOLDER / name).read_text()
    if name == LONG:
        text = shortened(text, {4096: 96, 32: 4, 8: 1})
    elif name == "sample_add.json" and run.device_name == "interpreter":
        text = shortened(text, {128: 2, 256: 8})
    check(run, text)


@pytest.mark.exhaustive
def test_the_long_attention_runs_at_full_length(run):
    if run.device_name == "interpreter":
        pytest.skip("the interpreter would take hours")
    check(run, (FOLDER / LONG).read_bytes())


@pytest.mark.parametrize("text", list(template_cases()))
def test_a_template_runs(run, text):
    check(run, text)


def test_a_contradictory_file_is_refused_with_its_cause():
    with pytest.raises(InvalidGraph, match=r"SEQ_LEN_Q.*has dims \[2\]; it needs \[1, 1, 1, 1\]"):
        Graph.deserialize((FOLDER / CONTRADICTORY).read_bytes())


@pytest.mark.parametrize("name", FILES)
def test_a_file_means_the_same_however_it_was_saved(name):
    """Equal digests share a plan, so they give equal results."""
    text = (FOLDER / name).read_text()
    enums = r'("\w*(?:_type|mode|operation|_phase|_alignment|implementation)"\s*:\s*)("\w+")'
    variants = [
        "\ufeff" + text,
        text.replace("\n", "\r\n"),
        re.sub(enums, lambda found: found[1] + (found[2] if "Value" in found[2] else found[2].swapcase()), text),
    ]
    assert variants[-1] != text
    assert {Graph.deserialize(variant.encode()).digest() for variant in variants} == {Graph.deserialize(text).digest()}
