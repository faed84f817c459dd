"""Two replicas on one cache folder, behind a real nginx with the configuration that we ship."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

import hipserve
from hipserve.errors import InvalidRequest
from tests.deploy.support import DOCKER, free_port, is_listening, running, tool
from tests.service.support import Server, binary_output, eventually, random, read_reply, relu, start_inference

MAIN = """
daemon off;
master_process off;
user root;  # only root heeds this, and its default may not exist
pid {folder}/nginx.pid;
events {{}}
http {{
    access_log off;
    {temporary_paths}
    {ours}
}}
"""
TOKEN = "secret"


@pytest.fixture
def cluster(tmp_path):
    """The URL of nginx, and the replicas."""
    nginx, port, ours = tool("nginx"), free_port(), (DOCKER / "nginx.conf").read_text()
    with ExitStack() as stack:
        replicas = [stack.enter_context(Server(tmp_path, f"--token=job:{TOKEN}", token=TOKEN)) for _ in range(2)]
        for shipped, actual in enumerate([port, *(replica.port for replica in replicas)], 8000):
            ours = ours.replace(f"127.0.0.1:{shipped}", f"127.0.0.1:{actual}")
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        paths = " ".join(f"{kind}_temp_path {tmp_path / kind};" for kind in kinds)
        (tmp_path / "nginx.conf").write_text(MAIN.format(folder=tmp_path, temporary_paths=paths, ours=ours))
        stack.enter_context(running(nginx, "-e", tmp_path / "nginx.log", "-c", tmp_path / "nginx.conf"))
        eventually(lambda: is_listening(port))
        yield f"http://127.0.0.1:{port}", replicas


def runs(replica):
    return replica.metric("hipserve_run_seconds_count")


def test_plans_cross_replicas_and_buffers_stay_in_one(cluster):
    url, (first, second) = cluster
    x = random(3 << 19)  # more than nginx holds in memory
    with hipserve.Client(f"{url}/replicas/0", TOKEN) as pinned, hipserve.Client(url, TOKEN) as balanced:
        plan = pinned.build(relu(x.size))
        assert plan.cache == "miss"
        # By its id alone: this replica has never been sent the graph.
        y = binary_output(read_reply(start_inference(second, plan.id, x, TOKEN)))
        assert np.array_equal(y, np.maximum(x, 0)) and second.metric("hipserve_kernels_compiled_total") == 0
        assert np.array_equal(balanced.build(relu(x.size)).execute({"x": x})["y"], y)

        buffer = pinned.upload(x)
        assert np.array_equal(plan.execute({"x": buffer})["y"], y)
        assert (first.metric("hipserve_buffers"), second.metric("hipserve_buffers")) == (1, 0)
        with pytest.raises(InvalidRequest, match="add /replicas/0"):
            balanced.upload(x)


def test_stopping_a_replica_under_load_fails_no_call(cluster):
    url, (leaving, staying) = cluster
    enough = threading.Event()

    def load(plan, seed):
        x = random(1000, seed=seed)
        while not enough.wait(0.002):
            assert np.array_equal(plan.execute({"x": x})["y"], np.maximum(x, 0))

    def wait_for_runs(replica):
        before = runs(replica)
        eventually(lambda: runs(replica) > before + 30 or any(caller.done() for caller in callers))

    # With no retries in the client, this holds for other clients too.
    with hipserve.Client(url, TOKEN, retry_seconds=0) as client, ThreadPoolExecutor(4) as pool:
        plan = client.build(relu(1000))
        callers = [pool.submit(load, plan, seed) for seed in range(4)]
        try:
            wait_for_runs(leaving)
            # A request that is half sent keeps it draining, so that the load meets its 503 before its closed port.
            graph, authorization = relu(1000).serialize(), f"authorization: Bearer {TOKEN}\r\n"
            held = leaving.start_request("POST", "/v2/plans", graph[:8], len(graph), authorization)
            wait_for_runs(leaving)
            leaving.process.terminate()
            eventually(lambda: leaving.metric("hipserve_errors_total", code="overloaded") > 10)
            held.sendall(graph[8:])
            assert read_reply(held).status_code == 200 and leaving.process.wait(30) == 0
            wait_for_runs(staying)
        finally:
            enough.set()
        for caller in callers:
            caller.result()
