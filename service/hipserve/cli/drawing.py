"""A plan as a Graphviz picture: a box around the nodes of each step, so that what was fused shows."""

import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from hipserve.graph import Graph, Tensor
from hipserve.protocol import PlanInfo


def draw(graph: Graph, plan: PlanInfo, path: Path) -> None:
    """The suffix is the format. `.dot` and `.gv` need no Graphviz."""
    text, suffix = "\n".join(_statements(graph, plan)) + "\n", path.suffix.lower().removeprefix(".")
    content = text.encode()
    if suffix not in ("dot", "gv"):
        if not shutil.which("dot"):
            raise OSError(f"drawing {path} needs Graphviz's `dot` on PATH; install it, or name a .dot file")
        done = subprocess.run(["dot", f"-T{suffix}"], input=content, capture_output=True)
        if done.returncode:
            reason = done.stderr.decode(errors="replace").partition("\n")[0]
            raise OSError(f"Graphviz cannot draw {path}, whose suffix names a format such as .svg: {reason}")
        content = done.stdout
    path.write_bytes(content)


def _statements(graph: Graph, plan: PlanInfo) -> Iterator[str]:
    yield "digraph plan {"
    title = _label(f"plan {plan.id} for {plan.target}", f"workspace {plan.workspace_bytes:,} bytes")
    yield f"graph [label={title}, labelloc=t, fontname=Helvetica]"
    yield "node [shape=box, style=filled, fillcolor=white, fontname=Helvetica]"
    yield "edge [fontname=Helvetica, fontsize=10]"
    step_of = {position: number for number, step in enumerate(plan.steps) for position in step.nodes}
    for number, step in enumerate(plan.steps):
        kernels = f"{len(step.kernels)} kernel{'s' * (len(step.kernels) != 1)}"
        label = _label(f"step {number}: {step.engine}", f"{kernels}, {step.bytes_moved:,} bytes")
        yield f"subgraph cluster_{number} {{ graph [label={label}, labeljust=l, style=filled, color=lightsteelblue1]"
        for position, op in zip(step.nodes, step.ops, strict=True):
            yield f"  n{position} [label={_label(f'{position}: {op}')}]"
        yield "}"

    ports = {tensor: f"t{number}" for number, tensor in enumerate([*graph.inputs, *graph.outputs])}
    for tensor, name in ports.items():
        yield f"{name} [shape=ellipse, label={_label(graph.label(tensor), _shape(tensor))}]"
    writers = {tensor: position for position, node in enumerate(graph.nodes) for tensor in node.outputs}
    for position, node in enumerate(graph.nodes):
        for tensor in dict.fromkeys(node.inputs):
            if tensor in writers:
                fused = step_of.get(writers[tensor]) == step_of.get(position)
                look = "style=dashed" if fused else f"label={_label(_shape(tensor))}"
                yield f"n{writers[tensor]} -> n{position} [{look}]"
            elif tensor in ports:
                yield f"{ports[tensor]} -> n{position}"
        yield from (f"n{position} -> {ports[tensor]}" for tensor in node.outputs if tensor in ports)
    yield "}"


def _shape(tensor: Tensor) -> str:
    return f"{tensor.data_type.protocol} {[*tensor.dims]}"


def _label(*lines: str) -> str:
    """A name stays text: Graphviz would read its quotes, backslashes and HTML entities."""

    def escape(line: str) -> str:
        shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in line[:80]) + "..." * (len(line) > 80)
        return shown.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")

    return '"' + "\\n".join(map(escape, lines)) + '"'
