"""The report of `python -m benchmarks.first_hour`."""

import os
import sys

from benchmarks import first_hour
from tests.deploy.support import ROOT, call


def test_a_failed_step_is_reported_and_the_next_one_runs(hip_stub, tmp_path):
    options = "--device=hip:0", "--only", "doctor", "verify", f"--output={tmp_path}/report.md"
    env = hip_stub | {"HIP_STUB_ARCHITECTURE": "gfx906", "HIPSERVE_TOKEN": "job:hunter2"}
    call(sys.executable, "-m", "benchmarks.first_hour", *options, cwd=ROOT, env=env, status=1)
    report = (tmp_path / "report.md").read_text()
    assert "| doctor | failed with status 1 |" in report and "| verify | failed with status 1 |" in report
    assert "HIP 7.15" in report and report.count("'gfx906'") == 2 and "hunter2" not in report


def test_a_step_that_hangs_keeps_its_output():
    hang = "import time; print('so far', flush=True); time.sleep(100)"
    assert first_hour.run(["-Sc", hang], os.environ, 1) == ("failed to end within 1 s", "so far\n")


def test_the_steps_name_tests_and_modules_that_exist(tmp_path):
    commands = first_hour.commands("hip:0", tmp_path)
    assert commands.keys() == first_hour.MINUTES.keys()
    for word in map(str, (word for command in commands.values() for word in command)):
        if word.startswith("tests/"):
            assert (ROOT / word).exists()
        if word.startswith("benchmarks."):
            assert any(ROOT.glob(f"{word.replace('.', '/')}*"))
