"""The inference protocol, as other people's clients speak it."""

import json
import shutil
import subprocess

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

import hipserve
from hipserve import verify
from tests.conftest import require
from tests.service.support import (
    CONVOLVED,
    IMAGE,
    ONES,
    as_json,
    assert_error,
    binary_request,
    convolution,
    copy,
    infer,
    random,
    read_reply,
    relu,
)


@pytest.fixture
def tritonclient(server):
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
        yield client


def triton_input(name, array, datatype="FP32", binary=True):
    return triton.InferInput(name, list(array.shape), datatype).set_data_from_numpy(array, binary)


@pytest.mark.parametrize("binary", [True, False], ids=["binary", "json"])
def test_tritonclient_checks_health_reads_metadata_and_runs(client, tritonclient, binary):
    plan = client.build(convolution())
    assert tritonclient.is_server_live() and tritonclient.is_server_ready() and tritonclient.is_model_ready(plan.id)
    assert not tritonclient.is_model_ready("0" * 32)
    assert "binary_tensor_data" in tritonclient.get_server_metadata()["extensions"]
    metadata = tritonclient.get_model_metadata(plan.id)
    assert [(each["name"], each["datatype"], each["shape"]) for each in metadata["outputs"]] == [
        ("y", "FP32", [1, 1, 2, 2])
    ]
    inputs = [triton_input("w", ONES, binary=binary), triton_input("x", IMAGE)]
    for outputs in (None, [triton.InferRequestedOutput("y", binary_data=binary)]):
        result = tritonclient.infer(plan.id, inputs, outputs=outputs, request_id='a"b', timeout=10**7)
        assert result.as_numpy("y").ravel().tolist() == CONVOLVED
        assert result.get_response()["id"] == 'a"b'
    with pytest.raises(InferenceServerException, match='lacks the input "w"'):
        tritonclient.infer(plan.id, inputs[1:])


def test_tritonclient_binds_a_buffer(client, tritonclient):
    plan, memory = client.build(convolution()), client.empty(nbytes=512)
    memory.view(ONES, 256).write(ONES)
    weights, result = triton.InferInput("w", [1, 1, 3, 3], "FP32"), triton.InferRequestedOutput("y")
    weights.set_shared_memory(memory.id, ONES.nbytes, 256)
    result.set_shared_memory(memory.id, 16)
    tritonclient.infer(plan.id, [triton_input("x", IMAGE), weights], outputs=[result])
    assert memory.view(plan.tensor("y")).numpy().ravel().tolist() == CONVOLVED


@pytest.mark.parametrize(
    "options", [[], ["--http2"], ["--http2", "-HTransfer-Encoding: chunked", "-HExpect: 100-continue"]], ids=" ".join
)
def test_curl_posts_a_graph_and_runs_it(server, tmp_path, options):
    require(shutil.which("curl"), "curl")

    def curl(*arguments):
        return subprocess.run(
            ["curl", "-sSf", "--noproxy", "*", *options, *arguments], capture_output=True, check=True, cwd=tmp_path
        ).stdout

    (tmp_path / "graph.json").write_text(convolution().to_json())
    plan = json.loads(curl("--data-binary", "@graph.json", f"{server.url}/v2/plans"))
    request = json.dumps({"inputs": [as_json("x", IMAGE), as_json("w", ONES)]})
    assert (
        json.loads(curl("-d", request, f"{server.url}/v2/models/{plan['id']}/infer"))["outputs"][0]["data"] == CONVOLVED
    )

    safetensors.numpy.save_file({"x": IMAGE, "w": ONES}, tmp_path / "inputs")
    outputs = curl("-F", "graph=<graph.json", "-F", "inputs=@inputs", f"{server.url}/v2/execute")
    assert safetensors.numpy.load(outputs)["y"].ravel().tolist() == CONVOLVED


def test_requests_that_offer_http2_are_served_in_turn(server, client):
    body = json.dumps({"inputs": [as_json("x", np.float32([-1, 2]))]})
    head = f"POST /v2/models/{client.build(relu(2)).id}/infer HTTP/1.1\r\nhost: localhost\r\nupgrade: h2c\r\n"
    request = f"{head}content-length: {len(body)}\r\nconnection: Upgrade%s\r\n\r\n{body}"
    with server.connect() as connection:
        connection.sendall((request % "" + request % "" + request % ", close").encode())
        assert connection.makefile("rb").read().count(b'"data":[0.0,2.0]') == 3
    assert_error(read_reply(server.start_request("CONNECT", "/v2")), 400, "invalid_request")


X = as_json("x", IMAGE)


