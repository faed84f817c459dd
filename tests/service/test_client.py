"""The Python client."""

import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

import hipserve
from tests.service.support import DEVICE, copy, environment, eventually, parent, random, relu, update


def test_importing_loads_no_server_and_no_compiler():
    code = "import sys, hipserve; assert 'numpy' not in sys.modules; from hipserve import *; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "hipserve.client" in loaded and not {"fastapi", "triton", "torch", "hipserve.planner"} & set(loaded)


def test_each_error_code_is_exported():
    assert all(getattr(hipserve, kind.__name__) is kind for kind in hipserve.HipserveError.by_code.values())


def test_keys_are_names_uids_or_tensors_and_graphs_are_objects_bytes_or_paths(client, tmp_path):
    graph, array = relu(3), random(3)
    (x, y), path = graph.tensors, tmp_path / "graph.json"
    path.write_text(graph.to_json())
    for source, key in (
        (graph, x),
        (graph.serialize(), x.uid),
        (path, "x"),
        (str(path), "uid:1"),
        (graph.to_json(), "x"),
    ):
        outputs = client.build(source).execute({key: array})
        assert list(outputs) == ["y"] and outputs[y] is outputs[y.uid] is outputs["y"]
        np.testing.assert_array_equal(outputs["y"], np.maximum(array, 0))
    assert outputs["y"].flags.writeable and outputs.timings["total"] >= outputs.timings["run"] > 0
    with pytest.raises(KeyError):
        outputs[x]


def test_a_value_of_the_wrong_kind_is_not_taken_for_another(client, tmp_path):
    plan = client.build(relu(3))
    for mistake, words in [
        (lambda: client.empty((2, 3)), "nbytes"),
        (lambda: client.empty(1024), "nbytes"),
        (lambda: client.build(5), "not int"),
        (lambda: plan.execute([random(3)]), "by name"),
        (lambda: hipserve.Graph().tensor((2, 3)), "dim"),
        (lambda: hipserve.Graph.deserialize(tmp_path), "bytes"),
    ]:
        with pytest.raises(TypeError, match=words):
            mistake()
    assert client.upload([1, 2]).numpy().tolist() == [1, 2]
    with pytest.raises(hipserve.InvalidRequest, match='"device" or "shared"'):
        client.empty(nbytes=8, kind="pinned")


def test_arrays_may_have_any_layout_and_come_from_pytorch(client):
    import torch

    plan, x = client.build(copy((3, 4))), random(4, 6)
    for array in (x.T[::2], x.T[::2].astype(">f4"), torch.from_numpy(x).requires_grad_().T[::2]):
        np.testing.assert_array_equal(plan.execute({"x": array})["y"], x.T[::2])
    half = torch.from_numpy(x).bfloat16().T[::2]
    result = client.build(copy((3, 4), "bfloat16")).execute({"x": half})["y"]
    np.testing.assert_array_equal(result.astype(np.float32), half.float())
    np.testing.assert_array_equal(
        client.build(copy(())).execute({"x": torch.tensor(2.0)})["y"], np.float32(2), strict=True
    )
    with pytest.raises(hipserve.InvalidRequest, match="FP64"):
        plan.execute({"x": np.zeros((3, 4))})


def test_a_buffer_is_laid_out_as_its_tensor_and_fits_no_other(client):
    graph, x = copy((2, 3), x_strides=(1, 2)), random(2, 3)
    plan, buffer = client.build(graph), client.upload(x, like=graph.tensors[0])
    assert bytes(buffer.read()) == x.T.tobytes()
    np.testing.assert_array_equal(buffer.numpy(), x)
    np.testing.assert_array_equal(plan.execute({"x": buffer})["y"], x)
    for wrong in (client.upload(x), client.upload(x.view(np.int32))):
        with pytest.raises(hipserve.InvalidRequest, match=r"strides \[1, 2\], but its buffer holds"):
            plan.bind({"x": wrong})
    with pytest.raises(hipserve.InvalidRequest, match="float64"):
        buffer.write(np.zeros((2, 3)))


def test_buffers_are_freed_when_dropped_and_when_their_client_closes(server):
    with hipserve.Client(server.url, "") as client:
        kept, dropped = client.empty(nbytes=8), client.empty(nbytes=8).id
        eventually(lambda: dropped not in server.http.get("/v2/buffers").text)
        assert kept.id in server.http.get("/v2/buffers").text
    assert kept.id not in server.http.get("/v2/buffers").text


