"""A small inference that differs from an earlier one on its connection only in its tensors.

Its headers and JSON are the same bytes, so they mean the same, and it needs no parser and no task. Only what may have
changed since is checked. Whatever is unusual, a failure too, goes the ordinary way.
"""

import asyncio
import hmac
from collections.abc import Callable
from time import perf_counter

from hipserve.api.call import Call
from hipserve.api.exchange import Exchange, next_request_id, stamp
from hipserve.api.execution import measure, run_job
from hipserve.api.models import Binding, Model
from hipserve.api.service import Service
from hipserve.worker.connection import Piece

INFER_ROUTE = "/v2/models/{id}/infer"


class Repeat:
    def __init__(
        self, service: Service, exchange: Exchange, model: Model, call: Call, timed: bool, head: bytes, headers: bytes
    ) -> None:
        """`head` and `headers` are the reply's. The model is looked up each time, so that a cache can drop it."""
        self._service, self._owner, self._call, self._timed = service, exchange.owner, call, timed
        self._id, self._device, self._plan_key = model.id, model.device, model.plan_key
        self._is_binding, self._head = isinstance(model, Binding), head
        self._headers = b"%scontent-length: %d\r\n" % (headers, len(head) + call.binary_output_bytes)
        self._start = exchange.raw[: len(exchange.raw) - call.binary_input_bytes]

    def run(self, request: bytes, reply: Callable[[bytes, bytes], None], fail: Callable[[BaseException], None]) -> bool:
        """Takes a request of the earlier one's size. Unless it declines, it later calls `reply` or `fail`."""
        service, owner, call, device, began = self._service, self._owner, self._call, self._device, perf_counter()
        if not hmac.compare_digest(request[: len(self._start)], self._start):  # it holds a token
            return False
        model = service.bindings[owner].get(self._id) if self._is_binding else service.plans.cached(self._id, device)
        if not model or model.plan_key != self._plan_key or service.draining or not device.has_room(owner):
            return False
        claim = None
        if call.touches:
            claim = service.buffers.orders[owner].claim(call.touches, call.writes)
            if claim.obstacle() or not call.is_current():
                claim.release()
                return False
        model.used = began
        job = run_job(model, call, owner, None, self._payload(request), self._timed)

        def finish(done: asyncio.Future[None]) -> None:
            device.leave(owner)
            service.in_flight -= 1
            if claim:
                claim.release()
                call.renew_buffers()
            if error := done.exception():
                return fail(error)
            timings, seconds = measure(service.metrics, device.name, job, began), perf_counter() - began
            reply(self._headers + stamp(next_request_id(), timings, seconds), call.join_reply(self._head, job.fetched))
            service.metrics.requests["POST", INFER_ROUTE, 200] += 1
            service.metrics.request_seconds.observe(seconds, INFER_ROUTE)

        device.admit(owner)
        service.in_flight += 1
        device.connection.submit(job).add_done_callback(finish)
        return True

    def _payload(self, request: bytes) -> list[Piece]:
        pieces: list[Piece] = []
        position, end = len(self._start), 0
        for nbytes, offset, _ in self._call.sent:
            if offset is not None:
                pieces += bytes(offset - end), request[position : position + nbytes]
                end = offset + nbytes
            position += nbytes
        return pieces
