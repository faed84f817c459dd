"""Memory that processes share. It goes through libc, as conda's builds of Python lack `os.memfd_create` and seals."""

import ctypes
import fcntl
import os

MFD_CLOEXEC, MFD_ALLOW_SEALING = 1, 2
F_ADD_SEALS, F_SEAL_SEAL, F_SEAL_SHRINK, F_SEAL_GROW = 1033, 1, 2, 4

_libc = ctypes.CDLL(None, use_errno=True)


def create(name: str, nbytes: int) -> int:
    """A descriptor. No one can resize its memory, /dev/shm does not bound it, and it ends with its last user."""
    descriptor: int = _libc.memfd_create(f"hipserve-{name}".encode(), MFD_CLOEXEC | MFD_ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    try:
        os.fchmod(descriptor, 0o600)
        os.posix_fallocate(descriptor, 0, nbytes)
        fcntl.fcntl(descriptor, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
