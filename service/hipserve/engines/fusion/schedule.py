"""Groups statements into kernels, in an order in which they can run."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from hipserve.engines.contract import Launch
from hipserve.engines.fusion.expr import Buffer
from hipserve.engines.fusion.inline import Work
from hipserve.engines.fusion.kernel import Kernel
from hipserve.engines.fusion.statement import Handwritten, Statement
from hipserve.engines.fusion.style import Style
from hipserve.engines.fusion.tiling import Tiled, tile
from hipserve.engines.index import Var, volume
from hipserve.target import Target

Place = tuple[int, ...]  # in the order. What finishes a kernel comes right after it, as 3.1 comes before 4
_MOST_MEMBERS = 64
_MOST_OPS = 1200
_MOST_BUFFERS = 128  # a kernel's arguments must fit 4 KiB
_MOST_NEIGHBOURS = 64  # so that a tensor with thousands of readers does not make scheduling quadratic


class Scheduler:
    """The first statement left starts a kernel. It takes in every neighbour that fits and has its inputs at hand."""

    def __init__(
        self, statements: Sequence[Work], escapes: Callable[[Buffer], bool], target: Target, style: Style
    ) -> None:
        self._escapes, self._target, self._style = escapes, target, style
        self._left: dict[Work, Place] = {}
        self._queue: list[tuple[Place, Work]] = []
        # These three hold only statements that are left, in order.
        self._writers: dict[Buffer, dict[Work, None]] = defaultdict(dict)
        self._readers: dict[Buffer, dict[Work, None]] = defaultdict(dict)
        self._users: dict[Var, dict[Work, None]] = defaultdict(dict)
        for position, statement in enumerate(statements):
            self._add(statement, (position,))

    def __iter__(self) -> Iterator[Tiled | Launch]:
        while self._queue:
            place, root = heapq.heappop(self._queue)
            if root not in self._left:
                continue
            self._remove(root)
            if isinstance(root, Handwritten):
                yield root.launch
                continue
            tiled = tile(self._grow(root), lambda buffer: self._escapes(buffer) or bool(self._readers[buffer]))
            for position, statement in enumerate(tiled.follow_ups):
                self._add(statement, (*place, position))
            yield tiled

    def _grow(self, root: Statement) -> Kernel:
        kernel, ops, buffers = Kernel(root, self._target, self._style), 0, set(root.reads)
        offers = sorted(self._neighbours(root))
        while offers and len(kernel.members) < _MOST_MEMBERS and ops < _MOST_OPS and len(buffers) < _MOST_BUFFERS:
            _, statement = heapq.heappop(offers)
            if statement in self._left and self._is_ready(statement, kernel) and kernel.admit(statement):
                self._remove(statement)
                ops += len(statement.store.expressions)
                buffers.update(statement.reads)
                for offer in self._neighbours(statement):
                    heapq.heappush(offers, offer)
        return kernel

    def _is_ready(self, statement: Statement, kernel: Kernel) -> bool:
        waits = any(writer is not statement for buffer in statement.reads for writer in self._writers[buffer])
        members = [member.statement for member in kernel.members]
        return not waits and not any(earlier in self._left or earlier in members for earlier in statement.after)

    def _neighbours(self, statement: Statement) -> list[tuple[Place, Statement]]:
        """Its readers and what else those wait for, and statements that share its large inputs or its variables."""
        readers = _some(self._readers[statement.target])
        found = readers + [
            each for reader in readers for buffer in reader.reads for each in _some(self._writers[buffer])
        ]
        for load in statement.store.loads:
            if volume(load.args[1].vars) >= max(volume(statement.axes), 2):
                found += _some(self._readers[load.args[0]])
        for var in statement.axes + statement.over:
            found += _some(self._users[var])
        return [(self._left[each], each) for each in dict.fromkeys(found) if isinstance(each, Statement)]

    def _tables(self, statement: Work) -> list[dict[Work, None]]:
        own = statement.axes + statement.over if isinstance(statement, Statement) else ()
        tables = [self._writers[statement.target], *(self._readers[buffer] for buffer in statement.reads)]
        return tables + [self._users[var] for var in own]

    def _add(self, statement: Work, place: Place) -> None:
        self._left[statement] = place
        heapq.heappush(self._queue, (place, statement))
        for table in self._tables(statement):
            table[statement] = None

    def _remove(self, statement: Work) -> None:
        del self._left[statement]
        for table in self._tables(statement):
            del table[statement]


def _some(statements: dict[Work, None]) -> list[Work]:
    return list(itertools.islice(statements, _MOST_NEIGHBOURS))
