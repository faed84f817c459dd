"""Integer index arithmetic that simplifies as it is built.

An index is a constant plus multiples of atoms. Every atom knows its range, so a division that cannot matter
disappears, and digits of one number that meet again in an address become that number. Division rounds down.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any


class Var:
    """Runs from 0 to size - 1."""

    __slots__ = ("index", "size", "vars")

    def __init__(self, size: int) -> None:
        self.size = size
        self.vars = frozenset((self,))
        self.index = Index({self: 1} if size > 1 else {})


@dataclass(frozen=True, slots=True)
class Digit:
    """(base // divisor) % modulus, of a base that is never negative. The top digit needs no modulus."""

    base: Index
    divisor: int
    modulus: int | None

    @property
    def size(self) -> int:
        return self.modulus or self.base.high // self.divisor + 1

    @property
    def vars(self) -> frozenset[Var]:
        return self.base.vars


@dataclass(frozen=True, slots=True)
class Lookup:
    """An integer expression used as an index. Whoever makes one keeps it below `size` wherever it is used."""

    value: Any
    size: int

    @property
    def vars(self) -> frozenset[Var]:
        return self.value.vars


Atom = Var | Digit | Lookup


class Index:
    __slots__ = ("_hash", "constant", "high", "length", "low", "terms", "vars")

    def __init__(self, terms: dict[Atom, int], constant: int = 0) -> None:
        self.terms, self.constant = terms, constant
        self.low = self.high = constant
        self.vars: frozenset[Var] = frozenset()
        self.length = len(terms)  # its atoms, and those in the bases of its digits
        for atom, factor in terms.items():
            self.vars |= atom.vars
            if isinstance(atom, Digit):
                self.length += atom.base.length
            if factor > 0:
                self.high += factor * (atom.size - 1)
            else:
                self.low += factor * (atom.size - 1)
        self._hash = 0

    def __hash__(self) -> int:
        self._hash = self._hash or hash((frozenset(self.terms.items()), self.constant))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.constant == other.constant and self.terms == other.terms

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.terms, self.constant + other) if other else self
        return combine(((self, 1), (other, 1)))

    def __sub__(self, other: Index | int) -> Index:
        return self + -other if isinstance(other, int) else combine(((self, 1), (other, -1)))

    def __mul__(self, factor: int) -> Index:
        return combine(((self, factor),))

    def __floordiv__(self, divisor: int) -> Index:
        if divisor == 1:
            return self
        whole, rest = self._split(divisor)
        whole, rest = whole + rest.low // divisor, rest - rest.low // divisor * divisor
        if rest.high < divisor:
            return whole
        if factored := rest._factor(divisor):
            unit, coarse, _ = factored
            return whole + coarse // (divisor // unit)
        if (digit := rest._digit()) and (digit.modulus or divisor) % divisor == 0:
            modulus = digit.modulus and digit.modulus // divisor
            return whole + Index({Digit(digit.base, digit.divisor * divisor, modulus): 1})
        return whole + Index({Digit(rest, divisor, None): 1})

    def __mod__(self, modulus: int) -> Index:
        if self.low >= 0 and self.high < modulus:
            return self
        _, rest = self._split(modulus)
        rest -= rest.low // modulus * modulus
        if rest.high < modulus:
            return rest
        if factored := rest._factor(modulus):
            unit, coarse, fine = factored
            return coarse % (modulus // unit) * unit + fine
        if (digit := rest._digit()) and (digit.modulus or modulus) % modulus == 0:
            return Index({Digit(digit.base, digit.divisor, modulus): 1})
        return Index({Digit(rest, 1, modulus): 1})

    def _split(self, unit: int) -> tuple[Index, Index]:
        """(a, b) such that self is a * unit + b, with every term that `unit` divides in a."""
        whole = {atom: factor // unit for atom, factor in self.terms.items() if factor % unit == 0}
        rest = {atom: factor for atom, factor in self.terms.items() if factor % unit}
        return Index(whole, self.constant // unit), Index(rest, self.constant % unit)

    def _factor(self, number: int) -> tuple[int, Index, Index] | None:
        """(unit, a, b) such that self is a * unit + b, `unit` divides `number`, and 0 <= b < unit."""
        for unit in sorted({math.gcd(number, factor) for factor in self.terms.values()} - {1}, reverse=True):
            coarse, fine = self._split(unit)
            if fine.low >= 0 and fine.high < unit:
                return unit, coarse, fine
        return None

    def _digit(self) -> Digit | None:
        (atom, factor), *others = self.terms.items()
        return atom if isinstance(atom, Digit) and factor == 1 and not others and not self.constant else None

    @property
    def is_affine(self) -> bool:
        return all(isinstance(atom, Var) for atom in self.terms)

    def substitute(self, bindings: dict[Var, Index], looked_up: Callable[[Lookup], Index] | None = None) -> Index:
        def replace(atom: Atom) -> Index:
            if isinstance(atom, Digit):
                quotient = atom.base.substitute(bindings, looked_up) // atom.divisor
                return quotient % atom.modulus if atom.modulus else quotient
            if isinstance(atom, Var):
                return bindings.get(atom) or atom.index
            return looked_up(atom) if looked_up else Index({atom: 1})

        return combine(((replace(atom), factor) for atom, factor in self.terms.items()), self.constant)

    def lookups(self) -> Iterable[Lookup]:
        for atom in self.terms:
            if isinstance(atom, Lookup):
                yield atom
            elif isinstance(atom, Digit):
                yield from atom.base.lookups()

    def moves_by_vectors(self, item: int) -> bool:
        """Whether, as an address of elements of `item` bytes, it moves by one or by multiples of 16 bytes."""
        return all(step == 1 or step * item % 16 == 0 for step in self.terms.values())

    def stride(self, var: Var) -> int:
        """How far the index moves for the smallest steps of `var`; 0 if it does not depend on it."""
        moves = [(getattr(atom, "divisor", 1), abs(factor)) for atom, factor in self.terms.items() if var in atom.vars]
        return min(moves, default=(0, 0))[1]


ZERO = Index({})


def combine(parts: Iterable[tuple[Index, int]], constant: int = 0) -> Index:
    """The sum of multiples of indices."""
    terms: dict[Atom, int] = {}
    for index, multiple in parts:
        constant += index.constant * multiple
        for atom, factor in index.terms.items():
            terms[atom] = terms.get(atom, 0) + factor * multiple
    terms = {atom: factor for atom, factor in terms.items() if factor}
    found = [atom for atom in terms if isinstance(atom, Digit)]
    for low in found:
        for high in found:
            adjacent = low.modulus and high.divisor == low.divisor * low.modulus and high.base == low.base
            if adjacent and low.modulus and terms[high] == terms[low] * low.modulus:
                joined = low.base // low.divisor
                joined = joined % (low.modulus * high.modulus) if high.modulus else joined
                factor, _ = terms.pop(low), terms.pop(high)
                return combine(((Index(terms), 1), (joined, factor)), constant)
    return Index(terms, constant)


def axes(dims: Iterable[int]) -> list[Index]:
    """A new variable for each extent."""
    return [Var(extent).index for extent in dims]


def variables(coordinates: Iterable[Index]) -> tuple[Var, ...]:
    """The variables that appear as terms, in order."""
    return tuple(dict.fromkeys(atom for index in coordinates for atom in index.terms if isinstance(atom, Var)))


def flatten(coordinates: Sequence[Index], dims: Sequence[int]) -> Index:
    """The row-major position."""
    return combine((index, math.prod(dims[axis + 1 :])) for axis, index in enumerate(coordinates))


def unflatten(position: Index, dims: Sequence[int]) -> list[Index]:
    """The coordinates of a row-major position."""
    return [position // math.prod(dims[axis + 1 :]) % extent for axis, extent in enumerate(dims)]


def spread(position: Index, over: Sequence[Var]) -> dict[Var, Index]:
    """Bindings that make `over` count through `position` in row-major order."""
    return dict(zip(over, unflatten(position, [var.size for var in over]), strict=True))


def volume(over: Iterable[Var]) -> int:
    return math.prod(var.size for var in over)


def _as_digit(atom: Atom) -> tuple[Var, int] | None:
    """The variable that the atom is a digit of, and the digit's weight in it."""
    if isinstance(atom, Var):
        return atom, 1
    if isinstance(atom, Digit) and len(atom.vars) == 1:
        (var,) = atom.vars
        if atom.base == var.index:
            return var, atom.divisor
    return None


def solve(pattern: Index, value: Index) -> dict[Var, Index] | None:
    """A guess at the bindings that turn `pattern` into `value`. It is right if the pattern is a dense layout."""
    bindings: dict[Var, Index] = {}
    rest = value - pattern.constant
    for atom, factor in sorted(pattern.terms.items(), key=lambda term: -term[1]):
        digit = _as_digit(atom)
        if digit is None or factor < 0:
            return None
        var, weight = digit
        bindings[var] = bindings.get(var, ZERO) + rest // factor % atom.size * weight
        rest %= factor
    return bindings


def renames(bindings: dict[Var, Index]) -> bool:
    """Whether the bindings only rearrange digits, so that each point of their keys is visited exactly once."""

    def tiles(pieces: list[tuple[int, int]], size: int) -> bool:
        reached = 1
        for weight, extent in sorted(pieces):
            reached = reached * extent if weight == reached else 0
        return reached == size

    used: dict[Var, list[tuple[int, int]]] = {}
    for var, index in bindings.items():
        if index.constant or not tiles([(factor, atom.size) for atom, factor in index.terms.items()], var.size):
            return False
        for atom in index.terms:
            if (digit := _as_digit(atom)) is None:
                return False
            used.setdefault(digit[0], []).append((digit[1], atom.size))
    return all(tiles(pieces, var.size) for var, pieces in used.items())
