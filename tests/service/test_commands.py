"""The command line, as a user types it."""

import dataclasses
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import hipserve
from hipserve.cli.run import save_tensors
from hipserve.cli.serve import spell
from hipserve.errors import InvalidRequest
from hipserve.settings import Settings
from tests.service.support import COMMAND, CONVOLVED, DEVICE, IMAGE, ONES, convolution, environment, relu

ROOT = Path(__file__).parents[2]


@pytest.fixture
def command(tmp_path):
    (tmp_path / "graph.json").write_text(convolution().to_json())

    def run(*arguments, status=0, **variables):
        variables = environment(HIPSERVE_CACHE_DIR=str(tmp_path / "cache")) | variables
        done = subprocess.run(
            [*COMMAND, *arguments], cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=200
        )
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout

    return run


def lines_of_json(text):
    return [json.loads(line) for line in text.splitlines()]


def test_run_starts_a_private_service_and_writes_safetensors(command, tmp_path):
    safetensors.numpy.save_file({"x": IMAGE, "w": ONES}, tmp_path / "in")
    assert "76.5" in command("run", "graph.json", "--inputs=in", "--output=out", f"--device={DEVICE}")
    assert safetensors.numpy.load_file(tmp_path / "out")["y"].ravel().tolist() == CONVOLVED


def test_run_verify_and_bench_use_a_running_service(command, server):
    url = f"--url={server.url}"
    (output,) = lines_of_json(command("run", "graph.json", url, "--json"))
    assert output["shape"] == [1, 1, 2, 2] and output["min"] < output["max"]
    checks = lines_of_json(command("verify", "graph.json", url, "--json"))
    assert len(checks) >= 2 and checks[0]["engine"] == "default" and {check["result"] for check in checks} == {"ok"}
    assert "nothing was checked" in command("verify", "graph.json", url, "--engine=TRITON_MATMUL", status=1)
    times = lines_of_json(command("bench", "graph.json", url, "--json", "--repeats=3"))
    assert [time["engine"] for time in times] == [check["engine"] for check in checks]
    for time in times:
        assert (
            np.isclose(time["gb_per_second"], (64 + 36 + 16) / time["microseconds"] / 1000)
            and 0 < time["share_of_peak"] < 1
        )


def test_plan_fills_a_cache_with_no_device_that_a_service_then_hits(command, server, tmp_path):
    (tmp_path / "relu").write_bytes(relu(19, name="planned ahead").serialize())
    options = f"--target={server.device().target}", f"--cache-dir={server.cache}"
    plans = lines_of_json(command("plan", "graph.json", "relu", "--json", *options))
    compiled, built = (
        server.metric("hipserve_kernels_compiled_total"),
        server.http.post("/v2/plans", content=(tmp_path / "relu").read_bytes()),
    )
    assert len(plans) == 2 and built.json() == plans[1] | {"cache": "disk", "device": DEVICE}
    assert server.metric("hipserve_kernels_compiled_total") == compiled


def test_plan_compiles_for_an_amd_gpu_and_shows_a_kernel(command, tmp_path):
    (tmp_path / "relu").write_bytes(relu(19).serialize())
    table = command("plan", "relu", "--target=gfx942")
    assert all(word in table for word in ("gfx942", "cache miss", "TRITON_FUSED", "relu_fwd", "152"))
    assert "@triton.jit" in command("plan", "relu", "--source=0")


def test_convert_loses_nothing(command, tmp_path):
    command("convert", "graph.json", "graph.bin")
    command("convert", "graph.bin", "back.JSON")
    assert (tmp_path / "back.JSON").read_text() == convolution().to_json()
    assert hipserve.Graph.deserialize((tmp_path / "graph.bin").read_bytes()).digest() == convolution().digest()


@pytest.mark.parametrize(
    "arguments, variables, words",
    [
        ("serve --port=0 --prot=1", {}, "--prot"),
        ("serve --port=70000", {}, "--port"),
        ("serve --port=0 --max-request-bytes=much", {}, "--max-request-bytes"),
        ("serve --port=0", {"HIPSERVE_RUN_TIMEOUT": "soon"}, "HIPSERVE_RUN_TIMEOUT"),
        ("serve --port=0", {"HIPSERVE_RUN_TIMOUT": "5"}, "HIPSERVE_RUN_TIMOUT is not a setting; did you mean"),
        ("serve --port=0 --host=0.0.0.0", {}, "needs a token"),
        ("serve --port=0 --token=hunter2", {}, "NAME:SECRET"),
        ("serve --port=0 --device=tpu", {}, "tpu"),
        ("convert absent.json out", {}, "absent.json"),
        ("plan graph.json --target=gfx1", {}, "gfx942"),
        ("plan graph.json --knob=global.benchmarking=1", {}, "--knob: plan has no GPU"),
    ],
)
def test_a_mistake_is_one_line_that_names_it(command, arguments, variables, words):
    usage = words.startswith("--") or words == "HIPSERVE_RUN_TIMEOUT"
    (line,) = command(*arguments.split(), status=2 if usage else 1, **variables).splitlines()
    assert words in line and "hunter2" not in line


def test_a_tilde_that_the_shell_left_means_home(command, tmp_path):
    command("plan", "graph.json", "--target=cpu", "--cache-dir=~/plans", HOME=str(tmp_path / "home"))
    assert (tmp_path / "home/plans").is_dir() and not (tmp_path / "~").exists()


def test_the_docs_list_every_setting_with_its_default():
    page = (ROOT / "docs/command-line.md").read_text()
    for field in dataclasses.fields(Settings):
        default = "" if field.default in (None, ()) else spell(field)
        assert f"| `--{field.name.replace('_', '-')}` | {default} | {field.metadata['help']} |" in page


def test_a_name_that_safetensors_reserves_leaves_the_file_as_it_was(tmp_path):
    (tmp_path / "out").write_text("earlier")
    with pytest.raises(InvalidRequest, match="__metadata__"):
        save_tensors(tmp_path / "out", {"__metadata__": np.zeros(2, np.float32)})
    assert (tmp_path / "out").read_text() == "earlier"
