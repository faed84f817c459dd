"""Tokens, owners, quotas and TLS, and text from clients."""

import shutil
import ssl
import subprocess

import httpx
import numpy as np
import pytest

import hipserve
from tests.conftest import require
from tests.service.support import (
    Server,
    as_json,
    assert_error,
    binary_output,
    copy,
    eventually,
    in_buffer,
    infer,
    random,
    read_reply,
    relu,
    start_inference,
)

ALICE, BOB = "secret-of-alice", "secret-of-bob"
NASTY = "x\"\n'); import os # {0} %s \\ \x1b[2J ../"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    env = {"HIPSERVE_TOKEN": f"alice:{ALICE}, bob:{BOB}", "HIPSERVE_LOG_LEVEL": "DEBUG", "HIPSERVE_QUOTA_BYTES": "8MiB"}
    with Server(tmp_path_factory.mktemp("owners"), env=env, token=ALICE) as server:
        yield server
        seen = server.log_file.read_text() + server.http.get("/metrics").text
        assert "secret-of" not in seen and '"owner": "alice"' in seen


@pytest.fixture
def alice(shared):
    with hipserve.Client(shared.url, ALICE) as client:
        yield client


@pytest.fixture
def bob(shared, monkeypatch):
    monkeypatch.setenv("HIPSERVE_TOKEN", f"bob:{BOB}\n")
    with hipserve.Client(shared.url) as client:
        yield client


def test_only_probes_and_metrics_need_no_token(shared):
    for token in (None, "secret-of-nobody", ALICE[:-1], f"alice:{ALICE}"):
        with shared.http_as(token) as http:
            assert {http.get(path).status_code for path in ("/v2/health/live", "/v2/health/ready", "/metrics")} == {200}
            for reply in (http.get("/v2/devices"), http.get("/openapi.json"), infer(http, "a", [])):
                assert_error(reply, 401, "unauthorized")
                assert reply.headers["www-authenticate"] == "Bearer"


def test_loopback_refuses_a_foreign_host_or_origin(http):
    for host in ("localhost:1", "LOCALHOST", "127.0.0.1", "[::1]:8000"):
        assert http.get("/v2", headers={"host": host, "origin": f"http://{host}"}).status_code == 200
    for host in (
        "other.invalid",
        "localhost.other.invalid:8000",
        "127.0.0.1.other.invalid",
        "localhost:1@other.invalid",
    ):
        assert_error(http.get("/v2", headers={"host": host}), 403, "forbidden", "Host")
        assert_error(http.get("/v2", headers={"origin": f"http://{host}"}), 403, "forbidden", "Origin")
    assert_error(http.post("/v2/buffers", json={"bytes": 1}, headers={"origin": "null"}), 403, "forbidden")


def test_another_owners_buffer_or_binding_is_unknown(shared, alice):
    plan, buffer = alice.build(relu(4)), alice.upload(random(4))
    binding, path, inputs = plan.bind({"x": buffer}), f"/v2/buffers/{buffer.id}", [in_buffer("x", buffer.id, [4])]
    assert infer(shared.http, plan.id, inputs).status_code == 200
    with shared.http_as(BOB) as http:
        own = http.post("/v2/buffers", json={"bytes": 16}).json()
        assert http.get("/v2/buffers").json() == [own]
        for reply in (
            http.get(path),
            http.put(path, content=b"1"),
            http.delete(path),
            infer(http, plan.id, inputs),
            infer(http, plan.id, [in_buffer("x", own["id"], [4])], outputs=[in_buffer("y", buffer.id)]),
            http.post(f"/v2/plans/{plan.id}/bindings", json={"x": {"buffer": buffer.id}}),
        ):
            assert_error(reply, 404, "unknown_buffer")
        for reply in (
            infer(http, binding.id, []),
            http.get(f"/v2/models/{binding.id}"),
            http.delete(f"/v2/plans/{binding.id}"),
        ):
            assert_error(reply, 404, "unknown_plan")
        http.delete(f"/v2/buffers/{own['id']}")
        assert http.delete(f"/v2/plans/{plan.id}").status_code == 204
    np.testing.assert_array_equal(binding.execute()["y"], np.maximum(random(4), 0))


@pytest.mark.parametrize("kind", ["device", "shared"])
def test_another_owners_bytes_are_in_no_new_buffer_and_no_padding(alice, bob, kind):
    graph, secret, zeros = (
        copy((64, 3), y_strides=(4, 1)),
        np.full((64, 3), 7, np.float32),
        np.zeros((64, 3), np.float32),
    )
    for client, x in ((alice, secret), (bob, zeros)):
        plan = client.build(graph)
        with client.empty(plan.tensor("y"), kind=kind) as result:
            assert not any(result.read())
            plan.execute({"x": x}, out={"y": result})
            assert any(result.read()) == (client is alice)
            result.write(b"\7" * result.nbytes)


def test_each_owner_has_its_own_quota(alice, bob):
    held = alice.empty(nbytes=6 << 20), bob.empty(nbytes=8 << 20)
    with pytest.raises(hipserve.OutOfMemory, match="--quota-bytes"):
        alice.empty(nbytes=3 << 20, kind="shared")
    held[0].free()
    assert alice.empty(nbytes=8 << 20).nbytes == 8 << 20


def test_an_owner_does_not_wait_for_anothers_flood(shared, alice):
    plan, x = alice.build(relu(4)), random(4)
    with shared.paused():
        flood = [start_inference(shared, plan.id, x, ALICE) for _ in range(50)]
        eventually(lambda: shared.in_flight() == 50)
        lone = start_inference(shared, plan.id, x, BOB)
        eventually(lambda: shared.in_flight() == 51)
        assert shared.device().handles_in_use == 2  # one run of each
    for connection in (lone, *flood):
        np.testing.assert_array_equal(binary_output(read_reply(connection)), np.maximum(x, 0))


def test_a_name_stays_text(server, client, http, device_name):
    graph = hipserve.Graph(NASTY)
    graph.relu(graph.tensor(NASTY, (4,)), name=NASTY).set_output().set_name(NASTY[::-1])
    plan = client.build(graph, device=device_name)
    np.testing.assert_array_equal(plan.execute({NASTY: random(4)})[NASTY[::-1]], np.maximum(random(4), 0))
    assert infer(http, plan.id, [as_json(NASTY, random(4))], id=NASTY).json()["id"] == NASTY
    assert_error(refused := infer(http, plan.id, []), 400, "invalid_request", "import os")
    http.get("/import os")
    assert "\n" not in refused.json()["error"] and "import os" not in http.get("/metrics").text
    assert any(line.get("error") == refused.json()["error"] for line in server.logs())
    assert not any(b"import os" in path.read_bytes() for path in server.cache.glob("kernels/*/*"))


def test_tls(tmp_path):
    require(shutil.which("openssl"), "openssl")
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=test"
    subprocess.run(
        [*make.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True, capture_output=True
    )
    with Server(tmp_path, f"--ssl-certfile={tmp_path}/cert", f"--ssl-keyfile={tmp_path}/key") as server:
        trusting = httpx.Client(verify=ssl.create_default_context(cafile=tmp_path / "cert"), trust_env=False)
        with hipserve.Client(server.url, "", http=trusting) as client:
            x = random(1 << 20)
            np.testing.assert_array_equal(client.build(relu(1 << 20)).execute({"x": x})["y"], np.maximum(x, 0))
        assert server.url.startswith("https://")
