import json
import math
import subprocess
import sys

import flatbuffers
import pytest

from hipserve.errors import InvalidGraph
from hipserve.graph import DataType, Graph, Node, Tensor
from tests.graph.conftest import SCHEMAS
from tests.graph.samples import SAMPLES, document

ENCODERS = {"flatbuffer": Graph.serialize, "container": lambda graph: graph.serialize(True), "json": Graph.to_json}


def contents(value):
    """Every public field, without going through a codec."""
    if isinstance(value, list | tuple):
        return [contents(entry) for entry in value]
    if not isinstance(value, Graph | Node | Tensor):
        return value
    private = ("_", "inferred", "on_change", "inputs", "outputs")
    return type(value), {name: contents(field) for name, field in vars(value).items() if not name.startswith(private)}


def test_the_samples_cover_every_node():
    assert {type(node) for make in SAMPLES.values() for node in make().nodes} == set(Node.by_wire_name.values())


@pytest.mark.parametrize("encoding", ENCODERS)
@pytest.mark.parametrize("name", SAMPLES)
def test_a_round_trip_loses_nothing(name, encoding):
    graph = SAMPLES[name]()
    graph.id, graph.preferred_engine_id = bytes(range(16)), -6748551569128940061
    decoded = Graph.deserialize(ENCODERS[encoding](graph))
    assert contents(decoded) == contents(graph)
    assert decoded.digest() == graph.digest()


@pytest.mark.parametrize("name", SAMPLES)
def test_flatc_reads_ours_and_we_read_flatcs(name, flatc):
    graph = SAMPLES[name]()
    assert contents(Graph.deserialize(flatc(flatc(graph.serialize())))) == contents(graph)


def test_flatc_sees_the_same_fields(flatc):
    seen = json.loads(flatc(SAMPLES["batchnorm"]().serialize()))
    assert seen["tensors"][0] == {
        "uid": 1,
        "name": "x",
        "data_type": "FLOAT",
        "dims": [2, 3, 4, 4],
        "strides": [48, 16, 4, 1],
    }
    assert (seen["tensors"][5]["value_type"], seen["tensors"][5]["value"]) == ("Float32Value", {"value": 0.25})
    assert seen["nodes"][0]["attributes_type"] == "BatchnormAttributes"
    assert seen["nodes"][0]["attributes"]["epsilon_tensor_uid"] == 6
    assert json.loads(flatc(SAMPLES["attention"]().serialize()))["min_required_engine_api_version"]["minor"] == 4


def test_containers_against_flatc(flatc):
    graph = SAMPLES["conv"]()
    assert bytes(json.loads(flatc(graph.serialize(True), "container.fbs"))["graph_blob"]) == graph.serialize()
    theirs = flatc(json.dumps({"graph_blob": list(graph.serialize()), "plan_blob": [1, 2]}), "container.fbs")
    assert Graph.deserialize(theirs).digest() == graph.digest()
    with pytest.raises(InvalidGraph, match="no graph_blob"):
        Graph.deserialize(flatc('{"plan_blob": [1]}', "container.fbs"))


def baked(value, data_type):
    graph = Graph()
    graph.identity(graph.scalar(value, data_type)).set_output(True)
    return graph


def test_flatc_knows_every_data_type(flatc):
    graph = Graph()
    graph.concat([graph.scalar(1, kind) for kind in list(DataType)[1:]]).set_output(True)
    names = [tensor["data_type"] for tensor in json.loads(flatc(graph.serialize()))["tensors"]]
    assert names[:-1] == [kind.name for kind in DataType][1:]


@pytest.mark.usefixtures("flatc")
def test_generated_files_are_current():
    subprocess.run([sys.executable, SCHEMAS / "generate.py", "--check"], check=True)


@pytest.mark.parametrize(
    "data_type, given, kept",
    [
        *[(kind, 1, 1) for kind in list(DataType)[1:]],
        ("boolean", False, False),
        ("float", 0.1, 0.10000000149011612),
        ("float", -0.0, -0.0),
        ("float", -math.inf, -math.inf),
        ("float", math.nan, math.nan),
        ("double", 0.1, 0.1),
        ("half", 0.1, 0.0999755859375),
        ("fp8_e4m3", -0.3, -0.3125),
        ("int8", -128, -128),
        ("uint8", 255, 255),
        ("uint32", 2**32 - 1, 2**32 - 1),
        ("int64", 2**63 - 1, 2**63 - 1),
        ("uint64", 2**64 - 1, 2**64 - 1),
    ],
)
def test_baked_values(data_type, given, kept):
    for encode in ENCODERS.values():
        value = Graph.deserialize(encode(baked(given, data_type))).tensors[0].value
        assert repr(float(value)) == repr(float(kept))
        assert value == kept or math.isnan(kept)


def test_a_nan_has_one_digest():
    graph = baked(-math.nan, "float")
    assert Graph.deserialize(graph.to_json()).digest() == graph.digest()


