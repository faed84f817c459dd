"""Many connections, large requests and long runs. Those marked exhaustive print what they measure."""

import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import hipserve
from tests.service.support import (
    DEVICE,
    Server,
    binary_output,
    eventually,
    random,
    read_reply,
    relu,
    start_inference,
    update,
)

MIB = 1 << 20


@contextmanager
def sampled(measure, pause=0.01):
    samples, stop = [], threading.Event()

    def sample():
        while not stop.wait(pause):
            samples.append(measure())

    with ThreadPoolExecutor(1) as thread:
        sampling = thread.submit(sample)
        try:
            yield samples
        finally:
            stop.set()
        sampling.result()


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def probe(server):
    session = hipserve.Client(server.url, "").session
    return lambda: seconds(lambda: session.request("GET", "/v2/health/ready"))


def many_connections(server, rounds):
    plans = [server.client.build(relu(size)) for size in (3, 20_000)]
    for round in range(rounds):
        inputs = [random(20_000 if seed % 8 == 0 else 3, seed=256 * round + seed) for seed in range(256)]
        connections = [start_inference(server, plans[x.size > 3].id, x) for x in inputs]
        for connection, x in zip(connections, inputs, strict=True):
            np.testing.assert_array_equal(binary_output(read_reply(connection)), np.maximum(x, 0))


def mixed_requests(client, seed, until):
    """Every kind of request, with each result checked. Gives their number."""
    small, large, step = (client.build(graph) for graph in (relu(256), relu(MIB // 2), update(256)))
    x, big, count = random(256, seed=seed), random(MIB // 2, seed=seed), 0
    while not until(count):
        with client.upload(x, kind=("device", "shared")[count % 200 == 0]) as weights:
            binding, expected = step.bind({"w": weights, "new": weights}), x
            for number in range(47):
                assert np.array_equal(small.execute({"x": x + number})["y"], np.maximum(x + number, 0))
                binding.execute({"step": x}, sequence=number)
                expected = expected + x
            assert np.array_equal(weights.numpy(), expected)
        assert np.array_equal(large.execute({"x": big})["y"], np.maximum(big, 0))
        with pytest.raises(hipserve.InvalidRequest):
            small.execute({"x": x[1:]})
        count += 100
    return count


def holdings(server):
    device = eventually(
        lambda: (device := server.device()).memory_used_bytes + device.memory_idle_bytes == 0 and device
    )
    counts = server.metric("hipserve_buffers"), server.metric("hipserve_bindings"), device.handles_in_use
    return server.memory(), server.descriptors(), counts


def test_256_connections_lose_and_mix_up_nothing(server):
    many_connections(server, rounds=2)


def test_mixed_requests_leave_nothing_behind(server):
    held = server.metric("hipserve_buffers")
    with hipserve.Client(server.url, "") as client, ThreadPoolExecutor(3) as threads:
        assert sum(threads.map(lambda seed: mixed_requests(client, seed, lambda count: count >= 200), range(3))) == 600
    assert server.metric("hipserve_buffers") <= held and server.in_flight() == 0


@pytest.mark.exhaustive
def test_a_hundred_thousand_requests_leak_nothing(tmp_path):
    with Server(tmp_path, "--log-level=warning") as server:
        mixed_requests(server.client, 0, lambda count: count >= 1000)
        memory, descriptors, counts = holdings(server)
        mixed_requests(server.client, 1, lambda count: count >= 99_000)
        after = holdings(server)
        print(f"memory, descriptors, counts: {memory, descriptors, counts} then {after}")
        assert after[0] - memory < 16 * MIB and after[1] <= descriptors + 2 and after[2] == counts


@pytest.mark.exhaustive
def test_a_gibibyte_request_takes_little_more_memory_than_its_tensors(tmp_path):
    with Server(tmp_path) as server:
        x = np.resize(random(1001), 256 * MIB)
        plan, before = server.client.build(relu(x.size)), server.memory()
        with sampled(server.memory) as memory, sampled(probe(server)) as probes:
            y = plan.execute({"x": x})["y"]
        rise = (max(memory) - before) / (2 * x.nbytes)
        print(f"memory rose by {rise:.3f} of the tensors; the slowest of {len(probes)} probes took {max(probes):.4f} s")
        assert np.array_equal(y, np.maximum(x, 0)) and rise <= 1.25
        eventually(lambda: server.memory() < before + 64 * MIB)


@pytest.mark.exhaustive
def test_probes_answer_under_256_connections(tmp_path):
    with Server(tmp_path) as server, sampled(probe(server)) as probes:
        many_connections(server, rounds=20)
    print(f"the slowest of {len(probes)} probes took {max(probes):.4f} s")


def flood(url, size):
    client = hipserve.Client(url, "flood")
    plan = client.build(relu(size))
    binding = plan.bind({name: client.empty(plan.tensor(name)) for name in "xy"})

    def send():
        while True:
            binding.execute()

    for _ in range(64):
        threading.Thread(target=send, daemon=True).start()
    threading.Event().wait()


@pytest.mark.exhaustive
def test_a_flood_leaves_another_owner_its_results(tmp_path):
    with Server(tmp_path, "--token=a:flood", "--token=b:lone", token="lone") as server:
        x, client = random((128 if ":" in DEVICE else 4) * MIB), server.client
        binding = client.build(relu(x.size)).bind({"x": client.upload(x), "y": (result := client.empty(x))})
        alone = statistics.median(seconds(binding.execute) for _ in range(300))
        flooder = subprocess.Popen(
            [sys.executable, "-c", f"from tests.service.test_load import flood; flood({server.url!r}, {x.size})"],
            cwd=Path(__file__).parents[2],
        )
        try:
            eventually(lambda: server.metric("hipserve_run_seconds_count") > 800)
            flooded = statistics.median(seconds(binding.execute) for _ in range(300))
        finally:
            flooder.kill()
            flooder.wait()
        print(f"median latency {alone * 1e6:.0f} us alone, {flooded * 1e6:.0f} us beside 64 connections of a flood")
        np.testing.assert_array_equal(result.numpy(), np.maximum(x, 0))


@pytest.mark.exhaustive
def test_a_two_minute_soak(tmp_path):
    with Server(tmp_path, "--log-level=warning") as server, ThreadPoolExecutor(4) as threads:
        end = time.monotonic() + 120
        counts = threads.map(
            lambda seed: mixed_requests(server.client, seed, lambda _: time.monotonic() > end), range(4)
        )
        print(f"{sum(counts)} requests, each checked; then {holdings(server)}")
        assert server.device().restarts == 0 and server.metric("hipserve_errors_total", code="internal") == 0
