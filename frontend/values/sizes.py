"""From torch's symbolic ints to index expressions, and how each call finds their values."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial, reduce
from operator import itemgetter
from typing import Any

import sympy
import torch

from stepwell.dialects.core.errors import StepwellError
from stepwell.dialects.core.function import hinted
from stepwell.dialects.core.index import (
    LARGEST_SIZE,
    Expr,
    Index,
    Symbol,
    ceil_div,
    evaluate,
    highest,
    lowest,
    maximum,
    minimum,
    product,
    symbols_of,
    total,
)
from stepwell.internals.symbols import expression_of, is_ragged, lower_bound, surely_holds, traced_value

Reader = Callable[[Sequence[Any]], int]
"""Finds one size among the arguments of a call."""

_INT64 = 1 << 63

_SHORT_FRACTION = 1 << 10
"""A float with a numerator and denominator up to this multiplies any real size without rounding."""


def _ints_in(example: Any) -> list[Any]:
    numbers = [example]
    if isinstance(example, torch.Tensor):
        numbers = [*example.shape, *(example.stride() if example.layout is torch.strided else ())]
    return [None if is_ragged(number) else number for number in numbers]


def _reader(argument: int, example: Any, position: int) -> Reader:
    if not isinstance(example, torch.Tensor):
        return itemgetter(argument)
    if position < (rank := example.dim()):
        return partial(_size_of, argument, position)
    return partial(_stride_of, argument, position - rank)


def _trust(reader: Reader) -> int:
    """Ints first, then sizes, then strides."""
    return 1 + (_size_of, _stride_of).index(reader.func) if isinstance(reader, partial) else 0


def _size_of(argument: int, dim: int, arguments: Sequence[torch.Tensor]) -> int:
    return arguments[argument].size(dim)


def _stride_of(argument: int, dim: int, arguments: Sequence[torch.Tensor]) -> int:
    return arguments[argument].stride(dim)


@dataclass(frozen=True, eq=False)
class Computed:
    """What Python works out from the sizes that a call reads."""

    read: tuple[Any, ...]
    derived: tuple[Any, ...]
    symbols: tuple[Symbol, ...]
    limited: tuple[tuple[Index, str], ...]
    """What kernels compute in 64 bits, and could exceed them."""


@lru_cache(maxsize=4096)
def _with_derived(computed: Computed, *read: int) -> tuple[int, ...]:
    given = dict(zip(computed.read, map(sympy.Integer, read), strict=True)) if computed.derived else {}
    sizes = (*read, *(int(expression.xreplace(given)) for expression in computed.derived))
    values = dict(zip(computed.symbols, sizes, strict=True))
    for index, text in computed.limited:
        if not -_INT64 <= (value := evaluate(index, values)) < _INT64:
            raise StepwellError(
                f"the int {text} comes to {value}, which does not fit 64 bits; "
                "compute it outside the compiled function"
            )
    return sizes


def _read(readers: Sequence[Reader], computed: Computed | None, arguments: Sequence[Any]) -> tuple[int, ...]:
    sizes = [reader(arguments) for reader in readers]
    return _with_derived(computed, *sizes) if computed else tuple(sizes)


def _is_short_sum(expression: Any) -> bool:
    """Such as `n + 1` or `-n`, which stay index arithmetic so that slices can be reasoned about."""
    terms = expression.as_coefficients_dict().items()
    return all(term == 1 or (term.is_Symbol and abs(factor) == 1) for term, factor in terms)


class Sizes:
    """The symbols of one graph. Translating a size never adds a guard."""

    def __init__(self, inputs: Sequence[Any], examples: Iterable[Any], may_wrap: bool = True) -> None:
        """`examples` has every tensor of the graph. Indices that only Python evaluates do not wrap."""
        self.parameters: list[Symbol] = []
        """What the function takes: the sizes that are read, and then those that are derived from them."""
        self.hints: dict[str, int] = {}
        self._known: dict[Any, Index] = {}
        self._readers: dict[Any, Reader] = {}
        self._derived: list[Any] = []
        self._limited: dict[Index, str] = {}
        self._witness: Any = None
        found = [
            (number, example, _reader(argument, example, position))
            for argument, example in enumerate(inputs)
            for position, number in enumerate(_ints_in(example))
            if isinstance(number, torch.SymInt)
        ]
        # Bare symbols come first: a backward graph may get only `s // 2`. A hook may change strides.
        found.sort(key=lambda f: (not expression_of(f[0]).is_Symbol, _trust(f[2])))
        for number, _, reader in found:
            self._witness, expression = number, expression_of(number)
            if expression not in self._known and expression.free_symbols - self._known.keys():
                self._readers[expression] = reader
                self._add_parameter(expression, traced_value(number))
        tensors = (example for example in examples if isinstance(example, torch.Tensor)) if found else ()
        numbers = {expression_of(n) for x in tensors for n in _ints_in(x) if isinstance(n, torch.SymInt)}
        ints = set(self._readers if may_wrap else ())
        self._unbounded = ints.difference(*(number.free_symbols for number in numbers))
        """The int arguments that size no tensor, such as a seed or a time stamp."""

    def index(self, number: Any) -> Index:
        """An int, a `torch.SymInt` or a sympy expression as an index."""
        expression = expression_of(number)
        if isinstance(expression, int | sympy.Integer):
            return int(expression)
        # A size of 1 broadcasts. Torch may guard that an expression is 1, and still keep it in shapes.
        if isinstance(number, torch.SymInt) and traced_value(number) == 1 and surely_holds(number == 1):
            return 1
        if expression not in self._known:
            translated = self._translate(expression)
            self._known[expression] = self._derive(expression) if translated is None else translated
        return self._known[expression]

    def shape(self, numbers: Iterable[Any]) -> tuple[Index, ...]:
        return tuple(map(self.index, numbers))

    def require_64_bits(self, number: Any) -> None:
        """Have each call check that a kernel can hold `number`, where its range leaves that open."""
        is_known = isinstance(number, Expr) and number.symbols <= set(self.parameters)
        if is_known and (max(highest(number), -lowest(number)) >= _INT64 or number in self._wide_symbols()):
            named = {symbol: expression for expression, symbol in self._known.items()}
            self._limited[number] = str(named.get(number, number))

    def _wide_symbols(self) -> list[Index]:
        return [self._known[each] for each in (*self._derived, *self._unbounded) if each in self._known]

    def hint(self, index: Index) -> int:
        """The value that `index` is expected to have."""
        return hinted(index, self.hints)

    def differed(self, first: Index, second: Index) -> bool:
        """Whether the two had different values when traced. One that depends on data had none."""
        symbols = symbols_of(first - second)
        traced = {symbol: self.hints[symbol.name] for symbol in symbols if symbol.name in self.hints}
        return len(traced) == len(symbols) and bool(evaluate(first - second, traced))

    def has(self, number: Any) -> bool:
        """Whether it is one of the sizes as a whole, as `s // 2` may be though `s` is not."""
        return expression_of(number) in self._known

    def knows(self, number: Any) -> bool:
        expression = expression_of(number)
        return isinstance(expression, int) or bool(expression.free_symbols <= self._known.keys())

    def define(self, number: torch.SymInt, index: Index) -> None:
        """Say what a symbol stands for, where torch made it up for lack of a formula."""
        self._known[expression_of(number)] = index

    def declare_new(self, examples: Iterable[Any]) -> tuple[Symbol, ...]:
        """The symbols that first appear in an op's results, and so depend on its data."""
        new = []
        for number in (number for example in examples for number in _ints_in(example)):
            if isinstance(number, torch.SymInt | torch.SymBool):
                self._witness = number
                for symbol in sorted(expression_of(number).free_symbols - self._known.keys(), key=str):
                    if symbol.is_integer:
                        new.append(self._declare(symbol))
        return tuple(new)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """The symbols that a region declares are unknown outside it."""
        outside = set(self._known)
        try:
            yield
        finally:
            own = {each for each in self._known.keys() - outside if each.is_Symbol}
            self._known = {each: n for each, n in self._known.items() if own.isdisjoint(each.free_symbols)}

    def knows_all_of(self, example: Any) -> bool:
        """Of a number, or of a tensor's sizes and strides."""
        return all(self.knows(n) for n in _ints_in(example) if isinstance(n, torch.SymInt))

    def reader(self) -> Callable[[Sequence[Any]], tuple[int, ...]]:
        """From the arguments of a call to the values of `parameters`. The graph cache pickles it."""
        computed = self.computed() if self._derived or self._limited else None
        return partial(_read, list(self._readers.values()), computed)

    def computed(self) -> Computed:
        return Computed(
            tuple(self._readers), tuple(self._derived), tuple(self.parameters), tuple(self._limited.items())
        )

    def _declare(self, expression: Any) -> Symbol:
        low = lower_bound(expression, self._witness)
        name = str(expression) if expression.is_Symbol else f"d{len(self.parameters)}"
        symbol = Symbol(name, low=int(low) if isinstance(low, sympy.Integer) else -LARGEST_SIZE)
        self._known[expression] = symbol
        return symbol

    def _add_parameter(self, expression: Any, hint: int | None) -> Symbol:
        symbol = self._declare(expression)
        self.parameters.append(symbol)
        if hint is not None:
            self.hints[symbol.name] = hint
        return symbol

    def _derive(self, expression: Any) -> Symbol:
        """What an index cannot express, such as `int(0.7 * n)`, Python computes and passes as a size."""
        if expression.xreplace(dict.fromkeys(self._readers, sympy.Integer(2))).free_symbols:
            raise StepwellError(
                f"the size {expression} depends on data in a way that Stepwell cannot express; "
                "compute it outside the compiled function"
            )
        hints = {read: self.hints.get(str(self._known[read])) for read in self._readers}
        hint = expression.xreplace({read: sympy.Integer(n) for read, n in hints.items() if n is not None})
        self._derived.append(expression)
        return self._add_parameter(expression, None if hint.free_symbols else int(hint))

    def _translate(self, expression: Any) -> Index | None:
        kind, parts = type(expression).__name__, expression.args
        symbols = expression.free_symbols
        if symbols & self._unbounded and symbols <= self._readers.keys() and not _is_short_sum(expression):
            return None
        if kind in ("FloorToInt", "TruncToInt", "CeilToInt", "floor", "ceiling"):
            return self._rounded(kind, parts[0])
        if kind == "Piecewise":
            return self._first_that_holds(parts)
        if not all(part.is_integer for part in parts):
            return None
        match kind:
            case "Add" | "Identity":
                return total(self.shape(parts))
            case "Mul":
                return product(self.shape(parts))
            case "Min" | "Max":
                return reduce(minimum if kind == "Min" else maximum, self._operands(parts))
            case "Pow" | "PowByNatural" if parts[1].is_Integer and parts[1] >= 0:
                return product([self.index(parts[0])] * int(parts[1]))
            case "FloorDiv" | "CleanDiv" | "Mod" | "PythonMod":
                left, right = self._operands(parts)
                # An index takes a symbolic divisor to be positive, which an int argument need not be.
                if isinstance(right, int) or all(symbol.low >= 0 for symbol in right.symbols):
                    return left // right if kind.endswith("Div") else left % right
        return None

    def _operands(self, parts: Iterable[Any]) -> tuple[Index, ...]:
        """Of an operation that, unlike a sum or a product, would be misled by a number that has wrapped."""
        indices = self.shape(parts)
        for index in indices:
            self.require_64_bits(index)
        return indices

    def _first_that_holds(self, cases: Sequence[Any]) -> Index | None:
        result: Index = 0
        for value, condition in reversed(cases):
            if (holds := self.indicator(condition)) is None:
                return None
            result += holds * (self.index(value) - result)
        return result

    def indicator(self, condition: Any) -> Index | None:
        """1 where the condition holds, and else 0. None if no index can tell."""
        if condition.is_Relational and all(side.is_integer for side in condition.args):
            gap = self.index(condition.lhs - condition.rhs)
            above, below = (minimum(maximum(distance, 0), 1) for distance in (gap, -gap))
            cases = {">": above, "<": below, ">=": 1 - below, "<=": 1 - above, "!=": above + below}
            return cases.get(condition.rel_op, 1 - above - below)
        if isinstance(condition, sympy.And | sympy.Or):
            parts = [part for part in map(self.indicator, condition.args) if part is not None]
            if len(parts) == len(condition.args):
                return reduce(minimum if isinstance(condition, sympy.And) else maximum, parts)
        return 1 if condition is sympy.true else None

    def _rounded(self, rounding: str, real: Any) -> Index | None:
        fraction = self._fraction(real)
        if fraction is None or (rounding == "TruncToInt" and lowest(fraction[0]) < 0):
            return None
        return ceil_div(*fraction) if rounding in ("CeilToInt", "ceiling") else fraction[0] // fraction[1]

    def _fraction(self, real: Any) -> tuple[Index, Index] | None:
        """`real` as a quotient of indices, where float arithmetic would come to the same."""
        if type(real).__name__ == "IntTrueDiv" and lowest(divisor := self.index(real.args[1])) > 0:
            return self.index(real.args[0]), divisor
        scale, rest = real.as_coeff_Mul()
        numerator, denominator = float(scale).as_integer_ratio()
        whole = rest.args[0] if type(rest).__name__ == "ToFloat" else rest
        if whole.is_integer and max(abs(numerator), denominator) <= _SHORT_FRACTION:
            return self.index(whole) * numerator, denominator
        return None
