"""A service of this process's own."""

import os
import subprocess
import sys
from typing import Any

from hipserve.client.client import Client
from hipserve.errors import DeviceUnavailable

# A shared service's address and access are not for a private one.
NOT_INHERITED = [f"HIPSERVE_{name}" for name in ("HOST", "PORT", "UNIX_SOCKET", "TOKEN", "SSL_CERTFILE", "SSL_KEYFILE")]


class LocalClient(Client):
    def __init__(self, process: subprocess.Popen[str], url: str) -> None:
        super().__init__(url, token="")
        self.process = process

    def close(self) -> None:
        super().close()
        with self.process:
            self.process.terminate()
            self.process.wait()


def local(device: str | None = None, **settings: Any) -> LocalClient:
    """Start a service on a free loopback port. It ends when the client is closed or this process dies.

    The settings are the options of `hipserve serve`, such as `cache_dir`.
    """
    command = [sys.executable, "-P", "-m", "hipserve", "serve", "--port=0", "--until-stdin-closes"]
    for name, value in (settings | {"device": device}).items():
        values = value if isinstance(value, list | tuple) else [] if value is None else [value]
        command += [f"--{name.replace('_', '-')}={each}" for each in values]
    inherited = {name: value for name, value in os.environ.items() if name not in NOT_INHERITED}
    environment = {"HIPSERVE_LOG_LEVEL": "warning"} | inherited
    # In a session of its own, Ctrl-C in a notebook does not end it.
    process = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment, start_new_session=True
    )
    assert process.stdout
    if not (url := process.stdout.readline().strip()):
        process.communicate()
        raise DeviceUnavailable("the local service did not start; the reason is on standard error")
    return LocalClient(process, url)
