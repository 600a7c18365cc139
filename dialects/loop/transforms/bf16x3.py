"""bf16x3: float32 products on the tensor cores, at float32's accuracy.

A float32 is exactly the sum of three bfloat16s: a high, a middle and a low part. Of the nine products of
two numbers' parts, three are too small to count. The other six become one more reduce axis.

Where both factors are reused many times, their parts are stored. Otherwise only the smaller one's are, and
the larger is split in registers, so that it is read once.
"""

import math
from collections import defaultdict
from collections.abc import Hashable

from stepwell.dialects.core.index import Index, Symbol, evaluate, fresh_symbol, is_multiple, product
from stepwell.dialects.core.ir import Block, Builder, Value, substituted
from stepwell.dialects.core.masks import Bound
from stepwell.dialects.core.types import DType, Tensor, Tile, index_over
from stepwell.dialects.host.ops import Alloc, Program
from stepwell.dialects.loop.analysis import Contraction, reusing_contractions
from stepwell.dialects.loop.compressed import RUN, STEP, TERMS
from stepwell.dialects.loop.ops import Load, Nest, Stage, Store, stages_of
from stepwell.dialects.scalar.ops import Bind, Bitcast, Masked, ScalarBuilder

MIN_MULTIPLICATIONS = 1 << 28
MIN_REUSE = 256
"""Splitting a factor costs a kernel, so the product must be large and use each element this many times."""
MIN_WITH_A_PROLOGUE, FEWEST_ROWS, FEWEST_STEPS = 1 << 25, 32, 4
"""With less, the CUDA cores keep up with a launch, with memory, or with the filling of a pipeline."""

Planes = dict[Value, dict[Hashable, Value]]
"""For each factor, the buffers that hold its parts, by how they are arranged."""

# The planes of each factor. An infinity times a part that is zero would be NaN, so the lesser products
# take the high part only where it is finite.
_PLANES = (("low", "middle", "finite", "high"), ("finite", "middle", "low", "high"))


def _planes_of(term: Index) -> tuple[Index, Index]:
    """Which plane of each factor the six terms take. The largest comes last, to round the others least."""
    return (term + 1) // 2, term // 2 + term // 5


