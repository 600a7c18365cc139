"""Masking a tile of scores only in the steps where a bound cuts through it.

A causal mask cuts the tiles on the diagonal, and a ragged length the last one. In all other steps the
comparisons would take a sixth of the instructions between two products.
"""

from stepwell.dialects.core.index import (
    Index,
    Symbol,
    fresh_symbol,
    lowest,
    maximum,
    minimum,
    stride_along,
    substitute,
)
from stepwell.dialects.core.ir import Block, Builder, Yield
from stepwell.dialects.gpu import ops as gpu
from stepwell.dialects.scalar.ops import Masked
from stepwell.dialects.tile.accesses import gathered_axes
from stepwell.dialects.tile.ops import For, Kernel, width


def skip_masks(kernel: Kernel) -> None:
    accumulators = {frozenset(product.axes[:2]) for product in kernel.body.find(gpu.TensorProduct)}
    gathered = gathered_axes(kernel)
    for op in kernel.body.find(Masked):
        is_repeated = any(isinstance(owner, For) for owner in op.ancestors())
        if not is_repeated or frozenset(op.x.axes) not in accumulators or op.symbols & gathered.keys():
            continue
        excesses = [bound.index - bound.limit + 1 for bound in op.mask]
        excesses += [-bound.index for bound in op.mask if lowest(bound.index) < 0]
        corners = [found for each in excesses if (found := _highest_in_tile(each, op.x.axes)) is not None]
        worst: Index = 0
        for corner in corners:
            worst = maximum(worst, corner)
        if len(corners) == len(excesses) and lowest(worst) == 0 and op.x.type == op.type:
            _only_if(op, fresh_symbol("cut", minimum(worst, 1), kernel.names))


def _highest_in_tile(index: Index, axes: tuple[Symbol, ...]) -> Index | None:
    strides = {axis: stride for axis in axes if isinstance(stride := stride_along(index, axis), int)}
    corner = {axis: width(axis) - 1 if stride > 0 else 0 for axis, stride in strides.items()}
    return substitute(index, corner) if len(strides) == len(axes) else None


def _only_if(op: Masked, once: Symbol) -> None:
    """A loop of no step or one is the tile level's branch."""
    body = Block([op.type])
    body.insert(Yield((body.insert(op.clone({op.x: body.arguments[0]})).result,)))
    op.replace_with(Builder.ahead_of(op).emit(For(once, body, (op.x,))))
