"""Requests in the background, with the results that they would have one after another."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import takewhile
from typing import Any

DEPTH = 4


class Pipeline:
    """Requests on several connections may overtake each other, so one that writes goes alone."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(DEPTH, "hipserve-request")
        self._lock = threading.Lock()
        self._pending: OrderedDict[Future[Any], bool] = OrderedDict()  # whether each writes

    def submit[Result](self, request: Callable[[], Result], writes: bool) -> Future[Result]:
        def run() -> Result:
            # Requests start in order, so fewer than DEPTH earlier ones are pending by now, however long the queue.
            with self._lock:
                earlier = list(takewhile(lambda pending: pending[0] is not future, self._pending.items()))
            wait([other for other, wrote in earlier if writes or wrote])
            return request()

        with self._lock:
            future = self._threads.submit(run)
            self._pending[future] = writes
        future.add_done_callback(self._forget)
        return future

    def _forget(self, future: Future[Any]) -> None:
        with self._lock:
            del self._pending[future]

    def close(self) -> None:
        self._threads.shutdown()
