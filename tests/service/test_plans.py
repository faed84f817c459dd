"""Plans, engines, the one-shot route and the error table."""

import gzip
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy

import hipserve
from hipserve import verify
from hipserve.engines.contract import ALLOW_TF32
from tests.service.support import (
    CONVOLVED,
    DEVICE,
    IMAGE,
    ONES,
    as_json,
    assert_error,
    convolution,
    infer,
    random,
    read_reply,
    relu,
)


def test_every_engine_that_takes_the_convolution_gets_it_right(client, device_name):
    answers = client.query(convolution(), device=device_name)
    assert all(ALLOW_TF32 in answer.knobs for answer in answers if answer.name == "TRITON_CONV")  # the declared one
    assert [answer.name for answer in answers] == [engine.name for engine in client.engines()]
    assert all(answer.applicable or answer.reason for answer in answers)
    takers = [answer for answer in answers if answer.applicable]
    assert ("NUMPY" if device_name == "cpu" else "TRITON_CONV") in [answer.name for answer in takers]
    for answer in takers:
        plan = client.build(convolution(), device=device_name, engine=answer.id)
        assert [step.engine for step in plan.steps] == [answer.name]
        assert plan.execute({"x": IMAGE, "w": ONES})["y"].ravel().tolist() == CONVOLVED


@pytest.mark.gpu
def test_hip_direct_shows_its_launch(client, gpu_name):
    plan = client.build(convolution(), device=gpu_name, engine="HIP_DIRECT")
    (kernel,) = plan.steps[0].kernels
    assert (kernel.grid, kernel.block, plan.workspace_bytes) == ((1, 1, 1), (256, 1, 1), 0)
    assert plan.execute({"x": IMAGE, "w": ONES})["y"].ravel().tolist() == CONVOLVED


@pytest.mark.parametrize("tuned", [False, True], ids=["default", "tuned"])
def test_convolution_bias_and_relu_are_one_kernel(client, gpu_name, tuned):
    graph = hipserve.Graph()
    x, w = graph.tensor("x", (1, 16, 6, 6), (576, 1, 96, 16)), graph.tensor("w", (8, 16, 3, 3), (144, 1, 48, 16))
    y = graph.conv_fprop(x, w, padding=1)
    graph.relu(graph.add(y, graph.tensor("bias", (1, 8, 1, 1)))).set_output()
    plan, inputs = (
        client.build(graph, device=gpu_name, knobs={"global.benchmarking": tuned}),
        verify.random_inputs(graph),
    )
    assert [step.ops for step in plan.steps] == [("conv_fprop", "add", "relu_fwd")]
    assert tuned or len(plan.steps[0].kernels) == 1
    assert not verify.compare(graph, verify.reference(graph, inputs), plan.execute(inputs))


def test_a_plan_is_built_described_listed_and_dropped(http):
    graph = relu(2, 3, name="life")
    built = http.post("/v2/plans", content=graph.serialize())
    plan = built.json()
    assert (built.status_code, plan["cache"], plan["device"]) == (201, "miss", DEVICE)
    assert (
        plan["inputs"][0].items()
        >= {"name": "x", "uid": 1, "datatype": "FP32", "shape": [2, 3], "strides": [3, 1]}.items()
    )
    assert plan["steps"][0]["nodes"] == [0] and "in_place" in plan["outputs"][0]
    for encoded in (graph.to_json(), b"\xef\xbb\xbf" + graph.to_json().encode(), graph.serialize(container=True)):
        again = http.post("/v2/plans?knob.global.benchmarking=0", content=encoded)
        assert (again.status_code, again.json()) == (200, plan | {"cache": "memory"})
    assert http.get(f"/v2/plans/{plan['id']}").json()["steps"] == plan["steps"]
    assert plan["id"] in [each["id"] for each in http.get("/v2/plans").json()]
    assert http.delete(f"/v2/plans/{plan['id']}").status_code == 204
    assert_error(http.get(f"/v2/plans/{plan['id']}"), 404, "unknown_plan")
    assert_error(infer(http, plan["id"], []), 404, "unknown_plan")


