"""Matrix cores need whole, aligned vectors. A factor that has none is first copied to where it does."""

from hipserve.engines.fusion.grids import ceil_div
from hipserve.engines.fusion.program import Program
from hipserve.graph import DataType, Tensor


def vector(tensor: Tensor) -> int:
    """The elements in one 16-byte load."""
    return 128 // tensor.data_type.bits


def whole_vectors(extent: int, tensor: Tensor) -> int:
    return ceil_div(extent, vector(tensor)) * vector(tensor)


def can_copy(program: Program, tensor: Tensor) -> bool:
    """A copy may be padded with zeros, and E8M0 has none."""
    is_plain = tensor.data_type.bits >= 8 and tensor.data_type is not DataType.FP8_E8M0
    return is_plain and tensor.value is None and not program.style.frugal


def has_vectors(program: Program, tensor: Tensor, axis: int) -> bool:
    operand, unit = program.operand(tensor), vector(tensor)
    others = (stride for each, stride in enumerate(operand.strides) if each != axis and operand.dims[each] > 1)
    is_whole = operand.strides[axis] == 1 and operand.dims[axis] % unit == 0
    return is_whole and operand.aligned and not any(stride % unit for stride in others)
