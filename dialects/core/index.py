"""Integer expressions for sizes, indices and offsets.

An `Index` is a Python int or an interned polynomial over atoms, so equal expressions are the same
object. Every expression knows its range, which is what lets division and remainder fold away.
"""

from __future__ import annotations

import itertools
import math
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, TypeAlias, TypeVar, overload
from weakref import WeakValueDictionary

import numpy as np

LARGEST_SIZE = 2**62
_LONGEST_FOLLOWED = 4096
E = TypeVar("E", bound="Expr")

_interned = WeakValueDictionary[object, Any]()
_interning = threading.Lock()
_remembered = lru_cache(maxsize=1 << 16)
"""Layers repeat, and so does the arithmetic on their indices."""


def _intern(key: object, new: E) -> E:
    """Another thread may have been first."""
    with _interning:
        first: E = _interned.setdefault(key, new)
    return first


class Expr:
    """A sum of terms, each a coefficient times a product of atoms. The empty product is 1."""

    __slots__ = ("__weakref__", "high", "low", "symbols", "terms", "text")
    terms: Terms
    low: int
    high: int
    symbols: frozenset[Symbol]
    text: str

    def __repr__(self) -> str:
        return self.text

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickling interns it again."""
        return from_terms, (self.terms,)

    def __add__(self, other: Index) -> Index:
        return _add(self, other)

    def __mul__(self, other: Index) -> Index:
        return _multiply(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index) -> Index:
        return self + -other

    def __rsub__(self, other: Index) -> Index:
        return -self + other

    def __floordiv__(self, other: Index) -> Index:
        return _divide(self, other)[0]

    def __rfloordiv__(self, other: Index) -> Index:
        return _divide(other, self)[0]

    def __mod__(self, other: Index) -> Index:
        return _divide(self, other)[1]

    def __rmod__(self, other: Index) -> Index:
        return _divide(other, self)[1]


class Atom(Expr):
    """An expression that is no sum or product."""

    __slots__ = ()

    def _define(self, text: str, low: int, high: int, symbols: frozenset[Symbol]) -> None:
        self.terms, self.text, self.low, self.high, self.symbols = {(self,): 1}, text, low, high, symbols


class Symbol(Atom):
    """A size, or with a `limit` an axis that counts from zero up to just below it."""

    __slots__ = ("limit", "name")
    name: str
    limit: Index | None

    def __new__(cls, name: str, limit: Index | None = None, low: int = 0) -> Symbol:
        symbol: Symbol | None = _interned.get((name, limit, low))
        if symbol is None:
            symbol = super().__new__(cls)
            symbol.name, symbol.limit = name, limit
            high = LARGEST_SIZE if limit is None else max(highest(limit) - 1, low)
            symbol._define(name, low, high, frozenset((symbol,)))
            symbol = _intern((name, limit, low), symbol)
        return symbol

    def __reduce__(self) -> tuple[Any, ...]:
        return Symbol, (self.name, self.limit, self.low)

    @property
    def size(self) -> Index:
        assert self.limit is not None, f"{self} is a size, not an axis"
        return self.limit


class Call(Atom):
    """A quotient, remainder, minimum or maximum that does not fold."""

    __slots__ = ("function", "left", "right")
    function: str
    left: Index
    right: Index

    def __reduce__(self) -> tuple[Any, ...]:
        return _call, (self.function, self.left, self.right, self.low, self.high)


Index: TypeAlias = int | Expr
Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = dict[Monomial, int]


def _call(function: str, left: Index, right: Index, low: int, high: int) -> Call:
    call: Call | None = _interned.get((function, left, right, Call))
    if call is None:
        call = Call()
        call.function, call.left, call.right = function, left, right
        if function in ("min", "max"):
            text = f"{function}({left}, {right})"
        else:
            text = f"{_operand_text(left)} {function} {_operand_text(right)}"
        call._define(text, low, high, symbols_of(left) | symbols_of(right))
        call = _intern((function, left, right, Call), call)
    return call


def _operand_text(index: Index) -> str:
    bare = isinstance(index, int | Symbol) or (isinstance(index, Call) and index.function.isalpha())
    return str(index) if bare else f"({index})"


def _term_text(monomial: Monomial, coefficient: int, bracket: bool) -> str:
    if coefficient == 1 and len(monomial) == 1 and not bracket:
        return monomial[0].text
    factors = [_operand_text(atom) for atom in monomial]
    return "*".join(factors if coefficient == 1 and factors else [str(coefficient), *factors])


def from_terms(terms: Mapping[Monomial, int]) -> Index:
    kept = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    if not any(kept):
        return kept.get((), 0)
    if len(kept) == 1:
        ((monomial, coefficient),) = kept.items()
        if coefficient == 1 and len(monomial) == 1:
            return monomial[0]
    key = frozenset(kept.items())
    expr: Expr | None = _interned.get(key)
    if expr is None:
        expr = _intern(key, _polynomial(kept))
    return expr


def _polynomial(terms: Terms) -> Expr:
    expr = Expr()
    expr.terms = dict(sorted(terms.items(), key=lambda term: (not term[0], [atom.text for atom in term[0]])))
    expr.symbols = frozenset().union(*(atom.symbols for monomial in terms for atom in monomial))
    expr.low = expr.high = 0
    expr.text = ""
    for monomial, coefficient in expr.terms.items():
        low = high = coefficient
        for atom in monomial:
            corners = (low * atom.low, low * atom.high, high * atom.low, high * atom.high)
            low, high = min(corners), max(corners)
        expr.low += low
        expr.high += high
        plus, minus = (" + ", " - ") if expr.text else ("", "-")
        sign = minus if coefficient < 0 else plus
        expr.text += sign + _term_text(monomial, abs(coefficient), bracket=sign == "-")
    return expr


def terms_of(index: Index) -> Terms:
    return {(): index} if isinstance(index, int) else index.terms


def symbols_of(index: Index) -> frozenset[Symbol]:
    return frozenset() if isinstance(index, int) else index.symbols


def lowest(index: Index) -> int:
    return index if isinstance(index, int) else index.low


def highest(index: Index) -> int:
    return index if isinstance(index, int) else index.high


def constant_part(index: Index) -> int:
    return terms_of(index).get((), 0)


def is_too_long_to_follow(index: Index) -> bool:
    """Each reshape in a row can double an index, so an analysis must give up somewhere."""
    return len(str(index)) > _LONGEST_FOLLOWED


def calls_in(index: Index) -> Iterator[Call]:
    """The outermost quotients, remainders, minima and maxima."""
    return (atom for monomial in terms_of(index) for atom in monomial if isinstance(atom, Call))


def total(indices: Iterable[Index]) -> Index:
    terms: Terms = {}
    for index in indices:
        for monomial, coefficient in terms_of(index).items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
    return from_terms(terms)


def product(indices: Iterable[Index]) -> Index:
    result: Index = 1
    for index in indices:
        result = result * index
    return result


@_remembered
def _add(left: Expr, right: Index) -> Index:
    return total((left, right))


@_remembered
def _multiply(left: Expr, right: Index) -> Index:
    terms: Terms = {}
    for first, a in left.terms.items():
        for second, b in terms_of(right).items():
            monomial = tuple(sorted(first + second, key=lambda atom: atom.text))
            terms[monomial] = terms.get(monomial, 0) + a * b
    return from_terms(terms)


def _extreme(index: Index, upward: bool) -> Index:
    """A bound on `index` in which axes and remainders have given way to their symbolic limits."""

    def end(atom: Atom, up: bool) -> Index:
        if isinstance(atom, Symbol) and atom.limit is not None:
            return atom.limit - 1 if up else atom.low
        if isinstance(atom, Call) and atom.function == "%":
            return atom.right - 1 if up else 0
        if isinstance(atom, Call) and atom.function == "min" and up:
            return atom.right
        if isinstance(atom, Call) and atom.function == "//" and isinstance(atom.right, int):
            return _extreme(atom.left, up) // atom.right
        return atom

    return total(
        coefficient * product(end(atom, upward == (coefficient > 0)) for atom in monomial)
        if len(monomial) == 1 or all(atom.low >= 0 for atom in monomial)
        else from_terms({monomial: coefficient})
        for monomial, coefficient in terms_of(index).items()
    )


def upper_bound(index: Index) -> Index | None:
    """A bound on `index` in terms of sizes alone, if one can be found."""
    while any(symbol.limit is not None for symbol in symbols_of(index)):
        if index == (index := _extreme(index, upward=True)):
            return None
    return index


@_remembered
def is_less(left: Index, right: Index) -> bool:
    """Whether `left < right` is certain. False also means that it could not be shown."""
    gap = right - left
    return lowest(gap) > 0 or lowest(_extreme(gap, upward=False)) > 0


@_remembered
def is_within(index: Index, limit: Index) -> bool:
    if isinstance(index, Call) and index.function == "//" and is_within(index.left, index.right * limit):
        return True
    return is_less(-1, index) and is_less(index, limit)


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for factor in factors:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


@_remembered
def split_multiples(index: Index, divisor: Index) -> tuple[Index, Index]:
    """`(q, r)` with `index == q*divisor + r`, where `q` takes every term that the divisor divides."""
    leading, scale = max(terms_of(divisor).items(), key=lambda term: len(term[0]))
    whole: Terms = {}
    for monomial, coefficient in terms_of(index).items():
        rest = _without(monomial, leading)
        if rest is not None and (coefficient % scale == 0 or not monomial):
            whole[rest] = coefficient // scale
    quotient = from_terms(whole)
    remainder = index - quotient * divisor
    if len(terms_of(divisor)) > 1 and remainder != 0 and len(terms_of(remainder)) >= len(terms_of(index)):
        return 0, index
    return quotient, remainder


def is_multiple(index: Index, divisor: Index) -> bool:
    return divisor != 0 and split_multiples(index, divisor)[1] == 0


def _common_factors(index: Index, divisor: Index) -> Iterator[Index]:
    if len(terms_of(divisor)) > 1:
        return
    ((factors, scale),) = terms_of(divisor).items()
    for monomial, coefficient in sorted(terms_of(index).items(), key=lambda term: -abs(term[1])):
        shared = tuple(dict.fromkeys(atom for atom in monomial if atom in factors))
        factor = from_terms({shared: math.gcd(scale, coefficient)})
        if monomial and factor not in (1, divisor):
            yield factor


@_remembered
def _divide(index: Index, divisor: Index) -> tuple[Index, Index]:
    """Floor quotient and remainder. A symbolic divisor is a size, and so is taken to be positive."""
    if divisor == 0:
        return 0, 0  # only an empty tensor has such an index, and nothing evaluates it
    if isinstance(divisor, int) and isinstance(index, int):
        return divmod(index, divisor)
    if isinstance(divisor, int) and divisor < 0:
        quotient, remainder = _divide(-index, -divisor)
        return quotient, -remainder
    whole, rest = split_multiples(index, divisor)
    if rest == 0 or is_within(rest, divisor):
        return whole, rest
    if isinstance(divisor, int) and (steps := lowest(rest) // divisor) == highest(rest) // divisor:
        return whole + steps, rest - steps * divisor
    for factor in _common_factors(rest, divisor):
        coarse, fine = split_multiples(rest, factor)
        if is_within(fine, factor):
            quotient, remainder = _divide(coarse, split_multiples(divisor, factor)[0])
            return whole + quotient, remainder * factor + fine
    return whole + _quotient(rest, divisor), _remainder(rest, divisor)


def _quotient(index: Index, divisor: Index) -> Index:
    if isinstance(index, Call) and index.function == "//":
        return index.left // (index.right * divisor)
    ends = [
        n // max(d, 1) for n in (lowest(index), highest(index)) for d in (lowest(divisor), highest(divisor))
    ]
    return _call("//", index, divisor, min(ends), max(ends))


def _remainder(index: Index, divisor: Index) -> Index:
    if isinstance(index, Call) and index.function == "%" and is_multiple(index.right, divisor):
        return index.left % divisor
    return _call("%", index, divisor, 0, highest(divisor) - 1)


@overload
def ceil_div(index: int, divisor: int) -> int: ...
@overload
def ceil_div(index: Index, divisor: Index) -> Index: ...
def ceil_div(index: Index, divisor: Index) -> Index:
    return (index + divisor - 1) // divisor


@overload
def round_up(index: int, multiple: int) -> int: ...
@overload
def round_up(index: Index, multiple: int) -> Index: ...
def round_up(index: Index, multiple: int) -> Index:
    return ceil_div(index, multiple) * multiple


def minimum(left: Index, right: Index) -> Index:
    if is_less(left, right + 1):
        return left
    if is_less(right, left + 1):
        return right
    return _call("min", left, right, min(lowest(left), lowest(right)), min(highest(left), highest(right)))


def maximum(left: Index, right: Index) -> Index:
    if is_less(left, right + 1):
        return right
    if is_less(right, left + 1):
        return left
    return _call("max", left, right, max(lowest(left), lowest(right)), max(highest(left), highest(right)))


CALLS: dict[str, Callable[[Any, Any], Any]] = {
    "//": operator.floordiv,
    "%": operator.mod,
    "min": minimum,
    "max": maximum,
}


def substitute(index: Index, mapping: Mapping[Symbol, Index]) -> Index:
    if isinstance(index, Symbol):
        return mapping.get(index, index)
    if isinstance(index, int) or mapping.keys().isdisjoint(index.symbols):
        return index
    symbols = tuple(index.symbols)
    return _substituted(index, symbols, tuple(map(mapping.get, symbols, symbols)))


@_remembered
def _substituted(index: Expr, symbols: tuple[Symbol, ...], replacements: tuple[Index, ...]) -> Index:
    mapping = dict(zip(symbols, replacements, strict=True))
    if isinstance(index, Call):
        call: Index = CALLS[index.function](substitute(index.left, mapping), substitute(index.right, mapping))
        return call
    return total(
        product(substitute(atom, mapping) for atom in monomial) * coefficient
        for monomial, coefficient in index.terms.items()
    )


def _where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    """As `np.where`, but a single condition keeps Python's ints, which have no limit."""
    if isinstance(condition, np.ndarray):
        return np.where(condition, chosen, otherwise)
    return chosen if condition else otherwise


