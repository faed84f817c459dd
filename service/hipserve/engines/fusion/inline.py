"""Folds producers into their readers where computing a value again is cheaper than a trip through memory."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from hipserve.engines.fusion.expr import HALVES, TRUE, Buffer, Expr, load, masked, rewrite, walk, width
from hipserve.engines.fusion.statement import Handwritten, Statement
from hipserve.engines.index import Index, solve, volume

Work = Statement | Handwritten
# A larger value stays a statement, so that kernels and the time to write them are bounded.
_LONGEST_CHAIN, _MOST_OPS, _MOST_INPUTS, _LONGEST_INDEX = 48, 256, 32, 48
_CHEAP_OPS = 32


def prune(statements: Sequence[Work], escapes: Callable[[Buffer], bool]) -> list[Work]:
    """Drops what nobody reads."""
    needed: set[Buffer] = set()
    live = []
    for statement in reversed(statements):
        if statement.target in needed or escapes(statement.target):
            live.append(statement)
            needed.update(statement.reads)
    return live[::-1]


def round_where_it_shows(statements: Sequence[Work], escapes: Callable[[Buffer], bool]) -> None:
    """A virtual half may stay in float32 within a kernel, though other kernels load it rounded.

    So it is rounded at once on its way to a maximum or a minimum, which must equal one of the values for every reader,
    and on its way to a copy that leaves the step.
    """
    exact: set[Buffer] = set()
    for statement in reversed(statements):
        if not isinstance(statement, Statement):
            continue
        value, is_exact = statement.store.value, statement.target in exact
        is_copied_out = value.op == "load" and value.kind in HALVES and escapes(statement.target)
        if statement.reduce in ("maximum", "minimum") or (not statement.reduce and (is_exact or is_copied_out)):
            exact.update(statement.reads)
        if is_exact and value.op == "soften":
            statement.store = replace(statement.store, value=value.args[0].to(value.kind))


def inline(statements: Sequence[Work], escapes: Callable[[Buffer], bool], frugal: bool) -> list[Work]:
    """If `frugal`, a product's result goes to the graph's own tensor, and never to scratch memory in its place."""
    writers = Counter(statement.target for statement in statements)
    uses: dict[Buffer, list[Work]] = defaultdict(list)  # a reader, once for each of its loads
    for statement in statements:
        own = (
            statement.reads if isinstance(statement, Handwritten) else [each.args[0] for each in statement.store.loads]
        )
        for buffer in own:
            uses[buffer].append(statement)
    folded: dict[Buffer, Statement] = {}
    reduced: dict[Buffer, Statement] = {}  # the reduction that each is the result of, or computed from one to one

    def expand(_: Expr, buffer: Buffer, address: Index, mask: Expr) -> Expr:
        if buffer not in folded:
            return load(buffer, address, mask)
        store = folded[buffer].store
        return masked(rewrite([store.value], solve(store.address, address) or {})[0], mask)

    def ends_reduction(statement: Statement) -> bool:
        """Then it is free in the reduction's own kernel. But a product's kernel need store only the narrowest form."""
        size, stays = volume(statement.axes), False
        for buffer in statement.reads:
            if (root := reduced.get(buffer)) and volume(root.axes) == size:
                reduced.setdefault(statement.target, root)
                stays |= frugal or not root.product or width(statement.target.kind) < width(buffer.kind)
        return stays

    kept = []
    for statement in statements:
        if isinstance(statement, Statement):
            if any(buffer in folded for buffer in statement.reads):
                statement.store = statement.store.rewritten({}, expand)
            target = statement.target
            is_private = writers[target] == 1 and not escapes(target)
            if statement.reduce:
                reduced[target] = statement
            elif not ends_reduction(statement) and is_private and _pays(statement, uses[target]):
                folded[target] = statement
                continue
        kept.append(statement)
    return kept


def _is_large(producer: Statement) -> bool:
    found = producer.store.expressions
    return (
        producer.store.value.weight > _LONGEST_CHAIN
        or len(found) > _MOST_OPS
        or len(producer.reads) > _MOST_INPUTS
        or any(arg.length > _LONGEST_INDEX for expr in found for arg in expr.args if isinstance(arg, Index))
    )


def _pays(producer: Statement, readers: Sequence[Work]) -> bool:
    store = producer.store
    is_invertible = store.address.is_affine and solve(store.address, store.address) is not None
    if store.mask is not TRUE or producer.unroll or producer.is_pinned or not is_invertible or _is_large(producer):
        return False
    sizes = [reader.size for reader in readers if isinstance(reader, Statement) and not reader.product]
    if len(sizes) < len(readers):
        return False
    if len(sizes) == 1 and sizes[0] <= producer.size:
        return True
    ops = sum(expr.op not in ("const", "cast", "soften") for expr in walk([store.value]))
    read = sum(volume(each.args[1].vars) * width(each.kind) for each in store.loads)
    written = producer.size * width(producer.target.kind)
    if 64 * producer.size <= max(sizes) or producer.size == 1:
        return ops * len(set(readers)) <= _CHEAP_OPS
    # A value that is spread out from far fewer bytes, as a one-hot mask is, saves all of its traffic.
    return read <= 1.1 * written and ops * len(readers) <= _CHEAP_OPS * (4 if 64 * read <= written else 1)