def test_a_plan_runs_on_a_device_that_it_was_not_posted_to(client, http, device_name):
    plan, x = client.build(relu(5, name="travels")), random(5)
    reply = infer(http, plan.id, [as_json("x", x)], parameters={"device": device_name})
    assert reply.json()["outputs"][0]["data"] == np.maximum(x, 0).tolist()
    assert (plan.id, device_name) in [(each["id"], each["device"]) for each in http.get("/v2/plans").json()]


def test_sixteen_racing_requests_compile_once(server):
    graph, before = relu(7, 11, 13, name="race"), server.metric("hipserve_compile_seconds_count")
    bodies = [graph.serialize(), graph.to_json()] * 8
    with ThreadPoolExecutor(16) as threads:
        replies = list(threads.map(lambda body: server.http.post("/v2/plans", content=body), bodies))
    assert sorted(reply.status_code for reply in replies) == [200] * 15 + [201]
    assert server.metric("hipserve_compile_seconds_count") == before + 1


def test_graphs_that_differ_in_one_field_get_plans_of_their_own(client):
    def scaled(factor, strides=None):
        graph = hipserve.Graph()
        graph.mul(graph.tensor("x", (2, 3), strides), factor).set_output().set_name("y")
        return client.build(graph)

    plans, x = [scaled(2.0), scaled(3.0), scaled(3.0, (1, 2))], random(2, 3)
    assert len({plan.id for plan in plans}) == 3
    for plan, factor in zip(plans, (2, 3, 3), strict=True):
        np.testing.assert_array_equal(plan.execute({"x": x})["y"], x * factor)


@pytest.mark.parametrize("order", [("graph", "inputs"), ("inputs", "graph")], ids=["graph-first", "inputs-first"])
@pytest.mark.parametrize("size", [3, 100_003], ids=["staged", "streamed"])
def test_execute_takes_and_gives_safetensors(http, order, size):
    graph, a, b = hipserve.Graph(), random(size), random(size, seed=1)
    first, second = graph.tensor("a", (size,)), graph.tensor("b", (size,))
    graph.cmp_gt(first, second).set_output().set_name("greater")
    graph.sub(first, second).set_output().set_name("difference")
    parts = {"graph": graph.serialize(), "inputs": safetensors.numpy.save({"b": b, "a": a}, {"made": "here"})}
    reply = http.post("/v2/execute", files=[(name, parts[name]) for name in order])
    outputs = safetensors.numpy.load(reply.content)
    np.testing.assert_array_equal(outputs["difference"], a - b)
    np.testing.assert_array_equal(outputs["greater"], a > b)


def test_execute_refuses_a_wrong_form(http):
    graph, inputs = convolution().serialize(), safetensors.numpy.save({"x": IMAGE, "w": ONES})

    def post(**parts):
        return http.post("/v2/execute", files=parts)

    assert_error(post(graph=graph, inputs=safetensors.numpy.save({"x": IMAGE})), 400, "invalid_request", '"w"')
    assert_error(post(graph=graph), 400, "invalid_request", '"x"', '"w"')
    assert_error(post(inputs=inputs), 400, "invalid_request", "graph")
    assert_error(post(graph=graph, inputs=inputs, more=b"1"), 400, "invalid_request", "more")
    assert_error(post(graph=graph, inputs=b"not a safetensors file"), 400, "invalid_request", "safetensors")
    assert_error(post(graph=graph, inputs=inputs[:-1]), 400, "invalid_request", "ends")
    assert_error(http.post("/v2/execute", content=graph), 415, "invalid_request", "multipart")
    whole = http.build_request("POST", "/v2/execute", files={"graph": graph, "inputs": inputs})
    cut = http.post("/v2/execute", content=whole.read()[:-20], headers={"content-type": whole.headers["content-type"]})
    assert_error(cut, 400, "invalid_request", "cut off")


