"""Calls a model on the service."""

import itertools
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from hipserve.client import Client, Plan
from hipserve.errors import UnsupportedGraph
from hipserve.torch.batch import PLAIN, Batch
from hipserve.torch.program import Program, remember
from hipserve.torch.resident import ResidentModel
from hipserve.torch.state import as_tensor


class _Forward(NamedTuple):
    program: Program
    leaves: list[Any]  # of the result, with a shape for each tensor
    structure: Any


class Compiled:
    """Called like the model, with no gradients. Each new shape of the arguments builds a plan."""

    def __init__(self, resident: ResidentModel) -> None:
        self._resident, self._calls = resident, itertools.count()
        self._forwards: dict[Hashable, _Forward] = {}

    @property
    def plans(self) -> list[Plan]:
        return [forward.program.plan for forward in self._forwards.values()]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        batch = Batch((args, kwargs))
        key = batch.signature, self._resident.modes()
        program, leaves, structure = self._forwards.get(key) or remember(self._forwards, key, self._build(batch))
        arrays = program.request(batch.feeds(), self._resident.seed, next(self._calls))()
        results = [
            as_tensor(arrays[f"result {position}"]).view(leaf) if isinstance(leaf, torch.Size) else leaf
            for position, leaf in enumerate(leaves)
        ]
        return pytree.tree_unflatten(results, structure)

    def _build(self, batch: Batch) -> _Forward:
        result, capture = self._resident.forward(batch)
        leaves, structure = pytree.tree_flatten(result)
        results = {}
        for position, leaf in enumerate(leaves):
            if isinstance(leaf, torch.Tensor):
                results[f"result {position}"], leaves[position] = capture.tracer.read(leaf), leaf.shape
            elif not isinstance(leaf, PLAIN):
                leaves[position] = None  # such as a cache of keys, which would hold tensors without data
        if not results:
            raise UnsupportedGraph("the model returns no tensor, by itself or in a tuple, a list or a dict")
        program = Program(self._resident.state, results, capture.written(), self._resident.knobs)
        return _Forward(program, leaves, structure)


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
    return Compiled(ResidentModel(client, model, autocast, seed, device, knobs))
