"""A model whose weights are on the device, and the two things that are captured of it."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from hipserve.client import Client
from hipserve.errors import InvalidRequest, UnsupportedGraph
from hipserve.torch.batch import Batch
from hipserve.torch.capture import Capture
from hipserve.torch.state import State
from hipserve.torch.values import Value


class Differentiated(NamedTuple):
    loss: Value
    gradients: dict[str, Value]  # by parameter; one that the loss does not depend on has none
    written: dict[str, Value]  # the state that the forward pass changed


class ResidentModel:
    """It also holds the options that all its plans share."""

    def __init__(
        self,
        client: Client,
        model: torch.nn.Module,
        autocast: torch.dtype | None,
        seed: int | None,
        device: str | None,
        knobs: Mapping[str, int],
    ) -> None:
        if autocast not in (None, torch.bfloat16):
            raise UnsupportedGraph(f"autocast is {autocast}; it takes torch.bfloat16, which needs no loss scaling")
        self.model, self.knobs, self._autocast = model, dict(knobs), autocast
        self.seed = (torch.initial_seed() if seed is None else seed) % 2**64
        self.state = State(client, device)
        self.weights = self.state.add_model(model, autocast)
        self._modules = list(model.modules())

    def modes(self) -> Hashable:
        return tuple([module.training for module in self._modules])

    def forward(self, batch: Batch) -> tuple[Any, Capture]:
        """The model's result, as tensors without data, and the capture that has their values."""
        capture = Capture(self.model, self.weights, self.state.inputs)
        args, kwargs = batch.fakes(capture.tracer)

        def run() -> Any:
            with torch.no_grad(), self._precision():
                return self.model(*args, **kwargs)

        return capture.run(run), capture

    def differentiate(
        self, batch: Batch, loss_fn: Callable[[Any, Any], Any], names: Sequence[str], divisor: int
    ) -> Differentiated:
        """The gradients are those of the loss over `divisor`, by the parameters with these names."""
        capture = Capture(self.model, self.weights, self.state.inputs)
        args, kwargs, target = batch.fakes(capture.tracer)

        @torch.enable_grad()
        def run() -> tuple[torch.Tensor, Iterable[torch.Tensor | None]]:
            with self._precision():
                loss = loss_fn(self.model(*args, **kwargs), target)
            if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
                found = f"{loss.dtype} {list(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
                raise InvalidRequest(f"loss_fn gave {found}; it must give a tensor of one number")
            if not (names and loss.requires_grad):
                return loss, [None] * len(names)
            parameters = [capture.weights[name] for name in names]
            return loss, torch.autograd.grad(loss / divisor, parameters, allow_unused=True)

        loss, found = capture.run(run)
        read = capture.tracer.read
        gradients = {name: read(each) for name, each in zip(names, found, strict=True) if each is not None}
        if not gradients:
            raise UnsupportedGraph("the loss depends on no parameter of the optimizer that requires a gradient")
        return Differentiated(read(loss), gradients, capture.written())

    def _precision(self) -> torch.autocast:
        return torch.autocast("cpu", torch.bfloat16, enabled=self._autocast is not None)
