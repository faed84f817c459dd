"""Calls a model on the service."""

import itertools
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from hipserve.client import Client, Plan
from hipserve.errors import UnsupportedGraph
from hipserve.torch.batch import PLAIN, Batch
from hipserve.torch.capture import Capture
from hipserve.torch.program import Program, remember
from hipserve.torch.state import State, as_tensor


class Remote:
    """A model whose weights are on the device, with the options that all its plans share."""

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

    def capture(self) -> Capture:
        return Capture(self.model, self.weights, self.state.inputs)

    def autocast(self) -> torch.autocast:
        return torch.autocast("cpu", torch.bfloat16, enabled=self._autocast is not None)


class _Forward(NamedTuple):
    program: Program
    leaves: list[Any]  # of the result, with a shape for each tensor
    structure: Any


class Compiled:
    """Called like the model, with no gradients. Each new shape of the arguments builds a plan."""

    def __init__(self, remote: Remote) -> None:
        self._remote, self._calls = remote, itertools.count()
        self._forwards: dict[Hashable, _Forward] = {}

    @property
    def plans(self) -> list[Plan]:
        return [forward.program.plan for forward in self._forwards.values()]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        batch = Batch((args, kwargs))
        if (key := (batch.signature, self._remote.modes())) not in self._forwards:
            remember(self._forwards, key, self._build(batch))
        program, leaves, structure = self._forwards[key]
        arrays = program.request(batch.feeds(), self._remote.seed, next(self._calls))()
        results = [
            as_tensor(arrays[f"result {position}"]).view(leaf) if isinstance(leaf, torch.Size) else leaf
            for position, leaf in enumerate(leaves)
        ]
        return pytree.tree_unflatten(results, structure)

    def _build(self, batch: Batch) -> _Forward:
        remote, capture = self._remote, self._remote.capture()
        args, kwargs = batch.fakes(capture.tracer)

        def forward() -> Any:
            with torch.no_grad(), remote.autocast():
                return remote.model(*args, **kwargs)

        leaves, structure = pytree.tree_flatten(capture.run(forward))
        results = {}
        for position, leaf in enumerate(leaves):
            if isinstance(leaf, torch.Tensor):
                results[f"result {position}"], leaves[position] = capture.tracer.read(leaf), leaf.shape
            elif not isinstance(leaf, PLAIN):
                leaves[position] = None  # such as a cache of keys, which would hold tensors without data
        if not results:
            raise UnsupportedGraph("the model returns no tensor, by itself or in a tuple, a list or a dict")
        return _Forward(Program(remote.state, results, capture.written(), remote.knobs), leaves, structure)


def compile(
    client: Client,
    model: torch.nn.Module,
    *,
    autocast: torch.dtype | None = None,
    seed: int | None = None,
    device: str | None = None,
    knobs: Mapping[str, int] = {},
) -> Compiled:
    """Uploads the model's weights as they are now."""
    return Compiled(Remote(client, model, autocast, seed, device, knobs))
