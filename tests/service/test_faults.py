"""Workers that die or hang, and services that are stopped or killed."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import hipserve
from tests.service.support import (
    DEVICE,
    Server,
    as_json,
    assert_error,
    binary_output,
    eventually,
    infer,
    parent,
    random,
    read_reply,
    relu,
    start_inference,
    stopped,
)

X = random(4)


def is_ready(server):
    return server.http.get("/v2/health/ready").status_code == 200


def test_a_killed_worker_fails_what_is_in_flight_and_comes_back_with_its_plans(tmp_path):
    with Server(tmp_path) as server:
        client, http = server.client, server.http
        plan, buffer, shared = client.build(relu(4)), client.upload(X), client.upload(X, kind="shared")
        binding, compiled = plan.bind({"x": buffer}), server.metric("hipserve_kernels_compiled_total")
        with server.paused():
            in_flight = [start_inference(server, plan.id, X) for _ in range(6)]
            eventually(lambda: server.in_flight() == 6)
            os.kill(server.device().pid, signal.SIGKILL)
        for reply in map(read_reply, in_flight):
            assert_error(reply, 503, "device_unavailable")
            assert reply.headers["retry-after"]
        assert not is_ready(server) and http.get("/v2/health/live").status_code == 200
        eventually(lambda: is_ready(server))
        assert infer(http, plan.id, [as_json("x", X)]).json()["outputs"][0]["data"] == np.maximum(X, 0).tolist()
        assert (server.device().restarts, server.metric("hipserve_kernels_compiled_total")) == (1, compiled)
        for use in (buffer.numpy, binding.execute, lambda: plan.execute({"x": shared})):
            with pytest.raises(hipserve.BufferLost):
                use()
        assert http.get("/v2/buffers").json() == []

        stop = threading.Event()

        def load(size):
            x, plan, count = random(size), client.build(relu(size)), 0
            while not stop.is_set():
                np.testing.assert_array_equal(plan.execute({"x": x})["y"], np.maximum(x, 0))
                count += 1
            return count

        def runs_again():
            before = server.metric("hipserve_run_seconds_count")
            eventually(lambda: server.metric("hipserve_run_seconds_count") > before + 20)

        with ThreadPoolExecutor(4) as threads:
            counts = threads.map(load, (4, 4, 1 << 19, 1 << 19))
            try:
                for restarts in (2, 3):
                    runs_again()
                    os.kill(server.device().pid, signal.SIGKILL)
                    eventually(lambda: server.device().restarts == restarts and is_ready(server))  # noqa: B023
                runs_again()
            finally:
                stop.set()
            assert all(counts)
        pauses = [line["pause"] for line in server.logs() if line["event"] == "device lost"]
        assert pauses[0] == 0 and pauses[2] > 0 and server.metric("hipserve_errors_total", code="internal") == 0


def test_a_fault_or_a_hang_restarts_only_its_device(tmp_path, hip_stub):
    control = Path(hip_stub["HIP_STUB_CONTROL"])
    with Server(tmp_path, "--run-timeout=2", devices=("hip:0", "cpu"), env=hip_stub) as server:
        plan, elsewhere = server.client.build(relu(4)), server.client.upload(X, device="cpu")
        on_cpu, other = server.client.build(relu(4), device="cpu"), server.device("cpu").pid
        for restarts, (order, reason) in enumerate([("fault", "hipErrorIllegalAddress"), ("hang", "--run-timeout")], 1):
            buffer = server.client.upload(X)
            binary_output(read_reply(start_inference(server, plan.id, X)))
            control.write_text(order)
            doomed = start_inference(server, plan.id, X)
            np.testing.assert_array_equal(on_cpu.execute({"x": elsewhere})["y"], np.maximum(X, 0))
            assert_error(read_reply(doomed), 503, "device_unavailable", reason)
            control.unlink()
            assert not server.device("hip:0").ready and is_ready(server)
            assert_error(server.http.get(f"/v2/models/{plan.id}/ready"), 503, "device_unavailable")
            eventually(lambda: server.device("hip:0").ready)
            assert server.metric("hipserve_device_restarts_total", device="hip:0") == restarts
            with pytest.raises(hipserve.BufferLost):
                buffer.numpy()
        binary_output(read_reply(start_inference(server, plan.id, X)))
        assert (server.device("cpu").pid, elsewhere.numpy().tolist()) == (other, X.tolist())


def test_no_child_and_no_shared_memory_outlives_a_killed_service(tmp_path):
    with Server(tmp_path) as server:
        assert DEVICE != "cpu" or server.memory() < 300e6
        made = server.http.post("/v2/buffers", json={"bytes": 8, "kind": "shared"}).json()
        assert os.readlink(made["path"]).startswith("/memfd:")
        children = server.children()
        assert len(children) >= 2
        with stopped(*children):  # as if busy: they cannot see their sockets close
            server.process.kill()
            eventually(lambda: not any(map(parent, children)) and not os.path.exists(made["path"]))


def test_sigterm_fails_readiness_finishes_what_is_in_flight_and_exits_zero(tmp_path):
    with Server(tmp_path, "--shutdown-timeout=3") as server:
        plan, children = server.client.build(relu(4)), server.children()
        with server.start_request("POST", "/v2/plans", b"{", length=9):  # never ends
            with server.paused():
                in_flight = start_inference(server, plan.id, X)
                eventually(server.in_flight)
                for pid in (*children, server.process.pid):  # as a service manager does
                    os.kill(pid, signal.SIGTERM)
                eventually(lambda: not is_ready(server))
                assert_error(read_reply(start_inference(server, plan.id, X)), 503, "overloaded", "shutting down")
            np.testing.assert_array_equal(binary_output(read_reply(in_flight)), np.maximum(X, 0))
            assert server.process.wait(30) == 0
        assert not any(map(parent, children)) and server.logs()