def evaluate(index: Index, values: Mapping[Symbol, Any]) -> Any:
    """The value of `index`, given ints or NumPy arrays for its symbols."""
    if isinstance(index, int):
        return index
    if isinstance(index, Symbol):
        return values[index]
    if isinstance(index, Call):
        left, right = evaluate(index.left, values), evaluate(index.right, values)
        if index.function in ("//", "%"):
            # Only an empty tensor divides by zero, and nothing uses that result.
            return CALLS[index.function](left, _where(right == 0, 1, right))
        return _where(right < left if index.function == "min" else right > left, right, left)
    return sum(
        math.prod((evaluate(atom, values) for atom in monomial), start=coefficient)
        for monomial, coefficient in index.terms.items()
    )


@_remembered
def recombine(index: Index) -> Index:
    """Undo the splitting of an index into digits: `n*(x // n) + x % n` is `x`."""
    count = len(set(calls_in(index)))
    for call in calls_in(index):
        if (expanded := _without_remainder(call)) is not None:
            candidate = total(
                coefficient * product(expanded if atom is call else atom for atom in monomial)
                for monomial, coefficient in terms_of(index).items()
            )
            if len(set(calls_in(candidate))) < count:
                return recombine(candidate)
    return index


def _without_remainder(call: Call) -> Index | None:
    """A last digit `x % n`, or a middle one `x % n // m`, in terms of quotients."""
    if call.function == "%":
        return call.left - call.right * (call.left // call.right)
    inner = call.left
    if call.function == "//" and isinstance(inner, Call) and inner.function == "%":
        radix, rest = split_multiples(inner.right, call.right)
        return None if rest else inner.left // call.right - radix * (inner.left // inner.right)
    return None


def linear_offset(index: Iterable[Index], strides: Iterable[Index]) -> Index:
    return _linear_offset(tuple(index), tuple(strides))


@_remembered
def _linear_offset(index: tuple[Index, ...], strides: tuple[Index, ...]) -> Index:
    return recombine(total(position * stride for position, stride in zip(index, strides, strict=True)))


@_remembered
def stride_along(index: Index, axis: Symbol) -> Index | None:
    """How far `index` moves for one step of `axis`, or None if the steps differ."""
    if any(axis in call.symbols for call in calls_in(index)):
        return None
    stride = split_multiples(index, axis)[0]
    return None if axis in symbols_of(stride) else stride


def is_unit_stride(index: Index, axis: Symbol) -> bool:
    """Whether the first step along `axis` moves by one. It may later jump, as `i // 8 * 100 + i % 8` does."""
    if (stride := stride_along(index, axis)) is not None:
        return stride == 1
    return substitute(index, {axis: 1}) - substitute(index, {axis: 0}) == 1


def fresh_symbol(stem: str, limit: Index | None, taken: set[str]) -> Symbol:
    """A symbol whose name is new to `taken`, which gains it."""
    name = next(name for n in itertools.count() if (name := f"{stem}{n or ''}") not in taken)
    taken.add(name)
    return Symbol(name, limit)
