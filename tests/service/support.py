"""Real servers on loopback, small graphs, and ways to speak HTTP without our client."""

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

import hipserve
from tests.harness import device_names

COMMAND = [sys.executable, "-m", "hipserve"]
DEVICE = device_names()[0]


def environment(**variables):
    ours = {name: value for name, value in os.environ.items() if not name.startswith("HIPSERVE_")}
    return ours | variables


class Server:
    def __init__(self, folder, *options, devices=(DEVICE,), cache=None, env=None, token=None, **popen):
        self.cache, self.log_file = cache or folder / "cache", folder / f"log-{time.monotonic_ns()}"
        command = [
            *COMMAND,
            "serve",
            "--port=0",
            f"--cache-dir={self.cache}",
            f"--device={','.join(devices)}",
            *options,
        ]
        with self.log_file.open("w") as log:
            self.process = subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=log, text=True, env=environment(**env or {}), **popen
            )
        self.url = self.process.stdout.readline().strip().replace("0.0.0.0", "127.0.0.1")
        assert self.url, self.log_file.read_text()
        self.port = int(self.url.rpartition(":")[2])
        self.client = hipserve.Client(self.url, token or "")
        self.http = self.http_as(token)

    def http_as(self, token):
        headers = {"authorization": f"Bearer {token}"} if token else {}
        transport = httpx.HTTPTransport(verify=False)  # loads no certificates, which takes long
        return httpx.Client(base_url=self.url, headers=headers, timeout=120, transport=transport)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        self.http.close()
        self.process.terminate()
        try:
            self.process.communicate(timeout=30)
        finally:
            self.process.kill()

    def logs(self):
        return [json.loads(line) for line in self.log_file.read_text().splitlines()]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def device(self, name=None):
        return next(device for device in self.client.devices() if name in (None, device.name))

    def children(self):
        return [pid for pid in map(int, filter(str.isdigit, os.listdir("/proc"))) if parent(pid) == self.process.pid]

    def pids(self):
        return [self.process.pid, *self.children()]

    def memory(self, field="VmRSS"):
        """Bytes over all its processes."""
        lines = [line for pid in self.pids() for line in Path(f"/proc/{pid}/status").read_text().splitlines()]
        return sum(int(line.split()[1]) << 10 for line in lines if line.startswith(field))

    def descriptors(self):
        return sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in self.pids())

    def paused(self):
        """Its worker process is stopped, so that requests stay in flight."""
        return stopped(self.device().pid)

    def in_flight(self):
        device = self.device()
        return device.handles_in_use + device.queued

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=60)

    def start_request(self, method, path, body=b"", length=None, headers=""):
        """A socket on which the request has been sent, or a part of it."""
        connection, length = self.connect(), len(body) if length is None else length
        head = f"{method} {path} HTTP/1.1\r\nhost: localhost\r\n{headers}content-length: {length}\r\n\r\n"
        connection.sendall(head.encode() + body)
        return connection


def read_reply(connection):
    with connection, http.client.HTTPResponse(connection) as reply:
        reply.begin()
        return httpx.Response(reply.status, headers=reply.getheaders(), content=reply.read())


def state_and_parent(task):
    """Of a process's or a thread's folder in /proc. One that has ended counts as a zombie."""
    try:
        state, parent = Path(task, "stat").read_text().rpartition(")")[2].split()[:2]
    except OSError:
        return "Z", None
    return state, int(parent)


def parent(pid):
    """None for a process that has ended."""
    state, parent = state_and_parent(f"/proc/{pid}")
    return None if state == "Z" else parent


@contextmanager
def stopped(*pids):
    """SIGSTOP goes to one thread, and the others work on until that one gets a core. So this waits for them all."""
    try:
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        threads = [thread for pid in pids for thread in Path(f"/proc/{pid}/task").glob("*")]
        eventually(lambda: all(state_and_parent(thread)[0] in "TZ" for thread in threads))
        yield
    finally:
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.03)
    return result


def assert_error(reply, status, code, *words):
    assert (reply.status_code, reply.json().get("code")) == (status, code), reply.text
    assert set(reply.json()) == {"error", "code"}
    for word in words:
        assert word in reply.json()["error"]


def random(*dims, seed=0):
    return np.random.default_rng(seed).standard_normal(dims, np.float32)


def relu(*dims, name=""):
    graph = hipserve.Graph(name)
    graph.relu(graph.tensor("x", dims)).set_output().set_name("y")
    return graph


def convolution():
    graph = hipserve.Graph()
    graph.conv_fprop(graph.tensor("x", (1, 1, 4, 4)), graph.tensor("w", (1, 1, 3, 3))).set_output().set_name("y")
    return graph


IMAGE, ONES = np.arange(1, 17, dtype=np.float32).reshape(1, 1, 4, 4), np.ones((1, 1, 3, 3), np.float32)
CONVOLVED = [54, 63, 90, 99]


def update(*dims):
    """w + step, which may take the place of w."""
    graph = hipserve.Graph()
    graph.add(graph.tensor("w", dims), graph.tensor("step", dims)).set_output().set_name("new")
    return graph


def copy(dims, data_type="float32", x_strides=None, y_strides=None):
    graph = hipserve.Graph(io_data_type=data_type)
    y = graph.identity(graph.tensor("x", dims, x_strides)).set_output().set_name("y")
    if y_strides:
        y.set_stride(y_strides)
    return graph


def as_json(name, array, datatype="FP32"):
    return {"name": name, "datatype": datatype, "shape": array.shape, "data": array.ravel().tolist()}


def in_buffer(name, buffer_id, dims=None, offset=0):
    """An input if it has dims, else an output."""
    parameters = {"shared_memory_region": buffer_id, "shared_memory_offset": offset}
    return {"name": name, "parameters": parameters} | ({"datatype": "FP32", "shape": dims} if dims else {})


def infer(http, model, inputs, **fields):
    return http.post(f"/v2/models/{model}/infer", content=json.dumps({"inputs": inputs, **fields}))


def binary_request(x, **parameters):
    """The body for an input `x`, and the size of its JSON."""
    tensor = {"name": "x", "datatype": "FP32", "shape": x.shape, "parameters": {"binary_data_size": x.nbytes}}
    head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True, **parameters}}).encode()
    return head + x.tobytes(), len(head)


def start_inference(server, model, x, token=None, **parameters):
    body, length = binary_request(x, **parameters)
    headers = f"inference-header-content-length: {length}\r\n" + f"authorization: Bearer {token}\r\n" * bool(token)
    return server.start_request("POST", f"/v2/models/{model}/infer", body, headers=headers)


def binary_output(reply):
    assert reply.status_code == 200, reply.text
    return np.frombuffer(reply.content[int(reply.headers["inference-header-content-length"]) :], np.float32)
