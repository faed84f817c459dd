"""Buffers, bindings, overlaps and the order of operations."""

import os
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import hipserve
from tests.service.support import (
    CONVOLVED,
    DEVICE,
    IMAGE,
    ONES,
    as_json,
    assert_error,
    convolution,
    copy,
    eventually,
    in_buffer,
    infer,
    random,
    read_reply,
    relu,
    update,
)

both_kinds = pytest.mark.parametrize("kind", ["device", "shared"])


@both_kinds
def test_a_buffer_starts_as_zeros_and_takes_byte_ranges(http, device_name, kind):
    size, content = 200_001, np.random.default_rng(0).bytes(150_000)
    for _ in range(2):  # the second gets the memory of the first
        made = http.post("/v2/buffers", json={"bytes": size, "kind": kind, "device": device_name})
        assert (
            made.status_code == 201
            and made.json().items() >= {"bytes": size, "device": device_name, "kind": kind}.items()
        )
        path = f"/v2/buffers/{made.json()['id']}"
        assert made.json() in http.get("/v2/buffers").json()
        assert http.get(path).content == bytes(size)
        assert http.put(f"{path}?offset=7", content=content).status_code == 204
        assert http.put(f"{path}?bytes=3", content=iter([b"a", b"bc"])).status_code == 204
        assert http.get(path).content == b"abc" + bytes(4) + content + bytes(size - 150_007)
        assert http.get(f"{path}?offset=100&bytes=70000").content == content[93:70093]
        assert http.delete(path).status_code == 204
        assert_error(http.get(path), 404, "unknown_buffer")


def test_a_range_past_the_end_writes_nothing(client, http):
    buffer = client.empty(nbytes=100)
    path = f"/v2/buffers/{buffer.id}"
    assert_error(http.put(f"{path}?offset=90", content=b"x" * 11), 400, "invalid_request", "101", "100")
    assert_error(http.put(path, content=iter([b"x"])), 400, "invalid_request", "`bytes`")
    assert_error(http.put(f"{path}?bytes=2", content=b"x"), 400, "invalid_request")
    assert_error(http.get(f"{path}?offset=101"), 400, "invalid_request")
    assert_error(http.get(f"{path}?bytes={2**70}"), 400, "invalid_request")
    assert not buffer.numpy().any()


@pytest.mark.parametrize(
    "body",
    ['{"bytes": 0}', '{"bytes": true}', '{"bytes": 1.5}', '{"bytes": 8, "kind": "host"}', '{"size": 8}', "[", ""],
)
def test_a_wrong_buffer_request_is_refused(http, body):
    assert_error(http.post("/v2/buffers", content=body), 400, "invalid_request")


@both_kinds
def test_inputs_and_outputs_stay_in_buffers(client, device_name, kind):
    plan, options = client.build(convolution(), device=device_name), {"kind": kind, "device": device_name}
    weights, result = client.upload(ONES, **options), client.empty(plan.tensor("y"), **options)
    assert plan.execute({"x": IMAGE, "w": weights}, out={"y": result})["y"] is result
    assert result.numpy().ravel().tolist() == CONVOLVED
    layer = plan.bind({"w": weights})
    assert [port.name for port in layer.inputs] == ["x"]
    for factor in (1, 2, 3):
        weights.write(ONES * factor)
        assert layer.execute({"x": IMAGE})["y"].ravel().tolist() == [factor * value for value in CONVOLVED]
    with pytest.raises(hipserve.InvalidRequest, match="already bound"):
        layer.execute({"x": IMAGE, "w": ONES})
    weights.free()
    with pytest.raises(hipserve.UnknownPlan, match="ends with any of its buffers"):
        layer.execute({"x": IMAGE})
    with pytest.raises(hipserve.UnknownBuffer):
        plan.execute({"x": IMAGE, "w": weights}, out={"y": result})


@both_kinds
def test_an_output_leaves_the_gaps_between_its_elements_alone(client, device_name, kind):
    plan, x = client.build(copy((2, 3), y_strides=(1, 4)), device=device_name), random(2, 3)
    memory = client.upload(np.full((3, 4), 7, np.float32), kind=kind, device=device_name)
    plan.execute({"x": x}, out={"y": memory.view(plan.tensor("y"))})
    np.testing.assert_array_equal(memory.numpy(), np.hstack([x.T, np.full((3, 2), 7)]))