@pytest.mark.parametrize(
    "inputs, words",
    [
        ([X], ['"w"']),
        ([X | {"shape": [16]}], ['"x"', "[16]", "[1, 1, 4, 4]"]),
        ([X | {"datatype": "FP16"}], ['"x"', "FP16", "FP32"]),
        ([X | {"datatype": "fp32"}], ["fp32", "FP32"]),
        ([X | {"name": "y"}], ['no input "y"', '"w"']),
        ([X, X | {"name": "uid:1"}], ["twice"]),
        ([X | {"data": None}], ["binary_data_size"]),
        ([X | {"shape": [True]}], ["shape"]),
        ([X | {"name": "\ud800"}], ["no input"]),
        ([X | {"data": None, "parameters": {"binary_data_size": 60}}], ["60", "64"]),
    ],
)
def test_a_wrong_tensor_is_named(client, http, inputs, words):
    assert_error(infer(http, client.build(convolution()).id, inputs), 400, "invalid_request", *words)


PADDINGS = pytest.mark.parametrize("padding", [0, 70_000], ids=["short", "long"])  # long data is decoded apart


@PADDINGS
@pytest.mark.parametrize(
    "data_type, data, words",
    [
        ("fp32", "[1]", "1 values"),
        ("fp32", "[[], []]", "0 values"),
        ("fp32", "[1, null]", "null"),
        ("fp32", '[1, "1"]', '"1"'),
        ("fp32", '[[1], ["1"]]', '"1"'),
        ("fp32", "[1, [1]]", "an array"),
        ("fp32", "[1, 1.2.3]", "not JSON"),
        ("fp32", '[1, 1.2.3], "data": [1, 2]', "not JSON"),
        ("fp32", '[1, 2], "parameters": {"data": [1,, x]}', "not JSON"),
        pytest.param("fp32", "[" * 800 + '1, "1"' + "]" * 800, '"1"', id="deep"),
        ("fp32", f"[1, {10**400}]", "too large"),
        ("int8", "[1, 128]", "127"),
        ("int8", "[1, 0.5]", "0.5"),
    ],
)
def test_wrong_data_is_named(client, http, data_type, data, words, padding):
    tensor = f'{{"name": "x", "datatype": "{data_type.upper()}", "shape": [2], "data": {data}}}'
    path = f"/v2/models/{client.build(copy((2,), data_type)).id}/infer"
    assert_error(http.post(path, content=f'{{"inputs": [{tensor}]}}' + " " * padding), 400, "invalid_request", words)


@PADDINGS
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_that_looks_like_data_stays_text(client, http, encoding, padding):
    graph, names = hipserve.Graph(), ["data", '"data": [7]}é']
    graph.sub(*(graph.tensor(name, (2, 1)) for name in names)).set_output()
    inputs = [{"data": [[3], [n]], "name": name, "datatype": "FP32", "shape": [2, 1]} for n, name in enumerate(names)]
    request = {"id": names[1], "parameters": {"data": [[1], {"data": [2]}]}, "inputs": inputs}
    text = json.dumps(request, indent=1, ensure_ascii=False).replace("\n", "\r\n") + " " * padding
    reply = http.post(f"/v2/models/{client.build(graph).id}/infer", content=text.encode(encoding)).json()
    assert (reply["id"], reply["outputs"][0]["data"]) == (names[1], [0, -1])


def test_the_body_must_be_as_long_as_its_json_says(client, http):
    path, (body, length) = f"/v2/models/{client.build(relu(4)).id}/infer", binary_request(random(4))
    for content, header in [(body[:-1], length), (body + b"x", length), (body, length + 1), (body, 9999), (body, "-1")]:
        headers = {"inference-header-content-length": str(header)}
        assert_error(http.post(path, content=content, headers=headers), 400, "invalid_request")
        assert_error(http.post(path, content=iter([content]), headers=headers), 400, "invalid_request")
    assert_error(http.post(path, content=body), 400, "invalid_request", "Inference-Header-Content-Length")
    chunked = http.post(
        path, content=iter([body[:9], body[9:]]), headers={"inference-header-content-length": str(length)}
    )
    assert chunked.content[-16:] == np.maximum(random(4), 0).tobytes()


