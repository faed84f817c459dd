"""Rewrites the tables of docs/benchmarks.md, and draws its chart, from the files in benchmarks/results."""

import json
import re
from pathlib import Path
from statistics import geometric_mean, median

ROOT = Path(__file__).parent.parent
PAGE, CHART = ROOT / "docs/benchmarks.md", ROOT / "docs/speed.svg"
FAMILIES = ("memory", "contraction", "attention")


def results(name):
    return json.loads((ROOT / f"benchmarks/results/{name}.json").read_text())


def cases(name, family=None):
    return [case for case in results(name)["cases"] if family in (None, case.get("family"))]


def speed(case):
    return min(case["peers"].values()) / case["ours"]


def table(header, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def machine(name):
    versions = ", ".join(f"{package} {version}" for package, version in results(name)["versions"].items())
    return f"{results(name)['device']}; {versions}."


def peers(case, unit=1, digits=0):
    return ", ".join(f"{peer} {time / unit:,.{digits}f}" for peer, time in case["peers"].items())


def kernel_rows(chosen):
    header = ["Case", "Default", "Tuned", "Peers", "Speed over the best peer", "Share of the floor's speed"]
    rows = [
        [
            f"`{c['name']}`",
            f"{c['ours_default']:.0f}",
            f"{c['ours']:.0f}",
            peers(c),
            f"{speed(c):.2f}x",
            f"{c['floor'] / c['ours']:.0%}",
        ]
        for c in chosen
    ]
    return table(header, rows)


def family(name):
    chosen = cases("kernels", name)
    untuned = geometric_mean(case["ours_default"] / case["ours"] for case in chosen)
    mean = geometric_mean(map(speed, chosen))
    summary = f"Geometric mean: **{mean:.2f}x** the best peer. Default plans take {untuned:.2f}x as long."
    return f"{kernel_rows(chosen)}\n\n{summary}"


def survey(name):
    chosen = sorted(cases(name), key=speed)
    summary = (
        f"{len(chosen)} cases, geometric mean **{geometric_mean(map(speed, chosen)):.2f}x** eager. The worst five:"
    )
    rows = [
        [f"`{case['name']}`", f"{case['ours']:.1f}", peers(case, digits=1), f"{speed(case):.2f}x"]
        for case in chosen[:5]
    ]
    return f"{machine(name)} {summary}\n\n{table(['Case', 'Ours', 'Peer', 'Speed'], rows)}"


def width_by_family():
    groups = {}
    for case in cases("width"):
        groups.setdefault(case["name"].removeprefix("width-").rsplit("-", 3)[0], []).append(speed(case))
    rows = [[name, *(f"{of(speeds):.2f}x" for of in (min, geometric_mean, max))] for name, speeds in groups.items()]
    return table(["Family", "Worst", "Geometric mean", "Best"], rows)


def served():
    ways, rows = ("http", "client", "command", "eager"), []
    for size in ("tiny", "odd", "large"):
        chosen = [case for case in cases("served") if f"-{size}-" in case["name"]]
        spans = (sorted(each[way] / 1000 for each in chosen) for way in ways)
        megabytes = median(each["bytes"] for each in chosen) / 1e6
        rows.append([size, f"{megabytes:.2f}", *(f"{median(span):,.2f} ({span[-1]:,.2f})" for span in spans)])
    header = ["Size", "MB in and out", "Plain HTTP", "Client", "`hipserve run`", "Eager, with no service"]
    return f"{machine('served')}\n\n{table(header, rows)}"


def against_each_peer(name, unit=1, digits=0):
    rows = [
        [
            f"`{case['name']}`",
            f"{case['ours'] / unit:,.{digits}f}",
            peers(case, unit, digits),
            ", ".join(f"{time / case['ours']:.2f}x" for time in case["peers"].values()),
        ]
        for case in cases(name)
    ]
    return f"{machine(name)}\n\n{table(['Case', 'Ours', 'Peers', 'Speed over each'], rows)}"


def steps_from_client():
    rows = [
        [
            f"`{case['name']}`",
            ", ".join(f"{way} {time / 1000:.1f}" for way, time in case["from_client"].items()),
            ", ".join(f"{who} {size / 1e9:.2f}" for who, size in case["peak_bytes"].items()),
        ]
        for case in cases("steps")
        if "from_client" in case
    ]
    return table(["Case", "Wall time of `Trainer.step`, by where the batch is", "Peak device memory, GB"], rows)


def paths():
    def row(case):
        first, *tenfold = case["milliseconds"]
        size = f"{case['size']:,} {case['unit']}" if tenfold else ""
        growth = [f"{tenfold[0]:,.1f}", f"{tenfold[0] / first:.1f}x"] if tenfold else ["", ""]
        return [f"`{case['name']}`", size, f"{first:,.1f}", *growth]

    header = ["Case", "Size", "Time", "At ten times the size", "Growth"]
    return f"{machine('paths')}\n\n{table(header, map(row, cases('paths')))}"


def cpu():
    report, groups = results("cpu"), {}
    for name, row in report["kernels"].items():
        kind = next((word for word in ("depthwise", "grouped 3x3") if word in name), re.split("[ ,]", name)[0])
        groups.setdefault(kind, []).append(row)
    rows = [
        [
            kind,
            len(group),
            f"{min(row['ratio'] for row in group):.1f}x to {max(row['ratio'] for row in group):.1f}x",
            f"{max(row['peak_mb'] - row['tensors_mb'] for row in group):.0f}",
        ]
        for kind, group in groups.items()
    ]
    planning = ", ".join(f"{each['seconds']:.2f} s for {each['nodes']:,} nodes" for each in report["planning"])
    header = ["Kind", "Cases", "Time over PyTorch's", "Most temporary MB"]
    machine = f"{report['processor']}, {report['threads']} thread; NumPy {report['numpy']}, PyTorch {report['torch']}."
    return f"{machine}\n\n{table(header, rows)}\n\nDecoding, validating and planning a graph takes {planning}."


SECTIONS = {
    "machine": lambda: machine("kernels"),
    **{name: lambda name=name: family(name) for name in FAMILIES},
    "example": lambda: kernel_rows(cases("kernels", "example")),
    "layers": lambda: survey("layers"),
    "width": lambda: survey("width"),
    "width-by-family": width_by_family,
    "served": served,
    "service": lambda: against_each_peer("service"),
    "service-cpu": lambda: against_each_peer("service-cpu"),
    "steps": lambda: against_each_peer("steps", 1000, 2),
    "steps-from-client": steps_from_client,
    "paths": paths,
    "cpu": cpu,
}


def rendered():
    def fill(marked):
        return f"<!-- {marked[1]} -->\n{SECTIONS[marked[1]]()}\n<!-- end -->"

    return re.sub(r"<!-- ([\w-]+) -->\n.*?<!-- end -->", fill, PAGE.read_text(), flags=re.DOTALL)


def draw():
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams |= {"svg.hashsalt": "hipserve", "svg.fonttype": "none", "font.size": 9}
    bars = {
        f"{name} kernels, over the best peer": geometric_mean(map(speed, cases("kernels", name))) for name in FAMILIES
    }
    bars["other shapes, over eager"] = geometric_mean(map(speed, cases("width")))
    bars |= {
        f"{c['name']}, over eager": c["peers"]["eager"] / c["ours"]
        for c in cases("steps")
        if c["name"].endswith("-step")
    }
    bars |= {
        f"{c['name']} requests, over FastAPI with PyTorch": c["peers"]["naive"] / c["ours"]
        for c in cases("service")
        if c["name"] in ("small", "large", "load")
    }
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(bars), list(bars.values()), color="#3b6ea5"), fmt="%.2fx", padding=3)
    axes.axvline(1, color="grey", linestyle="--", linewidth=1)
    axes.invert_yaxis()
    axes.set_xlabel(f"speed on an {results('kernels')['device']}; 1 is as fast as the peer")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(CHART, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    PAGE.write_text(rendered())
    draw()
