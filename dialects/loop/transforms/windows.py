"""Preparing sliding windows for a GPU, whose neighbouring threads take neighbouring channels or positions."""

from stepwell.dialects.core.index import Symbol, product, stride_along
from stepwell.dialects.core.ir import Builder, Value
from stepwell.dialects.core.types import row_major_strides
from stepwell.dialects.host.ops import Alloc, Program
from stepwell.dialects.loop.dead_code import remove_dead_stages
from stepwell.dialects.loop.ops import Load, Nest, stages_of
from stepwell.dialects.loop.transforms.parts import Parts, evenly, outer_parts, split_in_parts
from stepwell.dialects.loop.transforms.strides import REUSE_WORTH_A_COPY, WORTH_REPACKING, copy_of
from stepwell.dialects.loop.windows import Window, as_window

LANES = 32
"""The threads that lie along the contiguous axis: one warp."""
THREADS_WANTED = 2048
"""For each multiprocessor."""
READ_PER_PARTIAL_BYTE = 8
"""Partial sums are written and read back, so they must be small beside the operands."""


def repack_filters(program: Program) -> None:
    """Copy a filter so that its groups are neighbours, as the image's are. Each thread loads other taps."""
    for nest in program.body.find(Nest):
        window = as_window(stages_of(nest.body), program.hint)
        if not window or window.across not in window.groups:
            continue
        load, work = window.loads[1], program.hint(product(axis.size for axis in window.stage.declared))
        is_scattered = window.strides[1][window.across] > window.strides[0][window.across]
        reuse_needed = REUSE_WORTH_A_COPY * program.hint(load.buffer.tensor.numel)
        if is_scattered and work >= max(WORTH_REPACKING, reuse_needed):
            load.update(buffer=copy_of(load.buffer, Builder.ahead_of(nest)))
            _make_innermost(load, window.across)


def _make_innermost(load: Load, axis: Symbol) -> None:
    """Rearranges the load's buffer, so that the dimension which `axis` moves along is contiguous."""
    buffer: Value = load.buffer
    alloc = buffer.defined_by(Alloc)
    assert alloc is not None
    order = sorted(range(buffer.rank), key=lambda dim: stride_along(load.index[dim], axis) != 0)
    strides = row_major_strides([buffer.shape[dim] for dim in order])
    alloc.type = buffer.type = alloc.type.with_strides([strides[order.index(d)] for d in range(buffer.rank)])


def split_windows(program: Program, multiprocessors: int) -> None:
    """A filter's gradient has few results, and each sums over every position. So sum it in parts."""
    for nest in program.body.find(Nest):
        window = as_window(stages_of(nest.body), program.hint)
        if not window or window.stage.mask or not window.taps.keys() & set(window.stage.reduce):
            continue
        stage, across, wanted = window.stage, window.across, _parts_wanted(window, program, multiprocessors)
        # The innermost loop then moves to the next window, whose loads are still in the cache.
        stage.update(reduce=tuple(sorted(stage.reduce, key=lambda axis: -window.strides[0].get(axis, 0))))
        axis, kept, (number, _) = outer_parts(stage.reduce[:2], wanted, program)
        if axis is across:
            size = program.hint(axis.size)
            number = evenly(min(number, size // LANES), size)
        if number <= 1 and kept:
            axis, kept, number = kept[0], [], program.hint(kept[0].size)
        if number > 1:
            split_in_parts(nest, [stage], axis, kept, Parts(number, 1), program)
            remove_dead_stages(nest.body)
            for partials in stage.body.find(Load):
                if across in stage.parallel:
                    _make_innermost(partials, across)


def _parts_wanted(window: Window, program: Program, multiprocessors: int) -> int:
    stage = window.stage
    threads = program.hint(product(axis.size for axis in window.groups))
    if window.across in stage.reduce:
        threads *= min(program.hint(window.across.size), LANES)
    read = sum(program.hint(load.buffer.tensor.numel) * load.buffer.dtype.bytes for load in window.loads)
    partial_bytes = program.hint(product(axis.size for axis in stage.parallel)) * stage.result.dtype.bytes
    return min(
        THREADS_WANTED * multiprocessors // max(threads, 1),
        read // max(READ_PER_PARTIAL_BYTE * partial_bytes, 1),
    )
