"""Statements that share one loop nest, and the test of whether another one fits in it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hipserve.engines.fusion import grids
from hipserve.engines.fusion.blocks import in_block
from hipserve.engines.fusion.expr import TRUE, Buffer, Expr, width
from hipserve.engines.fusion.statement import Statement
from hipserve.engines.fusion.style import Style
from hipserve.engines.index import ZERO, Digit, Index, Var, combine, renames, solve, spread, volume
from hipserve.target import Target

Bindings = dict[Var, Index]
_LONGEST_CROSSED_ROW = 8192
_MOST_REPEATED_OPS = 2400


@dataclass
class Member:
    statement: Statement
    bindings: Bindings  # its variables in terms of the kernel's
    across: tuple[Var, ...] = ()  # the kernel's variables that it reduces
    is_partial: bool = False  # each program reduces a part, and a later kernel combines the parts


class Kernel:
    """Runs over `outer` by `rows` by `columns`.

    A matrix product's are its batch and its result's axes. A reduction keeps `rows` and reduces `columns`.
    Element-wise statements need only `rows`, until a reduction joins them or `arrange` has its say.
    """

    def __init__(self, root: Statement, target: Target, style: Style) -> None:
        self.target, self.style, self.product = target, style, root.product
        self.members: list[Member] = []
        self.shape: grids.Reduction | None = None
        self.outer = self.rows = self.columns = Var(1)
        self.counts = TRUE  # false at the points of the domain that repeat others
        self._bound: Bindings = {}
        # A product cannot reduce these rows. The kernel that does has registers to spare for their columns too.
        self._read_again: set[Var] = set()
        self._written: dict[Buffer, Index | None] = {}  # None where the value is not at hand
        self._accessed: dict[Buffer, list[Index]] = defaultdict(list)
        bindings = self._take_domain(root)
        is_split = bool(self.shape and self.shape.is_split) or bool(self.product and self.product.tiles.splits > 1)
        self._join(Member(root, bindings, (self.columns,) if self.shape else (), is_split))

    @property
    def domain(self) -> tuple[Var, Var, Var]:
        return self.outer, self.rows, self.columns

    def admit(self, statement: Statement) -> bool:
        """Add the statement if each of its points can be matched with one of ours."""
        if statement.product or (self.product and not any(buffer in self._written for buffer in statement.reads)):
            return False
        if self.product and self.product.tiles.is_alone and not self._is_light(statement):
            return False
        if (statement.unroll and (self.product or self.shape)) or self._repeated_ops(statement) > _MOST_REPEATED_OPS:
            return False
        if statement.reduce and not self._read_again.isdisjoint(statement.over):
            return False
        for bindings in self._guesses(statement):
            fits = renames(bindings) and self._reads_at_hand(statement, bindings)
            member = self._classify(statement, bindings) if fits else None
            if member and not (member.is_partial and self.style.frugal):
                self._join(member)
                return True
        if self.product and statement.reduce:
            self._read_again.update(statement.axes)
        return False

    def arrange(self) -> None:
        """Give an element-wise kernel the domain that suits its memory accesses."""
        if self.product or self.shape:
            return
        windowed = [member for member in self.members if member.statement.unroll]
        for member in windowed:
            if max(member.statement.unroll.values()) > 1:
                return self._unroll(member, member.statement.unroll)
        if not windowed and (length := self._row_length()):
            flat, self.rows, self.columns = self.rows, Var(self.rows.size // length), Var(length)
            self._rebind({flat: self.rows.index * length + self.columns.index})

    def _is_light(self, statement: Statement) -> bool:
        """Like a bias, it loads nothing of the kernel's own size and adds nothing up."""
        others = (each.args[1] for each in statement.store.loads if each.args[0] not in self._written)
        return not statement.reduce and all(volume(address.vars) < statement.size for address in others)

    def _repeated_ops(self, newcomer: Statement) -> int:
        """Where a thread computes several windows, the other nodes are written out again for each."""
        statements = [newcomer, *(member.statement for member in self.members)]
        windowed = {each.axes: math.prod(each.unroll.values()) for each in statements if each.unroll}
        others = sum(len(each.store.expressions) for each in statements if each.axes not in windowed)
        return others * (max(windowed.values(), default=1) - 1)

    def _take_domain(self, root: Statement) -> Bindings:
        if root.product:
            groups: Sequence[Sequence[Var]] = (root.product.batch, root.product.rows, root.product.columns)
        else:
            main = _main_load(root) if root.reduce else None
            order = main.args[1] if main else root.store.address
            kept, over = (
                sorted(group, key=lambda var: -(order.stride(var) or math.inf)) for group in (root.axes, root.over)
            )
            groups = ((), kept, over)
        self.outer, self.rows, self.columns = (Var(volume(group)) for group in groups)
        if root.reduce and not root.product:
            along = not kept or not 0 < order.stride(kept[-1]) < order.stride(over[-1])
            item = width(main.kind) if main else 4
            loaded = sum(width(each.kind) for each in root.store.loads if over[-1] in each.args[1].vars)
            sizes, may_split = (self.rows.size, self.columns.size), not self.style.frugal
            self.shape = grids.Reduction(
                *sizes, along, item, loaded, order.moves_by_vectors(item), may_split, self.target
            )
        return {
            old: new
            for var, group in zip(self.domain, groups, strict=True)
            for old, new in spread(var.index, group).items()
        }

    def _guesses(self, statement: Statement) -> Iterator[Bindings]:
        wanted = statement.axes + statement.over
        found = sorted(statement.store.loads, key=lambda each: -volume(each.args[1].vars))
        matches = [(each.args[1], known) for each in found for known in self._accessed.get(each.args[0], ())[:2]]
        # With no buffer in common, it may still lie as one of our results does.
        matches = matches[:4] or [(statement.store.address, known) for known in self._written.values() if known][-2:]
        for guess in (self._bound, *(solve(pattern, known) or {} for pattern, known in matches)):
            bindings = {var: guess[var] for var in wanted if var in guess}
            rest = sorted((var for var in wanted if var not in guess), key=statement.store.address.stride, reverse=True)
            if rest and self.shape and volume(rest) == self.columns.size and volume(bindings) == self.rows.size:
                bindings |= spread(self.columns.index, rest)
            if len(bindings) == len(wanted):
                yield bindings

    def _reads_at_hand(self, statement: Statement, bindings: Bindings) -> bool:
        return all(
            each.args[1].substitute(bindings) == self._written[each.args[0]]
            for each in statement.store.loads
            if each.args[0] in self._written
        )

    def _classify(self, statement: Statement, bindings: Bindings) -> Member | None:
        kept, across = (
            tuple(var for var in self.domain if any(var in bindings[own].vars for own in group))
            for group in (statement.axes, statement.over)
        )
        if statement.size != volume(self.domain):
            is_whole_row = self.shape and not self.shape.is_split and self.columns not in kept
            return (
                Member(statement, bindings)
                if is_whole_row and statement.size == self.rows.size and not across
                else None
            )
        if not statement.reduce:
            return Member(statement, bindings)
        if not self.product and not self.shape:
            return self._regroup(statement, bindings)
        if set(kept) & set(across):
            return None
        if not self.shape:
            is_transposed = self.product and self.product.tiles.is_transposed
            summed, other = (self.columns, self.rows) if is_transposed else (self.rows, self.columns)
            return Member(statement, bindings, across, True) if summed in across and other not in across else None
        if across == (self.columns,):
            return Member(statement, bindings, across, self.shape.is_split)
        can_cross = self.shape.along and not self.shape.is_split and self.columns.size <= _LONGEST_CROSSED_ROW
        return Member(statement, bindings, across, True) if can_cross and across == (self.rows,) else None

    def _regroup(self, reduction: Statement, bindings: Bindings) -> Member | None:
        """An element-wise kernel takes on the domain of its first reduction."""
        if any(member.statement.unroll for member in self.members):
            return None
        flat = self.rows
        own = self._take_domain(reduction)
        self._rebind({flat: _invert(bindings, own)})
        assert self.shape
        return Member(reduction, own, (self.columns,), self.shape.is_split)

    def _unroll(self, member: Member, unroll: dict[Var, int]) -> None:
        order = sorted(member.statement.axes, key=member.statement.store.address.stride, reverse=True)
        coarse = [Var(grids.ceil_div(var.size, unroll.get(var, 1))) for var in order]
        fine = [Var(unroll.get(var, 1)) for var in order]
        flat, self.outer, self.rows = self.rows, Var(volume(fine)), Var(volume(coarse))
        of_rows, of_outer = spread(self.rows.index, coarse), spread(self.outer.index, fine)
        own = {}
        for var, big, small in zip(order, coarse, fine, strict=True):
            own[var], counts = in_block(of_rows[big], of_outer[small], var.size)
            self.counts &= counts
        self._rebind({flat: _invert(member.bindings, own)})

    def _row_length(self) -> int | None:
        """Two-dimensional tiles pay where an access is transposed, or where several operands repeat with each row."""
        repeating = []
        for address in (each for known in self._accessed.values() for each in known):
            digits = [atom for atom in address.terms if isinstance(atom, Digit) and atom.base == self.rows.index]
            for digit in digits:
                if address.terms[digit] == 1 and digit.divisor > 1 and any(other.divisor == 1 for other in digits):
                    return digit.divisor if self.rows.size % digit.divisor == 0 else None
            if len(address.terms) == len(digits) == 1 and digits[0].divisor == 1:
                repeating.append(digits[0].size)
        shared = len(repeating) > 1 and len(set(repeating)) == 1 and repeating[0] % 64 == 0
        return repeating[0] if shared and self.rows.size % repeating[0] == 0 else None

    def _rebind(self, change: Bindings) -> None:
        members, self.members = self.members, []
        for table in (self._bound, self._written, self._accessed):
            table.clear()
        for member in members:
            member.bindings = {var: index.substitute(change) for var, index in member.bindings.items()}
            self._join(member)

    def _join(self, member: Member) -> None:
        self.members.append(member)
        self._bound |= member.bindings
        store = member.statement.store
        address = store.address.substitute(member.bindings)
        is_plain = store.mask is TRUE and not member.is_partial and not any(address.lookups())
        self._written[store.target] = address if is_plain else None
        self._accessed[store.target].append(address)
        if not member.statement.product:
            for each in store.loads:
                if not any(each.args[1].lookups()) and len(self._accessed[each.args[0]]) < 2:
                    self._accessed[each.args[0]].append(each.args[1].substitute(member.bindings))


def _main_load(statement: Statement) -> Expr | None:
    """The largest. Among equals, one that lies along the result: with its lanes, the others at worst repeat."""

    def weight(address: Index) -> tuple[int, bool]:
        return volume(address.vars), any(address.stride(var) == 1 for var in statement.axes)

    return max(statement.store.loads, key=lambda each: weight(each.args[1]), default=None)


def _invert(old: Bindings, new: Bindings) -> Index:
    """The one variable whose digits `old` hands out, given `new` values for what it binds."""
    parts = (
        (new[var] // factor % atom.size, atom.divisor if isinstance(atom, Digit) else 1)
        for var, index in old.items()
        for atom, factor in index.terms.items()
    )
    return combine(parts) if old else ZERO
