"""Times whole training steps beside PyTorch's and writes the figures as JSON. Times are microseconds.

A step is forward, cross-entropy, backward and the update, with bfloat16 compute and float32 weights.
`ours` and the peers are device time around a graph replay. `from_client` is the wall time of `Trainer.step`.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
import torchvision
from torch.nn.functional import cross_entropy

import hipserve
from benchmarks import llama
from hipserve.torch import Trainer
from hipserve.torch.state import layout

IMAGES, TEXTS, RUNS = 128, 8, 20
RESULTS = Path(__file__).parent / "results"


def vision(name, side, device, **options):
    model = torchvision.models.get_model(name, **options)
    # Residual branches start small, or bfloat16 would drown the gradients that are checked. Zeros would hide them.
    for key, each in model.named_parameters():
        if key.endswith("weight") and not each.any():
            torch.nn.init.normal_(each, std=0.05)
    model.to(device, memory_format=torch.channels_last)
    images = torch.randn(IMAGES, 3, side, side).to(device, memory_format=torch.channels_last)
    labels = torch.randint(1000, (IMAGES,)).to(device)
    return model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), images, labels


def language(device):
    model = llama.Llama().to(device)
    tokens = torch.randint(llama.VOCABULARY, (TEXTS, llama.LENGTH + 1)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, fused=True, capturable=device == "cuda")
    return model, optimizer, tokens[:, :-1].contiguous(), tokens[:, 1:].flatten()


MODELS = {
    "resnet18": partial(vision, "resnet18", 32, zero_init_residual=True),
    "resnet50": partial(vision, "resnet50", 224, zero_init_residual=True),
    "vit_b_16": partial(vision, "vit_b_16", 224),
    "mobilenet_v3": partial(vision, "mobilenet_v3_large", 224, dropout=0.0),  # or gradients would not compare
    "llama": language,
}


def setup(name, device="cpu"):
    """The model, its optimizer, and a batch of inputs and labels: the same numbers on every device."""
    torch.manual_seed(0)
    return MODELS[name](device)


def microseconds(work):
    start = time.perf_counter()
    work()
    return round((time.perf_counter() - start) * 1e6)


def median(measure):
    return round(statistics.median(measure() for _ in range(RUNS)))


class Ours:
    """A trainer on a service of its own, after its first step."""

    def __init__(self, client, name, knobs):
        model, optimizer, self.inputs, self.labels = setup(name)
        self.trainer = Trainer(client, model, optimizer, cross_entropy, autocast=torch.bfloat16, knobs=knobs)
        like = layout(self.inputs.dtype, tuple(self.inputs.shape), self.inputs.stride())
        self.resident = client.upload(self.inputs, like), client.upload(self.labels)
        build, posted = client.build, []

        def noting_the_time(*arguments, **options):
            posted.append(time.perf_counter())
            return build(*arguments, **options)

        client.build = noting_the_time
        whole = microseconds(self.step)
        self.start = round((time.perf_counter() - posted[0]) * 1e6)
        self.capture = whole - self.start

    def step(self):
        self.trainer.step(*self.resident)

    def device_time(self):
        self.trainer.timed = True
        self.step()
        self.trainer.timed = False
        return self.trainer.timings["device"] * 1e6

    def from_client(self):
        batches = self.trainer.prefetch([(self.inputs, self.labels)] * (RUNS + 8))
        for _ in range(6):  # each set of buffers is captured on its second use
            self.trainer.step(*next(batches))
        prefetched = median(lambda: microseconds(lambda: self.trainer.step(*next(batches))))
        batches.close()  # or later steps would find the batch still on the device
        return {
            "prefetched": prefetched,
            "resident": median(lambda: microseconds(self.step)),
            "on_the_wire": median(lambda: microseconds(lambda: self.trainer.step(self.inputs, self.labels))),
        }


def measure_ours(name, folder, knobs):
    """Leaves the weights after the first step in the folder."""
    with hipserve.local(cache_dir=folder / "cache") as client:
        ours = Ours(client, name, knobs)
        torch.save(ours.trainer.state_dict(), folder / "weights")
        ours.step()
        elapsed, (device, *_), (plan,) = median(ours.device_time), client.devices(), ours.trainer.plans
        return {
            "time": elapsed,
            "start": ours.start,
            "capture": ours.capture,
            "memory": device.memory_used_bytes + device.memory_idle_bytes,
            "kernels": sum(len(step.kernels) for step in plan.steps),
            "from_client": ours.from_client(),
            "device": device.product,
        }


def measure_warm_start(name, folder):
    with hipserve.local(cache_dir=folder / "cache") as client:
        ours = Ours(client, name, {})
        assert ours.trainer.plans[0].cache == "disk"
        return ours.start


def peer_step(model, optimizer, inputs, labels):
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        loss = cross_entropy(model(inputs), labels)
    loss.backward()
    optimizer.step()


def measure_peer(name, folder, peer):
    os.environ |= {"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"), "TRITON_CACHE_DIR": str(folder / "triton")}
    torch.backends.cudnn.benchmark = True
    torch.cuda.set_stream(stream := torch.cuda.Stream())
    model, optimizer, *batch = setup(name, "cuda")
    forward = torch.compile(model, dynamic=False) if peer == "compiled" else model

    def step():
        peer_step(forward, optimizer, *batch)
        torch.cuda.synchronize()

    start = microseconds(step)
    after = on_the_host(model)
    step()
    torch.cuda.reset_peak_memory_stats()
    step()
    memory = torch.cuda.max_memory_allocated()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        peer_step(forward, optimizer, *batch)

    def replay():
        began, ended = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        began.record()
        graph.replay()
        ended.record()
        ended.synchronize()
        return began.elapsed_time(ended) * 1000

    figures = {"time": median(replay), "start": start, "memory": memory}
    if peer == "eager":
        figures["errors"] = update_errors(name, "cuda", torch.load(folder / "weights"), after)
    return figures


def on_the_host(model):
    return {key: each.detach().to("cpu", copy=True) for key, each in model.state_dict().items()}


def update_errors(name, device, *afters):
    """How far each set of weights is from those after a first step in float64, relative to that step."""
    torch.backends.cudnn.benchmark = False
    model, optimizer, inputs, labels = setup(name, device)
    weights = dict(model.double().named_parameters())
    before = {key: each.detach().clone() for key, each in weights.items()}
    has_statistics = any(isinstance(module, torch.nn.BatchNorm2d) for module in model.modules())
    parts = 1 if has_statistics else 8  # to save memory
    for x, y in zip(inputs.chunk(parts), labels.chunk(parts), strict=True):
        (cross_entropy(model(x.double() if x.is_floating_point() else x), y) / parts).backward()
    optimizer.param_groups[0] |= {"fused": None, "capturable": False}
    optimizer.step()

    @torch.no_grad()
    def distance(others):
        return float(torch.stack([(each - others[key].to(each)).norm() for key, each in weights.items()]).norm())

    return [round(distance(after) / distance(before), 4) for after in afters]


def apart(function, *arguments):
    """In a process of its own, so that every start is cold and all memory comes back."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        figures = pool.submit(function, *arguments).result()
    print(function.__name__, arguments[0], figures, flush=True)
    return figures


