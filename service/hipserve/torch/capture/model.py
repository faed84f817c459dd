"""Runs a model with fake tensors in place of its state, and leaves it as it was."""

import pickle
import random
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor

from hipserve.errors import UnsupportedGraph
from hipserve.torch.capture.memory import is_dense
from hipserve.torch.capture.substitutes import Substitutes
from hipserve.torch.capture.tracer import Tracer
from hipserve.torch.values import Input, Value


class _Holder(torch.nn.Module):
    """Keeps the fakes in the model while the loss and the gradients are computed too."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


def _host_randomness() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


@contextmanager
def _plain_ops() -> Iterator[None]:
    """Turns off what would make a recurrent layer or an encoder one opaque op, and distributions' checks of data."""
    mkldnn, mha, distribution = torch.backends.mkldnn, torch.backends.mha, torch.distributions.Distribution

    def switch(*states: Any) -> None:
        mkldnn.enabled = states[0]
        mha.set_fastpath_enabled(states[1])
        distribution.set_default_validate_args(states[2])

    before = mkldnn.enabled, mha.get_fastpath_enabled(), distribution._validate_args
    switch(False, False, False)
    try:
        yield
    finally:
        switch(*before)


class Capture:
    """`weights` has a fake tensor for each parameter and buffer, whose value starts as the input of its name."""

    def __init__(
        self, model: torch.nn.Module, weights: Mapping[str, torch.Tensor], inputs: Mapping[str, Input]
    ) -> None:
        self._model, self._inputs = model, inputs
        self._modules = {module: name for name, module in model.named_modules()}
        self.tracer = Tracer(self._modules, weights)
        self.weights = {
            name: self.tracer.tensor(inputs[name], real.stride() if is_dense(real.shape, real.stride()) else None)
            for name, real in weights.items()
        }
        for name, real in weights.items():
            self.weights[name].requires_grad_(real.requires_grad)

    def run(self, function: Callable[[], Any]) -> Any:
        swapped = {f"model.{name}": fake for name, fake in self.weights.items()}
        with torch.inference_mode(False), torch.random.fork_rng(devices=[]), self._attributes_kept():
            result = torch.func.functional_call(_Holder(self._model), swapped, (lambda: self._traced(function),))
        self.weights = {name: swapped[f"model.{name}"] for name in self.weights}  # a module may assign to a buffer
        self.tracer.finish()
        return result

    def written(self) -> dict[str, Value]:
        """The state that the model changed."""
        values = {name: self.tracer.read(fake) for name, fake in self.weights.items()}
        for name, value in values.items():
            if (value.dims, value.dtype) != (self._inputs[name].dims, self._inputs[name].dtype):
                raise UnsupportedGraph(f'the model changes the shape or the type of "{name}"; both must stay fixed')
        return {name: value for name, value in values.items() if value is not self._inputs[name]}

    def _traced(self, function: Callable[[], Any]) -> Any:
        before = _host_randomness()
        with _plain_ops(), Substitutes(), self.tracer:
            result = function()
        if _host_randomness() != before:
            warnings.warn("a plan repeats what its capture drew from `random` or NumPy; use torch.rand", stacklevel=1)
        return result

    @contextmanager
    def _attributes_kept(self) -> Iterator[None]:
        before = {module: dict(vars(module)) for module in self._modules}
        carried = []
        try:
            yield
        finally:
            for module, attributes in before.items():
                for name in [name for name, value in vars(module).items() if isinstance(value, FakeTensor)]:
                    del vars(module)[name]
                    if name in attributes:
                        vars(module)[name] = old = attributes[name]
                        if isinstance(old, torch.Tensor) and old in self.tracer.outsiders:
                            carried.append(f"{self._modules[module]}.{name}".lstrip("."))
        if carried:
            raise UnsupportedGraph(f'the model carries "{carried[0]}" from call to call; register it as a buffer')
