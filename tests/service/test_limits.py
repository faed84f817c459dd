"""Input past a limit, clients that stall, queues that fill, and compilers that fail."""

import os
import select
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import hipserve
from tests.service.support import (
    Server,
    as_json,
    assert_error,
    binary_output,
    eventually,
    infer,
    random,
    read_reply,
    relu,
    start_inference,
    update,
)

MIB = 1 << 20
LIMITS = {
    "max-request-bytes": "24MiB",
    "max-graph-bytes": "256KiB",
    "max-json-bytes": "256KiB",
    "max-metadata-bytes": "128KiB",
    "max-held-bytes": "300KiB",
    "max-nodes": 20,
    "max-binding-tensors": 2,
    "max-bindings": 2,
    "max-buffers": 6,
    "max-queue": 8,
    "max-builds": 2,
    "max-connections": 40,
    "device-memory-bytes": "64MiB",
    "shared-memory-bytes": "1MiB",
    "plan-cache-bytes": "1",
    "client-timeout": 1,
    "compile-timeout": 8,
    "compile-memory-bytes": "3GiB",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    (plugin := folder / "saboteur-1.dist-info").mkdir()
    (plugin / "METADATA").write_text("Name: saboteur\nVersion: 1\n")
    (plugin / "entry_points.txt").write_text(
        "[hipserve.engines]\nsaboteur = saboteur:Saboteur\nbroken = absent:Engine\n"
    )
    shutil.copy(Path(__file__).with_name("saboteur.py"), folder)
    path = os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])])
    with Server(folder, *(f"--{name}={value}" for name, value in LIMITS.items()), env={"PYTHONPATH": path}) as server:
        yield server


@pytest.fixture
def client(server):
    with hipserve.Client(server.url, "") as client:
        yield client
        assert client.build(relu(4)).execute({"x": np.float32([-1, 1, 2, 3])})["y"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "path, length, setting",
    [
        ("/v2/execute", 1 << 40, "--max-request-bytes"),
        ("/v2/plans", MIB, "--max-graph-bytes"),
        ("/v2/models/a/infer", MIB, "--max-json-bytes"),
    ],
)
def test_a_long_body_is_refused_before_it_is_sent(server, path, length, setting):
    assert_error(read_reply(server.start_request("POST", path, length=length)), 413, "too_large", setting)


def test_a_long_chunked_body_is_refused_in_bounded_memory(server, client, http):
    before = server.memory()
    assert_error(http.post("/v2/plans", content=(bytes(MIB) for _ in range(64))), 413, "too_large", "--max-graph-bytes")
    path = f"/v2/buffers/{(buffer := client.empty(nbytes=25 * MIB)).id}?bytes={buffer.nbytes}"
    assert_error(http.put(path, content=(bytes(MIB) for _ in range(25))), 413, "too_large", "--max-request-bytes")
    assert server.memory() - before < 60 * MIB


@pytest.mark.parametrize("end", [b"\r\n\r\n", b""], ids=["whole", "endless"])
def test_long_headers_are_refused(server, end):
    (connection := server.connect()).sendall(b"GET /v2 HTTP/1.1\r\nx: " + b"x" * 70_000 + end)
    assert_error(read_reply(connection), 413, "too_large", "--max-header-bytes")


def test_a_graph_past_a_limit_is_refused(client, http):
    graph = hipserve.Graph()
    y = graph.tensor("x", (4,))
    for _ in range(21):
        y = graph.neg(y)
    y.set_output()
    assert_error(http.post("/v2/plans", content=graph.serialize()), 413, "too_large", "--max-nodes")
    assert_error(http.post("/v2/plans", content=relu(*[1] * 9).serialize()), 413, "too_large", "--max-rank")
    assert_error(http.post("/v2/plans", content="[" * 100_000), 413, "too_large", "nests")
    overflowing = relu(7777, 7777).to_json().replace("7777", str(2**40))
    assert http.post("/v2/plans", content=overflowing).json()["code"] in ("too_large", "invalid_graph")
    assert_error(
        http.post("/v2/plans", content=relu(2**19, 2**19).serialize()), 413, "too_large", "--device-memory-bytes"
    )


