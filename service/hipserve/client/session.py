"""Requests to one service: the token, errors as exceptions, and retries of what is safe to retry."""

import os
import random
import time
from collections.abc import Mapping, Sequence
from typing import Any

import httpx
import msgspec

from hipserve.client.transport import HttpxTransport, LeanTransport, Part, Reply
from hipserve.errors import HipserveError, Unauthorized
from hipserve.protocol import Failure

FIRST_PAUSE, LONGEST_PAUSE = 0.02, 1.0


class Session:
    def __init__(
        self, url: str, token: str | None, timeout: float | None, retry_seconds: float, http: httpx.Client | None
    ) -> None:
        address = httpx.URL(url if "://" in url else f"http://{url}")
        if (address.scheme, bool(address.host)) not in (("http", True), ("https", True), ("unix", False)):
            raise httpx.InvalidURL(f"{url!r} is not http://HOST:PORT, https://HOST:PORT or unix:///PATH")
        # The service's variable of this name holds NAME:SECRET, and no secret has a colon.
        secret = (os.environ.get("HIPSERVE_TOKEN", "") if token is None else token).strip().rpartition(":")[2]
        if not (secret.isascii() and secret.isprintable()):
            raise Unauthorized("the token holds a character that is not printable ASCII")
        headers = {"authorization": f"Bearer {secret}"} if secret else {}
        self.retry_seconds = retry_seconds
        self.transport = (
            LeanTransport(address, headers, timeout)
            if address.scheme != "https" and http is None
            else HttpxTransport(address, headers, timeout, http or httpx.Client())
        )

    def request(
        self,
        method: str,
        target: str,
        parts: Sequence[Part] = (),
        headers: Mapping[str, str] = {},
        resend: bool = True,
        retry: bool = True,
    ) -> Reply:
        """After a 503 or a refused connection nothing was written. Any other failure is retried only with `resend`."""
        pause, deadline = FIRST_PAUSE, None
        while True:
            try:
                reply = self.transport.exchange(method, target, parts, headers)
                if reply.status < 300:
                    return reply
                failure, safe = _failure(reply), reply.status == 503 or (resend and reply.status in (502, 504))
            except httpx.TransportError as error:
                failure = error
                safe = isinstance(error, httpx.ConnectError) or (resend and not isinstance(error, httpx.ReadTimeout))
            deadline = deadline or time.monotonic() + self.retry_seconds
            if not (retry and safe) or time.monotonic() + pause > deadline:
                raise failure
            time.sleep(random.uniform(pause / 2, pause))
            pause = min(2 * pause, LONGEST_PAUSE)

    def get(self, target: str, kind: Any) -> Any:
        return msgspec.json.decode(self.request("GET", target).body, type=kind)

    def post(self, target: str, body: bytes, kind: Any, resend: bool = True) -> Any:
        return msgspec.json.decode(self.request("POST", target, [body], resend=resend).body, type=kind)


def _failure(reply: Reply) -> Exception:
    try:
        failure = msgspec.json.decode(reply.body, type=Failure)
        return HipserveError.by_code[failure.code](failure.error)
    except (msgspec.DecodeError, UnicodeError, KeyError):  # a proxy, or not a hipserve at all
        return httpx.RemoteProtocolError(f"the reply is HTTP {reply.status} with {bytes(reply.body[:200])!r}")
