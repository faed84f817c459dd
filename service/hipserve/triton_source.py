"""What Triton's compiler and its interpreter share: a kernel made from text, and the lock between the two."""

import hashlib
import linecache
import threading
from functools import lru_cache
from typing import Any

# The interpreter swaps the functions of triton.language for its own while a kernel runs.
LANGUAGE_LOCK = threading.RLock()


@lru_cache(maxsize=256)
def define(text: str, name: str) -> Any:
    """The `@triton.jit` function that the module `text` defines or imports."""
    file = f"<kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    namespace = {"__name__": "generated"}
    with LANGUAGE_LOCK:
        linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)  # the decorator reads it
        try:
            exec(compile(text, file, "exec", dont_inherit=True), namespace)
        finally:
            linecache.cache.pop(file, None)
    return namespace[name]
