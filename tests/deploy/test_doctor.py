"""`hipserve doctor` and `--device auto` on a made-up node: device files and a PCI bus in a folder, and the HIP stub."""

import os
import tomllib

import pytest

from hipserve.runtime import node as real_node
from hipserve.runtime.diagnosis import TRITON_VERSION
from tests.deploy.support import ROOT, call, fake_package, on_python_path, rows, tool
from tests.service.support import COMMAND

# Python runs this in every process. It also hides any NVIDIA GPU of the real node.
SITE = """
import pathlib, sys
sys.modules.update(dict.fromkeys({hidden}))
from hipserve.runtime import node
node.DEV, node.PCI = pathlib.Path("{folder}/dev"), pathlib.Path("{folder}/pci")
"""
MI300, GRAPHICS_CARD, SOUND_CARD = ("0x1002", "0x120000"), ("0x1002", "0x030000"), ("0x1002", "0x040300")


def plug(folder, vendor, kind):
    (slot := folder / "pci/0000:03:00.0").mkdir(parents=True, exist_ok=True)
    (slot / "vendor").write_text(vendor + "\n")
    (slot / "class").write_text(kind + "\n")


class Node:
    """Healthy at first."""

    def __init__(self, folder, stub):
        self.folder, self.cache, self.hidden = folder, folder / "cache", ["cuda.bindings"]
        self.env = stub | on_python_path(folder) | {"HIPSERVE_CACHE_DIR": str(self.cache)}
        self.kfd, self.render = folder / "dev/kfd", folder / "dev/dri/renderD128"
        self.render.parent.mkdir(parents=True)
        self.kfd.touch()
        self.render.touch()
        plug(folder, *MI300)

    def command(self):
        (self.folder / "sitecustomize.py").write_text(SITE.format(folder=self.folder, hidden=self.hidden))
        # Root would open any file.
        return [tool("setpriv"), "--bounding-set=-dac_override", *COMMAND] if os.geteuid() == 0 else COMMAND

    def doctor(self, *arguments, status):
        findings = rows("doctor", *arguments, command=self.command(), env=self.env, status=status)
        return {finding["check"]: f"{finding['result']}: {finding['detail']}" for finding in findings}

    def refusal_to_serve(self):
        done = call(*self.command(), "serve", "--port=0", env=self.env, status=1, timeout=60)
        (line,) = done.stderr.splitlines()
        return line


@pytest.fixture
def node(tmp_path, hip_stub):
    return Node(tmp_path, hip_stub)


def assert_has(text, *words):
    assert all(word in text for word in words), text


def test_a_healthy_node(node):
    node.env["HIP_STUB_DEVICES"] = "2"
    findings = node.doctor(status=0)
    assert (findings["hip library"], findings["hip driver"][:17]) == ("ok: HIP 7.15", "ok: GPUs found: 2")
    assert findings["device hip:0"] == findings["device hip:1"] == "ok: Stub, target gfx942, 4.0 of 4.0 GiB free"
    assert findings["cache"].startswith(f"ok: {node.cache}") and findings["triton"].startswith("ok")


def test_a_node_with_no_gpu_uses_the_cpu(node):
    node.env["HIP_STUB_DEVICES"] = "0"
    node.kfd.unlink()
    plug(node.folder, *SOUND_CARD)
    findings = node.doctor(status=0)
    assert_has(findings["gpu"], "ok", "no AMD or NVIDIA GPU")
    assert findings["device cpu"].startswith("ok")


def test_no_access_to_the_driver(node):
    node.env["HIP_STUB_DEVICES"] = "0"
    node.kfd.chmod(0)
    cause = f"cannot open {node.kfd} (Permission denied)", f"--group-add {node.kfd.stat().st_gid}"
    findings = node.doctor(status=1)
    assert_has(findings["hip driver"], "error", *cause)
    assert "device cpu" not in findings
    assert_has(node.refusal_to_serve(), *cause, "--device cpu")
    assert node.doctor("--device=cpu", status=0)["device cpu"].startswith("ok")


def test_a_missing_library_and_a_missing_device_file_are_both_named(node):
    node.env["ROCM_PATH"] = str(node.folder)
    (node.folder / "lib").mkdir()
    (node.folder / "lib/libamdhip64.so").touch()  # with none, the loader could find the real node's
    node.kfd.unlink()
    findings = node.doctor(status=1)
    assert_has(findings["hip library"], "error", "libamdhip64.so", "ROCM_PATH")
    assert_has(findings["hip driver"], "error", f"{node.kfd} is missing", "amdgpu", "--device /dev/kfd")


def test_missing_bindings(node):
    node.hidden.append("rocm.bindings")
    assert_has(node.refusal_to_serve(), "bindings are missing", "pip install '.[rocm]'")


def test_a_variable_that_hides_every_gpu(node):
    node.env |= {"HIP_STUB_DEVICES": "0", "HIP_VISIBLE_DEVICES": "9"}
    assert_has(node.doctor(status=1)["hip driver"], "error", "HIP_VISIBLE_DEVICES='9'")


def test_an_unknown_architecture(node):
    node.env["HIP_STUB_ARCHITECTURE"] = "gfx906:xnack-"
    assert_has(node.doctor(status=1)["device hip:0"], "error", "'gfx906'", "gfx942", "--device")
    assert_has(node.refusal_to_serve(), "hip:0", "'gfx906'", "gfx942", "--device")


def test_what_does_not_stop_the_service_is_a_warning(node):
    node.env["HIP_STUB_VERSION"] = "60342134"
    fake_package(node.folder, "triton", "3.2.0")
    fake_package(node.folder, "stale", "1", "[hipserve.engines]\nstale = absent:Engine\n")
    plug(node.folder, "0x10de", "0x030200")
    node.cache.mkdir(0o500)
    findings = node.doctor(status=0)
    assert_has(findings["hip library"], "warning", "HIP 6.3", "HIP 7.15", "ROCm 10.0")
    assert_has(findings["triton"], "warning", "3.2.0", "written for 3.9")
    assert_has(findings["cuda driver"], "warning", "leaves out", "'.[cuda]'")
    assert_has(findings["cache"], "warning", "cannot be written", "--cache-dir")
    assert_has(findings["plugin stale"], "warning", "absent")


def test_a_cache_that_others_can_write_to(node):
    node.cache.mkdir()
    node.cache.chmod(0o777)
    assert_has(node.doctor("--device=cpu", status=1)["cache"], "error", str(node.cache), "chmod go-w")


def test_a_container_with_one_gpu_of_several_has_no_obstacle(node, monkeypatch):
    monkeypatch.setattr(real_node, "DEV", node.folder / "dev")
    node.render.with_name("renderD127").mkdir()  # cannot be opened, even by root
    assert real_node.obstacle("hip") is None
    node.render.unlink()
    assert "cannot open" in real_node.obstacle("hip")


@pytest.mark.parametrize("card, expected", [(MI300, True), (GRAPHICS_CARD, True), (SOUND_CARD, False)])
def test_a_gpu_is_seen_on_the_bus_with_no_driver(card, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(real_node, "DEV", tmp_path / "dev")
    monkeypatch.setattr(real_node, "PCI", tmp_path / "pci")
    plug(tmp_path, *card)
    assert (real_node.has_gpu("hip"), real_node.has_gpu("cuda")) == (expected, False)


def test_it_wants_the_triton_that_the_extras_install():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    wanted = f"triton~={TRITON_VERSION}.0"
    assert wanted in extras["rocm"] and wanted in extras["cuda"]
