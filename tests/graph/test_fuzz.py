"""Damaged graphs are refused or read, and nothing else happens. HIPSERVE_FUZZ_CASES sets the total count."""

import json
import os
import random

import pytest

from hipserve.errors import InvalidGraph, TooLarge
from hipserve.graph import Graph
from tests.graph.samples import SAMPLES

CASES = int(os.environ.get("HIPSERVE_FUZZ_CASES", "8000"))
NUMBERS = [0, 1, 2, 3, 4, 5, 8, -1, -2, 255, 2**31 - 1, 2**31, 2**63 - 1, -(2**63)]
VALUES = [*NUMBERS, 10**400, None, True, "", "half", "\udc00", 0.5, 1e300, float("nan"), [], [[]], [1, 1], {}]


def damage_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 4))):
        at, width = rng.randrange(len(data) + 1), rng.choice((1, 2, 4, 8))
        match rng.randrange(8):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + width]
            case 2 | 3:
                data[at : at + 1] = rng.randbytes(1)
            case _:
                at -= at % width
                data[at : at + width] = (rng.choice(NUMBERS) % 256**width).to_bytes(width, "little")
    return bytes(data)


def damage_values(data, rng):
    """Keeps the JSON well formed, so that the damage reaches validation."""
    document = json.loads(data)
    for _ in range(rng.choice((1, 1, 2, 3))):
        parent = document[rng.choice(("nodes", "tensors"))] if rng.random() < 0.95 else document
        while isinstance(parent, list | dict) and parent:
            key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
            if isinstance(parent[key], list | dict) and parent[key] and rng.random() < 0.9:
                parent = parent[key]
            elif isinstance(parent, list) and rng.random() < 0.2:
                del parent[key]
                break
            else:
                parent[key] = rng.randrange(12) if rng.random() < 0.6 else json.loads(json.dumps(rng.choice(VALUES)))
                break
    return json.dumps(document).encode()


TARGETS = {
    "flatbuffer": (Graph.serialize, damage_bytes),
    "container": (lambda graph: graph.serialize(container=True), damage_bytes),
    "json-bytes": (lambda graph: graph.to_json().encode(), damage_bytes),
    "json-values": (Graph.to_json, damage_values),
}


@pytest.mark.timeout(300 + CASES // 500)
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("target", TARGETS)
def test_damaged_graphs(target):
    encode, damage = TARGETS[target]
    originals, rng = [encode(make()) for make in SAMPLES.values()], random.Random(target)
    refused = 0
    for _ in range(CASES // len(TARGETS)):
        try:
            graph = Graph.deserialize(damage(rng.choice(originals), rng))
        except (InvalidGraph, TooLarge) as error:
            assert len(str(error).encode()) < 2000
            refused += 1
        else:
            again = graph.to_json() if rng.random() < 0.5 else graph.serialize()
            assert Graph.deserialize(again).digest() == graph.digest()
    assert 0 < refused < CASES // len(TARGETS)


@pytest.mark.parametrize("target", ["flatbuffer", "container", "json-bytes"])
def test_every_truncation_is_refused(target):
    data = TARGETS[target][0](SAMPLES["conv"]()).rstrip(b"\n")
    for length in range(len(data)):
        with pytest.raises(InvalidGraph):
            Graph.deserialize(data[:length])
