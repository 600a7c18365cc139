"""Rewrites of tile kernels that suit every target."""

from collections.abc import Callable, Mapping

from stepwell.dialects.core.index import Index, Symbol, highest
from stepwell.dialects.core.ir import Block, Effect, Op, Value, substituted
from stepwell.dialects.core.masks import needed
from stepwell.dialects.core.passes import on_each
from stepwell.dialects.core.rewriter import Rules
from stepwell.dialects.core.types import DType, Tile
from stepwell.dialects.scalar.functions import Combiner
from stepwell.dialects.scalar.ops import Bind, Cast, Constant, Masked, ScalarBuilder, constant_of
from stepwell.dialects.scalar.passes import clean_up
from stepwell.dialects.tile.layout import register_positions
from stepwell.dialects.tile.ops import Axis, Dot, For, Kernel, Load, Reduce, Store, width
from stepwell.dialects.tile.whole_numbers import skip_exact_roundings

_masks = Rules(ScalarBuilder)


@_masks.rule(Masked)
def let_the_load_give_zero(op: Masked, b: ScalarBuilder) -> Value | None:
    load = op.x.defined_by(Load)
    if load and set(op.mask) <= set(load.bounds) and repr(constant_of(op.otherwise)) in ("0", "0.0", "False"):
        edges = tuple(bound for bound in load.edges if bound not in op.mask)
        return b.emit(Load(load.buffer, load.offset, load.type, edges, mask=needed(load.mask + op.mask)))
    return None


@_masks.rule(Masked)
def mask_before_rounding(op: Masked, b: ScalarBuilder) -> Value | None:
    """Two neighbours are rounded into one register, where masking each would take them apart again."""
    cast = op.x.defined_by(Cast)
    if not cast or not cast.dtype.is_half or cast.x.dtype is not DType.F32 or len(cast.result.users) > 1:
        return None
    type = Tile(DType.F32, op.type.axes)
    return b.cast(b.emit(Masked(cast.x, b.cast(op.otherwise, DType.F32), type, op.mask)), cast.dtype)


def on_part(op: Op, values: dict[Value, Value], parts: Mapping[Symbol, tuple[Symbol, Index]]) -> Op:
    """A copy of an op that works on part of its tile. Each part is a shorter axis, and where that starts."""
    copy = op.clone(values, {whole: part for whole, (part, _) in parts.items()})
    positions = {whole: start + part for whole, (part, start) in parts.items()}
    for name in (name for name in copy.attribute_fields if name != "type"):
        setattr(copy, name, substituted(getattr(op, name), positions))
    return copy


def on_kernels(run: Callable[[Kernel], None], on_cpu: bool) -> Callable[[Block], None]:
    """A pass over the CPU kernels of a module, or over the others."""
    return on_each(
        Kernel, lambda kernel: run(kernel) if (kernel.schedule.target == "cpu") == on_cpu else None
    )


def simplify(kernel: Kernel) -> None:
    _masks(kernel.body)
    skip_exact_roundings(kernel.body)
    clean_up(kernel.body)
    remove_unused_axes(kernel)


def remove_unused_axes(kernel: Kernel) -> None:
    ops = [op for op in kernel.body.walk() if not isinstance(op, Axis)]
    used = {symbol for op in ops for symbol in op.symbols}
    for declaration in kernel.body.find(Axis):
        if declaration.axis not in used:
            declaration.erase()


def hoist_invariants(kernel: Kernel) -> None:
    """Move what is the same in every iteration out of its loop."""
    written = {store.buffer for store in kernel.body.find(Store)}
    for loop in reversed(kernel.body.find(For)):
        assert loop.parent is not None
        if highest(loop.counter.size) <= 1:
            continue  # It is there to be skipped.
        varying = {symbol for op in (loop, *loop.body) for symbol in op.declared}

        def is_outside(value: Value, loop: For = loop) -> bool:
            return value not in loop.body.arguments and (value.op is None or value.op.parent is not loop.body)

        for op in loop.body:
            is_steady = not op.symbols.difference(op.declared) & varying
            if _is_movable(op, written) and is_steady and all(map(is_outside, op.operands)):
                loop.parent.insert(op, loop)
                varying -= set(op.declared)


def _is_movable(op: Op, written: set[Value]) -> bool:
    if isinstance(op, Bind):
        return not op.x.axes
    return op.effect is Effect.NONE and not (isinstance(op, Load) and op.buffer in written)


def split_spread_dots(kernel: Kernel) -> None:
    """A dot sums within one thread and lane. Where its terms lie in several, a reduction takes over."""
    layouts = kernel.layouts
    for dot in kernel.body.find(Dot):
        if any(len(register_positions(layouts[axis] or ())) < width(axis) for axis in dot.over):
            b = ScalarBuilder.ahead_of(dot)
            if kernel.schedule.target == "cpu":
                terms = b.apply("mul", *(b.cast(x, dot.result.dtype) for x in (dot.a, dot.b)))
            else:
                zeros = b.emit(Constant(0, Tile(dot.result.dtype, (*dot.result.axes, *dot.over))))
                terms = b.emit(Dot(dot.a, dot.b, zeros, (*dot.deferred, *dot.over)))
            dot.replace_with(b.apply("add", dot.accumulator, b.emit(Reduce(Combiner.ADD, terms, dot.over))))
