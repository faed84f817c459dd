"""Plain HTTP/1.1 with no copy of a body. httpx's own transport costs several times what a small inference does."""

import os
import select
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from time import monotonic
from typing import NamedTuple

import httptools
import httpx
import numpy as np

Part = bytes | memoryview

SMALL_BYTES = 64 << 10  # joining this much costs less than a system call
IDLE_SECONDS = 30  # less than the service's keep-alive
CONNECT_SECONDS = 10


class Reply(NamedTuple):
    status: int
    headers: dict[bytes, bytes]  # by lower-case name
    body: memoryview  # writable


class Connection:
    def __init__(self, address: tuple[str, int] | str, timeout: float | None) -> None:
        """The address is a host and a port, or the path of a Unix socket."""
        try:
            if isinstance(address, str):
                with socket.socket(socket.AF_UNIX) as unix:
                    unix.connect(address)
                    self.socket = unix.dup()
            else:
                self.socket = socket.create_connection(address, CONNECT_SECONDS)
                self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        except OSError as error:
            where = address if isinstance(address, str) else f"{address[0]}:{address[1]}"
            raise httpx.ConnectError(f"cannot connect to {where}: {error}") from error
        self.socket.settimeout(timeout)
        self.pid, self.used, self.reusable = os.getpid(), monotonic(), False
        self._parser: httptools.HttpResponseParser | None = None
        self._poll = select.poll()
        self._poll.register(self.socket, select.POLLIN)

    def is_sound(self) -> bool:
        """An idle connection has something to read only when the service has closed it."""
        return self.pid == os.getpid() and monotonic() - self.used < IDLE_SECONDS and not self._poll.poll(0)

    def send(self, parts: Sequence[Part]) -> None:
        small: list[Part] = []
        for part in parts:
            if len(part) <= SMALL_BYTES:
                small.append(part)
            else:
                self.socket.sendall(b"".join(small))
                self.socket.sendall(part)
                small = []
        self.socket.sendall(b"".join(small))

    def receive(self) -> Reply:
        self._headers: dict[bytes, bytes] = {}
        self._body, self._has_head, self._complete = bytearray(), False, False
        parser = self._parser or httptools.HttpResponseParser(self)
        self._parser = None
        while not self._complete:
            if self._has_head and (length := int(self._headers.get(b"content-length", 0))) > SMALL_BYTES:
                body = self._receive_into(np.empty(length, np.uint8).data)
                break
            parser.feed_data(self.socket.recv(SMALL_BYTES) or self._cut_off())
        else:
            body, self._parser = memoryview(self._body), parser  # it has seen a whole reply, so it can go on
        self.used, self.reusable = monotonic(), self._headers.get(b"connection", b"").lower() != b"close"
        reply = Reply(parser.get_status_code(), self._headers, body)
        del self._body
        return reply

    def _receive_into(self, body: memoryview) -> memoryview:
        position = len(self._body)
        body[:position] = self._body
        while position < len(body):
            position += self.socket.recv_into(body[position:]) or len(self._cut_off())
        return body

    def _cut_off(self) -> bytes:
        raise ConnectionResetError("the service closed the connection")

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self._has_head = True

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        self._complete = True


class LeanTransport:
    """Safe for threads: each request has a connection to itself."""

    def __init__(self, url: httpx.URL, headers: dict[str, str], timeout: float | None) -> None:
        self._address, self._timeout = url.path if url.scheme == "unix" else (url.host, url.port or 80), timeout
        self._prefix = b"" if url.scheme == "unix" else url.raw_path.rstrip(b"/")
        self._headers = _lines({"host": url.netloc.decode() or "localhost", **headers})
        self._idle: list[Connection] = []

    def exchange(self, method: str, target: str, parts: Sequence[Part] = (), headers: Mapping[str, str] = {}) -> Reply:
        line = b"%s %s%s HTTP/1.1\r\n" % (method.encode(), self._prefix, target.encode())
        head = b"%s%s%scontent-length: %d\r\n\r\n" % (line, self._headers, _lines(headers), sum(map(len, parts)))
        connection = self._connection()
        connection.reusable = False
        try:
            with suppress(ConnectionError):  # the service may have refused early, and said why
                connection.send([head, *parts])
            return connection.receive()
        except TimeoutError as error:
            raise httpx.ReadTimeout(f"the service was silent for {self._timeout} s") from error
        except (OSError, httptools.HttpParserError) as error:
            raise httpx.ReadError(f"{method} {target} got no whole reply: {error}") from error
        finally:
            self._idle.append(connection) if connection.reusable else connection.socket.close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().socket.close()

    def _connection(self) -> Connection:
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                return Connection(self._address, self._timeout)
            if connection.is_sound():
                return connection
            connection.socket.close()


class HttpxTransport:
    """For HTTPS, and whatever else a user's own `httpx.Client` does."""

    def __init__(self, url: httpx.URL, headers: dict[str, str], timeout: float | None, http: httpx.Client) -> None:
        self._url, self._headers, self._http = str(url).rstrip("/"), headers, http
        self._timeout = httpx.Timeout(timeout, connect=CONNECT_SECONDS)

    def exchange(self, method: str, target: str, parts: Sequence[Part] = (), headers: Mapping[str, str] = {}) -> Reply:
        headers = {**self._headers, **headers, "content-length": str(sum(map(len, parts)))}
        pieces = (bytes(part[start : start + (1 << 20)]) for part in parts for start in range(0, len(part), 1 << 20))
        reply = self._http.request(method, self._url + target, content=pieces, headers=headers, timeout=self._timeout)
        found = {name.lower(): value for name, value in reply.headers.raw}
        return Reply(reply.status_code, found, memoryview(bytearray(reply.content)))

    def close(self) -> None:
        self._http.close()


def _lines(headers: Mapping[str, str]) -> bytes:
    return "".join([f"{name}: {value}\r\n" for name, value in headers.items()]).encode()
