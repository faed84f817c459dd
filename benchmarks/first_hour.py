"""Checks and times hipserve on this node's GPU, and writes a report to send to the maintainers.

A step that fails or hangs is recorded, and the next one runs. The report is rewritten after each.
"""

import argparse
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import hipserve

ROOT = Path(__file__).parents[1]
MINUTES = {"doctor": 1, "runtime": 3, "verify": 5, "tests": 20, "bench": 4, "kernels": 12, "steps": 10, "service": 5}
NEED_TORCH_ON_THE_GPU = ("kernels", "steps", "service")
PACKAGES = ("hip-python", "cuda-bindings", "triton", "torch", "numpy")
MOST_CHARACTERS = 100_000  # of a step's output


def graphs():
    """One for each kind of engine."""
    shapes = {
        "add": [(8192, 4096)] * 2,
        "matmul": [(4096, 4096)] * 2,
        "conv_fprop": [(32, 128, 30, 30), (128, 128, 3, 3)],
        "sdpa": [(4, 16, 2048, 64)] * 3,
    }
    for op, inputs in shapes.items():
        graph = hipserve.Graph(io_data_type="bfloat16")
        result = getattr(graph, op)(*(graph.tensor(f"x{number}", dims) for number, dims in enumerate(inputs)))
        (result[0] if isinstance(result, tuple) else result).set_output()
        yield op, graph


def commands(device, folder):
    """Each step's arguments to Python. They run from the simplest to the most demanding."""
    files = []
    for name, graph in graphs():
        files.append(folder / name)
        files[-1].write_bytes(graph.serialize())
    on_device, pytest = f"--device={device}", ["-m", "pytest", "-q", "--tb=short", "-pno:cacheprovider"]
    return {
        "doctor": ["-m", "hipserve", "doctor", on_device],
        "runtime": [*pytest, "tests/runtime/test_contract.py", "tests/runtime/test_executor.py"],
        "verify": ["-m", "hipserve", "verify", on_device],
        "tests": [*pytest, "-n4", "tests/devices", "tests/service", "tests/torch", "tests/deploy/test_devices.py"],
        "bench": ["-m", "hipserve", "bench", on_device, *files],
        "kernels": ["-m", "benchmarks.kernels", "--peers=eager", f"--output={folder}/kernels.json"],
        "steps": ["-m", "benchmarks.steps", "--compiled", f"--output={folder}/steps.json"],
        "service": ["-m", "benchmarks.service", on_device, f"--output={folder}/service.json"],
    }


def run(arguments, environment, seconds):
    """The result and the output. The step has a process group of its own, so that none of its workers outlives it."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        process = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, process_group=0, **streams)
        try:
            result = "passed" if (status := process.wait(seconds)) == 0 else f"failed with status {status}"
        except subprocess.TimeoutExpired:
            result = f"failed to end within {seconds:g} s"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        text = output.read()
    if len(text) > MOST_CHARACTERS:
        text = f"{text[: MOST_CHARACTERS // 2]}\n[...]\n{text[-MOST_CHARACTERS // 2 :]}"
    return result, text


def torch_sees_a_gpu():
    return run(["-c", "import torch; assert torch.cuda.is_available()"], os.environ, 120)[0] == "passed"


def describe_software():
    versions = {"hipserve": hipserve.__version__, "python": platform.python_version(), "linux": platform.release()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    with suppress(OSError):
        versions["amdgpu"] = Path("/sys/module/amdgpu/version").read_text().strip()
    with suppress(OSError, subprocess.CalledProcessError):
        describe = ["git", "describe", "--always", "--dirty"]
        versions["commit"] = subprocess.check_output(describe, cwd=ROOT, text=True, stderr=subprocess.DEVNULL).strip()
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def render(device, steps):
    lines = [f"# hipserve on {device}", "", describe_software(), "", "| Step | Result | Seconds |", "|---|---|---|"]
    lines += [f"| {name} | {result} | {seconds:.0f} |" for name, result, seconds, _ in steps]
    for name, _, _, output in steps:
        lines += ["", f"## {name}", "", "````text", output.rstrip(), "````"] if output else []
    return "\n".join(lines).replace(f"{ROOT}/", "").replace(f"{Path.home()}/", "~/") + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="hip:0", help="hip:0, cuda:0 or cpu")
    parser.add_argument("--only", nargs="+", choices=MINUTES, default=list(MINUTES), help="the steps to run")
    parser.add_argument("--patience", type=float, default=1.0, help="multiplies each step's time limit")
    parser.add_argument("--output", type=Path, default=Path("hipserve-report.md"))
    arguments, steps = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        # No token reaches the steps, and so none can reach the report.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HIPSERVE_")}
        environment |= {"HIPSERVE_TEST_DEVICES": arguments.device, "HIPSERVE_CACHE_DIR": f"{folder}/cache"}
        for name, command in commands(arguments.device, Path(folder)).items():
            if name not in arguments.only:
                continue
            print(f"{name}: ", end="", flush=True)
            began = time.monotonic()
            if name in NEED_TORCH_ON_THE_GPU and not torch_sees_a_gpu():
                result, output = "skipped: it needs a build of PyTorch for this GPU", ""
            else:
                result, output = run(command, environment, 60 * MINUTES[name] * arguments.patience)
            print(result)
            steps.append((name, result, time.monotonic() - began, output))
            arguments.output.write_text(render(arguments.device, steps))
    print(f"the report is {arguments.output}")
    results = [result for _, result, _, _ in steps]
    sys.exit("passed" not in results or any(result.startswith("failed") for result in results))


if __name__ == "__main__":
    main()
