"""Files that many services may share, over NFS too: written whole, then renamed, and checked when read.

An entry is its checksum, a line of JSON with its key, and its content. Whatever goes wrong is a miss.
"""

import hashlib
import json
import logging
import os
import random
import secrets
import stat
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hipserve.logs import log
from hipserve.settings import StartError, named

KINDS = ("graphs", "plans", "kernels", "tuning")
Key = Mapping[str, str]  # everything beside its name that shapes an entry

CHECKSUM_BYTES = 32
FULL = 0.9  # what a trim leaves, so that there is room until the next
ABANDONED_SECONDS = 600  # a file that is still not renamed by then has lost its writer


@dataclass(frozen=True)
class DiskCache:
    folder: Path
    max_bytes: int

    def open(self) -> None:
        """The folder holds code that will run, so nobody else may be able to write to it."""
        advice = f"run `chmod go-w` on it, or choose another with {named('cache_dir')}"
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            status = self.folder.stat()
        except OSError as error:
            raise StartError(f"cannot use {self.folder} as {named('cache_dir')}: {error.strerror}") from None
        if os.statvfs(self.folder).f_flag & os.ST_RDONLY:
            return
        if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise StartError(f"others can write to the cache folder {self.folder}, which holds code; {advice}")
        if status.st_uid not in (0, os.geteuid()):
            raise StartError(
                f"the cache folder {self.folder} holds code and belongs to user {status.st_uid}; "
                f"own it, mount it read-only, or choose another with {named('cache_dir')}"
            )

    def get(self, kind: str, name: str, key: Key) -> bytes | None:
        path = self._path(kind, name, key)
        try:
            entry = path.read_bytes()
        except OSError:
            self._explain_miss(path, name, key)
            return None
        head = self._head(name, key)
        if hashlib.sha256(entry[CHECKSUM_BYTES:]).digest() != entry[:CHECKSUM_BYTES]:
            problem = "its checksum is wrong"
        elif not entry.startswith(head, CHECKSUM_BYTES):
            problem = "it was written under another name or key"
        else:
            with suppress(OSError):
                os.utime(path)
            return entry[CHECKSUM_BYTES + len(head) :]
        log("cache entry damaged", logging.WARNING, path=path, problem=problem)
        with suppress(OSError):
            path.unlink()
        return None

    def put(self, kind: str, name: str, key: Key, content: bytes, replace: bool = True) -> None:
        """Without `replace`, the first writer wins."""
        path, body = self._path(kind, name, key), self._head(name, key) + content
        unfinished = path.with_name(f".{secrets.token_hex(8)}.tmp")
        try:
            for folder in (path.parent.parent, path.parent):
                folder.mkdir(0o755, exist_ok=True)
            with open(os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644), "wb") as file:
                file.write(hashlib.sha256(body).digest() + body)
            with suppress(FileExistsError):
                (os.replace if replace else os.link)(unfinished, path)
        except OSError as error:
            log("cache entry not written", logging.WARNING, path=path, problem=error.strerror)
        with suppress(OSError):
            unfinished.unlink()
        # A trim reads the whole folder, and no count of bytes is shared. This makes one in each 1% written.
        if random.random() * self.max_bytes <= 100 * len(body):
            self.trim()

    def remove(self, kind: str, name: str) -> None:
        """Removes the entries whose names start with `name`, under any key."""
        for path in (self.folder / kind / name[:2]).glob(f"{name}*"):
            with suppress(OSError):
                path.unlink()

    def trim(self) -> None:
        """Remove abandoned files, and the entries used least recently until the rest fit."""
        entries = []
        for kind in KINDS:
            for path in (self.folder / kind).glob("??/*"):
                with suppress(OSError):
                    status = path.stat()
                    if path.suffix == ".tmp" and status.st_mtime < time.time() - ABANDONED_SECONDS:
                        path.unlink()
                    else:
                        entries.append((status.st_mtime, status.st_size, path))
        excess = sum(size for _, size, _ in entries) - FULL * self.max_bytes
        for _, size, path in sorted(entries):
            if excess <= 0:
                break
            with suppress(OSError):
                path.unlink()
            excess -= size

    @staticmethod
    def _head(name: str, key: Key) -> bytes:
        return json.dumps({"name": name, **key}, sort_keys=True).encode() + b"\n"

    def _path(self, kind: str, name: str, key: Key) -> Path:
        return self.folder / kind / name[:2] / f"{name}.{hashlib.sha256(self._head(name, key)).hexdigest()[:16]}"

    @staticmethod
    def _explain_miss(path: Path, name: str, key: Key) -> None:
        for other in path.parent.glob(f"{name}.*"):
            with suppress(OSError, ValueError, AttributeError), other.open("rb") as file:
                file.seek(CHECKSUM_BYTES)
                theirs = json.loads(file.readline(1 << 16))
                differs = {part: [theirs.get(part), ours] for part, ours in key.items() if theirs.get(part) != ours}
                log("cache entry foreign", path=other, differs=differs)
                return
