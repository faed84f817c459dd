"""Uploads the next batch while the device works on this one."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch.utils import _pytree as pytree

from hipserve.client import Buffer
from hipserve.errors import InvalidRequest
from hipserve.torch.batch import in_memory_order
from hipserve.torch.state import State

_SETS = 3  # of buffers: one being read, one being written, and one that a resent step may still need

Staged = dict[torch.Tensor, tuple[int, Buffer]]  # with the tensor's version when it was read


class Prefetcher:
    """Batches are handed on as they are. A step finds the copies of their tensors by identity."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._current: Staged = {}

    def staged(self) -> dict[torch.Tensor, Buffer]:
        """Without what has been changed in place since."""
        return {tensor: buffer for tensor, (version, buffer) in self._current.items() if tensor._version == version}

    def forget(self) -> None:
        self._current = {}

    def __call__(self, loader: Iterable[Any]) -> Iterator[Any]:
        """The loader runs in the caller's thread, so its random numbers come in a fixed order."""
        sets: Iterator[dict[int, Buffer]] = itertools.cycle([{} for _ in range(_SETS)])
        with ThreadPoolExecutor(1, "hipserve-prefetch") as thread:
            uploads = ((batch, thread.submit(self._upload, batch, next(sets))) for batch in loader)
            current: tuple[Any, Future[Staged]] | None = next(uploads, None)
            try:
                while current:
                    versions = [tensor._version for tensor in _tensors(current[0])]
                    following = next(uploads, None)
                    if versions != [tensor._version for tensor in _tensors(current[0])]:
                        raise InvalidRequest("the loader writes each batch over the one before; have it yield clones")
                    self._current = current[1].result()
                    yield current[0]
                    current = following
            finally:
                self.forget()

    def _upload(self, batch: Any, buffers: dict[int, Buffer]) -> Staged:
        staged = {}
        for position, tensor in enumerate(_tensors(batch)):
            version, data = tensor._version, in_memory_order(tensor)
            if position not in buffers or buffers[position].nbytes < data.nbytes:
                buffers[position] = self._state.client.empty(nbytes=data.nbytes, device=self._state.device)
            buffers[position].write(data)
            staged[tensor] = version, buffers[position]
        return staged


def _tensors(tree: Any) -> Iterator[torch.Tensor]:
    for leaf in pytree.tree_leaves(tree):
        if isinstance(leaf, Mapping):  # such as a tokenizer's result
            yield from _tensors(dict(leaf))
        elif isinstance(leaf, torch.Tensor) and leaf.numel() and not leaf.is_inference():
            yield leaf