@pytest.mark.parametrize("depth", [2000, 100_000], ids=["short", "long"])
def test_deep_json_is_refused(client, http, depth):
    for text in ("[" * depth, '{"inputs": [{"data": ' + "[" * depth, '{"unknown": ' + "[" * depth):
        assert_error(http.post("/v2/models/a/infer", content=text), 400, "invalid_request")
    assert_error(http.post("/v2/buffers", content="[" * depth), 400, "invalid_request")


def test_json_may_be_long_only_for_its_data(client, http):
    plan, x = client.build(relu(40_000)), as_json("x", np.ones(40_000))
    assert infer(http, plan.id, [x]).status_code == 200
    for reply in (
        infer(http, plan.id, [{"name": "x"}] * 10_000),
        infer(http, plan.id, [x | {"name": "x" * 140_000, "data": []}]),
        http.post(f"/v2/plans/{plan.id}/bindings", json={"x" * 140_000: {"buffer": "a"}}),
    ):
        assert_error(reply, 413, "too_large", "--max-metadata-bytes")


def test_a_large_json_reply_is_refused(client, http):
    plan, x = client.build(relu(MIB)), client.empty(random(MIB))
    inputs = [{"name": "x", "datatype": "FP32", "shape": [MIB], "parameters": {"shared_memory_region": x.id}}]
    assert_error(infer(http, plan.id, inputs), 413, "too_large", "binary_data_output")


def test_buffers_and_bindings_are_bounded(client):
    for nbytes, kind, setting in [(1 << 70, "device", "--quota-bytes"), (MIB + 1, "shared", "--shared-memory-bytes")]:
        with pytest.raises(hipserve.OutOfMemory, match=setting):
            client.empty(nbytes=nbytes, kind=kind)
    plan, buffers = client.build(update(4)), [client.empty(nbytes=16) for _ in range(6)]
    with pytest.raises(hipserve.TooLarge, match="--max-buffers"):
        client.empty(nbytes=16)
    with pytest.raises(hipserve.TooLarge, match="--max-binding-tensors"):
        plan.bind(dict(zip(("w", "step", "new"), buffers, strict=False)))
    bindings = [plan.bind({"w": buffers[0]}) for _ in range(2)]
    with pytest.raises(hipserve.TooLarge, match="--max-bindings"):
        plan.bind({"w": buffers[0]})
    client.build(relu(4)).execute({"x": random(4)})  # takes the place of the bindings' plan in every cache
    assert bindings[0].execute({"step": random(4)})["new"].tolist() == random(4).tolist()


def test_pressure_takes_idle_memory_and_plans_but_no_buffer(server, client):
    plan, x = client.build(relu(5 * MIB)), random(5 * MIB)
    plan.execute({"x": x})  # leaves 40 MiB idle
    kept = client.upload(x)
    filler = client.empty(nbytes=36 * MIB)
    with pytest.raises(hipserve.OutOfMemory):
        plan.execute({"x": x}, out={"y": kept})
    eventually(lambda: server.device().plans_loaded == 0)
    np.testing.assert_array_equal(kept.numpy(), x)
    filler.free()
    plan.execute({"x": x}, out={"y": kept})
    np.testing.assert_array_equal(kept.numpy(), np.maximum(x, 0))


def test_evicted_plans_come_back_from_disk(server, client, http):
    plans = [client.build(relu(size)) for size in (2, 3, 5)]
    assert [plan["id"] for plan in http.get("/v2/plans").json()] == [plans[-1].id]
    compiled = server.metric("hipserve_kernels_compiled_total")
    for plan, size in zip(plans, (2, 3, 5), strict=True):
        assert infer(http, plan.id, [as_json("x", np.ones(size))]).json()["outputs"][0]["data"] == [1] * size
    assert server.metric("hipserve_kernels_compiled_total") == compiled
    eventually(lambda: server.device().plans_loaded == 1)


