"""The HIP runtime through the real hip-python. A process loads one libamdhip64, so the stub gets its own."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

FAULT_AND_HANG = """
import os, pathlib, threading, pytest
from hipserve.runtime import DeviceFault, find_devices, open_device
from tests.runtime.support import load_add_scalar

assert find_devices()[0] == "hip:0"
device, control = open_device("hip:0"), pathlib.Path(os.environ["HIP_STUB_CONTROL"])
stream, x = device.create_stream(), device.allocate(8)
launch = device.prepare(load_add_scalar(device), (1, 1, 1), [x, x, 1, 0])

control.write_text("hang")
launch(stream)
threading.Timer(0.2, control.write_text, ["fault"]).start()  # runs only if the wait releases the GIL
with pytest.raises(DeviceFault, match="hipStreamSynchronize failed on hip:0 with hipErrorIllegalAddress"):
    device.synchronize(stream)
control.unlink()
with pytest.raises(DeviceFault):
    launch(stream)
"""


def python(environment, *arguments):
    environment = os.environ | environment | {"HIPSERVE_TEST_DEVICES": "hip:0"}
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, cwd=ROOT, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_keeps_the_contract(hip_stub):
    report = python(hip_stub, "-m", "pytest", "-v", "-pno:cacheprovider", "tests/runtime/test_contract.py")
    assert "test_prepared_launch_can_be_repeated[hip:0] PASSED" in report


def test_wait_releases_the_gil_and_a_fault_sticks(hip_stub):
    python(hip_stub, "-c", FAULT_AND_HANG)
