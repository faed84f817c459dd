"""Grouped matmul for a mixture of experts. Every offset and route is checked, and made harmless, before it is used."""

from hipserve.engines.contraction.factors import Axes
from hipserve.engines.contraction.product import Multiplier, factor_kind
from hipserve.engines.fusion.expr import (
    INT32,
    INT64,
    TRUE,
    Expr,
    at_least,
    below,
    const,
    lookup,
    maximum,
    minimum,
    number,
    where,
)
from hipserve.engines.fusion.grids import ceil_div
from hipserve.engines.fusion.program import Program
from hipserve.engines.fusion.statement import Statement
from hipserve.engines.index import ZERO, Index, axes, variables
from hipserve.graph import DataType, MoeGroupedMatmul, MoeGroupedMatmulBwd, Tensor


class _Groups:
    def __init__(self, program: Program, offsets: Tensor, rows: int, starts_at_zero: bool = False) -> None:
        self._program, self._offsets, self._rows, self.count = program, offsets, rows, offsets.size
        (group,) = axes([self.count])
        offset = program.read(offsets, [group, ZERO, ZERO]).to(INT32)
        broken = offset.ne(self.start(group)) | (offset > self.start(group + 1))
        if starts_at_zero:
            broken |= below(group, 1) & offset.ne(0)
        rule = f"{'start at 0, ' * starts_at_zero}never decrease and lie between 0 and the {rows} rows"
        program.check(broken, [group], f"the offsets in {offsets} must {rule}")

    def start(self, group: Index) -> Expr:
        """Group -1 holds the rows before the first offset, and the group after the last starts at the end."""
        exists = below(group, self.count)
        offset = self._program.read(self._offsets, [group, ZERO, ZERO], at_least(group, 0) & exists).to(INT32)
        return where(exists, minimum(maximum(offset, 0), self._rows), self._rows)


def forward(multiplier: Multiplier, node: MoeGroupedMatmul) -> None:
    program, rows, (experts, depth, columns) = multiplier.program, node.rows, node.weight.dims
    kind, groups = (
        factor_kind(node, [node.token.data_type, node.weight.data_type]),
        _Groups(program, node.first_token_offset, rows),
    )
    cut = multiplier.tiles(kind, 1, rows + 32 * groups.count, columns, depth, depth, can_split=False)

    def first_tile(group: Index) -> Expr:
        """No tile holds rows of two groups. This numbering leaves each group room, and needs no running sum."""
        return groups.start(group) // cut.rows + number(group + 1, INT32)

    tile, row, column, inner, each = axes(
        [ceil_div(rows, cut.rows) + groups.count + 1, cut.rows, columns, depth, groups.count]
    )
    passed = program.reduce("sum", (first_tile(each) <= number(tile, INT32)).to(INT32), [tile], [each])
    group = lookup(passed, groups.count + 1) - 1
    first = groups.start(group) + (number(tile, INT32) - first_tile(group)) * cut.rows
    count = program.keep(minimum(groups.start(group + 1) - first, cut.rows) * (first >= 0).to(INT32), [tile])
    first = program.keep(minimum(maximum(first, 0), rows), [tile])
    exists, is_routed = number(row, INT32) < count, at_least(group, 0)
    own = lookup(first, rows + 1) + row
    source, destination, earlier = _routes(program, node, groups, own, exists)
    left = program.read(node.token, [ZERO, source, inner], exists & is_routed)
    right = program.read(node.weight, [(group + experts) % experts, inner, column], is_routed)
    terms = where((count > 0) & is_routed, const(depth, INT32), 0)
    total = multiplier.sum(left, right, kind, Axes([tile], [row], [column], [inner]), terms, depth, cut)
    written = program.write(node.output, [ZERO, destination, column], total, exists & (is_routed if earlier else TRUE))
    written.axes, written.after = variables([tile, row, column]), earlier


def _routes(
    program: Program, node: MoeGroupedMatmul, groups: _Groups, row: Index, exists: Expr
) -> tuple[Index, Index, tuple[Statement, ...]]:
    """A row's token and its place in the output, and what must be written before it."""
    if not node.token_index:
        return row, row, ()
    (each,), tokens, places = axes([node.rows]), node.token.dims[1], node.output.dims[1]
    is_routed = number(each, INT32) >= groups.start(ZERO)
    index = program.read(node.token_index, [ZERO, each, ZERO], is_routed).to(INT64)
    table = program.temporary(DataType.INT32, [node.rows], [1])
    if not node.token_ks:
        program.write(
            table,
            [each],
            program.checked(index, tokens, [each], f"{node.token_index} names a token outside the {tokens} there are"),
        )
        return lookup(program.read(table, [row], exists), tokens), row, ()
    choice = program.read(node.token_ks, [ZERO, each, ZERO], is_routed).to(INT64)
    choice = program.checked(choice, node.top_k, [each], f"{node.token_ks} holds a value outside 0 to top_k - 1")
    message = f"{node.token_index} routes a row outside the {places} rows of {node.output}"
    program.write(table, [each], program.checked(index * node.top_k + choice, places, [each], message))
    # Of rows that share a destination, one wins this race and the others see that they lost.
    owners, place = program.temporary(DataType.INT32, [places], [1]), lookup(program.read(table, [each]), places)
    program.write(owners, [place], number(each, INT32), is_routed).axes = variables([each])
    lost = is_routed & program.read(owners, [place], is_routed).ne(number(each, INT32))
    program.check(lost, [each], f"{node.token_index} and {node.token_ks} route two rows to one destination")
    cleared = program.write(node.output, axes(node.output.dims), const(0, INT32))
    return row, lookup(program.read(table, [row], exists), places), (cleared,)


def backward(multiplier: Multiplier, node: MoeGroupedMatmulBwd) -> None:
    program, rows = multiplier.program, node.token.dims[1]
    groups = _Groups(program, node.first_token_offset, rows, starts_at_zero=True)
    expert, inner, column, turn = axes([*node.dweight.dims, rows])
    terms = maximum(groups.start(expert + 1) - groups.start(expert), 0)
    row, exists = lookup(groups.start(expert), rows + 1) + turn, number(turn, INT32) < terms
    left, right = (
        program.read(node.token, [ZERO, row, inner], exists),
        program.read(node.doutput, [ZERO, row, column], exists),
    )
    kind = factor_kind(node, [node.token.data_type, node.doutput.data_type])
    total = multiplier.sum(left, right, kind, Axes([expert], [inner], [column], [turn]), terms)
    program.write(node.dweight, [expert, inner, column], total)