def measure(name, folder, peers, tuned):
    default = apart(measure_ours, name, folder, {})
    warm = apart(measure_warm_start, name, folder) if name == "resnet50" else None
    ours = apart(measure_ours, name, folder, {"global.benchmarking": 1}) if tuned else default
    theirs = {peer: apart(measure_peer, name, folder, peer) for peer in peers}
    error, eager_error = theirs["eager"]["errors"]
    is_right = error <= 1.5 * eager_error  # a wrong result has no time

    def of_peers(key):
        return {peer: figures[key] for peer, figures in theirs.items()}

    step = {
        "name": f"{name}-step",
        "ours": ours["time"] if is_right else None,
        "ours_default": default["time"] if is_right else None,
        "tuned": tuned,
        "peers": of_peers("time"),
        "error": error,
        "eager_error": eager_error,
        "from_client": ours["from_client"],
        "kernels": ours["kernels"],
        "peak_bytes": {"ours": default["memory"], **of_peers("memory")},
    }
    cold = {"name": f"{name}-cold", "ours": default["start"], "capture": default["capture"], "peers": of_peers("start")}
    return ours["device"], [step, cold, *([{"name": f"{name}-warm", "ours": warm, "peers": {}}] if warm else [])]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--compiled", nargs="*", choices=MODELS, default=MODELS, help="where torch.compile is a peer")
    parser.add_argument("--tuned", nargs="*", choices=MODELS, default=MODELS, help="where the tuned plan is timed too")
    parser.add_argument("--output", type=Path, default=RESULTS / "steps.json")
    arguments = parser.parse_args()
    multiprocessing.set_forkserver_preload(["torch._dynamo", "torchvision", "hipserve.torch"])
    report = {"device": None, "versions": {name: version(name) for name in ("torch", "triton")}, "cases": []}
    for name in arguments.models:
        peers = ["eager", *["compiled"] * (name in arguments.compiled)]
        with tempfile.TemporaryDirectory() as folder:
            report["device"], cases = measure(name, Path(folder), peers, name in arguments.tuned)
        report["cases"] += cases
        arguments.output.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
