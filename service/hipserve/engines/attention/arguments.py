"""A node's tensors as the attention kernels take them: pointers, and a description of what lies behind each."""

import math
from dataclasses import fields, replace
from typing import Any

from hipserve.engines.contract import Check, Launch, Operand, Slot, Source
from hipserve.engines.dataflow import Dataflow
from hipserve.engines.fusion.grids import power_of_two
from hipserve.engines.precision import precision
from hipserve.graph import DataType, Sdpa, SdpaBackward, Tensor, row_major
from hipserve_kernels.triton.attention.problem import Place, Problem, Tiling

TRITON_TYPES = {
    DataType.FLOAT: "fp32",
    DataType.HALF: "fp16",
    DataType.BFLOAT16: "bf16",
    DataType.DOUBLE: "fp64",
    DataType.FP8_E4M3: "fp8e4nv",
    DataType.FP8_E5M2: "fp8e5",
    DataType.FP8_E4M3_FNUZ: "fp8e4b8",
    DataType.FP8_E5M2_FNUZ: "fp8e5b16",
    DataType.BOOLEAN: "u8",
    DataType.INT8: "i8",
    DataType.UINT8: "u8",
    DataType.INT32: "i32",
    DataType.INT64: "i64",
}
TENSOR_FIELDS = [field.name for field in fields(Problem) if "Place" in str(field.type)]
# These line up with [batch, head, row, column] from the right, and every other tensor from the left.
BROADCAST_FIELDS = ("attn_mask", "dropout_mask", "dbias")
DESCRIPTOR_BYTES = 128

ENTRY = """\
import triton
import triton.language as tl

from hipserve_kernels.triton.attention.{module} import {function}


@triton.jit
def attention_{function}({pointers}, C: tl.constexpr, T: tl.constexpr):
    {function}(({pointers},), C, T)
"""


def padded(extent: int) -> int:
    """The least power of two that holds it and that a matrix product takes."""
    return max(16, power_of_two(extent))


def operand_type(node: Sdpa | SdpaBackward) -> DataType:
    """The narrowest type that holds every operand of the products exactly. Either 16-bit type holds any FP8."""
    tensors = [node.q, node.k, node.v, *([node.do] if isinstance(node, SdpaBackward) else [])]
    types = {tensor.data_type for tensor in tensors if tensor.data_type.bits > 8} or {DataType.HALF}
    return types.pop() if len(types) == 1 else DataType.FLOAT


