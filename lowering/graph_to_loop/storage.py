"""Which values get a buffer. The rest are computed where they are read."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from stepwell.dialects.core.index import symbols_of
from stepwell.dialects.core.ir import Op, Value
from stepwell.dialects.core.types import DType, index_over
from stepwell.dialects.graph.algebra import AttentionGradient, Convolution, MatrixProduct, Scored, SpanMatmul
from stepwell.dialects.graph.movement import Concat, Gather, Iota, Pad, Reshape, Scatter, Slice, View
from stepwell.dialects.graph.ops import Func, Materialize, Update
from stepwell.dialects.loop.fusion.legality import LONG_ROW
from stepwell.dialects.scalar.functions import FUNCTIONS
from stepwell.dialects.scalar.ops import Apply, Cast, Constant, Elementwise, IndexValue
from stepwell.lowering.graph_to_loop.prologues import plan_prologues

_CHEAP_FUNCTIONS = {name for name, signature in FUNCTIONS.items() if DType.I32 in signature.dtypes} - {
    "div",
    "rem",
}
_COSTLY = 9
_WORTH_REPEATING = 8
_SHORT_VECTOR = 4096
_LONGEST_EXPRESSION = 100
_DEEPEST_EXPRESSION = 100
_MOST_INDEX_COPIES = 256
_MOST_PARTS_TRIED = 4
"""An element of a concatenation that has no buffer costs as much as one of each part."""


@dataclass(frozen=True)
class _Expression:
    """What computing one element of a value takes."""

    cost: int
    depth: int
    sources: frozenset[Value]
    index_copies: int = 1
    """How often the element's index may stand in one address. Reshapes in a row multiply this."""


def is_inlinable(op: Op) -> bool:
    if isinstance(op, Concat):
        return len(op.parts) <= _MOST_PARTS_TRIED
    return isinstance(op, Elementwise | View | Iota | Pad | Gather)


def is_free(op: Op | None) -> bool:
    """Whether storing the op's result could never beat computing it again."""
    widens = isinstance(op, Cast) and op.dtype.bytes > op.x.dtype.bytes
    return widens or isinstance(op, View | Constant | IndexValue | Iota)


def _cost(op: Op) -> int:
    if isinstance(op, Gather) or (isinstance(op, Apply) and op.function not in _CHEAP_FUNCTIONS):
        return _COSTLY
    return 0 if is_free(op) else 1


def _index_copies(op: Op) -> int:
    """A reshape that merges two dimensions reads `x[i // n, i % n]`, which has two."""
    if not isinstance(op, Reshape):
        return 1
    index = index_over(op.result.shape, "d")
    mentions = [symbols_of(position) for position in op.source_index(index)]
    return max([1, *(sum(1 for symbols in mentions if axis in symbols) for axis in index)])


def reused_operands(op: Op) -> list[Value]:
    """The operands of which a contraction reads each element many times."""
    if isinstance(op, MatrixProduct):
        return [op.a, op.b]
    factors = op.operands[:3] if isinstance(op, Convolution | Scored) else []
    return [*factors, op.grad] if isinstance(op, AttentionGradient) else factors


def _narrows_a_contraction(op: Op, expression: _Expression) -> bool:
    """Such a value can always join the contraction's kernel, and then the wide one is never stored."""
    narrows = isinstance(op, Cast) and op.dtype.bytes < op.x.dtype.bytes
    return narrows and any(source.op and reused_operands(source.op) for source in expression.sources)


def _padded_epilogue(value: Value, expressions: Mapping[Value, _Expression]) -> Value | None:
    """What the value pads, if that could join a contraction's kernel, as a norm before a pool can."""
    core = value
    while pad := core.defined_by(Pad):
        core = pad.x
    if core is value or core not in expressions or not isinstance(core.op, Elementwise) or is_free(core.op):
        return None
    makers = (cast.x.op if (cast := x.defined_by(Cast)) else x.op for x in expressions[core].sources)
    return core if any(op and reused_operands(op) for op in makers) else None


