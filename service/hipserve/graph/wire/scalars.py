"""Baked values: between a number in a tensor's type and a member of the TensorValue union."""

import numpy as np

from hipserve.errors import InvalidGraph
from hipserve.graph.data_type import DataType
from hipserve.graph.tensor import Tensor

# Every other type has at most eight bits, and travels as those in a Float8Value.
_MEMBERS = {
    DataType.FLOAT: "Float32Value",
    DataType.HALF: "Float16Value",
    DataType.BFLOAT16: "BFloat16Value",
    DataType.DOUBLE: "Float64Value",
    DataType.BOOLEAN: "BoolValue",
    DataType.INT4: "Int32Value",
    DataType.INT8: "Int32Value",
    DataType.UINT16: "Int32Value",
    DataType.INT32: "Int32Value",
    DataType.UINT32: "Int64Value",
    DataType.INT64: "Int64Value",
    DataType.UINT64: "Int64Value",
}


def signed(number: int) -> int:
    """The int64 with the same bits."""
    return (number + 2**63) % 2**64 - 2**63


def encode(tensor: Tensor) -> tuple[str | None, float | None]:
    if tensor.value is None:
        return None, None
    if tensor.data_type not in _MEMBERS:
        return "Float8Value", np.array(tensor.value).astype(tensor.data_type.numpy).view(np.uint8).item()
    return _MEMBERS[tensor.data_type], signed(
        int(tensor.value)
    ) if tensor.data_type is DataType.UINT64 else tensor.value


def decode(tensor: Tensor, member: str, value: float | None) -> float:
    """Validation then converts the number, so a member need not match the tensor's type."""
    data_type = tensor.data_type
    if value is None:
        raise InvalidGraph(f"{tensor} has a value_type but no value")
    if member == "Float8Value" and data_type:
        if data_type.bits > 8:
            raise InvalidGraph(f"{tensor} is {data_type.name} but has a Float8Value; use {_MEMBERS[data_type]}")
        return float(np.array(value, np.uint8).view(data_type.numpy))
    return value % 2**64 if member == "Int64Value" and data_type is DataType.UINT64 else value
