"""Simplified index arithmetic against Python's own, at every point."""

import itertools
import random

import pytest

from hipserve.engines.index import ZERO, Var, flatten, renames, solve, spread, unflatten


def value(index, point):
    return index.substitute({var: ZERO + position for var, position in point.items()}).constant


@pytest.mark.parametrize("seed", range(150))
def test_simplifying_keeps_every_value_and_bounds_it(seed):
    rng = random.Random(seed)
    variables = [Var(rng.choice([2, 3, 4, 6, 12])) for _ in range(2)]
    points = [dict(zip(variables, at, strict=True)) for at in itertools.product(*(range(v.size) for v in variables))]
    made = [(var.index, [point[var] for point in points]) for var in variables]
    for _ in range(10):
        (a, left), (b, right), n = made[-1], rng.choice(made), rng.choice([1, 2, 3, 4, 6, 8])
        formula = rng.choice(
            [
                lambda a, b, n: a * n + b,
                lambda a, b, n: a - b * n - 1,
                lambda a, b, n: a // n,
                lambda a, b, n: a % n,
                lambda a, b, n: b // n % 2 * n + b % n + a,
            ]
        )
        index, expected = formula(a, b, n), [formula(x, y, n) for x, y in zip(left, right, strict=True)]
        assert [value(index, point) for point in points] == expected
        assert index.low <= min(expected) and max(expected) <= index.high
        made.append((index, expected))


def test_digits_become_their_number_again():
    position = Var(120).index
    assert flatten(unflatten(position, (2, 3, 4, 5)), (2, 3, 4, 5)) == position


def test_a_transpose_renames_and_a_repeat_does_not():
    position, row, column = Var(12).index, Var(3), Var(4)
    assert renames(solve(row.index + column.index * 3, position))
    assert renames(spread(position, [row, column]))
    assert not renames({row: position % 3, column: position % 4})
