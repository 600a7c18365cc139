"""bf16x3: float32 products on the tensor cores, at float32's accuracy.

A float32 is exactly the sum of three bfloat16s: a high, a middle and a low part. Of the nine products of
two numbers' parts, three are too small to count. The other six become one more reduce axis.
"""

import math

from stepwell.dialects.core.index import Index, Symbol, fresh_symbol, product
from stepwell.dialects.core.ir import Block, Builder, Value
from stepwell.dialects.core.types import DType, index_over
from stepwell.dialects.host.ops import Alloc, Program
from stepwell.dialects.loop.analysis import reusing_contractions
from stepwell.dialects.loop.ops import Load, Nest, Stage, Store, stages_of
from stepwell.dialects.scalar.ops import Bitcast, ScalarBuilder

MIN_MULTIPLICATIONS = 1 << 28
MIN_REUSE = 256
"""Splitting a factor costs a kernel, so the product must be large and use each element this many times."""

# The planes of each factor. An infinity times a part that is zero would be NaN, so the lesser products
# take the high part only where it is finite.
_PLANES = (("low", "middle", "finite", "high"), ("finite", "middle", "low", "high"))


def _planes_of(term: Symbol) -> tuple[Index, Index]:
    """Which plane of each factor the six terms take. The largest comes last, to round the others least."""
    return (term + 1) // 2, term // 2 + term // 5


def multiply_as_bf16x3(program: Program) -> None:
    overwritten = {s.buffer for s in program.body.find(Store) if not s.buffer.defined_by(Alloc)}
    planes_of: dict[tuple[Value, int], Value] = {}
    for nest in program.body.find(Nest):
        for found in reusing_contractions(stages_of(nest.body)):
            stage = found.stage
            loads = [load for factor in found.factors if (load := factor.value.defined_by(Load))]
            work = program.hint(product(axis.size for axis in stage.declared))
            if (
                len(loads) < 2
                or len(stage.reduce) > 1
                or len([other for other in stages_of(nest.body) if other.combiner]) > 1
                or stage.tf32
                or stage.stop
                or work < MIN_MULTIPLICATIONS
                or not all(_is_worth_splitting(load.buffer, work, program) for load in loads)
            ):
                continue
            term = fresh_symbol("term", 6, {symbol.name for op in nest.body.walk() for symbol in op.declared})
            for side, (load, plane) in enumerate(zip(loads, _planes_of(term), strict=True)):
                if (load.buffer, side) not in planes_of or load.buffer in overwritten:
                    planes_of[load.buffer, side] = _split(load.buffer, _PLANES[side], Builder.ahead_of(nest))
                b = ScalarBuilder.ahead_of(load)
                load.replace_with(
                    b.widen(b.emit(Load(planes_of[load.buffer, side], (plane, *load.index), mask=load.mask)))
                )
            stage.update(reduce=(term, *stage.reduce), precise=True)


def _is_worth_splitting(buffer: Value, work: int, program: Program) -> bool:
    is_reused = work >= MIN_REUSE * program.hint(buffer.tensor.numel)
    return buffer.dtype is DType.F32 and not buffer.tensor.on_host and is_reused


def _split(buffer: Value, planes: tuple[str, ...], host: Builder) -> Value:
    type = buffer.tensor.with_shape((len(planes), *buffer.shape)).with_dtype(DType.BF16)
    stacked, nest = host.emit(Alloc(type.contiguous())), host.insert(Nest(Block()))
    index = index_over(buffer.shape, "c")
    b = ScalarBuilder(Block())
    x = b.emit(Load(buffer, index))
    is_finite = b.apply("lt", b.apply("abs", x), math.inf)
    finite = b.apply("select", is_finite, x, 0)
    # Rounding could overflow, so the high part is truncated.
    high = b.emit(Bitcast(b.apply("and", b.emit(Bitcast(finite, DType.I32)), -(1 << 16)), DType.F32))
    rest = b.apply("sub", finite, high)
    middle = b.widen(b.cast(rest, DType.BF16))
    named = {
        "high": b.apply("select", is_finite, high, x),
        "finite": high,
        "middle": middle,
        "low": b.apply("sub", rest, middle),
    }
    for number, name in enumerate(planes):
        b.insert(Store(stacked, (number, *index), b.cast(named[name], DType.BF16)))
    nest.body.insert(Stage(b.block, tuple(axis for axis in index if isinstance(axis, Symbol))))
    return stacked
