"""The tensors that stay on the device."""

from collections.abc import Mapping

import numpy as np
import torch

from hipserve.client import Buffer, Client
from hipserve.client.layout import Layout, data_type_of
from hipserve.errors import UnsupportedGraph
from hipserve.graph import row_major
from hipserve.graph.tensor import packed
from hipserve.torch.values import Dims, Input

ALIGNMENT = 256


def layout(dtype: torch.dtype, dims: Dims, strides: Dims | None = None) -> Layout:
    axes = zip(dims, strides or row_major(dims), strict=True)
    return Layout(data_type_of(dtype), dims, tuple(stride * (extent > 1) for extent, stride in axes))


def as_tensor(array: np.ndarray) -> torch.Tensor:
    """A row-major copy, also of a type that NumPy knows only through ml_dtypes."""
    data = torch.from_numpy(np.array(array, order="C").reshape(-1).view(np.uint8))
    return data.view(getattr(torch, array.dtype.name)).view(array.shape)


def model_weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and buffers. One that is tied goes by the first of its names."""
    weights = dict([*model.named_parameters(), *model.named_buffers()])
    owners: dict[tuple[int, torch.device], str] = {}
    for name, tensor in weights.items():
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_sparse or tensor.is_complex():
            raise UnsupportedGraph(f'"{name}" must be a dense, real tensor with data; call a lazy module once first')
        if tensor.numel() and (first := owners.setdefault((tensor.data_ptr(), tensor.device), name)) != name:
            raise UnsupportedGraph(f'"{first}" and "{name}" share memory; to tie them, make them the same Parameter')
    return {name: tensor for name, tensor in weights.items() if tensor.numel()}


class State:
    """`inputs` says how each tensor lies in its buffer, and is how a graph reads it."""

    def __init__(self, client: Client, device: str | None) -> None:
        self.client, self.device = client, device
        self.inputs: dict[str, Input] = {}
        self.buffers: dict[str, Buffer] = {}

    def add_model(self, model: torch.nn.Module, autocast: torch.dtype | None) -> dict[str, torch.Tensor]:
        """Filters lie channels last. Under autocast a matrix has a narrow shadow, which saves a cast in each run."""
        weights = model_weights(model)
        layers = [module for module in model.modules() if not isinstance(module, torch.nn.Embedding)]
        multiplied = {each for layer in layers for each in layer.parameters(recurse=False) if each.ndim > 1}
        inputs = {}
        for name, tensor in weights.items():
            dims = tuple(tensor.shape)
            is_filter = tensor in multiplied and tensor.ndim > 3
            strides = packed(dims, [0, *range(2, len(dims)), 1]) if is_filter else row_major(dims)
            inputs[name] = Input(dims, tensor.dtype, f"state {name}", strides)
            if autocast and tensor in multiplied and tensor.dtype is torch.float32:
                inputs[name].shadow = Input(dims, autocast, f"shadow {name}", strides)
        self.add(inputs)
        self.write(weights)
        return weights

    def add(self, inputs: Mapping[str, Input]) -> None:
        """They start as zeros, all in one allocation."""
        places, end = {}, 0
        for each in [*inputs.values(), *(each.shadow for each in inputs.values() if each.shadow)]:
            places[each.name] = (like := layout(each.dtype, each.dims, each.strides)), end
            end += -(-like.nbytes // ALIGNMENT) * ALIGNMENT
        if places:
            memory = self.client.empty(nbytes=end, device=self.device)
            self.device = memory.device
            self.buffers |= {name: memory.view(*place) for name, place in places.items()}
        self.inputs |= inputs

    def write(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for name, tensor in tensors.items():
            for each in filter(None, (self.inputs[name], self.inputs[name].shadow)):
                self.buffers[each.name].write(tensor.detach().to("cpu", each.dtype))

    def read(self, name: str) -> torch.Tensor:
        return as_tensor(self.buffers[self.inputs[name].name].numpy())

    def free(self) -> None:
        for buffer in self.buffers.values():
            buffer.free()
        self.buffers = {}