def multiply_as_bf16x3(program: Program) -> None:
    overwritten = {s.buffer for s in program.body.find(Store) if not s.buffer.defined_by(Alloc)}
    planes_of: Planes = defaultdict(dict)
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
                or any(load.buffer.dtype is not DType.F32 or load.buffer.tensor.on_host for load in loads)
            ):
                continue
            for buffer in overwritten.intersection(load.buffer for load in loads):
                planes_of.pop(buffer, None)
            reuse = [work // max(program.hint(load.buffer.tensor.numel), 1) for load in loads]
            if work >= MIN_MULTIPLICATIONS and min(reuse) >= MIN_REUSE:
                _split_both(stage, loads, nest, planes_of)
            elif (
                work >= MIN_WITH_A_PROLOGUE
                and max(reuse) >= MIN_REUSE
                and _suits_a_prologue(found, loads, program)
            ):
                _split_one(found, loads, reuse.index(max(reuse)), nest, planes_of)


def _split_both(stage: Stage, loads: list[Load], nest: Nest, planes_of: Planes) -> None:
    term = fresh_symbol("term", TERMS, {symbol.name for op in nest.body.walk() for symbol in op.declared})
    for side, (load, plane) in enumerate(zip(loads, _planes_of(term), strict=True)):
        if side not in (known := planes_of[load.buffer]):
            index = index_over(load.buffer.shape, "c")
            places = {(number, *index): name for number, name in enumerate(_PLANES[side])}
            shape = (len(places), *load.buffer.shape)
            known[side] = _stored_parts(Load(load.buffer, index), index, shape, places, nest)
        b = ScalarBuilder.ahead_of(load)
        load.replace_with(b.widen(b.emit(Load(known[side], (plane, *load.index), mask=load.mask))))
    stage.update(reduce=(term, *stage.reduce), precise=True)


def _suits_a_prologue(found: Contraction, loads: list[Load], program: Program) -> bool:
    (k,), own = found.stage.reduce, (found.own_axes(0), found.own_axes(1))
    return (
        is_multiple(k.size, RUN)
        and program.hint(k.size) >= FEWEST_STEPS * RUN
        and min(program.hint(product(axis.size for axis in axes)) for axes in own) >= FEWEST_ROWS
        and not (found.stage.mask or found.stage.body.find(Bind) or any(load.mask for load in loads))
    )


def _split_one(found: Contraction, loads: list[Load], side: int, nest: Nest, planes_of: Planes) -> None:
    """The factor on that side is stored in parts, and the larger one is split as it is read.

    The terms take turns along K, so that one step loads the larger factor once for all six.
    """
    stage, small, large = found.stage, loads[side], loads[1 - side]
    (k,), rows = stage.reduce, [axis for axis in stage.parallel if axis in found.factors[side].axes]
    longer = fresh_symbol(
        "k", TERMS * k.size, {symbol.name for op in nest.body.walk() for symbol in op.declared}
    )
    shape = (*(axis.size for axis in rows), longer.size)
    index = index_over((*shape[:-1], k.size), "c")
    source = substituted(small.index, dict(zip((*rows, k), index, strict=True)))
    if (key := (shape, source)) not in (known := planes_of[small.buffer]):
        start = index[-1] // RUN * STEP + index[-1] % RUN
        places = {(*index[:-1], start + RUN * term): _part_in(term, 0) for term in range(TERMS)}
        known[key] = _stored_parts(Load(small.buffer, source), index, shape, places, nest)
    b = ScalarBuilder.ahead_of(small)
    small.replace_with(b.widen(b.emit(Load(known[key], (*rows, longer)))))
    b = ScalarBuilder.ahead_of(large)
    parts = _parts(b.emit(large.clone({}, {k: longer // STEP * RUN + longer % RUN})), b)
    part = parts[_part_in(TERMS - 1, 1)]
    for term in reversed(range(TERMS - 1)):
        is_its_turn = (Bound(longer % STEP, RUN * (term + 1)),)
        part = b.emit(Masked(parts[_part_in(term, 1)], part, Tile(DType.F32), is_its_turn))
    large.replace_with(b.widen(b.cast(part, DType.BF16)))
    stage.update(reduce=(longer,), precise=True)


def _part_in(term: int, side: int) -> str:
    return _PLANES[side][evaluate(_planes_of(term)[side], {})]


def _stored_parts(
    load: Load,
    index: tuple[Index, ...],
    shape: tuple[Index, ...],
    places: dict[tuple[Index, ...], str],
    nest: Nest,
) -> Value:
    """A new buffer, which a nest ahead of this one fills with the named parts of what is loaded."""
    host, b = Builder.ahead_of(nest), ScalarBuilder(Block())
    stacked = host.emit(Alloc(Tensor(DType.BF16, shape).contiguous()))
    parts = _parts(b.emit(load), b)
    for place, name in places.items():
        b.insert(Store(stacked, place, b.cast(parts[name], DType.BF16)))
    axes = tuple(axis for axis in index if isinstance(axis, Symbol))
    host.insert(Nest(Block())).body.insert(Stage(b.block, axes))
    return stacked


def _parts(x: Value, b: ScalarBuilder) -> dict[str, Value]:
    is_finite = b.apply("lt", b.apply("abs", x), math.inf)
    finite = b.apply("select", is_finite, x, 0)
    # Rounding could overflow, so the high part is truncated.
    high = b.emit(Bitcast(b.apply("and", b.emit(Bitcast(finite, DType.I32)), -(1 << 16)), DType.F32))
    rest = b.apply("sub", finite, high)
    middle = b.widen(b.cast(rest, DType.BF16))
    return {
        "high": b.apply("select", is_finite, high, x),
        "finite": high,
        "middle": middle,
        "low": b.apply("sub", rest, middle),
    }
