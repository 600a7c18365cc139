"""Placing barriers between a write to shared memory and the reads of other threads, and the reverse.

Slots of a pipeline are left alone, as their mbarriers already order them.
"""

from dataclasses import dataclass, field

from stepwell.dialects.core.ir import Block, Builder, Op, Value
from stepwell.dialects.gpu import ops as gpu
from stepwell.dialects.tile.ops import For, Kernel


@dataclass
class _Touched:
    """The matrices that were touched since the last barrier."""

    written: set[Value] = field(default_factory=set)
    read: set[Value] = field(default_factory=set)


def _matrices_in(op: Op, *kinds: type[Op]) -> set[Value]:
    inner = (each for each in (op, *(op.region.walk() if op.region else ())) if isinstance(each, kinds))
    return {operand for each in inner for operand in each.operands if operand.defined_by(gpu.Allocate)}


def place_barriers(kernel: Kernel) -> None:
    for write in kernel.body.find(gpu.Write):
        if any(
            isinstance(user, gpu.Wgmma | gpu.TmaStore) for user in write.matrix.users
        ) and write.matrix.defined_by(gpu.Allocate):
            Builder.after(write).insert(gpu.Fence())
    for body in [role.body for role in kernel.body.find(gpu.Role)] or [kernel.body]:
        _walk(body, _Touched())
        if stores := body.find(gpu.TmaStore):
            for write in body.find(gpu.Write):
                if any(store.matrix is write.matrix for store in stores) and any(
                    isinstance(op, For) for op in write.ancestors()
                ):
                    _drain_before(write)
            body.insert(gpu.TmaDrain())  # shared memory is gone once the block ends
    if kernel.body.find(gpu.MBarriers):
        Builder(kernel.body, gpu.first_op_of_work(kernel)).insert(
            gpu.Barrier(cluster=gpu.cluster_size(kernel) > 1)
        )


def _drain_before(write: gpu.Write) -> None:
    """An earlier iteration's store may still be reading, and only the thread that started it can tell."""
    if not isinstance(write.previous, gpu.Barrier):
        Builder.ahead_of(write).insert(gpu.Barrier())
    assert write.previous is not None
    Builder.ahead_of(write.previous).insert(gpu.TmaDrain())


def _walk(block: Block, state: _Touched) -> None:
    for op in block:
        overwritten = _matrices_in(op, gpu.Write, gpu.TmaLoad)
        if isinstance(op, For) and overwritten:
            before = _Touched(set(state.written), set(state.read))
            for _ in range(2):  # the second pass sees what one iteration leaves to the next
                _walk(op.body, state)
            state.written |= before.written
            state.read |= before.read
            continue
        read = _matrices_in(op, gpu.Read, gpu.TensorProduct, gpu.TmaStore)
        if conflicts := read & state.written or overwritten & (state.read | state.written):
            Builder.ahead_of(op).insert(gpu.Barrier())
        if conflicts or isinstance(op, gpu.Barrier):
            state.written, state.read = set(), set()
        state.written |= _matrices_in(op, gpu.Write)
        state.read |= read
