"""Reads what a kernel uses out of its ELF image, whichever compiler made it."""

import struct
from typing import Any

import msgspec

from hipserve.engines.contract import Source
from hipserve.target import Binary, Target

# Records of a cubin's .nv.info section: a format, an attribute and a size, then a symbol's index and the value.
REGISTER_COUNT, FRAME_SIZE = b"\x04\x2f\x08\x00", b"\x04\x11\x08\x00"


def plain_types(source: Source) -> tuple[str, ...]:
    return tuple(kind.partition(":")[0] for kind in source.signature)


def amd_metadata(image: bytes) -> dict[str, Any]:
    """The note about the image's one kernel: its arguments, registers and memory."""
    name = image.index(b"AMDGPU\0\0")
    (size,) = struct.unpack_from("<I", image, name - 8)
    return msgspec.msgpack.decode(image[name + 8 : name + 8 + size])["amdhsa.kernels"][0]


def describe(source: Source, target: Target, image: bytes, shared_bytes: int = 0, null_pointers: int = 0) -> Binary:
    if target.backend == "hip":
        kernel = amd_metadata(image)
        registers, spilled = kernel[".vgpr_count"], kernel[".private_segment_fixed_size"]
    else:
        registers, spilled = (
            struct.unpack_from("<I", image, image.index(record) + 8)[0] for record in (REGISTER_COUNT, FRAME_SIZE)
        )
    return Binary(
        source.name, image, plain_types(source), source.block, shared_bytes, null_pointers, registers, spilled
    )