@pytest.mark.parametrize(
    "query, status, code, word",
    [
        ("engine=NOBODY", 404, "unknown_engine", "NUMPY"),
        ("device=hip:99", 404, "unknown_device", DEVICE),
        ("knob.warp_speed=1", 400, "invalid_request", "warp_speed"),
        ("knob.allow_tf32=2", 400, "invalid_request", "0 to 1"),
        ("knob.allow_tf32=yes", 400, "invalid_request", "integer"),
        ("engines=NUMPY", 400, "invalid_request", "engines"),
        ("engine=TRITON_MATMUL", 422, "unsupported_graph", "TRITON_MATMUL"),
    ],
)
def test_a_wrong_parameter_gets_its_error(http, query, status, code, word):
    assert_error(http.post(f"/v2/plans?{query}", content=relu(4).serialize()), status, code, word)


@pytest.mark.parametrize("route", ["/v2/plans", "/v2/engines/query"])
def test_a_bad_graph_gets_its_error(http, route):
    whole = convolution().serialize()
    for body in (b"", whole[: len(whole) // 2], b"{}", convolution().to_json()[:-9]):
        assert_error(http.post(route, content=body), 400, "invalid_graph")


def test_the_frameworks_own_errors_follow_the_table(server, http):
    assert_error(http.get("/v3"), 404, "not_found", "/v3")
    assert_error(reply := http.put("/v2/plans"), 405, "invalid_request")
    assert set(reply.headers["allow"].split(", ")) == {"GET", "POST"}
    assert_error(http.get("/v2/buffers/b?offset=-1"), 400, "invalid_request", "offset", "-1")
    compressed = gzip.compress(relu(4).serialize())
    assert_error(
        http.post("/v2/plans", content=compressed, headers={"content-encoding": "gzip"}), 415, "invalid_request"
    )
    (garbage := server.connect()).sendall(b"hello\r\n\r\n")
    assert_error(read_reply(garbage), 400, "invalid_request", "HTTP")
    assert_error(http.get("/v2/plans/..%2E"), 404, "unknown_plan")


def test_openapi_describes_every_route(http):
    reply = http.get("/openapi.json")
    routes = {f"{method.upper()} {path}" for path, methods in reply.json()["paths"].items() for method in methods}
    assert len(routes) == 21 and {"POST /v2/models/{id}/infer", "POST /v2/execute", "PUT /v2/buffers/{id}"} <= routes
    assert set(re.findall('"#/components/schemas/([^"]+)"', reply.text)) <= set(reply.json()["components"]["schemas"])


def test_a_request_is_counted_timed_and_logged_under_its_id(server, client, http):
    plan, route = client.build(relu(4)), "/v2/models/{id}/infer"
    counters = {
        "hipserve_requests_total": {"route": route, "status": "200"},
        "hipserve_errors_total": {"route": route, "code": "invalid_request"},
        "hipserve_run_seconds_count": {"device": DEVICE},
        "hipserve_queue_seconds_count": {"device": DEVICE},
    }
    before = [server.metric(name, **labels) for name, labels in counters.items()]
    good, bad = infer(http, plan.id, [as_json("x", random(4))]), infer(http, plan.id, [])
    assert [server.metric(name, **labels) - 1 for name, labels in counters.items()] == before
    assert re.findall(r"(\w+);dur=[0-9.]+", good.headers["server-timing"]) == ["queue", "run", "total"]
    (line,) = [line for line in server.logs() if line.get("request_id") == bad.headers["x-request-id"]]
    assert (line["status"], line["code"], line["route"]) == (400, "invalid_request", route)
    assert good.headers["x-request-id"] != bad.headers["x-request-id"]


def test_no_server_process_holds_pytorch_and_the_front_holds_no_compiler(server, client, device_name):
    client.build(relu(4), device=device_name).execute({"x": random(4)})
    for pid in server.pids():
        with open(f"/proc/{pid}/maps") as maps:
            libraries = maps.read()
        assert "libtorch" not in libraries
        assert pid != server.process.pid or not re.search("libtriton|libcuda|libamdhip", libraries)
