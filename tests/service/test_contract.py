"""Corners of the contract where buffers, layouts and owners meet."""

import json
import time

import ml_dtypes
import numpy as np
import pytest

import hipserve
from hipserve import verify
from tests.harness import device_names
from tests.service.support import (
    Server,
    as_json,
    assert_error,
    copy,
    eventually,
    in_buffer,
    infer,
    random,
    read_reply,
    relu,
    stopped,
)

FP4 = ml_dtypes.float4_e2m1fn


def planners_paused(server):
    planners = set(server.children()) - {device.pid for device in server.client.devices()}
    return stopped(*planners)


def test_what_another_owner_left_in_staging_reaches_no_gap_of_an_output(tmp_path):
    """A short input leaves the rest of the staging memory as it was. The last run has the scratch of the one before."""
    with (
        Server(tmp_path, "--token=a:first", "--token=b:other", devices=device_names()[-1:], token="first") as server,
        hipserve.Client(server.url, "other") as other,
    ):
        client, long = server.client, other.build(relu(128))
        short, spread = client.build(relu(1)), client.build(copy((200,), "fp4_e2m1", y_strides=(2,)))
        result, x = client.empty(random(1)), client.empty(spread.tensor("x"))
        y = client.empty(spread.tensor("y"), kind="shared")
        long.execute({"x": np.full(512, 0x77, np.uint8).view(np.float32)})
        short.execute({"x": np.zeros(1, np.float32)}, out={"y": result})
        spread.execute({"x": x}, out={"y": y})
        assert bytes(y.read()) == bytes(200)


@pytest.mark.parametrize("kind", ["device", "shared"])
def test_an_output_under_eight_bits_leaves_its_gaps_alone(client, device_name, kind):
    plan = client.build(copy((4,), "fp4_e2m1", y_strides=(2,)), device=device_name)
    memory = client.upload(np.full(4, 0xF0, np.uint8), kind=kind, device=device_name)
    plan.execute({"x": np.ones(4, FP4)}, out={"y": memory.view(plan.tensor("y"))})
    assert bytes(memory.read()) == b"\xf2" * 4


def test_a_ragged_output_is_read_by_the_offsets_from_before_their_update(client, device_name):
    graph = hipserve.Graph()
    offsets, step = (graph.tensor(name, (3, 1, 1, 1), data_type="int32") for name in ("offsets", "step"))
    q, k, v = (graph.tensor(name, (2, 1, 4, 16), ragged_offset=offsets) for name in "qkv")
    graph.sdpa(q, k, v)[0].set_output().set_ragged_offset(offsets).set_name("o")
    graph.add(offsets, step).set_output().set_data_type("int32").set_name("new")
    before, added = np.int32([[0, 32, 96], [0, 16, 16]]).reshape(2, 3, 1, 1, 1)
    inputs = verify.random_inputs(graph) | {"offsets": before, "step": added}
    buffer = client.upload(before, device=device_name)
    outputs = client.build(graph, device=device_name).execute(inputs | {"offsets": buffer}, out={"new": buffer})
    assert not verify.compare(graph, verify.reference(graph, inputs), {"o": outputs["o"], "new": buffer.numpy()})