@PADDINGS
def test_json_keeps_non_finite_numbers_nesting_and_whole_int64(client, http, padding):
    tensor = (
        '{"inputs": [{"name": "uid:1", "datatype": "%s", "shape": [2, 2], "data": %s}], "outputs": [{"name": "uid:2"}]}'
    )
    for data_type, datatype, sent, back in [
        ("float32", "FP32", "[[NaN, Infinity], [-Infinity, 1]]", "[NaN,Infinity,-Infinity,1.0]"),
        ("int64", "INT64", f"[{2**63 - 1}, {-(2**63)}, 0, 1]", f"[{2**63 - 1},{-(2**63)},0,1]"),
        ("boolean", "BOOL", "[true, false, false, true]", "[true,false,false,true]"),
    ]:
        path = f"/v2/models/{client.build(copy((2, 2), data_type)).id}/infer"
        reply = http.post(path, content=b"\xef\xbb\xbf" + (tensor % (datatype, sent)).encode() + b" " * padding)
        assert f'"data":{back}' in reply.text and reply.json()["outputs"][0]["name"] == "uid:2"


@pytest.mark.parametrize("size", [5, 30_001], ids=["staged", "streamed"])
def test_a_reply_mixes_json_and_binary_and_leaves_out_what_is_not_asked_for(client, tritonclient, size):
    graph, x = hipserve.Graph(), random(size)
    source = graph.tensor("x", (size,))
    for name in ("neg", "abs", "relu", "floor"):
        getattr(graph, name)(source).set_output().set_name(name)
    wanted = {"relu": True, "neg": False, "abs": True}
    outputs = [triton.InferRequestedOutput(name, binary) for name, binary in wanted.items()]
    result = tritonclient.infer(client.build(graph).id, [triton_input("x", x, binary=False)], outputs=outputs)
    assert [output["name"] for output in result.get_response()["outputs"]] == list(wanted)
    for name, expected in {"relu": np.maximum(x, 0), "neg": -x, "abs": abs(x)}.items():
        np.testing.assert_array_equal(result.as_numpy(name), expected)


def test_fp8_travels_as_uint8_on_request(client, tritonclient):
    plan, x = client.build(copy((7,), "fp8_e4m3")), random(7).astype(ml_dtypes.float8_e4m3fn)
    result = tritonclient.infer(plan.id, [triton_input("x", x.view(np.uint8), "UINT8")], parameters={"as_uint8": True})
    np.testing.assert_array_equal(result.as_numpy("y"), x.view(np.uint8))
    assert plan.execute({"x": x})["y"].dtype == x.dtype


@pytest.mark.parametrize("rows", [3, 1201], ids=["staged", "streamed"])
def test_tensors_travel_row_major_whatever_their_strides(client, device_name, rows):
    plan = client.build(copy((rows, 17), x_strides=(1, rows + 2), y_strides=(20, 1)), device=device_name)
    for seed in range(3):  # launched, captured, replayed
        np.testing.assert_array_equal(plan.execute({"x": (x := random(rows, 17, seed=seed))})["y"], x)


def test_a_ragged_tensor_travels_padded(client, device_name):
    graph = hipserve.Graph()
    offsets = graph.tensor("offsets", (3, 1, 1, 1), data_type="int32")
    q, k, v = (graph.tensor(name, (2, 1, 4, 16), ragged_offset=offsets) for name in "qkv")
    graph.sdpa(q, k, v)[0].set_output().set_ragged_offset(offsets)
    inputs = verify.random_inputs(graph)
    outputs = client.build(graph, device=device_name).execute(dict(sorted(inputs.items(), reverse=True)))
    assert not verify.compare(graph, verify.reference(graph, inputs), outputs)


def test_a_runtime_scalar_is_an_input_and_a_baked_one_is_ignored(client, http, device_name):
    graph, x = hipserve.Graph(), random(4)
    scaled = graph.mul(graph.tensor("x", (4,)), graph.tensor("rate", is_pass_by_value=True))
    graph.mul(scaled, graph.scalar(2.0, name="two")).set_output().set_name("y")
    plan = client.build(graph, device=device_name)
    for rate in (1, 0.5, np.float64(4)):
        np.testing.assert_array_equal(plan.execute({"two": 7.0, "x": x, "rate": rate})["y"], x * np.float32(2 * rate))
    inputs = [as_json("two", np.ones(1)), as_json("x", x), as_json("rate", np.ones(1))]
    assert infer(http, plan.id, inputs).json()["outputs"][0]["data"] == (2 * x).tolist()


def test_an_index_out_of_range_fails_only_its_request(client, device_name):
    graph, table = hipserve.Graph(), random(5, 3)
    graph.gather(graph.tensor("table", (5, 3)), graph.tensor("index", (2,), data_type="int32")).set_output().set_name(
        "y"
    )
    plan = client.build(graph, device=device_name)
    for wrong in (5, -(2**31), 2**31 - 1):
        with pytest.raises(hipserve.InvalidRequest):
            plan.execute({"table": table, "index": np.int32([0, wrong])})
        np.testing.assert_array_equal(plan.execute({"table": table, "index": np.int32([4, 1])})["y"], table[[4, 1]])
