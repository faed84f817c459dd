"""Edits to Triton's PTX, before ptxas sees it."""

import re

_OPENING = re.compile(r"\.entry [^{]*\{")
_PACKED = re.compile(r"\b(add|sub|min|max)\.([su]16)x2\s+(%\w+),\s*(%\w+),\s*(%\w+);")
_HALVES = (
    r"{ .reg .b16 a<2>, b<2>; mov.b32 {a0, a1}, \4; mov.b32 {b0, b1}, \5; "
    r"\1.\2 a0, a0, b0; \1.\2 a1, a1, b1; mov.b32 \3, {a0, a1}; }"
)


def unpack_integers(ptx: str) -> str:
    """Spell out each half of a packed 16-bit integer operation.

    LLVM pairs up small index sums. Where only a byte of such a pair is used, ptxas 12.8 to 13.0 drops its constant.
    """
    return _PACKED.sub(_HALVES, ptx)


def wait_for_predecessor(ptx: str) -> str:
    """First wait for the kernel ahead to end and for its stores to show, so that this one may be launched early."""
    return _OPENING.sub(r"\g<0>\n\tgriddepcontrol.wait;", ptx)
