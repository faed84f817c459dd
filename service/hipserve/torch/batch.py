"""The arguments of a call: what about them decides the plan, and how their tensors travel."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

from hipserve.client import Buffer
from hipserve.errors import InvalidRequest
from hipserve.graph import row_major
from hipserve.torch.capture.memory import axis_order, is_dense
from hipserve.torch.capture.tracer import Tracer
from hipserve.torch.state import layout
from hipserve.torch.values import Dims, Input, view

PLAIN = (type(None), bool, int, float, str, torch.dtype)


def arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A data loader turns a tuple into a list, so both are positional."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}


def in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """A channels-last image, say, travels as it lies."""
    tensor = tensor.detach().cpu()
    if tensor.is_contiguous() or not is_dense(tensor.shape, tensor.stride()):
        return tensor.reshape(-1)
    return tensor.permute(axis_order(tensor.stride())).reshape(-1)


class _Placed(tuple[torch.dtype, Dims, Dims]):
    """The type, dims and strides of a tensor argument."""


def _describe(leaf: Any) -> tuple[Any, ...]:
    if isinstance(leaf, torch.Tensor):
        dims, is_plain = tuple(leaf.shape), leaf.is_contiguous() or not is_dense(leaf.shape, leaf.stride())
        if 0 in dims:
            raise InvalidRequest(f"an argument has the shape {list(dims)}; a batch cannot be empty")
        return _Placed((leaf.dtype, dims, row_major(dims) if is_plain else leaf.stride()))
    if isinstance(leaf, Buffer) and leaf.layout and is_dense(leaf.layout.dims, leaf.layout.strides):
        data_type, dims, strides, _ = leaf.layout
        return _Placed((getattr(torch, data_type.numpy.name), tuple(dims), tuple(max(each, 1) for each in strides)))
    if not isinstance(leaf, PLAIN):
        raise InvalidRequest(
            f"an argument is a {type(leaf).__name__}; pass tensors, dense buffers, numbers, strings or None, "
            "in tuples, lists and dicts"
        )
    return type(leaf), leaf


class Batch:
    """Calls with the same `signature` share a plan. Arguments that are not tensors are baked into it."""

    def __init__(self, tree: Any) -> None:
        self.leaves, self._structure = pytree.tree_flatten(tree)
        self._described = tuple(map(_describe, self.leaves))
        self.signature = self._structure, self._described

    def fakes(self, tracer: Tracer) -> Any:
        leaves = list(self.leaves)
        for position, described in enumerate(self._described):
            if isinstance(described, _Placed):
                dtype, dims, strides = described
                flat = Input((torch.Size(dims).numel(),), dtype, f"argument {position}")
                leaves[position] = tracer.tensor(view(flat, dims, strides), strides)
        return pytree.tree_unflatten(leaves, self._structure)

    def feeds(self, staged: Mapping[torch.Tensor, Buffer] = {}) -> dict[str, Any]:
        """The request's inputs. `staged` has the tensors that are on the device already."""
        feeds: dict[str, Any] = {}
        for position, (leaf, described) in enumerate(zip(self.leaves, self._described, strict=True)):
            if isinstance(described, _Placed):
                source, (dtype, dims, _) = staged.get(leaf, leaf), described
                flat = layout(dtype, (torch.Size(dims).numel(),))
                feeds[f"argument {position}"] = (
                    source.view(flat) if isinstance(source, Buffer) else in_memory_order(source)
                )
        return feeds
