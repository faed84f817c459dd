"""Who may ask: tokens and their owners, and on loopback the check against web pages that aim at it."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Mapping
from functools import lru_cache

from hipserve.errors import Forbidden, Unauthorized
from hipserve.graph.spelling import quote
from hipserve.settings import Settings, StartError, named

ANYONE = "anonymous"


def is_loopback(host: str) -> bool:
    try:
        return host.lower().removesuffix(".") == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@lru_cache(64)
def is_local(authority: bytes) -> bool:
    match = re.fullmatch(r"(?:\[([^]]+)\]|([^:]+))(?::[0-9]+)?", authority.decode("latin-1"))
    return match is not None and is_loopback(match[1] or match[2])


class Access:
    def __init__(self, settings: Settings) -> None:
        self._loopback = is_loopback(settings.host)
        self._secrets: dict[bytes, str] = {}
        for position, token in enumerate(settings.token, 1):
            if not (match := re.fullmatch(r"([\w.@-]+):([!-9;-~]+)", token, re.ASCII)):
                raise StartError(
                    f"token {position} of {named('token')} is not NAME:SECRET, with a name of letters, digits and .@_- "
                    "and a secret of printable ASCII without spaces or colons"
                )
            if self._secrets.setdefault(hashlib.sha256(match[2].encode()).digest(), match[1]) != match[1]:
                raise StartError(f"token {position} of {named('token')} has the secret of another owner")
        if not self._loopback and not self._secrets:
            raise StartError(f"listening on {settings.host!r} needs a token: give {named('token')} as NAME:SECRET")
        self.owners = tuple(dict.fromkeys(self._secrets.values())) or (ANYONE,)

    def check_origin(self, headers: Mapping[bytes, bytes]) -> None:
        if not self._loopback:
            return
        host, origin = headers.get(b"host", b"localhost"), headers.get(b"origin")
        if not is_local(host):
            raise Forbidden(f"the Host {quote(host.decode('latin-1'))} is not this machine; use localhost or 127.0.0.1")
        if origin is not None and not is_local(origin.partition(b"://")[2]):
            raise Forbidden(f"the Origin {quote(origin.decode('latin-1'))} is not this machine")

    def owner(self, headers: Mapping[bytes, bytes]) -> str:
        if not self._secrets:
            return ANYONE
        scheme, _, secret = headers.get(b"authorization", b"").partition(b" ")
        digest = hashlib.sha256(secret.strip()).digest()
        owners = [owner for known, owner in self._secrets.items() if hmac.compare_digest(known, digest)]
        if scheme.lower() != b"bearer" or not owners:
            raise Unauthorized("the token is missing or unknown; send the header `Authorization: Bearer SECRET`")
        return owners[0]
