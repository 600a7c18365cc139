"""Contractions with a compressed factor: one that a prologue computes from fewer bytes than it has."""

from collections.abc import Callable, Iterable

from stepwell.dialects.core.index import Index, Symbol, product
from stepwell.dialects.loop.analysis import Factor, axes_behind, cone, reusing_contractions, stages_behind
from stepwell.dialects.loop.ops import Load, Stage

COMPRESSION = 0.75
"""The share of a factor's bytes that its prologue may read."""

DECODED_COLUMNS = 128
"""The widest tile that leaves a warpgroup the registers to decode its left operand."""
DECODING_WARPGROUPS = 2
"""On each multiprocessor. Each waits for its own products, so one multiplies while the other decodes."""

TERMS, RUN = 6, 32
STEP = TERMS * RUN
"""A float32 factor that is split in a prologue gives a run of each of bf16x3's terms in one step along K."""

Hint = Callable[[Index], int]


def _is_compressed(stage: Stage, factor: Factor, hint: Hint) -> bool:
    def volume(axes: Iterable[Symbol]) -> int:
        return hint(product(axis.size for axis in axes))

    ops = cone(stage, [factor.value.op])
    sources = stages_behind(ops)
    if not factor.value.dtype.is_half or any(source.combiner for source in sources):
        return False
    loads = [(stage, op) for op in ops if isinstance(op, Load)]
    loads += [(source, load) for source in sources for load in source.body.find(Load)]
    # An index that picks a whole matrix is no part of its encoding.
    encoded = [load for owner, load in loads if axes_behind(owner, load) & set(stage.reduce)]
    widened = any(load.buffer.dtype is not factor.value.dtype for load in encoded)
    read = {
        load.buffer: min(hint(load.buffer.tensor.numel), volume(axes_behind(owner, load)))
        for owner, load in loads
    }
    stored = sum(count * buffer.dtype.bytes for buffer, count in read.items())
    return widened and 0 < stored <= COMPRESSION * volume(factor.axes) * factor.value.dtype.bytes


def compressed_axis(stages: Iterable[Stage], hint: Hint) -> Symbol | None:
    """The longest axis along which every contraction's compressed factor runs, and its other one does not."""
    axes = [
        [
            axis
            for side, factor in enumerate(found.factors)
            if _is_compressed(found.stage, factor, hint)
            for axis in found.own_axes(side)
        ]
        for found in reusing_contractions(stages)
    ]
    common = [axis for first in axes[:1] for axis in first if all(axis in each for each in axes)]
    return max(common, key=lambda axis: hint(axis.size), default=None)
