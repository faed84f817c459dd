"""The example engine, installed as a user would install it, beside a plugin that does not load."""

import shutil
import sys

import numpy as np
import pytest

import hipserve
from hipserve import verify
from tests.deploy.support import ROOT, add_relu, call, fake_package, on_python_path, rows, saved
from tests.harness import device_names
from tests.service.support import Server, relu

DEVICE = device_names()[-1]
pytestmark = pytest.mark.skipif(DEVICE == "cpu", reason="the example engine needs a GPU or the interpreter")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    source, site = shutil.copytree(ROOT / "examples/plugin", folder / "source"), folder / "site"
    call(sys.executable, "-m", "pip", "install", "--no-index", "--no-build-isolation", f"--target={site}", source)
    fake_package(site, "broken", "1", "[hipserve.engines]\nbroken = absent:Engine\n")
    return on_python_path(site)


@pytest.fixture(scope="module")
def server(installed, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), devices=[DEVICE], env=installed) as server:
        yield server


def engines_of(plan):
    return [step.engine for step in plan.steps]


def test_it_is_listed_and_the_broken_one_is_named(server):
    first, *others = server.client.engines()
    assert (first.name, [knob.name for knob in first.knobs]) == ("ADD_RELU", ["add_relu.warps"])
    (line,) = [line for line in server.logs() if "plugin" in line]
    assert line["plugin"] == "broken" and "absent" in line["reason"]
    assert engines_of(server.client.build(relu(3))) == ["TRITON_FUSED"] and len(others) >= 6


@pytest.mark.parametrize("knobs", [{}, {"add_relu.warps": 0, "global.benchmarking": 1}])
def test_it_is_chosen(server, knobs):
    plan = server.client.build(add_relu(4), knobs=knobs)
    assert engines_of(plan) == ["ADD_RELU"]
    y = plan.execute({"a": np.float32([1, -3, np.nan, np.inf]), "b": np.ones(4, np.float32)})["y"]
    np.testing.assert_array_equal(y, [2, 0, np.nan, np.inf])


def test_it_is_verified_and_timed(server, tmp_path):
    arguments = saved(add_relu(3, 401), tmp_path), f"--url={server.url}", "--engine=ADD_RELU"
    (checked,), (timed,) = rows("verify", *arguments), rows("bench", *arguments, "--repeats=2")
    assert (checked["engine"], checked["result"]) == ("ADD_RELU", "ok")
    assert timed["engine"] == "ADD_RELU" and timed["microseconds"] > 0


@pytest.mark.parametrize("b, keep_sum, reason", [((1, 3), False, "one shape"), ((2, 3), True, "does not store")])
def test_what_it_declines_goes_to_the_others(server, b, keep_sum, reason):
    graph = hipserve.Graph()
    graph.relu(graph.add(graph.tensor("a", (2, 3)), graph.tensor("b", b)).set_output(keep_sum)).set_output()
    assert reason in server.client.query(graph)[0].reason
    plan, inputs = server.client.build(graph), verify.random_inputs(graph)
    assert engines_of(plan) == ["TRITON_FUSED"]
    assert not verify.compare(graph, verify.reference(graph, inputs), plan.execute(inputs))


def test_it_compiles_for_an_amd_gpu(installed, tmp_path):
    (plan,) = rows("plan", saved(add_relu(4096), tmp_path), f"--cache-dir={tmp_path}/cache", env=installed)
    assert plan["target"] == "gfx942"
    assert plan["steps"][0]["kernels"] == [{"name": "add_relu", "grid": [4, 1, 1], "block": [256, 1, 1]}]
