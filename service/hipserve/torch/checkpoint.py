"""A training run in one safetensors file."""

import hashlib
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import safetensors
import safetensors.torch
import torch

from hipserve.client.layout import as_array, raw_bytes
from hipserve.errors import InvalidRequest

VERSION = "1"
_VERSION_KEY, _PROGRESS_KEY, _CHECKSUM_KEY = "hipserve.version", "hipserve.progress", "hipserve.sha256"

FilePath = str | os.PathLike[str]


class Progress(msgspec.Struct):
    """What the host knows of a run."""

    steps: int
    seed: int
    optimizer: str
    groups: list[dict[str, Any]]  # `param_groups`, with names for the parameters
    counts: dict[str, int]
    accumulate: int
    pending: list[str]
    slots: list[tuple[str, str]]


def _checksum(tensors: Mapping[str, torch.Tensor], progress: str) -> str:
    """safetensors has none, and reads a changed byte as another number."""
    digest = hashlib.sha256(progress.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(raw_bytes(as_array(tensor)))
    return digest.hexdigest()


def write(path: FilePath, tensors: dict[str, torch.Tensor], progress: Progress) -> None:
    """A reader finds the old file or the whole new one, whenever this process or its machine stops."""
    text = msgspec.json.encode(progress, enc_hook=lambda number: number.item()).decode()
    metadata = {"format": "pt", _VERSION_KEY: VERSION, _PROGRESS_KEY: text, _CHECKSUM_KEY: _checksum(tensors, text)}
    with tempfile.TemporaryDirectory(prefix=".hipserve-", dir=Path(path).parent) as folder:
        draft = Path(folder, "checkpoint")
        safetensors.torch.save_file(tensors, draft, metadata)
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(path)


def read(path: FilePath) -> tuple[dict[str, torch.Tensor], Progress]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata, tensors = file.metadata() or {}, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise InvalidRequest(f"the checkpoint {path} is damaged, or is not safetensors: {error}") from None
    if _VERSION_KEY not in metadata:
        raise InvalidRequest(f"{path} was not written by Trainer.save; load plain weights into the model beforehand")
    if metadata[_VERSION_KEY] != VERSION:
        raise InvalidRequest(f"the checkpoint {path} has format {metadata[_VERSION_KEY]!r}; this reads {VERSION!r}")
    if metadata.get(_CHECKSUM_KEY) != _checksum(tensors, metadata.get(_PROGRESS_KEY, "")):
        raise InvalidRequest(f"the checkpoint {path} is damaged: its checksum does not match")
    return tensors, msgspec.json.decode(metadata[_PROGRESS_KEY], type=Progress)


def check_fit(what: str, found: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    """Refuses the first difference."""
    for name in [*wanted, *found]:
        theirs, ours = (_describe(each.get(name)) for each in (found, wanted))
        if theirs != ours:
            raise InvalidRequest(f'{what} does not fit: "{name}" is {theirs} there, and {ours} in this trainer')


def _describe(value: Any) -> str:
    if hasattr(value, "dtype"):
        return f"{value.dtype} {list(value.shape if isinstance(value, torch.Tensor) else value.dims)}"
    return "missing" if value is None else str(value)