def test_stalled_clients_are_dropped_and_hold_up_nobody(server, client):
    written, read = client.empty(nbytes=MIB), client.empty(nbytes=40 * MIB)
    silent, half_head = server.connect(), server.connect()
    half_head.sendall(b"GET /v2 HTTP/1.1\r\nho")
    half_body = server.start_request("PUT", f"/v2/buffers/{written.id}", b"1", length=MIB)
    not_reading = server.start_request("GET", f"/v2/buffers/{read.id}")
    not_reading.recv(1, socket.MSG_PEEK)
    read.free()  # waits for the reader
    written.write(b"2")
    for connection in (silent, half_head, half_body):
        with connection:
            assert connection.recv(1) == b""
    with not_reading:
        assert len(not_reading.makefile("rb").read()) < 40 * MIB


def test_a_full_queue_refuses_at_once_and_loses_nothing(server, client):
    plan, inputs = client.build(relu(4)), [random(4, seed=seed) for seed in range(8)]
    with ThreadPoolExecutor(1) as thread:
        with server.paused():
            waiting = [start_inference(server, plan.id, x) for x in inputs[:7]]
            eventually(lambda: server.in_flight() == 7)
            assert_error(
                read_reply(start_inference(server, plan.id, inputs[0], timeout=1000)), 503, "overloaded", "timeout"
            )
            waiting.append(start_inference(server, plan.id, inputs[7]))
            eventually(lambda: server.in_flight() == 8)
            refused = read_reply(start_inference(server, plan.id, inputs[0]))
            assert_error(refused, 503, "overloaded", "--max-queue")
            assert refused.headers["retry-after"] == "1" and server.http.get("/v2/health/ready").status_code == 200
            refusals = server.metric("hipserve_errors_total", code="overloaded")
            retried = thread.submit(plan.execute, {"x": inputs[0]})
            eventually(lambda: server.metric("hipserve_errors_total", code="overloaded") >= refusals + 2)
        for connection, x in zip(waiting, inputs, strict=True):
            np.testing.assert_array_equal(binary_output(read_reply(connection)), np.maximum(x, 0))
        np.testing.assert_array_equal(retried.result()["y"], np.maximum(inputs[0], 0))


def test_connections_and_bodies_in_memory_are_bounded(server):
    connections = [server.connect() for _ in range(41)]
    assert_error(read_reply(connections.pop()), 503, "overloaded", "--max-connections")
    for connection in connections:
        connection.close()
    eventually(lambda: server.http.get("/v2").status_code == 200)
    first, second = (server.start_request("POST", "/v2/plans", bytes(200_000), length=200_001) for _ in range(2))
    with first, second:
        assert_error(
            read_reply(select.select([first, second], [], [], 30)[0][0]), 503, "overloaded", "--max-held-bytes"
        )


def test_a_plugin_that_does_not_load_is_logged(server):
    assert [line["plugin"] for line in server.logs() if "plugin" in line] == ["broken"]


def test_a_compiler_that_crashes_or_overruns_costs_only_its_request(client, http):
    def post(act):
        return http.post(f"/v2/plans?knob.test.act={act}", content=relu(9).serialize())

    with ThreadPoolExecutor(2) as threads:
        endless = threads.submit(post, 2)
        assert_error(crashed := post(1), 500, "internal", "crashed")
        assert crashed.headers["x-request-id"] in crashed.json()["error"]
        assert_error(post(3), 413, "too_large", "--compile-memory-bytes")
        assert post(0).status_code == 201
        assert_error(endless.result(), 413, "too_large", "--compile-timeout")


def test_a_compile_goes_on_when_its_client_leaves(server, client, http):
    path, graph = "/v2/plans?knob.test.act=4", relu(10).serialize()
    built = server.metric("hipserve_compile_seconds_count")
    server.start_request("POST", path, graph).close()
    eventually(lambda: server.metric("hipserve_compile_seconds_count") == built + 1)
    assert http.post(path, content=graph).json()["cache"] == "memory"
    with ThreadPoolExecutor(8) as threads:
        replies = list(threads.map(lambda size: http.post(path, content=relu(size).serialize()), range(20, 28)))
    assert {reply.status_code for reply in replies} == {201, 503}
    assert all("--max-builds" in reply.text for reply in replies if reply.status_code == 503)