def test_a_plan_that_is_gone_is_posted_again(client, http):
    plan = client.build(relu(3, name="gone"))
    http.delete(f"/v2/plans/{plan.id}").raise_for_status()
    np.testing.assert_array_equal(plan.execute({"x": random(3)})["y"], np.maximum(random(3), 0))


def test_a_unix_socket_serves_its_user(server):
    path, x = server.cache.parent / "socket", random(40_000)
    with hipserve.Client(f"unix://{path}", "") as client:
        np.testing.assert_array_equal(client.build(relu(x.size)).execute({"x": x})["y"], np.maximum(x, 0))
    assert path.stat().st_mode & 0o777 == 0o600


def test_threads_share_a_client(client):
    def run(seed):
        x = random(size := (5, 40_000)[seed % 2], seed=seed)
        return np.array_equal(plans[size].execute({"x": x})["y"], np.maximum(x, 0))

    plans = {size: client.build(relu(size)) for size in (5, 40_000)}
    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(run, range(200)))


def test_submitted_requests_are_in_flight_together_and_writes_keep_their_order(server, client):
    plan, weights, one = client.build(update(4)), client.empty(random(4)), np.ones(4, np.float32)
    with server.paused():
        pending = [plan.submit({"w": one * number, "step": one}) for number in range(3)]
        eventually(lambda: server.in_flight() >= 3)
    assert [future.result()["new"][0] for future in pending] == [1, 2, 3]
    reads = []
    for _ in range(20):
        plan.submit({"w": weights, "step": one}, out={"new": weights})
        reads.append(plan.submit({"w": weights, "step": 0 * one}))
    assert [future.result()["new"][0] for future in reads] == list(range(1, 21))


def test_a_cancelled_write_leaves_the_others_in_order(server, client):
    plan, weights, one = client.build(update(4)), client.empty(random(4)), np.ones(4, np.float32)
    with server.paused():
        writes = [plan.submit({"w": weights, "step": one}, out={"new": weights}) for _ in range(300)]
        assert writes[-1].cancel() and writes[100].cancel()
        read = plan.submit({"w": weights, "step": 0 * one})
    assert read.result()["new"][0] == 298


def test_a_broken_connection_resends_only_what_is_safe(server, client):
    """Through a relay that passes a request on, and may hang up in place of the reply."""
    hang_ups = []

    def relay(listener):
        while True:
            with listener.accept()[0] as near, server.connect() as far:
                if not (request := near.recv(1 << 16)):
                    return
                far.sendall(request.replace(b"\r\n", b"\r\nconnection: close\r\n", 1))
                reply = far.makefile("rb").read()
                hang_ups.pop() if hang_ups else near.sendall(reply)

    weights, step = client.empty(random(4)), {"step": np.ones(4, np.float32)}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=relay, args=(listener,))).start()
        try:
            plan = hipserve.Client(f"127.0.0.1:{listener.getsockname()[1]}", "").build(update(4))
            binding = plan.bind({"w": weights, "new": weights})
            hang_ups.append(True)
            assert plan.execute(step | {"w": weights})["new"][0] == 1
            hang_ups.append(True)
            with pytest.raises(httpx.TransportError):
                binding.execute(step)
            hang_ups.append(True)
            binding.execute(step, sequence=0)
        finally:
            socket.create_connection(listener.getsockname()).close()
            thread.join()
    assert weights.numpy().tolist() == [2] * 4 and not hang_ups


def test_a_local_service_ends_with_the_process_that_started_it(tmp_path):
    code = f"""
import os, hipserve, numpy
graph = hipserve.Graph()
y = graph.neg(graph.tensor("x", (1,))).set_output()
client = hipserve.local({DEVICE!r}, cache_dir={str(tmp_path / "cache")!r})
print(client.process.pid, client.build(graph).execute({{"x": 2}})[y][0], flush=True)
os._exit(0)
"""
    variables = environment(HIPSERVE_TOKEN="of-another-service", HIPSERVE_PORT="1")
    pid, result = subprocess.check_output([sys.executable, "-c", code], env=variables, text=True).split()
    assert result == "-2.0"
    eventually(lambda: parent(pid) is None)
