"""Times kernels beside PyTorch's and writes the figures as JSON. Times are microseconds."""

import argparse
import fnmatch
import json
import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor, wait
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.kernels import attention, contraction, layers, memory, timing, width  # noqa: F401  (they register their cases)
from benchmarks.kernels.case import FAMILIES, build
from hipserve.engines.contract import BENCHMARKING
from hipserve.engines.toolchain import compile_kernel
from hipserve.errors import UnsupportedGraph
from hipserve.planner import Options, draft
from hipserve.target import Target
from hipserve.worker import tuner

TUNED = Options(knobs={BENCHMARKING.name: 1})
RESULTS = Path(__file__).parent.parent / "results"


def drafted(name, target, tune):
    return draft(build(name).graph, Target.named(target), TUNED if tune else Options())


def compile_candidate(source, target):
    try:
        return compile_kernel(source, Target.named(target))
    except UnsupportedGraph:
        return None


def warm_peer(name):
    """Fills torch.compile's disk cache, so that the peers compile in parallel too."""
    case = build(name)
    timing.compiled(case.function)(*timing.random_inputs(case))
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def measure(gpu, name, first, binaries, peers):
    case = build(name)
    inputs = timing.random_inputs(case)
    expected = timing.reference(case, inputs)
    default, error = gpu.time_plan(case, first.plan, binaries, inputs, expected)
    result = {"name": name, "family": FAMILIES[name], "ours": default, "ours_default": default}
    plan = first.plan
    choices = {trial.key: tuner.choose(gpu.device, trial, binaries) for trial in first.trials}
    if any(choices.values()):
        plan = draft(case.graph, gpu.device.target, TUNED, choices).plan
        result["ours"], tuned_error = gpu.time_plan(case, plan, binaries, inputs, expected)
        error = max(error, tuned_error)
    if error > timing.tolerance(case):  # a wrong result has no time
        result |= {"ours": None, "ours_default": None}
    functions = {"eager": case.function, **case.peers} if "eager" in peers else {}
    if "compiled" in peers and case.function:
        functions["compiled"] = timing.compiled(case.function)
    times = {}
    for peer, function in functions.items():
        try:
            times |= {peer: gpu.time_peer(function, inputs)} if function else {}
        except Exception as failure:  # each vendor's PyTorch lacks some kernels
            print(f"{name}: the peer {peer} failed: {failure!r:.300}")
    kernels = sum(len(step.calls) for step in plan.steps)
    return result | {"peers": times, "floor": gpu.floor(case), "error": error, "kernels": kernels}


def summarize(results):
    for family in dict.fromkeys(result["family"] for result in results):
        timed = [result for result in results if result["family"] == family and result["ours"] and result["peers"]]
        speeds = {result["name"]: min(result["peers"].values()) / result["ours"] for result in timed}
        if speeds:
            worst = ", ".join(f"{name} {speeds[name]:.2f}x" for name in sorted(speeds, key=speeds.get)[:5])
            untuned = statistics.geometric_mean(result["ours_default"] / result["ours"] for result in timed)
            mean = statistics.geometric_mean(speeds.values())
            print(f"{family}: {mean:.2f}x the best peer; untuned plans take {untuned:.2f}x as long; worst: {worst}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    standard = ["memory", "contraction", "attention", "example"]
    parser.add_argument(
        "cases", nargs="*", default=standard, help="families (these, layers, width and unseen) or name patterns"
    )
    parser.add_argument("--peers", nargs="*", default=["eager", "compiled"])
    parser.add_argument("--untuned", action="store_true")
    parser.add_argument("--output", type=Path, default=RESULTS / "kernels.json")
    arguments = parser.parse_args()
    names = [name for name in FAMILIES if any(fnmatch.filter([name, FAMILIES[name]], each) for each in arguments.cases)]
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        pool.submit(int).result()  # the workers start before this process touches the GPU
        gpu = timing.Gpu()
        target = gpu.device.target.name
        drafts = {name: pool.submit(drafted, name, target, not arguments.untuned) for name in names}
        warming = [
            pool.submit(warm_peer, name) for name in names if "compiled" in arguments.peers and build(name).function
        ]
        sources = {digest: source for each in drafts.values() for digest, source in each.result().sources.items()}
        compiling = {digest: pool.submit(compile_candidate, source, target) for digest, source in sources.items()}
        binaries = {digest: each.result() for digest, each in compiling.items() if each.result()}
        wait(warming)
    versions = {"torch": torch.__version__, "triton": version("triton"), "cudnn": torch.backends.cudnn.version()}
    report = {"device": torch.cuda.get_device_name(), "versions": versions, "cases": []}
    for name in names:
        report["cases"].append(measure(gpu, name, drafts[name].result(), binaries, arguments.peers))
        print(*(f"{key}={value}" for key, value in report["cases"][-1].items() if key != "family"), flush=True)
        arguments.output.write_text(json.dumps(report, indent=1) + "\n")
    summarize(report["cases"])


if __name__ == "__main__":
    main()
