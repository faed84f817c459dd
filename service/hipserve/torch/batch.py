"""The arguments of a call: what about them decides the plan, and how their tensors travel."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from hipserve.client import Buffer
from hipserve.client.layout import Layout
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


class _Shape(NamedTuple):
    """Of a tensor argument, which travels as the vector `flat`."""

    dtype: torch.dtype
    dims: Dims
    strides: Dims
    flat: Layout


@lru_cache(1024)
def _shape(dtype: torch.dtype, dims: Dims, strides: Dims) -> _Shape:
    if 0 in dims:
        raise InvalidRequest(f"an argument has the shape {list(dims)}; a batch cannot be empty")
    is_permuted = is_dense(dims, strides) and layout(dtype, dims, strides) != layout(dtype, dims)
    return _Shape(dtype, tuple(dims), strides if is_permuted else row_major(dims), layout(dtype, (math.prod(dims),)))


@lru_cache(1024)
def _buffer_shape(held: Layout) -> _Shape | None:
    dtype, strides = getattr(torch, held.data_type.numpy.name), tuple(max(each, 1) for each in held.strides)
    return _shape(dtype, held.dims, strides) if is_dense(held.dims, held.strides) else None


def _describe(leaf: Any) -> tuple[Any, ...]:
    if isinstance(leaf, torch.Tensor):
        return _shape(leaf.dtype, leaf.shape, leaf.stride())
    if isinstance(leaf, Buffer) and leaf.layout and (shape := _buffer_shape(leaf.layout)):
        return shape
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
        described = tuple(map(_describe, self.leaves))
        self._shapes = {position: each for position, each in enumerate(described) if isinstance(each, _Shape)}
        self.signature = self._structure, described

    def fakes(self, tracer: Tracer) -> Any:
        leaves = list(self.leaves)
        for position, (dtype, dims, strides, flat) in self._shapes.items():
            vector = Input(flat.dims, dtype, f"argument {position}")
            leaves[position] = tracer.tensor(view(vector, dims, strides), strides)
        return pytree.tree_unflatten(leaves, self._structure)

    def feeds(self, staged: Mapping[torch.Tensor, Buffer] = {}) -> dict[str, Any]:
        """The request's inputs. `staged` has the tensors that are on the device already."""
        feeds = {}
        for position, shape in self._shapes.items():
            source: Any = staged.get(self.leaves[position], self.leaves[position])
            is_resident = isinstance(source, Buffer)
            feeds[f"argument {position}"] = source.view(shape.flat) if is_resident else in_memory_order(source)
        return feeds