class Arguments:
    """Those of one way to run a node. All its launches take the same."""

    def __init__(self, node: Sdpa | SdpaBackward, flow: Dataflow) -> None:
        self._node, self._flow = node, flow
        self._positions: dict[Operand | Check, int] = {}
        self.problem = self._describe()

    def add_scratch(self, name: str, *dims: int) -> None:
        operand = Operand(Slot(4 * math.prod(dims)), DataType.FLOAT, dims, row_major(dims))
        self.problem = replace(self.problem, **{name: self._place(operand)})  # type: ignore[arg-type]

    def launch(self, kernel: str, programs: int, tiling: Tiling, problem: Problem | None = None) -> Launch:
        module, function = kernel.split(".")
        args: list[Operand | Check | Slot] = [*self._positions]
        signature = [_pointer_type(arg) for arg in self._positions]
        text = ENTRY.format(module=module, function=function, pointers=", ".join(f"p{n}" for n in range(len(args))))
        if tiling.tma:
            args.append(Slot(2 * DESCRIPTOR_BYTES * programs, DESCRIPTOR_BYTES))
            signature.append("*i8")
        block, constants = tiling.warps * self._flow.target.warp_size, {"C": problem or self.problem, "T": tiling}
        options = {"num_stages": tiling.stages}
        source = Source("triton", f"attention_{function}", text, tuple(signature), block, constants, options)
        return Launch(source, (programs, 1, 1), args)

    def _describe(self) -> Problem:
        node, operands = self._node, operand_type(self._node)
        places: dict[str, Any] = {name: self._field(name) for name in TENSOR_FIELDS if getattr(node, name, None)}
        probability = node.dropout_probability or 0.0
        places.setdefault("scale", Place(None, node.scale_value))
        places.setdefault("dropout_scale", Place(None, 1 / (1 - probability)))
        batches, heads, queries, keys = node.score_dims
        scale = math.prod(places[name].baked or 0 for name in ("scale", "descale_q", "descale_k") if name in places)
        plain = operands != DataType.FLOAT and not node.attn_mask and not node.alibi_mask
        return Problem(
            batches,
            heads,
            queries,
            keys,
            *node.band,
            alibi_heads=1 << (heads.bit_length() - 1) if node.alibi_mask else 0,
            dropout_probability=probability,
            drops=bool(probability or node.dropout_mask),
            varies=any(isinstance(arg, Check) for arg in self._positions),
            late_scale=scale if plain and 2**-60 < scale < 2**60 else None,
            operand_type=TRITON_TYPES[operands],
            precision=precision(self._flow) if operands == DataType.FLOAT else "ieee",
            weight_type=TRITON_TYPES[node.q.data_type] if node.q.data_type.bits == 8 else None,
            **places,
        )

    def _field(self, name: str) -> Place:
        node = self._node
        tensor: Tensor = getattr(node, name)
        if name.startswith("seq_len"):
            most = node.score_dims[2 if name == "seq_len_q" else 3]
            return self._indices(tensor, f"a length outside 0 to {most}")
        place = self._tensor(tensor, from_right=name in BROADCAST_FIELDS)
        if table := getattr(node, f"page_table_{name}", None):
            return replace(place, pages=self._indices(table, f"a page outside 0 to {place.batches - 1}"))
        if offsets := tensor.ragged_offset:
            wrong = f"ragged offsets that are negative, fall, or reach past the {place.span} elements of {tensor}"
            return replace(place, offsets=self._indices(offsets, wrong), multiplier=tensor.ragged_offset_multiplier)
        return place

    def _indices(self, tensor: Tensor, wrong: str) -> Place:
        role = next((name for name, each in self._node.tensors(self._node.input_fields) if each is tensor), "offset")
        return replace(
            self._tensor(tensor), check=self._position(Check(f"{self._node}: {role} {tensor} holds {wrong}"))
        )

    def _tensor(self, tensor: Tensor, from_right: bool = False) -> Place:
        if tensor.value is not None:
            return Place(None, tensor.value)
        return self._place(self._flow.operand(tensor), from_right)

    def _place(self, operand: Operand, from_right: bool = False) -> Place:
        axes = [(extent, stride * (extent > 1)) for extent, stride in zip(operand.dims, operand.strides, strict=True)]
        missing = [(1, 0)] * (4 - len(axes))
        dims, strides = zip(*((missing + axes)[-4:] if from_right else (axes + missing)[:4]), strict=True)
        reach = [(extent - 1) * stride for extent, stride in zip(dims, strides, strict=True)]
        in_vectors = operand.aligned and all(stride % 8 == 0 for stride in strides[:3])
        in_vectors &= strides[3] == 1 and strides[2] >= dims[3]
        return replace(
            Place(self._position(operand), None, *strides, *dims),
            padded_columns=padded(dims[3]),
            wide=sum(reach) >= 2**31,
            tma=in_vectors and operand.data_type == operand_type(self._node),
            span=1 + sum(reach),
            batch_span=1 + sum(reach[1:]),
        )

    def _position(self, arg: Operand | Check) -> int:
        return self._positions.setdefault(arg, len(self._positions))


def _pointer_type(arg: Operand | Check) -> str:
    return "*i32" if isinstance(arg, Check) else f"*{TRITON_TYPES[arg.data_type]}" + ":16" * arg.aligned