def test_the_digest_follows_content_only():
    graph = SAMPLES["conv"]()
    digests = [graph.digest()]
    graph.id = bytes(16)
    assert graph.digest() == digests[0]
    x = graph.tensors[0]
    for change in (lambda: x.set_name("z"), lambda: x.set_uid(99), lambda: x.set_stride((512, 1, 32, 4))):
        change()
        digests.append(graph.digest())
    graph.nodes.reverse()
    digests += [graph.digest(), baked(0.0, "float").digest(), baked(-0.0, "float").digest()]
    assert len(set(digests)) == 7


def test_json_has_hipdnns_groups_and_spellings():
    convolution, _, relu = document("conv")["nodes"]
    assert convolution["inputs"] == {"x_tensor_uid": 0, "w_tensor_uid": 2}
    assert convolution["parameters"]["conv_mode"] == "CROSS_CORRELATION"
    assert (relu["inputs"]["operation"], relu["inputs"]["in_1_tensor_uid"]) == ("relu_fwd", None)
    assert document("reduction")["nodes"][0]["mode"] == "max"
    assert document("layernorm")["nodes"][0]["forward_phase"] == 2
    assert document("rmsnorm")["nodes"][0]["forward_phase"] == "TRAINING"
    assert document("attention")["nodes"][0]["attributes"]["diagonal_alignment"] == "BOTTOM_RIGHT"
    assert json.loads(bytes(document("view")["nodes"][0]["data"])) == {"offset": 1, "strides": [1, 6]}


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: ("\ufeff" + text).encode("utf-16-be"),
        lambda text: text.encode("utf-16-le"),
        lambda text: text.encode("utf-32"),
        lambda text: ("\r\n  " + text.replace("\n", "\r\n")).encode(),
        lambda text: text.replace('"float"', '"FLOAT"').replace('"half"', '"Float16"').replace("relu_fwd", "RELU_FWD"),
        lambda text: text.replace("CROSS_CORRELATION", "cross_correlation").replace("Attributes", "attributes"),
        lambda text: text.replace('"parameters"', '"attributes"').replace('"name"', '"note": [{}], "name"'),
        lambda text: text.replace('"compute_data_type": "float", "type"', '"type"').replace("_data_type", "_type"),
    ],
)
def test_files_as_people_save_them(save):
    graph = SAMPLES["conv"]()
    assert Graph.deserialize(save(graph.to_json())).digest() == graph.digest()


def by_slot(node_layout, table_slots, tag):
    """A one-node graph written by slot number with the FlatBuffers library, apart from our schemas."""
    builder = flatbuffers.Builder()

    def table(slots):
        builder.StartObject(max(slots) + 1)
        for slot, (kind, value) in slots.items():
            getattr(builder, f"Prepend{kind}Slot")(slot, value, 0)
        return ("UOffsetTRelative", builder.EndObject())

    def vector(entries, size):
        builder.StartVector(size, len(entries), size)
        for kind, value in reversed(entries):
            getattr(builder, f"Prepend{kind}")(value)
        return ("UOffsetTRelative", builder.EndVector())

    dims, strides = (vector([("Int64", n) for n in entries], 8) for entries in ((1, 1, 2, 2), (4, 4, 2, 1)))
    tensors = vector([table({0: ("Int64", uid), 2: ("Int8", 1), 3: strides, 4: dims}) for uid in (0, 1)], 4)
    attributes = table({slot: ("Int64", value) for slot, value in table_slots.items()})
    node = table(dict(zip(node_layout, [("Uint8", tag), attributes], strict=True)))
    builder.Finish(table({1: ("Int8", 1), 4: tensors, 5: vector([node], 4)})[1])
    return bytes(builder.Output())


def test_a_missing_uid_is_zero_and_cost_hints_are_skipped():
    graph = Graph.deserialize(by_slot((2, 3), {2: 1, 3: 4}, tag=9))
    assert [(node.op, node.a.uid, node.b.uid, node.c.uid) for node in graph.nodes] == [("matmul", 0, 0, 1)]


@pytest.mark.parametrize(
    "data, cause",
    [
        (by_slot((1, 2), {2: 1}, tag=5), "Node layout of hipDNN before"),
        (by_slot((2, 3), {3: 1, 41: 1}, tag=12), "cu_seq_len_q_tensor_uid"),
        (by_slot((2, 3), {2: 1, 5: 1}, tag=9), "MatmulAttributes sets slot 5"),
        (by_slot((2, 3), {2: 1}, tag=24), "tag 24, of a newer hipDNN"),
        (b"", "0 bytes"),
        (bytes(64), "not a whole graph"),
        (b"\x1f\x8b\x08\x00 gzip", "not a whole graph"),
        (b"[]", "needs to be an object"),
        (b'{"nodes": [', "malformed or cut short"),
        (b'{"name": "caf\xe9"}', "save it as UTF-8"),
        (b'{"nodes": [], "tensors": [{"uid": 1, "dims": "${case.dims}"}]}', r"template .* \$\{case.dims\}"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_refused_with_its_cause(data, cause):
    with pytest.raises(InvalidGraph, match=cause):
        Graph.deserialize(data)
