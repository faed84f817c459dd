"""Edits to Triton's PTX, before ptxas sees it."""

import re

_OPENING = re.compile(r"\.entry [^{]*\{")
_PACKED = re.compile(r"\b(add|sub|min|max)\.([su]16)x2\s+(%\w+),\s*(%\w+),\s*(%\w+);")
_HALVES = (
    r"{ .reg .b16 a<2>, b<2>; mov.b32 {a0, a1}, \4; mov.b32 {b0, b1}, \5; "
    r"\1.\2 a0, a0, b0; \1.\2 a1, a1, b1; mov.b32 \3, {a0, a1}; }"
)
_EIGHT_ROWS = re.compile(
    r"\s*mma\.sync\.aligned\.m8n8k4\S*f64 { (?P<total>[^}]*) }, { (?P<left>\S*) }, { (?P<right>\S*) }, { \1 };$"
)
_SIXTEEN_ROWS = "\tmma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 { %s }, { %s }, { %s }, { %s };"
_HARMLESS = re.compile(r"\s*(//|mov\.b64\s+%\w+,)")
_REGISTER = re.compile(r"%\w+")


def unpack_integers(ptx: str) -> str:
    """Spell out each half of a packed 16-bit integer operation.

    LLVM pairs up small index sums. Where only a byte of such a pair is used, ptxas 12.8 to 13.0 drops its constant.
    """
    return _PACKED.sub(_HALVES, ptx)


def wait_for_predecessor(ptx: str) -> str:
    """First wait for the kernel ahead to end and for its stores to show, so that this one may be launched early."""
    return _OPENING.sub(r"\g<0>\n\tgriddepcontrol.wait;", ptx)


def pair_float64_products(ptx: str) -> str:
    """Triton 3.9 multiplies float64 eight rows at a time, which Hopper does at half the rate of sixteen.

    Rows are independent, so two such instructions with the same right factor make one.
    """
    if "m8n8k4" not in ptx:
        return ptx
    lines, waiting = [], dict[str, re.Match[str]]()
    for line in ptx.splitlines():
        product = _EIGHT_ROWS.match(line)
        if not all(_may_pass(line, product, earlier) for earlier in waiting.values()):
            lines += [earlier.string for earlier in waiting.values()]
            waiting.clear()
        if not product:
            lines.append(line)
        elif earlier := waiting.pop(product["right"], None):
            total, left = (f"{earlier[part]}, {product[part]}" for part in ("total", "left"))
            lines.append(_SIXTEEN_ROWS % (total, left, product["right"], total))
        else:
            waiting[product["right"]] = product
    return "\n".join([*lines, ""])


def _may_pass(line: str, product: re.Match[str] | None, earlier: re.Match[str]) -> bool:
    """Whether an earlier product may wait until after the line: neither writes a register of the other."""
    if not product and not _HARMLESS.match(line):
        return False
    written = product["total"] if product else line.split(",")[0]
    return not _share_a_register(written, earlier.string) and not _share_a_register(earlier["total"], line)


def _share_a_register(one: str, other: str) -> bool:
    return not set(_REGISTER.findall(one)).isdisjoint(_REGISTER.findall(other))
