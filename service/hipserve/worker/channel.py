"""Child processes of the service, and the sockets that carry their messages, each after its length."""

import asyncio
import ctypes
import os
import select
import signal
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from time import perf_counter
from typing import cast

from hipserve import logs

PREFIX = 8
PR_SET_PDEATHSIG = 1


def frame(message: bytes) -> bytes:
    return len(message).to_bytes(PREFIX, "little") + message


class Channel:
    """The child's end. It blocks."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._reader = open(descriptor, "rb", closefd=False)  # noqa: SIM115
        self._poll = select.poll()
        self._poll.register(descriptor, select.POLLIN)

    def send(self, message: bytes) -> None:
        self._socket.sendall(frame(message))

    def poll(self, seconds: float, worthwhile: Callable[[], bool]) -> None:
        """Stay awake for the next message: waking a core takes longer than a small run."""
        end = perf_counter() + seconds
        while perf_counter() < end and worthwhile() and not self._poll.poll(0):
            pass

    def receive(self) -> bytes:
        """Ends the process once the front process has hung up."""
        with suppress(ConnectionError):
            if prefix := self._reader.read(PREFIX):
                return self._reader.read(int.from_bytes(prefix, "little"))
        os._exit(0)


class Link(asyncio.Protocol):
    """The front process's end."""

    def __init__(self, on_message: Callable[[bytes], None], on_close: Callable[[], None]) -> None:
        self._on_message, self._on_close = on_message, on_close
        self._received = bytearray()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        while len(received) >= (end := PREFIX + int.from_bytes(received[:PREFIX], "little")):
            message = bytes(received[PREFIX:end])
            del received[:end]
            self._on_message(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_close()

    def send(self, message: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(frame(message))

    def close(self) -> None:
        self._transport.abort()


class Child:
    """Runs a module whose first act is `adopt()`, with one socket for each link."""

    def __init__(self, process: asyncio.subprocess.Process, links: Sequence[Link]) -> None:
        self.process, self.links = process, links

    @classmethod
    async def start(
        cls, module: str, links: Sequence[Link], inherit: Sequence[int] = (), variables: Mapping[str, str] = {}
    ) -> "Child":
        environment = {name: value for name, value in os.environ.items() if name != "HIPSERVE_TOKEN"} | dict(variables)
        ours, theirs = zip(*(socket.socketpair() for _ in links), strict=True)
        descriptors = [end.fileno() for end in theirs]
        arguments = map(str, (os.getpid(), logs.logger.getEffectiveLevel(), *descriptors))
        try:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", module, *arguments),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=[*descriptors, *inherit],
                env=environment,
                start_new_session=True,  # Ctrl-C is for the front process, which drains
            )
        finally:
            for end in theirs:
                end.close()
        for link, end in zip(links, ours, strict=True):
            await asyncio.get_running_loop().create_unix_connection(lambda link=link: link, sock=end)  # type: ignore[misc]
        return cls(process, links)

    def kill(self) -> None:
        """Ends what the child started too, such as an assembler."""
        if self.process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        for link in self.links:
            link.close()


def adopt() -> list[Channel]:
    """Tie this process to the life of the front process, and open the channels to it."""
    parent, log_level, *descriptors = map(int, sys.argv[1:])
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(0)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager sends it to every process, and we must drain
    os.dup2(2, 1)  # standard output is the front process's
    logs.configure(log_level)
    return [Channel(descriptor) for descriptor in descriptors]