def values_to_store(func: Func, on_gpu: bool, in_attention: Collection[Value]) -> set[Value]:
    def size(value: Value) -> int:
        return func.hint(value.tensor.numel)

    # How many times each element is read, looking through free ops.
    reads: dict[Value, float] = {}
    readers: Counter[Value] = Counter()
    wanted: set[Value] = set()
    for op in reversed(list(func.body)):
        if is_free(op):
            for operand in op.operands:
                share = size(op.result) / max(size(operand), 1)
                times = reads.get(op.result, 0)
                # A gate's half is read twice within one kernel, which storing both halves would not change.
                times = 1 if isinstance(op, Slice) and 2 * share <= 1 and times == 2 else times
                reads[operand] = reads.get(operand, 0) + times * share
                readers[operand] += readers[op.result]
                if op.result in wanted:
                    wanted.add(operand)
            continue
        wanted.update(reused_operands(op))
        if isinstance(op, Scored | SpanMatmul):
            wanted.update(filter(None, (op.start, op.stop)))  # Producer warps read a span too.
        for operand in dict.fromkeys(op.operands):
            readers[operand] += 1
            if isinstance(op, Scored) and operand is op.kept:
                reads[operand] = 1  # drawing a dropout mask again is cheaper than storing a byte per score
                continue
            spreads = isinstance(op, Elementwise | Gather) and size(op.result) >= 2 * size(operand)
            reads[operand] = reads.get(operand, 0) + 1
            if spreads:
                reads[operand] += 1

    stored: set[Value] = set()
    prologues, factors = plan_prologues(func, on_gpu)
    expressions: dict[Value, _Expression] = {}
    for op in func.body:
        if not is_inlinable(op):
            continue
        value = op.result
        parts = [expressions.get(x) or _Expression(0, 0, frozenset([x])) for x in dict.fromkeys(op.operands)]
        expression = _Expression(
            _cost(op) + sum(part.cost for part in parts),
            1 + max((part.depth for part in parts), default=0),
            frozenset().union(*(part.sources for part in parts)),
            _index_copies(op) * max((part.index_copies for part in parts), default=1),
        )
        traffic = sum(size(source) * source.dtype.bytes for source in expression.sources)
        if value.rank and (row := func.hint(value.shape[-1])) > LONG_ROW:
            # Readers of long rows do not share a kernel, and reloading one statistic for each row is cheap.
            traffic -= size(value) // row * value.dtype.bytes
        repeatable = expression.cost <= _WORTH_REPEATING and traffic <= size(value) * value.dtype.bytes
        # A tile computes a short vector that it broadcasts once for each element of the vector.
        repeatable |= (
            size(value) <= _SHORT_VECTOR and expression.cost <= 2 * _WORTH_REPEATING and readers[value] == 1
        )
        worth_storing = (
            value in wanted
            or _narrows_a_contraction(op, expression)
            or expression.cost > _LONGEST_EXPRESSION
            or (reads.get(value, 0) > 1 and not repeatable)
            or (len(value.users) > 1 and any(isinstance(user, Materialize) for user in value.users))
        )
        is_unwieldy = expression.depth > _DEEPEST_EXPRESSION or expression.index_copies > _MOST_INDEX_COPIES
        stays_inline = is_free(op) or value in prologues or value in in_attention
        is_needed = is_unwieldy or value in wanted or value in factors
        core = None if stays_inline or is_needed else _padded_epilogue(value, expressions)
        if worth_storing and core:
            stored.add(core)
            del expressions[core]
            expressions[value] = _Expression(1, 1, frozenset([core]))
        elif (worth_storing and not stays_inline) or is_unwieldy or value in factors:
            stored.add(value)
        else:
            expressions[value] = expression
    return stored


def scatters_in_place(op: Scatter) -> bool:
    """Whether `op` may write straight into the argument that it scatters into.

    That argument must be about to take the result anyway, and nothing else may want its old contents.
    """
    updates = [user for user in op.x.users if user is not op]
    reads_it_once = op.operands.count(op.x) == 1
    return (
        reads_it_once and len(updates) == 1 and isinstance(updates[0], Update) and updates[0].x is op.result
    )
