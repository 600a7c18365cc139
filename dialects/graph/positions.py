"""Folds the tensors whose elements follow from their positions alone.

Models build masks and indices from `arange`. Each such tensor gets a formula: its element as an index
expression of its axes. The ranges of the axes then show which comparisons always hold, which gathers are
only views, and which masks are causal.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial, reduce

from stepwell.dialects.core.index import (
    Index,
    Symbol,
    is_less,
    is_too_long_to_follow,
    is_within,
    maximum,
    minimum,
    stride_along,
    substitute,
    symbols_of,
    terms_of,
)
from stepwell.dialects.core.ir import Block, Op, Value
from stepwell.dialects.core.types import DType, Shape, index_over
from stepwell.dialects.graph.algebra import Attention, Scan, Scored
from stepwell.dialects.graph.builder import GraphBuilder
from stepwell.dialects.graph.movement import Broadcast, Concat, Gather, Indexing, Iota, Slice, View
from stepwell.dialects.scalar.functions import Combiner
from stepwell.dialects.scalar.ops import Apply, Cast, Constant, Elementwise, IndexValue, applied

_LARGEST_COEFFICIENT = 2**24
"""A tensor's integers wrap around and a formula's do not, so formulas stay far from overflowing."""
_EXACT_FLOATS = 2**24


def _axes(shape: Shape) -> Shape:
    return index_over(shape, "i")


def _truth(margin: Index | None) -> bool | None:
    """A bool's formula is positive where it holds. This is its value, if that is the same everywhere."""
    if margin is None:
        return None
    return True if is_less(0, margin) else False if is_less(margin, 1) else None


