"""Requests in the background, with the results that they would have one after another."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

Result = TypeVar("Result")

DEPTH = 4


class Pipeline:
    """Requests on several connections may overtake each other, so one that writes goes alone."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(DEPTH, "hipserve-request")
        self._lock = threading.Lock()
        self._pending: dict[Future[Any], bool] = {}  # whether each writes

    def submit(self, request: Callable[[], Result], writes: bool) -> Future[Result]:
        def run() -> Result:
            wait(earlier)
            return request()

        with self._lock:
            self._pending = {future: wrote for future, wrote in self._pending.items() if not future.done()}
            earlier = [future for future, wrote in self._pending.items() if writes or wrote]
            future = self._threads.submit(run)
            self._pending[future] = writes
        return future

    def close(self) -> None:
        self._threads.shutdown()