@pytest.mark.parametrize("kind", ["device", "shared"])
@pytest.mark.parametrize("data_type", ["float32", "fp4_e2m1"])
def test_writing_a_view_keeps_the_tensor_that_lies_in_its_gaps(client, kind, data_type):
    tensor = hipserve.Graph().tensor("q", (2, 4), (8, 1), data_type=data_type)
    bits, dtype = tensor.data_type.bits, tensor.data_type.numpy
    memory = client.empty(nbytes=2 * bits, kind=kind)
    q, k = memory.view(tensor), memory.view(tensor, bits // 2)
    q.write(np.full((2, 4), 1, dtype))
    k.write(np.full((2, 4), 2, dtype))
    assert (q.numpy().tolist(), k.numpy().tolist()) == ([[1] * 4] * 2, [[2] * 4] * 2)


@pytest.mark.parametrize("bound", [False, True])
def test_an_upload_does_not_overtake_an_inference_whose_json_is_being_decoded(server, client, http, bound):
    graph, w = hipserve.Graph(), client.upload(np.float32([1]))
    graph.add(graph.tensor("w", (1,)), graph.tensor("x", (1 << 17,))).set_output()
    model = client.build(graph).bind({"w": w}) if bound else client.build(graph)
    inputs = [as_json("x", np.zeros(1 << 17)), *[in_buffer("w", w.id, [1])] * (not bound)]
    path = f"/v2/models/{model.id}/infer"
    assert_error(http.post(path, json={"inputs": inputs * 2}), 400, "invalid_request", "twice")  # gives up its place
    with planners_paused(server):
        earlier = server.start_request("POST", path, json.dumps({"inputs": inputs}).encode())
        time.sleep(0.3)
        later = server.start_request("PUT", f"/v2/buffers/{w.id}", np.float32([2]).tobytes())
        time.sleep(0.1)
    assert set(read_reply(earlier).json()["outputs"][0]["data"]) == {1}
    assert read_reply(later).status_code == 204 and w.numpy() == 2


@pytest.mark.parametrize("wait", ["json", "json of a binding", "plan"])
def test_a_delete_does_not_overtake_an_inference_that_waits_for_a_planner(server, client, http, wait):
    size = 4 if wait == "plan" else 1 << 17
    graph, w = hipserve.Graph(wait), client.upload(np.float32([1]))
    graph.add(graph.tensor("w", (1,)), graph.tensor("x", (size,))).set_output()
    inputs = [as_json("x", np.zeros(size)), in_buffer("w", w.id, [1])]
    if wait == "plan":  # only the disk has it
        with Server(server.cache.parent, cache=server.cache) as other:
            model = other.client.build(graph)
    else:
        model = client.build(graph)
    if wait == "json of a binding":
        model, inputs = model.bind({"w": w}), inputs[:1]
    path, body = f"/v2/models/{model.id}/infer", json.dumps({"inputs": inputs}).encode()
    with planners_paused(server):
        earlier = server.start_request("POST", path, body)
        time.sleep(0.3)
        later = server.start_request("DELETE", f"/v2/buffers/{w.id}")
        eventually(lambda: http.get(f"/v2/buffers/{w.id}?bytes=0").status_code == 404)
        last = server.start_request("POST", path, body)
    assert set(read_reply(earlier).json()["outputs"][0]["data"]) == {1}
    assert (read_reply(later).status_code, read_reply(last).status_code) == (204, 404)


@pytest.mark.parametrize(
    "data, status, words",
    [
        ("[" + "1," * 3_000_000, 400, "cut short"),
        ("[" + "[]," * 2_000_000 + "1]}]}", 400, "2000001 values"),
        ("[" + '"1",' * 2_000_000 + "1]}]}", 413, "--max-metadata-bytes"),
        ('[1,2,3,4]}], "other": [' + "{}," * 2_000_000 + "1]}", 413, "--max-metadata-bytes"),
        ('[1,2,3,4]}], "data": [' + "1," * 3_000_000 + "1]}", 413, "--max-metadata-bytes"),
    ],
    ids=["cut", "lists", "strings", "objects", "of no input"],
)
def test_long_junk_is_refused_without_being_decoded(server, client, http, data, status, words):
    path = f"/v2/models/{client.build(relu(4)).id}/infer"
    with planners_paused(server):
        reply = http.post(path, content='{"inputs": [{"name": "x", "datatype": "FP32", "shape": [4], "data": ' + data)
    assert reply.status_code == status and words in reply.json()["error"]


def test_buffers_that_expire_together_are_freed_together(server, client, http):
    graph = hipserve.Graph()
    graph.concat([graph.tensor(name, (1,)) for name in "abc"], axis=0).set_output()
    plan, before = client.build(graph), len(server.logs())
    bound = {
        name: {"buffer": http.post("/v2/buffers", json={"bytes": 7, "ttl_seconds": 1}).json()["id"]} for name in "abc"
    }
    assert http.post(f"/v2/plans/{plan.id}/bindings", json=bound).status_code == 201
    eventually(lambda: all(buffer["bytes"] != 7 for buffer in http.get("/v2/buffers").json()))
    assert [line["bytes"] for line in server.logs()[before:] if line["event"] == "buffers expired"] == [21]


def test_use_through_a_binding_renews_a_buffer_past_the_bindings_end(client, http):
    plan = client.build(relu(4))
    plan.execute({"x": random(4)})
    buffer = http.post("/v2/buffers", json={"bytes": 16, "ttl_seconds": 3}).json()["id"]
    binding = http.post(f"/v2/plans/{plan.id}/bindings", json={"x": {"buffer": buffer}}).json()["id"]
    time.sleep(2)
    infer(http, binding, []).raise_for_status()
    http.delete(f"/v2/plans/{binding}").raise_for_status()
    time.sleep(1.5)
    assert http.delete(f"/v2/buffers/{buffer}").status_code == 204


@pytest.mark.parametrize(("query", "word"), [("ofset=4", "ofset"), (f"offset={'9' * 4300}", "offset")], ids=range(2))
def test_a_misspelled_or_endless_range_writes_nothing(client, http, query, word):
    buffer = client.empty(nbytes=8)
    assert_error(http.put(f"/v2/buffers/{buffer.id}?{query}", content=b"abcd"), 400, "invalid_request", word)
    assert_error(http.get(f"/v2/buffers/{buffer.id}?{query}&bytes=4"), 400, "invalid_request", word)
    assert bytes(buffer.read()) == bytes(8)


def test_any_region_given_for_a_baked_scalar_is_ignored(client, http):
    graph = hipserve.Graph()
    graph.mul(graph.tensor("x", (1,)), graph.scalar(2.0, name="two")).set_output().set_name("y")
    result = client.empty(random(1))
    binding = client.build(graph).bind({"y": result})
    infer(http, binding.id, [as_json("x", np.ones(1)), in_buffer("two", "", [1])]).raise_for_status()
    assert result.numpy() == 2
