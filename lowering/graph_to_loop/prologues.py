"""Which computed operands of a product are its prologue: computed on their way to it, and never stored.

A prologue is repeated for each tile of the other operand. So it pays where that operand has few tiles, and
the prologue reads less than storing it would write: quantised weights, or a few matrices picked from many.
"""

from functools import partial

from stepwell.dialects.core.ir import Op, Value
from stepwell.dialects.graph.algebra import MatrixProduct
from stepwell.dialects.graph.canonicalize import before_broadcast
from stepwell.dialects.graph.movement import Concat, Gather, Iota, View
from stepwell.dialects.graph.ops import Func
from stepwell.dialects.loop.compressed import COMPRESSION
from stepwell.dialects.loop.transforms.axes import FEWEST_ROWS
from stepwell.dialects.scalar.ops import Apply, Cast, Elementwise

MOST_REUSE = 512
"""With more rows in the other operand, the product hides one pass that stores this one."""
LONGEST_PROLOGUE = 16
"""In ops for each element."""


SMALL_SHARE = 16
"""A value that is this many times smaller, such as a group's scale, is stored or not on its own merits."""


def _size(value: Value, func: Func) -> int:
    return func.hint(value.tensor.numel)


def plan_prologues(func: Func, on_gpu: bool) -> tuple[set[Value], set[Value]]:
    """The values that must not be stored, and the operands that must be although they are only widened."""
    inlined, stored = set[Value](), set[Value]()
    for product in func.body.find(MatrixProduct):
        m, n = func.hint(product.a.shape[-2]), func.hint(product.b.shape[-1])
        for operand, own, reuse in ((product.a, m, n), (product.b, n, m)):
            factor = _behind_views(operand)
            # A CPU runs a prologue as it packs the right operand, which it does anyway.
            is_packed = not on_gpu and operand is product.b and own >= FEWEST_ROWS
            has_few_tiles = reuse < own and reuse <= (MOST_REUSE if on_gpu else FEWEST_ROWS - 1)
            values = _prologue(factor, product)
            if factor in values and _picks_matrices(factor, operand):
                inlined.add(factor)
            elif (is_packed or has_few_tiles) and _is_worth_repeating(factor, values, func):
                inlined |= {x for x in values if SMALL_SHARE * _size(x, func) >= _size(factor, func)}
            elif on_gpu and isinstance(factor.op, Cast) and factor.op.x.dtype.bytes == 1:
                stored.add(factor)  # TMA and `cp.async` cannot widen.
    return inlined, stored - inlined


def _behind_views(x: Value) -> Value:
    while view := x.defined_by(View):
        x = view.x
    return x


def _prologue(factor: Value, product: MatrixProduct) -> set[Value]:
    """The factor and the values behind it, as far as only the product needs them."""
    found: set[Value] = set()
    own: set[Op] = {product}
    pending = [product.a, product.b]
    while pending:
        value = pending.pop()
        op = value.op
        if op in own or not isinstance(op, Elementwise | View | Gather | Concat | Iota):
            continue
        if own.issuperset(value.users):
            own.add(op)
            pending += op.indices if isinstance(op, Gather) else op.operands
    pending = [factor]
    while pending:
        value = pending.pop()
        if value.op in own and value not in found:
            found.add(value)
            pending += value.op.operands
    return found


def _picks_matrices(factor: Value, operand: Value) -> bool:
    """Whether the operand is whole matrices of a buffer, so that gathering them only moves their address."""
    gather = factor.defined_by(Gather)
    if not gather or _behind_views(gather.x).op is not None or None in gather.dims[-2:]:
        return False
    is_matrix = factor.shape[-2:] in (operand.shape[-2:], operand.shape[:-3:-1])
    return is_matrix and gather.dims[-2:] == (factor.rank - 2, factor.rank - 1) and _is_uniform(gather)


def _is_uniform(gather: Gather) -> bool:
    return all(before_broadcast(index).shape[-2:] in ((), (1,), (1, 1)) for index in gather.indices)


def _is_worth_repeating(factor: Value, values: set[Value], func: Func) -> bool:
    size = partial(_size, func=func)
    ops = [value.op for value in values if value.op]
    read: dict[Value, int] = {}
    for op in ops:
        for source in (x for x in op.operands if x not in values):
            # A gather reads only what it picks, and a view no more than it shows.
            read[source] = min(size(source), size(op.result))
    work = sum(size(op.result) for op in ops if isinstance(op, Apply | Cast | Gather))
    traffic = sum(count * source.dtype.bytes for source, count in read.items())
    is_compressed = size(factor) // SMALL_SHARE <= traffic <= COMPRESSION * size(factor) * factor.dtype.bytes
    return is_compressed and work <= LONGEST_PROLOGUE * size(factor)
