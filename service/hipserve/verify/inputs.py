"""Seeded inputs that suit the nodes that read them: valid indices, positive variances, weights that keep the scale."""

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from hipserve import graph as g
from hipserve.engines.numpy import evaluate
from hipserve.graph import Graph, Node, Tensor
from hipserve_kernels.numpy import KERNELS
from hipserve_kernels.numpy.convert import convert, limits
from hipserve_kernels.numpy.memory import span, strided

# Fields whose tensors take uniform values from a range.
RANGES = {
    **dict.fromkeys(("variance", "inv_variance", "inv_rms", "prev_running_variance"), (0.5, 2.0)),
    **dict.fromkeys(("descale_q", "descale_k", "descale_v", "descale_s", "scale_s", "scale_o"), (0.5, 2.0)),
    "epsilon": (1e-5, 1e-4),
    "momentum": (0.05, 0.5),
    "dropout_scale": (1.25, 1.25),
    "dropout_scale_inv": (0.8, 0.8),
}
POSITIVE_OPERAND = {"log": "in_0", "sqrt": "in_0", "rsqrt": "in_0", "reciprocal": "in_0", "div": "in_1"}


def random_inputs(graph: Graph, seed: int = 0, given: Mapping[str, np.ndarray] = {}) -> dict[str, np.ndarray]:
    """A logical array for each input, by its label. Those in `given` are kept."""
    maker = _Maker(graph, np.random.default_rng(seed))
    for tensor in graph.inputs:
        if (label := graph.label(tensor)) in given:
            maker.set(tensor, np.asarray(given[label], tensor.data_type.numpy))
    for node in graph.ordered:
        maker.constrain(node)
    for tensor in graph.inputs:
        maker.fill(tensor)
    for node in graph.ordered:
        maker.save_forward_results(node)
    return {graph.label(tensor): maker.values[tensor] for tensor in graph.inputs}


