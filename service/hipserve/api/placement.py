"""Tensors in buffers: whether they fit, and what their overlaps mean."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from hipserve.api.buffers import Buffer
from hipserve.errors import InvalidRequest
from hipserve.graph.spelling import quote
from hipserve.planner.plan import Plan, Port


class Placement(NamedTuple):
    buffer: Buffer
    offset: int


def place(port: Port, buffer: Buffer, offset: int, device: str, nbytes: int | None = None) -> Placement:
    """`nbytes` is the size that the client gives the region, if it does."""
    tensor, alignment = f"tensor {quote(port.name)}", max(port.alignment, port.data_type.bits // 8, 1)
    if buffer.device.name != device:
        raise InvalidRequest(f"the buffer of {tensor} is on {buffer.device.name}, but the others are on {device}")
    if nbytes is not None and nbytes < port.nbytes:
        raise InvalidRequest(f"{tensor} spans {port.nbytes} bytes, but its shared_memory_byte_size is {nbytes}")
    if (end := offset + (nbytes or port.nbytes)) > buffer.nbytes:
        raise InvalidRequest(f"{tensor} would lie at bytes {offset} to {end}, but its buffer has {buffer.nbytes}")
    if offset % alignment:
        raise InvalidRequest(
            f"{tensor} has alignment {alignment}, so its offset must be a multiple of that, not {offset}"
        )
    return Placement(buffer, offset)


def overwritten_inputs(plan: Plan, placements: Mapping[int, Placement]) -> frozenset[int]:
    """The inputs that must be copied first, as an output overlaps them in a way that the plan does not allow.

    Outputs that overlap each other are refused.
    """
    ports = plan.ports
    written: defaultdict[Buffer, list[tuple[int, int, int]]] = defaultdict(list)  # (end, start, position)
    for position, (buffer, offset) in placements.items():
        if position >= len(plan.inputs):
            written[buffer].append((offset + ports[position].nbytes, offset, position))
    for spans in written.values():
        spans.sort()
        for (end, _, first), (_, start, second) in zip(spans, spans[1:], strict=False):  # noqa: RUF007
            if start < end:
                names = f"{quote(ports[first].name)} and {quote(ports[second].name)}"
                raise InvalidRequest(f"the outputs {names} overlap in their buffer; give each bytes of its own")

    def is_overwritten(position: int, buffer: Buffer, offset: int) -> bool:
        spans = written.get(buffer, [])
        first = bisect_right(spans, offset, key=lambda span: span[0])
        return any(
            start < offset + ports[position].nbytes and (start != offset or position not in ports[output].in_place)
            for _, start, output in spans[first : first + 2]  # only the first can be in place
        )

    inputs = (position for position in placements if position < len(plan.inputs))
    return frozenset(position for position in inputs if is_overwritten(position, *placements[position]))
