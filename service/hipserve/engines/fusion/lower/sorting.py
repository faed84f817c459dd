"""A merge sort of distinct integers, in which each key finds its own place by binary searches."""

from hipserve.engines.contract import Operand
from hipserve.engines.fusion.expr import Expr, const, lookup, minimum, number, where
from hipserve.engines.fusion.grids import ceil_div, power_of_two
from hipserve.engines.fusion.program import Program
from hipserve.engines.index import ZERO, Index, axes, variables

_FEWEST_WAYS = 8
_PROBES_OF_A_LAUNCH = 2**17  # for each processor. Fewer would take no less time


def sort(program: Program, keys: Operand) -> Operand:
    """Each pass merges several sorted runs into one."""
    (count,), run = keys.dims, 1
    while run < count:
        affordable = _PROBES_OF_A_LAUNCH * program.target.processors // (count * run.bit_length())
        ways = min(max(power_of_two(affordable + 1) // 2, _FEWEST_WAYS), ceil_div(count, run))
        own, way = axes([count, ways])
        key, start = program.read(keys, [own]), own // (run * ways) * (run * ways)
        rank = program.reduce("sum", count_below(program, keys, key, start + way * run, run), [own], [way])
        keys = program.temporary(keys.data_type, [count], [1])
        program.write(keys, [lookup(rank + number(start, rank.kind), count)], key).axes = variables([own])
        run *= ways
    return keys


def count_below(program: Program, keys: Operand, bound: Expr, start: Index = ZERO, run: int = 0) -> Expr:
    """How many keys are less than `bound`, in the sorted `run` at `start` or in all. The keys may end within a run."""
    (count,), first = keys.dims, number(start, bound.kind)
    run = run or count
    found, most = const(0, bound.kind), minimum(count - first, run)
    for bit in reversed(range(run.bit_length())):
        guess = found + 2**bit
        key = program.read(keys, [lookup(minimum(first + guess, count) - 1, count)])
        found = where((guess <= most) & (key < bound), guess, found)
    return found
