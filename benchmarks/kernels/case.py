"""A case is a graph, the same work in PyTorch, and what sets its floor."""

from collections.abc import Callable
from dataclasses import dataclass, field

from hipserve.engines.layout import channels_last
from hipserve.graph import Graph, Tensor

FAMILIES: dict[str, str] = {}
BUILDERS: dict[str, Callable[["Case"], None]] = {}


@dataclass
class Case:
    graph: Graph = field(default_factory=lambda: Graph(io_data_type="bfloat16"))
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    fills: dict[Tensor, Callable] = field(default_factory=dict)
    function: Callable | None = None  # of the inputs in order. It is also the reference, in float64
    reference: Callable | None = None  # where `function` cannot be
    peers: dict[str, Callable] = field(default_factory=dict)  # besides eager and compiled `function`
    operations: int = 0
    extra_bytes: int = 0  # that must be read again, or (if negative) not at all

    def input(self, dims, data_type=None, last=False, strides=None, fill=None):
        """Normal random numbers, or `fill` of those and of the inputs before it."""
        strides = channels_last(dims) if last else strides
        self.inputs.append(self.graph.tensor(f"in{len(self.inputs)}", dims, strides, data_type))
        if fill:
            self.fills[self.inputs[-1]] = fill
        return self.inputs[-1]

    def output(self, *tensors, data_type=None):
        for tensor in tensors:
            self.outputs.append(tensor.set_output().set_name(f"out{len(self.outputs)}"))
            if data_type:
                tensor.set_data_type(data_type)


def case(family, name=None):
    def register(builder):
        key = name or builder.__name__.replace("_", "-")
        FAMILIES[key], BUILDERS[key] = family, builder
        return builder

    return register


def build(name):
    built = Case()
    BUILDERS[name](built)
    built.graph.validate()
    return built
