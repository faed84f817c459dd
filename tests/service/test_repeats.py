"""A request that repeats an earlier one on its connection takes a short cut, which must change nothing."""

import json
import os
import signal

import numpy as np
import pytest

import hipserve
from tests.service.support import Server, binary_request, eventually, random, relu, update


@pytest.fixture
def client(server):
    with hipserve.Client(server.url, "", retry_seconds=0) as client:
        yield client


def test_each_repeat_gets_its_own_tensors_and_is_counted(server, client):
    graph = update(5)
    graph.mul(graph.tensors[0], graph.scalar(2.0, name="two")).set_output().set_name("twice")
    plan, before = client.build(graph), server.metric("hipserve_requests_total", route="/v2/models/{id}/infer")
    for seed in range(6):
        w, step = random(5, seed=seed), random(5, seed=seed + 9)
        inputs = {"w": w, "two": np.float32(7), "step": step}
        outputs = plan.execute(inputs if seed < 3 else dict(reversed(inputs.items())), timed=True)  # of the same size
        assert (outputs["new"].tolist(), outputs["twice"].tolist()) == ((w + step).tolist(), (2 * w).tolist())
        assert set(outputs.timings) == {"queue", "run", "device", "total"}
    assert server.metric("hipserve_requests_total", route="/v2/models/{id}/infer") == before + 6


def test_a_repeat_sees_that_its_plan_binding_or_buffer_is_gone(http, client):
    plan, x = client.build(relu(4, name="repeated")), random(4)
    binding, buffer = plan.bind({"x": client.upload(x)}), client.upload(x)
    for request, path, error in [
        (binding.execute, f"/v2/plans/{binding.id}", hipserve.UnknownPlan),
        (lambda: plan.execute({"x": buffer}), f"/v2/buffers/{buffer.id}", hipserve.UnknownBuffer),
    ]:
        assert [request()["y"].tolist() for _ in range(3)] == [np.maximum(x, 0).tolist()] * 3
        http.delete(path).raise_for_status()
        with pytest.raises(error):
            request()
    for _ in range(3):
        plan.execute({"x": x})
    http.delete(f"/v2/plans/{plan.id}").raise_for_status()
    plan.execute({"x": x})
    assert plan.id in http.get("/v2/plans").text  # the client had to post it again


def test_a_repeat_waits_for_an_earlier_upload(server, client):
    plan, buffer = client.build(relu(4)), client.empty(random(4))
    for _ in range(3):
        plan.execute({"x": buffer})
    with server.start_request(
        "PUT", f"/v2/buffers/{buffer.id}", length=16, headers="expect: 100-continue\r\n"
    ) as upload:
        assert upload.recv(100).startswith(b"HTTP/1.1 100")
        pending = plan.submit({"x": buffer})
        with pytest.raises(TimeoutError):
            pending.result(0.2)
        upload.sendall(np.float32([1, 2, 3, 4]).tobytes())
        assert pending.result()["y"].tolist() == [1, 2, 3, 4]


def test_requests_behind_a_repeat_are_answered_in_order(server, client):
    def request(value):
        body, length = binary_request(np.full(4, value, np.float32))
        head = f"POST /v2/models/{plan.id}/infer HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n"
        return f"{head}inference-header-content-length: {length}\r\n\r\n".encode() + body

    def reply():
        lines = list(iter(replies.readline, b"\r\n"))
        headers = dict(line.decode().strip().split(": ") for line in lines[1:])
        ids.add(headers["x-request-id"])
        return np.frombuffer(replies.read(int(headers["content-length"]))[-16:], np.float32)[0]

    plan, ids = client.build(relu(4)), set()
    with server.connect() as connection, connection.makefile("rb") as replies:
        connection.sendall(request(1))
        assert reply() == 1
        with server.paused():
            connection.sendall(request(2))
            eventually(server.in_flight)
            connection.sendall(request(3))
            connection.sendall(request(4)[:-5])
        assert [reply(), reply()] == [2, 3]
        connection.sendall(request(4)[-5:] + request(5))
        assert [reply(), reply()] == [4, 5] and len(ids) == 5


def test_a_repeat_keeps_to_its_token_and_outlasts_timeouts_and_sigterm(tmp_path):
    with Server(tmp_path, "--token=a:first", "--token=b:other", "--client-timeout=0.3", token="first") as server:
        binding = server.client.build(relu(4)).bind({"y": server.client.empty(random(4))})
        body, length = binary_request(random(4))
        transport = hipserve.Client(server.url, "").session.transport

        def send(token):
            headers = {"authorization": f"Bearer {token}", "inference-header-content-length": str(length)}
            return transport.exchange("POST", f"/v2/models/{binding.id}/infer", [body], headers)

        assert [send(token).status for token in ("first", "first", "wrong", "other", "first")] == [
            200,
            200,
            401,
            404,
            200,
        ]
        for _ in range(2):
            binding.execute({"x": random(4)})
        with server.paused():
            pending = binding.submit({"x": random(4)})
            with pytest.raises(TimeoutError):
                pending.result(0.8)
            os.kill(server.process.pid, signal.SIGTERM)
            eventually(lambda: server.http.get("/v2/health/ready").status_code == 503)
            assert json.loads(bytes(send("first").body))["code"] == "overloaded"
        assert pending.result() == {} and server.process.wait(30) == 0
