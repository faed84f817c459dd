"""Installations outside the checkout. These download packages, so they are not in the default run."""

import json
import shutil
import ssl
import subprocess
import sys

import pytest

import hipserve
from tests.conftest import require
from tests.deploy.support import ROOT, add_relu, call, free_port, rows, saved, tool
from tests.service.support import CONVOLVED, IMAGE, ONES, convolution

pytestmark = [pytest.mark.exhaustive, pytest.mark.timeout(3600)]
LONG = {"timeout": 1800}


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_a_fresh_environment_runs_a_graph_and_compiles_one(origin, tmp_path):
    call(sys.executable, "-m", "venv", tmp_path / "venv")
    pip, url = tmp_path / "venv/bin/pip", f"git+file://localhost{ROOT}"
    if origin == "wheel":
        call(pip, "wheel", "--no-deps", f"--wheel-dir={tmp_path}", ROOT)
        url = next(tmp_path.glob("*.whl")).as_uri()
    command, graph = [tmp_path / "venv/bin/hipserve"], saved(add_relu(3, 100), tmp_path)
    outside = {"cwd": tmp_path, "env": {"PYTHONPATH": "", "HIPSERVE_CACHE_DIR": str(tmp_path / "cache")}}

    call(pip, "install", "--no-compile", f"hipserve @ {url}", **outside, **LONG)
    (y,) = rows("run", graph, "--device=cpu", command=command, **outside)
    assert y["shape"] == [3, 100] and 0 == y["min"] < y["max"]
    (line,) = call(*command, "plan", graph, "--target=gfx942", status=1, **outside).stderr.splitlines()
    assert "[rocm]" in line

    call(pip, "install", "--no-compile", f"hipserve[rocm] @ {url}", **outside, **LONG)
    (plan,) = rows("plan", graph, "--target=gfx942", command=command, **outside)
    assert (plan["target"], plan["cache"], plan["steps"][0]["engine"]) == ("gfx942", "miss", "TRITON_FUSED")
    assert "torch" not in call(pip, "list", **outside).stdout
    shutil.rmtree(tmp_path / "venv")


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    """The command, with a store of its own that has a Debian 12 as `base`, and the same with this Python as `plain`."""
    folder = tmp_path_factory.mktemp("images")
    command = [tool("buildah"), "--storage-driver=vfs", f"--root={folder}/store", f"--runroot={folder}/run"]
    require(call("id", "-u").stdout == "0\n", "root, for debootstrap")
    call(tool("debootstrap"), "--variant=minbase", "bookworm", folder / "base/root", **LONG)
    shutil.copy(ssl.get_default_verify_paths().cafile, folder / "base/root/etc/host.pem")  # trust what this host does
    (folder / "base/Dockerfile").write_text("FROM scratch\nCOPY root /\nENV PIP_CERT=/etc/host.pem\n")
    call(*command, "build", "--isolation=chroot", "--tag=base", folder / "base", **LONG)
    unwanted = shutil.ignore_patterns("site-packages", "test", "__pycache__")
    shutil.copytree(sys.base_prefix, folder / "plain/local", symlinks=True, ignore=unwanted)
    packages = "apt-get update && apt-get install --yes ca-certificates libffi8 libsqlite3-0"
    (folder / "plain/Dockerfile").write_text(f"FROM base\nCOPY local /usr/local\nRUN {packages} && ldconfig\n")
    call(*command, "build", "--isolation=chroot", "--tag=plain", folder / "plain", **LONG)
    yield command
    shutil.rmtree(folder)


@pytest.mark.parametrize("flavor, target", [("cpu", "cpu"), ("rocm", "gfx942"), ("cuda", "sm_90")])
def test_an_image_on_a_local_base_serves_and_compiles(buildah, flavor, target):
    settings = [f"--build-arg={each}" for each in (f"FLAVOR={flavor}", "ROCM_BASE=base", "PYTHON_BASE=plain")]
    options = "--isolation=chroot", "--pull-never", "--format=docker", f"--file={ROOT}/docker/Dockerfile"
    call(*buildah, "build", *options, *settings, f"--tag={flavor}", ROOT, **LONG)
    config = json.loads(call(*buildah, "inspect", "--type=image", flavor).stdout)["Docker"]["config"]
    container = call(*buildah, "from", "--pull-never", flavor).stdout.strip()
    main, healthy = [*config["Entrypoint"], *config["Cmd"]], config["Healthcheck"]["Test"][1:]
    variables = f"HIPSERVE_PORT={free_port()}", "HIPSERVE_HOST=127.0.0.1", "HIPSERVE_DEVICE=cpu"
    inside = [*buildah, "run", "--isolation=chroot", *(f"--env={each}" for each in variables), container, "--"]

    assert call(*inside, "id", "-u").stdout == "10001\n" and "torch" not in call(*inside, "pip", "list").stdout
    assert "needs a token" in call(*inside, *main, "--host=0.0.0.0", status=1).stderr
    call(*inside, *healthy, status=1)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*inside, *main, "--until-stdin-closes"], **pipes) as service:
        with hipserve.Client(service.stdout.readline().strip()) as client:
            assert client.build(convolution()).execute({"x": IMAGE, "w": ONES})["y"].ravel().tolist() == CONVOLVED
        call(*inside, *healthy)
    script = f"cat > /tmp/graph && hipserve plan /tmp/graph --target={target} --json && ls $HIPSERVE_CACHE_DIR"
    plan, *cached = call(*inside, "sh", "-c", script, input=add_relu(9).to_json()).stdout.splitlines()
    assert json.loads(plan)["target"] == target and "kernels" in cached
    call(*buildah, "rm", container)
    call(*buildah, "rmi", flavor)
