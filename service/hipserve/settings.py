"""Every setting and limit of the service. `hipserve serve` makes an option and a variable of each."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NewType

Bytes = NewType("Bytes", int)
KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


class StartError(Exception):
    """The service cannot start. The message is one line that names the cause and the fix."""


def setting(default: Any, description: str, minimum: float | None = None, maximum: float | None = None) -> Any:
    return field(default=default, metadata={"help": description, "min": minimum, "max": maximum})


def named(name: str) -> str:
    """How an error spells a setting."""
    return f"--{name.replace('_', '-')} (HIPSERVE_{name.upper()})"


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hipserve"


@dataclass(frozen=True)
class Settings:
    host: str = setting("127.0.0.1", "The address to listen on. Any but loopback needs a token.")
    port: int = setting(8000, "The port to listen on; 0 takes a free one.", 0, 65535)
    unix_socket: Path | None = setting(None, "Also listen on a Unix socket at this path, for this user only.")
    device: tuple[str, ...] = setting(("auto",), "auto, hip:N, cuda:N, cpu or interpreter. May be repeated.")
    cache_dir: Path | None = setting(None, "The folder of the disk cache; by default ~/.cache/hipserve.")
    token: tuple[str, ...] = setting((), "NAME:SECRET. Each name is an owner. May be repeated.")
    ssl_certfile: Path | None = setting(None, "Serve HTTPS with this certificate.")
    ssl_keyfile: Path | None = setting(None, "The certificate's private key.")
    log_level: str = setting("info", "debug (which logs every inference), info, warning or error.")

    run_timeout: float = setting(120.0, "Seconds that a run may take before its device is restarted.", 0.01)
    compile_timeout: float = setting(300.0, "Seconds to plan a graph, to compile a kernel or to tune a step.", 0.01)
    client_timeout: float = setting(30.0, "Seconds that a client may stall in a request or a reply.", 0.01)
    shutdown_timeout: float = setting(25.0, "Seconds that requests in flight have to finish after SIGTERM.", 0)

    handles: int = setting(4, "Streams on each device.", 1, 64)
    staging_bytes: Bytes = setting(2 * MIB, "Pinned memory of each stream; more is sent in pieces.", 4 * KIB)
    busy_poll: float = setting(0.0003, "Seconds to poll around a GPU's run before sleeping, given four cores.", 0, 1)
    compilers: int = setting(0, "Processes that compile kernels; 0 is one for each core, up to 16.", 0)
    compile_memory_bytes: Bytes = setting(8 * GIB, "Memory of a process that plans or compiles.", 256 * MIB)
    device_memory_bytes: Bytes = setting(0, "Memory to use on a device; 0 is 90% of a GPU's, 50% of the host's.", 0)
    shared_memory_bytes: Bytes = setting(0, "Memory for all shared buffers; 0 is 25% of the host's.", 0)
    quota_bytes: Bytes = setting(0, "An owner's buffers on a device; 0 is an equal share of its memory.", 0)
    plan_cache_bytes: Bytes = setting(512 * MIB, "Plans held in memory for each device.", 0)
    disk_cache_bytes: Bytes = setting(4 * GIB, "The size of the disk cache.", 0)

    max_request_bytes: Bytes = setting(2 * GIB, "The body of a request.", 1)
    max_header_bytes: Bytes = setting(64 * KIB, "The HTTP headers of a request.", KIB)
    max_json_bytes: Bytes = setting(64 * MIB, "The JSON in a request, and the tensors of a JSON reply.", 1)
    max_metadata_bytes: Bytes = setting(4 * MIB, "The JSON in a request, apart from the `data` of tensors.", 1)
    max_graph_bytes: Bytes = setting(64 * MIB, "A graph, sent or decoded.", 1)
    max_held_bytes: Bytes = setting(4 * GIB, "Graphs and JSON of one owner that wait in memory at once.", 1)
    max_nodes: int = setting(65_536, "Nodes in a graph.", 1)
    max_tensors: int = setting(131_072, "Tensors in a graph.", 1)
    max_rank: int = setting(8, "Dims of a tensor.", 1)
    max_binding_tensors: int = setting(16_384, "Tensors in a binding.", 1)
    max_buffers: int = setting(65_536, "Buffers of one owner.", 1)
    max_bindings: int = setting(1024, "Bindings of one owner.", 1)
    max_queue: int = setting(512, "Unfinished requests of one owner on one device.", 1)
    max_builds: int = setting(64, "Different graphs being read or compiled at once.", 1)
    max_connections: int = setting(4096, "Open connections.", 1)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, Path):  # a shell leaves the ~ of --cache-dir=~/cache as it is
                vars(self)[name] = Path(os.path.expanduser(value))
