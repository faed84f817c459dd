"""Running our commands and other people's programs."""

import json
import os
import shutil
import socket
import subprocess
import sysconfig
from contextlib import contextmanager
from pathlib import Path

import hipserve
from tests.conftest import require
from tests.service.support import COMMAND, environment

ROOT = Path(__file__).parents[2]
DOCKER = ROOT / "docker"


def tool(name):
    folders = [sysconfig.get_path("scripts"), os.environ["PATH"], "/usr/sbin"]
    require(path := shutil.which(name, path=os.pathsep.join(folders)), f"{name}: see tests/tools.txt")
    return path


def call(*command, status=0, env=None, timeout=250, **options):
    done = subprocess.run(
        command, env=environment(**env or {}), capture_output=True, text=True, timeout=timeout, **options
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def rows(*arguments, command=COMMAND, **options):
    """What one of our commands reports."""
    return [json.loads(line) for line in call(*command, *arguments, "--json", **options).stdout.splitlines()]


@contextmanager
def running(*command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def on_python_path(*folders):
    return {"PYTHONPATH": os.pathsep.join([*map(str, folders), *filter(None, [os.environ.get("PYTHONPATH")])])}


def fake_package(folder, name, version, entry_points=""):
    """Only its metadata. With `folder` on the path, it hides an installed package's."""
    (info := folder / f"{name}-{version}.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (info / "entry_points.txt").write_text(entry_points)


def add_relu(*dims):
    graph = hipserve.Graph()
    graph.relu(graph.add(graph.tensor("a", dims), graph.tensor("b", dims))).set_output().set_name("y")
    return graph


def saved(graph, folder):
    (path := folder / "graph.json").write_text(graph.to_json())
    return path