def test_types_under_eight_bits_are_packed_in_buffers(client, device_name):
    graph, x = hipserve.Graph(), np.array([0.5, -6, 1.5, 0, 4], ml_dtypes.float4_e2m1fn)
    graph.identity(graph.tensor("x", (5,), data_type="fp4_e2m1")).set_output().set_name("y")
    plan, buffer = client.build(graph, device=device_name), client.upload(x, device=device_name)
    assert bytes(buffer.read()) == bytes([0xF1, 0x03, 0x06])
    assert buffer.numpy().tolist() == x.tolist()
    assert plan.execute({"x": buffer})["y"].tolist() == plan.execute({"x": x})["y"].tolist() == [0.5, -6, 1.5, 0, 4]


@pytest.mark.parametrize("clients", [1, 4])
def test_a_hundred_updates_in_place_are_all_applied(server, client, device_name, clients):
    start, step = random(257), random(257, seed=1)
    plan, weights = client.build(update(257), device=device_name), client.upload(start, device=device_name)
    assert device_name == "cpu" or "w" in plan.outputs[0].in_place
    request = {
        "inputs": [in_buffer("w", weights.id, [257]), as_json("step", step)],
        "outputs": [in_buffer("new", weights.id)],
    }

    def send(count):
        with server.http_as(None) as http:
            return {infer(http, plan.id, **request).status_code for _ in range(count)}

    with ThreadPoolExecutor(clients) as threads:
        assert list(threads.map(send, [100 // clients] * clients)) == [{200}] * clients
    for _ in range(100):
        start = start + step
    np.testing.assert_array_equal(weights.numpy(), start)


@both_kinds
def test_a_transpose_over_its_own_buffer_is_right(client, device_name, kind):
    graph, x = hipserve.Graph(), random(96, 96)
    graph.view(graph.tensor("x", (96, 96)), (96, 96), (1, 96)).set_output().set_name("y").set_stride((96, 1))
    buffer = client.upload(x, kind=kind, device=device_name)
    binding = client.build(graph, device=device_name).bind({"x": buffer, "y": buffer})
    for expected in (x.T, x, x.T):
        binding.execute()
        np.testing.assert_array_equal(buffer.numpy(), expected)


@pytest.mark.parametrize("shift", [16, -16, 0])
def test_an_output_may_overlap_two_inputs_at_any_offset(client, device_name, shift):
    memory, part = random(5008), np.empty(5000, np.float32)
    buffer = client.upload(memory, device=device_name)
    inputs = {"w": buffer.view(part, 16), "step": buffer.view(part, 0)}
    result = client.build(update(5000), device=device_name).execute(inputs, out={"new": buffer.view(part, 16 + shift)})
    np.testing.assert_array_equal(result["new"].numpy(), memory[4:5004] + memory[:5000])


def test_a_wrong_placement_is_named_and_writes_nothing(client, http):
    graph = hipserve.Graph()
    x = graph.tensor("x", (8,))
    graph.neg(x).set_output().set_name("a")
    graph.abs(x).set_output().set_name("b")
    plan, buffer, inputs = client.build(graph), client.empty(nbytes=64), [as_json("x", random(8))]
    for offsets, words in [
        ((0, 16), ["overlap", '"a"', '"b"']),
        ((0, 48), ["80", "64"]),
        ((4, 32), ['"a"', "alignment 16"]),
    ]:
        outputs = [in_buffer(name, buffer.id, offset=offset) for name, offset in zip("ab", offsets, strict=True)]
        assert_error(infer(http, plan.id, inputs, outputs=outputs), 400, "invalid_request", *words)
        bound = {name: {"buffer": buffer.id, "offset": offset} for name, offset in zip("ab", offsets, strict=True)}
        assert_error(http.post(f"/v2/plans/{plan.id}/bindings", json=bound), 400, "invalid_request", *words)
    short = {"name": "a", "parameters": {"shared_memory_region": buffer.id, "shared_memory_byte_size": 31}}
    assert_error(infer(http, plan.id, inputs, outputs=[short]), 400, "invalid_request", "31", "32")
    assert not buffer.numpy().any()


def test_a_tensor_that_declares_less_alignment_may_have_less(client, device_name):
    graph, memory = hipserve.Graph(), random(65)
    x = graph.tensor("x", (64,), alignment=4)
    graph.neg(x).set_output().set_name("y")
    view = client.upload(memory, device=device_name).view(x, 4)
    np.testing.assert_array_equal(client.build(graph, device=device_name).execute({x: view})["y"], -memory[1:])


def test_operations_wait_for_an_earlier_upload_to_their_buffer_only(server, client):
    buffer, other = client.empty(nbytes=200_000), client.empty(nbytes=8)
    path = f"/v2/buffers/{buffer.id}"
    upload = server.start_request("PUT", path, b"1" * 100_000, length=200_000)
    assert not other.numpy().any()
    read = server.start_request("GET", path)
    assert not other.numpy().any()
    free = server.start_request("DELETE", path)
    eventually(lambda: buffer.id not in server.http.get("/v2/buffers").text)
    upload.sendall(b"2" * 100_000)
    assert read_reply(upload).status_code == 204
    assert read_reply(read).content == b"1" * 100_000 + b"2" * 100_000
    assert read_reply(free).status_code == 204


def test_an_upload_that_is_cut_off_is_reported_and_harms_no_other_buffer(server, client):
    before, buffer, after = (client.upload(np.full(200_000, 7, np.uint8)) for _ in range(3))
    server.start_request("PUT", f"/v2/buffers/{buffer.id}", bytes(100_000), length=200_000).close()
    eventually(lambda: any("closed after" in line.get("error", "") for line in server.logs()))
    assert (before.numpy() == 7).all() and (after.numpy() == 7).all() and (buffer.numpy()[100_000:] == 7).all()


def test_a_shared_buffer_is_private_mapped_and_cannot_be_truncated(client, http):
    buffer = client.empty(random(4), kind="shared")
    view, path = (
        buffer.numpy(),
        next(each["path"] for each in http.get("/v2/buffers").json() if each["id"] == buffer.id),
    )
    assert stat.S_IMODE(os.stat(path).st_mode) == 0o600 and os.stat(path).st_blocks > 0
    with pytest.raises(PermissionError):
        open(path, "wb")  # noqa: SIM115
    client.build(relu(4)).execute({"x": np.float32([1, -2, 3, -4])}, out={"y": buffer})
    assert view.tolist() == [1, 0, 3, 0]
    view[1] = 2
    assert http.get(f"/v2/buffers/{buffer.id}").content == np.float32([1, 2, 3, 0]).tobytes()


def test_a_buffer_expires_unless_it_is_used_or_its_client_lives(client, http):
    plan = client.build(relu(4))
    plan.execute({"x": random(4)})  # it is loaded before the time to live starts
    idle, used = (http.post("/v2/buffers", json={"bytes": 16, "ttl_seconds": 1.5}).json()["id"] for _ in range(2))
    kept = client.empty(nbytes=16, ttl_seconds=1.5)
    binding = http.post(f"/v2/plans/{plan.id}/bindings", json={"x": {"buffer": used}}).json()["id"]
    eventually(lambda: infer(http, binding, []).raise_for_status() and idle not in http.get("/v2/buffers").text)
    time.sleep(0.5)
    assert_error(http.get(f"/v2/buffers/{idle}"), 404, "unknown_buffer")
    assert http.get(f"/v2/buffers/{used}").content == bytes(kept.read())
    assert http.delete(f"/v2/plans/{binding}").status_code == 204
    assert_error(infer(http, binding, []), 404, "unknown_plan")


def test_a_resent_step_is_answered_and_not_applied_twice(client):
    graph = update(4)
    graph.neg(graph.tensors[0]).set_output().set_name("before")
    plan, weights, step = client.build(graph), client.empty(random(4)), {"step": np.ones(4, np.float32)}
    binding = plan.bind({"w": weights, "new": weights})
    with ThreadPoolExecutor(4) as threads:
        for number in range(3):
            replies = threads.map(lambda number: binding.execute(step, sequence=number)["before"][0], [number] * 4)
            assert list(replies) == [-number] * 4
    with pytest.raises(hipserve.InvalidRequest, match="older than 2"):
        binding.execute(step, sequence=1)
    with pytest.raises(hipserve.InvalidRequest, match="only a binding"):
        plan.execute(step | {"w": weights}, sequence=5)
    assert weights.numpy().tolist() == [3] * 4


def test_a_binding_of_a_thousand_tensors_takes_a_request_of_one(server, client):
    graph, memory = hipserve.Graph(), random(999, 4)
    parts = [graph.tensor(f"t{index}", (4,)) for index in range(999)]
    graph.concat([graph.tensor("x", (4,)), *parts]).set_output().set_name("y")
    buffer = client.upload(memory)
    binding = client.build(graph).bind({part: buffer.view(part, 16 * index) for index, part in enumerate(parts)})
    assert server.http.get(f"/v2/models/{binding.id}").json()["inputs"][0]["name"] == "x"
    for seed in range(3):
        np.testing.assert_array_equal(binding.execute({"x": (x := random(4, seed=seed))})["y"], np.append(x, memory))


def test_a_request_runs_on_the_device_of_its_buffers(client, http, device_name):
    plan, x = client.build(update(4)), client.upload(random(4), device=device_name)
    np.testing.assert_array_equal(plan.execute({"w": x, "step": x})["new"], 2 * random(4))
    if device_name != DEVICE:
        with pytest.raises(hipserve.InvalidRequest, match=device_name):
            plan.execute({"w": x, "step": client.upload(random(4))})
