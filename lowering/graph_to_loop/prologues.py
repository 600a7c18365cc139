"""Which computed operands of a product are its prologue: computed on their way to it, and never stored.

A prologue is repeated for each tile of the other operand. So it pays where that operand has few tiles, and
the prologue reads less than storing it would write: quantised weights, or a few matrices picked from many.
"""

from functools import partial

from stepwell.dialects.core.ir import Op, Value
from stepwell.dialects.graph.algebra import MatrixProduct
from stepwell.dialects.graph.canonicalize import before_broadcast
from stepwell.dialects.graph.movement import Concat, Gather, Iota, Pad, View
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


Inlinable = Elementwise | View | Gather | Concat | Iota | Pad


def _size(value: Value, func: Func) -> int:
    return func.hint(value.tensor.numel)


def plan_prologues(func: Func, on_gpu: bool) -> tuple[set[Value], set[Value]]:
    """The values that must not be stored, and those that must be, for a product to read them."""
    inlined, stored = set[Value](), set[Value]()
    for product in func.body.find(MatrixProduct):
        private = _needed_only_by(product)
        m, n = func.hint(product.a.shape[-2]), func.hint(product.b.shape[-1])
        for operand, own, reuse in ((product.a, m, n), (product.b, n, m)):
            factor = _behind_views(operand)
            addressing = _picking(factor, operand) if factor in private else []
            if addressing:
                assert addressing[-1].op is not None
                factor = _behind_views(addressing[-1].op.operands[0])
            values = _behind(factor, private)
            # A CPU runs a prologue as it packs the right operand, which it does anyway.
            is_packed = not on_gpu and operand is product.b and own >= FEWEST_ROWS
            has_few_tiles = reuse < own and reuse <= (MOST_REUSE if on_gpu else FEWEST_ROWS - 1)
            if (is_packed or has_few_tiles) and _is_worth_repeating(factor, values, func):
                inlined |= {x for x in values if SMALL_SHARE * _size(x, func) >= _size(factor, func)}
                inlined.update(addressing)
            elif addressing and not isinstance(factor.op, Inlinable):
                inlined.update(addressing)
            elif addressing and _size(factor, func) <= _size(operand, func):
                inlined.update(addressing)
                stored.add(factor)
            elif on_gpu and not addressing and isinstance(factor.op, Cast) and factor.op.x.dtype.bytes == 1:
                stored.add(factor)  # TMA and `cp.async` cannot widen.
    return inlined - stored, stored


def _behind_views(x: Value) -> Value:
    while view := x.defined_by(View):
        x = view.x
    return x


def _needed_only_by(product: MatrixProduct) -> set[Value]:
    own: set[Op] = {product}
    pending = [product.a, product.b]
    while pending:
        value = pending.pop()
        if isinstance(op := value.op, Inlinable) and op not in own and own.issuperset(value.users):
            own.add(op)
            pending += op.operands
    return {op.result for op in own if op is not product}


def _behind(factor: Value, among: set[Value]) -> set[Value]:
    """The factor and what it is computed from, as far as those are among the given values."""
    found, pending = set[Value](), [factor]
    while pending:
        if (value := pending.pop()) in among and value not in found and value.op:
            found.add(value)
            pending += value.op.indices if isinstance(value.op, Gather) else value.op.operands
    return found


def _picking(factor: Value, operand: Value) -> list[Value]:
    """A gather of whole matrices, which only moves their address, and the padding of what it picks from."""
    gather = factor.defined_by(Gather)
    if not gather or gather.dims[-2:] != (factor.rank - 2, factor.rank - 1):
        return []
    is_uniform = all(before_broadcast(index).shape[-2:] in ((), (1,), (1, 1)) for index in gather.indices)
    if not is_uniform or factor.shape[-2:] not in (operand.shape[-2:], operand.shape[:-3:-1]):
        return []
    source = _behind_views(gather.x)
    return [factor, source] if source.defined_by(Pad) else [factor]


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
