"""From a program to launches. Small kernels that do not depend on each other share one."""

from __future__ import annotations

import functools
import textwrap
from collections import defaultdict
from collections.abc import Callable, Sequence

from hipserve.engines import arena
from hipserve.engines.contract import Check, Launch, Slot, Source
from hipserve.engines.fusion.emit import Emitter
from hipserve.engines.fusion.expr import Buffer, loads
from hipserve.engines.fusion.inline import inline, prune, round_where_it_shows
from hipserve.engines.fusion.program import Program
from hipserve.engines.fusion.schedule import Scheduler
from hipserve.engines.fusion.tiling import Tiled
from hipserve.engines.index import Index, volume
from hipserve.target import Target

_HEADER = "import triton\nimport triton.language as tl\n\nfrom hipserve_kernels.triton import parts\n"
_MOST_SHARING = 32
_MOST_POINTERS = 256
_CACHED_WHOLE = 16 * 2**20  # bytes


def pointer_type(buffer: Buffer) -> str:
    kind = buffer.kind.replace("bfloat", "bf").replace("float", "fp").replace("uint", "u").replace("int", "i")
    return f"*{kind}" + ":16" * (isinstance(buffer.slot, Slot) and buffer.slot.alignment % 16 == 0)


def launches(program: Program, is_read_later: Callable[[Slot], bool]) -> list[Launch]:
    @functools.cache
    def escapes(buffer: Buffer) -> bool:
        return isinstance(buffer.slot, Check) or is_read_later(buffer.slot)

    statements = prune(program.statements, escapes)
    round_where_it_shows(statements, escapes)
    statements = inline(statements, escapes, program.style.frugal)
    kernels: list[_Part | Launch] = []
    touched: set[Slot | Check] = set()
    for kernel in Scheduler(statements, escapes, program.target, program.style):
        kernels.append(part := kernel if isinstance(kernel, Launch) else _Part(kernel, program.target, touched))
        touched |= _slots(part)
    bundles: list[list[_Part] | Launch] = []
    for part in _updates_last(kernels):
        if isinstance(part, Launch):
            bundles.append(part)
        elif bundles and isinstance(bundles[-1], list) and part.can_join(bundles[-1]):
            bundles[-1].append(part)
        else:
            bundles.append([part])
    return [bundle if isinstance(bundle, Launch) else _launch(bundle) for bundle in bundles]


def _slots(kernel: _Part | Launch) -> set[Slot | Check]:
    return {*arena.slots_of(kernel)} if isinstance(kernel, Launch) else kernel.read | kernel.written


def _updates_last(kernels: Sequence[_Part | Launch]) -> list[_Part | Launch]:
    """A kernel that could overwrite an input waits for its other readers, unless something waits for that kernel."""
    later: set[Slot | Check] = set()
    waiting = set()
    for kernel in reversed(kernels):
        is_final = isinstance(kernel, _Part) and later.isdisjoint(kernel.written)
        if is_final and any(read in later for _, read in kernel.in_place):
            waiting.add(id(kernel))
        later |= _slots(kernel)
    return sorted(kernels, key=lambda kernel: id(kernel) in waiting)


class _Part:
    def __init__(self, tiled: Tiled, target: Target, touched: set[Slot | Check]) -> None:
        self.grid, self.target, self.overwrites = tiled.grid, target, tiled.overwrites
        self.threads = self.grid.warps * target.warp_size
        self.is_product = self.grid.depth.lane.size > 1
        self.name = "product" if self.is_product else "fused"
        written: dict[Buffer, set[Index]] = defaultdict(set)
        for store in tiled.stores:
            written[store.target].add(store.address)
        read: dict[Buffer, set[Index]] = defaultdict(set)
        for load in loads(root for store in tiled.stores for root in store.roots):
            read[load.args[0]].add(load.args[1])
        self.read, self.written = {buffer.slot for buffer in read}, {buffer.slot for buffer in written}
        # Safe where each element is read only by the program that then writes it.
        self.in_place = [
            (output.slot, buffer.slot)
            for output, stored in written.items()
            for buffer, loaded in read.items()
            if loaded == stored and buffer.kind == output.kind
        ]
        # Several warps may hold copies of a small tile, and one must not store before another has loaded.
        lanes, shared = (self.grid.rows.lane, tiled.piece), {output for output, _ in self.in_place}
        tiles = [
            volume(lane for lane in lanes if lane in store.vars)
            for store in tiled.stores
            if store.target.slot in shared
        ]
        # What the last kernel touched last is still in the cache.
        warm = [slot for slot in self.read & touched if isinstance(slot, Slot) and slot.nbytes > _CACHED_WHOLE]
        emitter = Emitter(
            tiled, needs_barrier=any(size < self.threads for size in tiles), backward=bool(warm) and not self.is_product
        )
        self.body, self.buffers = emitter.body, list(emitter.buffers)

    def can_join(self, bundle: Sequence[_Part]) -> bool:
        parts = [*bundle, self]
        return (
            len(parts) <= _MOST_SHARING
            and sum(len(part.buffers) for part in parts) <= _MOST_POINTERS
            and sum(part.grid.programs for part in parts) <= self.target.most_blocks(self.threads)
            and all(part.threads == self.threads and part.grid.stages == 1 and not part.is_product for part in parts)
            and all(self.read.isdisjoint(part.written) for part in bundle)
            and not self.overwrites  # other writers of one buffer, such as a concat's pieces, store different elements
        )


def _launch(parts: Sequence[_Part]) -> Launch:
    buffers = {
        buffer: f"p{n}" for n, buffer in enumerate(dict.fromkeys(each for part in parts for each in part.buffers))
    }
    first, helpers, body, start = parts[0], dict[str, str](), "", 0
    for part in parts if len(parts) > 1 else ():
        parameters = ", ".join(f"p{n}" for n in range(len(part.buffers)))
        helper = helpers.setdefault(f"(program, {parameters}):\n{part.body}", f"part{len(helpers)}")
        arguments = ", ".join(buffers[buffer] for buffer in part.buffers)
        body += f"    if (program >= {start}) & (program < {start + part.grid.programs}):\n"
        body += f"        {helper}(program - {start}, {arguments})\n"
        start += part.grid.programs
    programs = sum(part.grid.programs for part in parts)
    if first.grid.persistent:
        tiles, programs = programs, min(programs, first.grid.persistent * first.target.processors)
        body = f"    for program in tl.range(tl.program_id(0), {tiles}, {programs}, flatten=True):\n"
        body += textwrap.indent(first.body, "    ")
    functions = [name + text for text, name in helpers.items()]
    functions.append(
        f"{first.name}({', '.join(buffers.values())}):\n    program = tl.program_id(0)\n{body or first.body}"
    )
    text = _HEADER + "".join(f"\n\n@triton.jit\ndef {function}" for function in functions)
    options = {"num_stages": first.grid.stages} if first.is_product else {}
    source = Source("triton", first.name, text, tuple(map(pointer_type, buffers)), first.threads, options=options)
    in_place = [
        (written, read)
        for part in parts
        for written, read in part.in_place
        if isinstance(written, Slot) and isinstance(read, Slot) and sum(read in other.read for other in parts) == 1
    ]
    return Launch(source, (programs, 1, 1), [buffer.slot for buffer in buffers], in_place)
