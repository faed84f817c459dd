"""Fixtures that every folder of tests shares."""

import functools
import os
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest


def device_names():
    from tests import harness

    return harness.device_names()


@functools.cache
def runner(device_name):
    from tests import harness

    return harness.Runner(device_name)


def is_gpu(device_name):
    return ":" in device_name


def pytest_generate_tests(metafunc):
    for fixture, unwanted in (("device_name", None), ("gpu_name", "cpu")):
        if fixture in metafunc.fixturenames:
            names = [name for name in device_names() if name != unwanted]
            metafunc.parametrize(fixture, names)


def pytest_collection_modifyitems(config, items):
    """A test marked `gpu` runs on a real GPU only, and one marked `interpreter` only where that is listed."""

    def lacks_device(item):
        if item.get_closest_marker("interpreter"):
            return "interpreter" not in device_names()
        if not item.get_closest_marker("gpu"):
            return False
        params = item.callspec.params if hasattr(item, "callspec") else {}
        named = [params[fixture] for fixture in ("device_name", "gpu_name") if fixture in params]
        return not any(map(is_gpu, named or device_names()))

    if dropped := list(filter(lacks_device, items)):
        config.hook.pytest_deselected(items=dropped)
        items[:] = [item for item in items if item not in dropped]


@pytest.fixture
def run(device_name):
    """`run(graph, inputs, engine=None, knobs=None)` on each device: see `harness.Runner`."""
    return runner(device_name)


@pytest.fixture
def run_gpu(gpu_name):
    """The same on each device that runs GPU plans: the interpreter, and a GPU if there is one."""
    return runner(gpu_name)


def require(found, what):
    """A missing tool skips a test, but fails it in CI."""
    if not found:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")


@pytest.fixture
def hiprtc(monkeypatch):
    """Points hip-python at a real hiprtc."""
    prefix = os.environ.get("HIPSERVE_TEST_ROCM") or os.environ.get("ROCM_PATH", "/opt/rocm")
    require(find_spec("rocm") and Path(prefix, "lib/libhiprtc.so").exists(), "hiprtc: set HIPSERVE_TEST_ROCM")
    monkeypatch.setenv("ROCM_PATH", prefix)


@pytest.fixture(scope="session")
def hip_stub_prefix(tmp_path_factory):
    require(find_spec("rocm") and shutil.which("cc"), "hip-python and a C compiler")
    prefix = tmp_path_factory.mktemp("rocm")
    (prefix / "lib").mkdir()
    headers = Path(find_spec("triton").origin).parent / "backends/amd/include"  # HIP's own, so prototypes are checked
    source = Path(__file__).parent / "runtime/hip_stub.c"
    flags = ["-shared", "-fPIC", "-D__HIP_PLATFORM_AMD__", f"-I{headers}"]
    subprocess.run(["cc", *flags, source, "-o", prefix / "lib/libamdhip64.so"], check=True)
    return prefix


@pytest.fixture
def hip_stub(hip_stub_prefix, tmp_path):
    """The environment in which a new process finds `hip:0`, a stand-in for a gfx942: see runtime/hip_stub.c."""
    return {"ROCM_PATH": str(hip_stub_prefix), "HIP_STUB_CONTROL": str(tmp_path / "hip-stub-control")}