class _Maker:
    def __init__(self, graph: Graph, rng: np.random.Generator) -> None:
        self.rng, self.inputs = rng, set(graph.inputs)
        self.values: dict[Tensor, np.ndarray] = {}
        self.deviation: dict[Tensor, float] = defaultdict(lambda: 1.0)
        self.bounds: dict[Tensor, int] = {}
        self.lengths: dict[tuple[int, int], np.ndarray] = {}
        self.origin: dict[Tensor, Tensor] = {}

    def set(self, tensor: Tensor | None, values: np.ndarray) -> None:
        """The first reader to ask decides. `values` is cut or repeated to fit."""
        tensor = tensor and self.origin.get(tensor, tensor)
        if tensor not in self.inputs or tensor in self.values:
            return
        assert tensor
        values = convert(np.resize(values, tensor.dims), tensor.data_type.numpy)
        if _may_overlap(tensor):  # elements that share memory must agree
            laid_out = strided(np.empty(tensor.span, values.dtype), tensor.dims, tensor.strides)
            laid_out[...] = values
            values = laid_out.copy()
        self.values[tensor] = values

    def uniform(self, tensor: Tensor | None, low: float, high: float) -> None:
        if tensor and tensor.data_type.is_float:
            self.set(tensor, self.rng.uniform(low, high, tensor.size))

    def integers(self, tensor: Tensor | None, low: int, high: int) -> None:
        if tensor:
            self.set(tensor, self.rng.integers(low, high, tensor.size, endpoint=True))

    def fill(self, tensor: Tensor) -> None:
        if tensor in self.values:
            return
        if tensor.data_type is g.DataType.BOOLEAN:
            self.integers(tensor, 0, 1)
        elif not tensor.data_type.is_float:
            low, high = limits(tensor.data_type.numpy)
            low, high = (0, min(high, self.bounds[tensor] - 1)) if tensor in self.bounds else (max(low, -8), 7)
            self.integers(tensor, int(low), int(high))
        else:
            values = self.rng.standard_normal(tensor.size, np.float64 if tensor.data_type.bits > 32 else np.float32)
            self.set(tensor, values * (self.deviation[tensor] if tensor.data_type.bits > 8 else 1))

    def constrain(self, node: Node) -> None:
        for field, (low, high) in RANGES.items():
            self.uniform(getattr(node, field, None), low, high)
        match node:
            case g.View(x=x) | g.Pointwise(operation=g.PointwiseMode.IDENTITY, in_0=x):
                self.origin[node.outputs[0]] = self.origin.get(x, x)
            case g.Pointwise() if node.op in POSITIVE_OPERAND:
                self.uniform(getattr(node, POSITIVE_OPERAND[node.op]), 0.25, 4)
            case g.Reduction(mode=g.ReductionMode.MUL | g.ReductionMode.MUL_NO_ZEROS) if node.x.data_type.is_float:
                logarithms = self.rng.normal(0, math.sqrt(node.y.size / node.x.size), node.x.size)
                self.set(node.x, np.exp(logarithms) * self.rng.choice([-1, 1], node.x.size))
            case g.Matmul(b=weight) | g.MoeGroupedMatmul(weight=weight):
                self.deviation[self.origin.get(weight, weight)] = weight.dims[-2] ** -0.5
            case g.ConvolutionFwd(w=weight) | g.ConvolutionBwd(w=weight):
                self.deviation[self.origin.get(weight, weight)] = math.prod(weight.dims[1:]) ** -0.5
            case g.BlockScaleDequantize():
                self.uniform(node.scale, 0.2, 2)
                self.integers(node.scale, 0, 3)
            case g.Gather(x=table) | g.ScatterAdd(y=table):
                index, extent = self.origin.get(node.index, node.index), table.dims[node.axis]
                self.bounds[index] = min(extent, self.bounds.get(index, extent))
            case g.Random():
                self.integers(node.seed, -(2**63), 2**63 - 1)
            case g.ResampleBwd() if node.index:
                self.pooling_index(node, node.index)
            case g.Sdpa() | g.SdpaBackward():
                self.attention(node)
        if isinstance(node, g.MoeGroupedMatmul | g.MoeGroupedMatmulBwd):
            self.routes(node)
        for tensor in (*node.inputs, *node.outputs):
            if tensor.ragged_offset:
                self.offsets(tensor)

    def pooling_index(self, node: g.ResampleBwd, index: Tensor) -> None:
        """The winners of a forward pass, so that each lies in its own window."""
        x, y = self.rng.standard_normal(node.dx.dims, np.float32), np.empty(node.dy.dims, np.float32)
        winners = np.full(index.dims, -1, np.int64)
        geometry = {name: getattr(node, name) for name in ("window", "stride", "pre_padding")}
        KERNELS["ResampleFwd"](x, y, "MAXPOOL", node.padding_mode.name, x.dtype, winners, **geometry)
        self.set(index, winners)

    def routes(self, node: g.MoeGroupedMatmul | g.MoeGroupedMatmulBwd) -> None:
        rows = node.token.dims[1]
        if isinstance(node, g.MoeGroupedMatmul) and node.token_index:
            if node.mode is g.MoeGroupedMatmulMode.GATHER:
                self.integers(node.token_index, 0, rows - 1)
                rows = node.token_index.size
            elif node.mode is g.MoeGroupedMatmulMode.SCATTER:
                targets = self.rng.permutation(node.output.dims[1])
                self.set(node.token_index, targets // node.top_k)
                self.set(node.token_ks, targets % node.top_k)
        starts = self.rng.integers(0, rows, node.first_token_offset.size - 1, endpoint=True)
        self.set(node.first_token_offset, np.sort(np.append(0, starts)))

    def attention(self, node: g.Sdpa | g.SdpaBackward) -> None:
        batches, _, queries, size = node.q.dims
        if isinstance(node, g.Sdpa):
            self.set(node.page_table_k, self.rng.permutation(node.k.dims[0]))
            self.set(node.page_table_v, self.rng.permutation(node.v.dims[0]))
            self.integers(node.block_mask, 0, 255)
        self.set(node.seq_len_q, self.sequence_lengths(batches, queries))
        self.set(node.seq_len_kv, self.sequence_lengths(batches, node.key_length))
        self.uniform(node.scale, 0.5 * size**-0.5, 1.5 * size**-0.5)
        self.integers(node.seed, -(2**63), 2**63 - 1)
        self.integers(node.offset, 0, 2**40)
        if node.dropout_mask:
            self.set(node.dropout_mask, self.rng.random(node.dropout_mask.size) < 0.8)

    def sequence_lengths(self, batches: int, longest: int) -> np.ndarray:
        """The same for all tensors of these extents, so that their offsets and lengths agree."""
        return self.lengths.setdefault((batches, longest), self.rng.integers(1, longest, batches, endpoint=True))

    def offsets(self, tensor: Tensor) -> None:
        gaps = np.full(tensor.dims[0], span(tensor.dims[1:], tensor.strides[1:]))
        if len(tensor.dims) > 2 and tensor.dims[2] * tensor.strides[2] >= gaps[0]:  # the sequence axis is outermost
            gaps = self.sequence_lengths(tensor.dims[0], tensor.dims[2]) * tensor.strides[2]
        gaps = np.minimum(gaps, max(tensor.strides[0], gaps[0] * (len(gaps) == 1)))
        self.set(tensor.ragged_offset, np.append(0, np.cumsum(gaps // tensor.ragged_offset_multiplier)))

    def save_forward_results(self, node: Node) -> None:
        """Attention's backward pass needs the output and statistics that belong to its other inputs."""
        if isinstance(node, g.SdpaBackward) and all(t in self.values or t.value is not None for t in node.inputs):
            unused = {tensor: np.empty(tensor.dims, bool) for tensor in node.outputs}
            evaluate(node, self.values | unused, [node.o, node.stats], "Sdpa")


def _may_overlap(tensor: Tensor) -> bool:
    reach = 0
    for stride, extent in sorted(zip(tensor.strides, tensor.dims, strict=True)):
        if extent > 1 and stride <= reach:
            return True
        reach += (extent - 1) * stride
    return False
