"""Truncations and seeded mutations of valid requests. Each must get a result or an error from the table."""

import json
import os
import random

import msgspec
import pytest
import safetensors.numpy

import hipserve
from hipserve.protocol import Failure
from tests.service.support import IMAGE, ONES, as_json, convolution, in_buffer

CASES = int(os.environ.get("HIPSERVE_FUZZ_CASES", "4000"))
VALUES = [None, True, -1, 0, 1, 36, 2**31, 2**63 - 1, 2**64, 10**400, 0.5, float("nan"), "", "x", "y", "uid:1", "UINT8"]
VALUES += ["\ud800", "\0", [], [[]], [0], [2**62] * 4, {}, {"name": "y"}]
KEYS = (
    "binary_data binary_data_size binary_data_output as_uint8 data device id parameters sequence shared_memory_region"
)
KEYS = (KEYS + " shared_memory_offset shared_memory_byte_size timed timeout \ud800").split()


def mutate_json(value, rng):
    if isinstance(value, dict | list) and value and rng.random() < 0.85:
        value = value.copy()
        key, choice = rng.choice([*value] if isinstance(value, dict) else range(len(value))), rng.random()
        if choice < 0.1:
            del value[key]
        elif choice < 0.2 and isinstance(value, list):
            value.append(value[key])
        elif choice < 0.3 and isinstance(value, dict):
            value[rng.choice(KEYS)] = rng.choice(VALUES)
        else:
            value[key] = mutate_json(value[key], rng)
        return value
    return rng.choice(VALUES)


def mutate_bytes(data, rng):
    at = rng.randrange(len(data) + 1)
    return data[:at] + rng.choice(
        [b"", rng.randbytes(1) + data[at + 1 :], data[at + 1 :], data[rng.randrange(at + 1) :]]
    )


def cases(client, seed):
    rng, plan, buffer = random.Random(seed), client.build(convolution()), client.empty(nbytes=256)
    binding = plan.bind({"w": buffer})
    binary = {"name": "x", "datatype": "FP32", "shape": [1, 1, 4, 4], "parameters": {"binary_data_size": 64}}
    infer = f"/v2/models/{plan.id}/infer"
    samples = [
        (infer, {"id": "a", "inputs": [as_json("x", IMAGE), as_json("w", ONES)], "outputs": [{"name": "y"}]}, b""),
        (infer, {"inputs": [as_json("w", ONES), binary], "parameters": {"binary_data_output": True}}, IMAGE.tobytes()),
        (
            infer,
            {"inputs": [binary, in_buffer("w", buffer.id, [1, 1, 3, 3])], "outputs": [in_buffer("y", buffer.id)]},
            IMAGE.tobytes(),
        ),
        (f"/v2/models/{binding.id}/infer", {"inputs": [binary], "parameters": {"sequence": 1}}, IMAGE.tobytes()),
        (f"/v2/plans/{plan.id}/bindings", {"x": {"buffer": buffer.id, "offset": 64}, "y": {"buffer": buffer.id}}, b""),
        ("/v2/buffers", {"bytes": 1, "kind": "device", "ttl_seconds": 1, "device": plan.device}, b""),
    ]
    part = b'--b\r\ncontent-disposition: form-data; name="%s"\r\n\r\n%s\r\n'
    graph, inputs = part % (b"graph", convolution().serialize()), safetensors.numpy.save({"x": IMAGE, "w": ONES})
    while True:
        if rng.random() < 0.1:
            form = graph + mutate_bytes(part % (b"inputs", inputs) + b"--b--\r\n", rng)
            yield "/v2/execute", form, {"content-type": "multipart/form-data; boundary=b"}
            continue
        path, request, tail = rng.choice(samples)
        request = json.loads(json.dumps(request))
        by_bytes = rng.random() < 0.4
        for _ in range(0 if by_bytes else rng.randint(1, 3)):
            request = mutate_json(request, rng)
        if path == "/v2/buffers" and isinstance(request, dict) and request.get("bytes") == 2**31:
            continue  # valid, and slow to fill
        head = json.dumps(request).encode()
        headers = {"inference-header-content-length": str(len(head))} if tail else {}
        yield path, mutate_bytes(head + tail, rng) if by_bytes else head + tail, headers


@pytest.mark.timeout(3600)
def test_no_mutated_request_is_an_internal_error(server):
    statuses = set()
    with hipserve.Client(server.url, "", timeout=60) as client:
        exchange = client.session.transport.exchange
        for _, (path, body, headers) in zip(range(CASES), cases(client, seed=CASES), strict=False):
            reply = exchange("POST", path, [body], headers)
            statuses.add(reply.status)
            assert reply.status != 500, (path, body, bytes(reply.body))
            if reply.status >= 400:
                assert msgspec.json.decode(reply.body, type=Failure).code in hipserve.HipserveError.by_code
            elif reply.status == 201:
                made = json.loads(bytes(reply.body))["id"]
                exchange("DELETE", f"/v2/{'buffers' if path == '/v2/buffers' else 'plans'}/{made}")
    assert {200, 201, 400, 404} <= statuses