class _Formulas:
    def __init__(self, through_clamps: bool = False) -> None:
        self._known: dict[Value, Index] = {}
        self._through_clamps = through_clamps
        self._denominators: dict[Value, int] = {}
        """A float's formula is so many times its value."""

    def at(self, value: Value, index: Sequence[Index]) -> Index | None:
        """The element of `value`, once broadcast, at `index`."""
        if value not in self._known:
            return None
        pairs = zip(reversed(_axes(value.shape)), reversed(index), strict=False)
        return substitute(self._known[value], {axis: i for axis, i in pairs if isinstance(axis, Symbol)})

    def learn(self, op: Op) -> Index | None:
        if op.result.dtype not in (DType.I64, DType.BOOL, DType.F32) or 0 in op.result.shape:
            return None
        if op.result.dtype is DType.F32:
            self._learn_fraction(op, _axes(op.result.shape))
            return None
        formula = self._derive(op, _axes(op.result.shape))
        if formula is None or is_too_long_to_follow(formula):
            return None
        if max(map(abs, terms_of(formula).values())) > _LARGEST_COEFFICIENT:
            return None
        self._known[op.result] = formula
        return formula

    def _learn_fraction(self, op: Op, axes: Shape) -> None:
        """Resampling scales positions by floats, which is exact for a power of two."""
        formula: Index | None = None
        operands = [(self.at(x, axes), self._denominators.get(x, 1)) for x in op.operands]
        match op, operands:
            case Constant(), _ if math.isfinite(op.value):
                formula, denominator = float(op.value).as_integer_ratio()
            case Cast(), [(x, denominator)] if op.x.dtype is DType.I64:
                formula = x
            case Apply(function="add"), [(x, a), (y, b)] if x is not None and y is not None:
                denominator = max(a, b)
                formula = x * (denominator // a) + y * (denominator // b)
            case Apply(function="mul"), [(x, a), (int(y), b)] if x is not None:
                formula, denominator = x * y, a * b
        if formula is not None and is_within(formula, _EXACT_FLOATS) and denominator <= _EXACT_FLOATS:
            self._known[op.result], self._denominators[op.result] = formula, denominator

    def source_index(self, op: Gather) -> list[Index] | None:
        """The element that the gather reads, if that is certain to exist."""
        axes, indices = _axes(op.domain), iter(op.indices)
        picked = [self.at(next(indices), axes) if dim is None else axes[dim] for dim in op.dims]
        inside = [
            i for i, size in zip(picked, op.x.shape, strict=True) if i is not None and is_within(i, size)
        ]
        return inside if len(inside) == len(picked) else None

    def _derive(self, op: Op, axes: Shape) -> Index | None:
        match op:
            case Constant():
                return int(op.value)
            case IndexValue():
                return op.index
            case Iota():
                return axes[op.dim]
            case View() if op.x in self._known:
                return self.at(op.x, op.source_index(axes))
            case Gather() if op.x in self._known and (index := self.source_index(op)):
                return self.at(op.x, index)
            case Cast() if op.x.dtype is DType.BOOL and (truth := _truth(self.at(op.x, axes))) is not None:
                return 1 if truth else 0
            case Cast() if op.result.dtype is DType.I64 and op.x in self._denominators:
                return (self.at(op.x, axes) or 0) // self._denominators[op.x]
            case Scan(Combiner.ADD) if op.x.dtype is DType.I64 and isinstance(
                step := self.at(op.x, axes), int
            ):
                return step * (axes[op.dim] + 1)
            case Concat():
                return self._joined(op, axes)
            case Apply(inputs, "select"):
                truth = _truth(self.at(inputs[0], axes))
                return None if truth is None else self.at(inputs[1 if truth else 2], axes)
            case Apply(inputs, "min" | "max" as function) if self._through_clamps:
                x, y = (self.at(each, axes) for each in inputs)
                if x is not None and y is not None and op.result.dtype is DType.I64:
                    return (minimum if function == "min" else maximum)(x, y)
            case Apply(inputs, function) if inputs[0].dtype is not DType.F32:
                return _arithmetic(function, inputs[0].dtype, [self.at(x, axes) for x in inputs])
        return None

    def _joined(self, op: Concat, axes: Shape) -> Index | None:
        """A part's formula, if it happens to describe the other parts too."""
        axis, starts = axes[op.dim], [0, *(part.shape[op.dim] for part in op.parts)]
        if not isinstance(axis, Symbol):
            return None
        placed = [(part, sum(starts[: n + 1])) for n, part in enumerate(op.parts)]

        def describes(formula: Index, part: Value, start: Index) -> bool:
            own = _axes(part.shape)
            return substitute(formula, {axis: own[op.dim] + start}) == self.at(part, own)

        for part, start in placed[:2]:
            formula = self.at(part, (*axes[: op.dim], axis - start, *axes[op.dim + 1 :]))
            if formula is not None and all(describes(formula, *other) for other in placed):
                return formula
        return None


def _arithmetic(function: str, dtype: DType, operands: Sequence[Index | None]) -> Index | None:
    x, y = operands[0], operands[-1]
    if x is None or y is None or (dtype is DType.BOOL) != (function == "not"):
        return None
    match function:
        case "not":
            return 1 - x
        case "add":
            return x + y
        case "sub":
            return x - y
        case "mul" if isinstance(x, int) or isinstance(y, int):
            return x * y
        case "lt":
            return y - x
        case "le":
            return y - x + 1
        case "eq" | "ne" if x == y or is_less(x, y) or is_less(y, x):
            return 1 if (x == y) == (function == "eq") else 0
    return None


def _as_view(op: Gather, index: Sequence[Index], b: GraphBuilder) -> Value | None:
    """Possible when each axis moves along one dimension of the source at most, and in even steps."""
    axes = [axis for axis in _axes(op.result.shape) if isinstance(axis, Symbol)]
    moves = [{axis: stride_along(i, axis) for axis in axes if axis in symbols_of(i)} for i in index]
    order = [axis for move in moves for axis in move]
    if len(set(order)) < len(order) or not all(type(step) is int for move in moves for step in move.values()):
        return None
    x = op.x
    for dim, move in reversed(list(enumerate(moves))):
        start, steps = (
            substitute(index[dim], dict.fromkeys(move, 0)),
            tuple(step or 0 for step in move.values()),
        )
        x = b.emit(Slice(x, dim, start, tuple(axis.size for axis in move), steps))
    x = b.transpose(x, [order.index(axis) for axis in axes if axis in order])
    shape = [
        axis.size if isinstance(axis, Symbol) and axis in order else 1 for axis in _axes(op.result.shape)
    ]
    return b.broadcast(b.reshape(x, shape), op.result.shape)


def _conjuncts(mask: Value) -> Iterator[Value]:
    broadcast = mask.defined_by(Broadcast)
    if parts := (broadcast.x,) if broadcast else applied(mask, "and"):
        for part in parts:
            yield from _conjuncts(part)
    else:
        yield mask


def _split_off_causality(op: Scored, mask: Value, formulas: _Formulas) -> None:
    """A kernel skips the tiles above the diagonal without reading any mask."""
    axes, conjuncts = _axes(mask.shape), list(_conjuncts(mask))
    rest = [part for part in conjuncts if formulas.at(part, axes) != axes[-2] - axes[-1] + 1]
    if len(rest) < len(conjuncts):
        b = GraphBuilder.ahead_of(op)
        op.update(
            causal=True, mask=b.broadcast(reduce(partial(b.apply, "and"), rest), mask.shape) if rest else None
        )


def _is_causal(bias: Value, formulas: _Formulas) -> bool:
    """Whether the mask that it was made from hides the keys past each row's position, and no others."""
    axes = _axes(bias.shape)
    while isinstance(bias.op, Broadcast | Cast):
        bias = bias.op.x
    margins = {formulas.at(part, axes) for mask in applied(bias, "select")[:1] for part in _conjuncts(mask)}
    return [margin for margin in margins if not _truth(margin)] == [axes[-2] - axes[-1] + 1]


def _simplified(op: Op, formula: Index | None, formulas: _Formulas, b: GraphBuilder) -> Value | None:
    constant = _truth(formula) if op.result.dtype is DType.BOOL else formula
    if isinstance(constant, int) and not isinstance(op, Constant):
        return b.emit(Constant(constant, op.result.tensor.with_shape(op.result.shape)))
    if isinstance(op, Gather) and 0 not in op.result.shape and (index := formulas.source_index(op)):
        return _as_view(op, index, b)
    return None


def fold_positions(block: Block) -> None:
    """Values are replaced last to first, so that each op still has the operands whose formulas were found."""
    formulas = _Formulas()
    candidates = [op for op in block if isinstance(op, View | Iota | Indexing | Scan | Concat | Elementwise)]
    learned = {op: formulas.learn(op) for op in candidates}
    for attention in block.find(Scored):
        if attention.mask is not None:
            _split_off_causality(attention, attention.mask, formulas)
    for attention in block.find(Attention):
        if attention.bias_from_mask and attention.bias and _is_causal(attention.bias, formulas):
            attention.update(bias=None, causal=True, bias_from_mask=False)
    for op in reversed(candidates):
        if replacement := _simplified(op, learned[op], formulas, GraphBuilder.ahead_of(op)):
            op.replace_with(replacement)


def follow_axes(block: Block) -> None:
    """A gather or scatter follows an axis along which its index only counts, even if that is clamped.

    Whole vectors can then be loaded along it, and threads that divide it write different elements.
    """
    formulas = _Formulas(through_clamps=True)
    for op in block:
        if isinstance(op, View | Iota | Elementwise):
            formulas.learn(op)
    for op in block.find(Indexing):
        axes, indices = _axes(op.domain), iter(op.indices)
        kept, dims = list[Value](), list(op.dims)
        for n in (n for n, dim in enumerate(op.dims) if dim is None):
            formula = formulas.at(index := next(indices), axes)
            if isinstance(formula, Symbol) and formula in axes and is_within(formula, op.x.shape[n]):
                dims[n] = axes.index(formula)
            else:
                kept.append(index)
        followed = [dim for dim in dims if dim is not None]
        if kept and len(set(followed)) == len(followed):
            op.update(indices=tuple(kept), dims=tuple(dims))
