"""Moving the start of an epilogue behind its product, where both would not fit in the registers.

The tiler emits `residual + product` from left to right. That hides the latency of a small tile's load
behind the loop over K, but a large tile would be spilled, and the assembler may then serialise `wgmma`.
"""

from stepwell.dialects.core.ir import Effect, Op
from stepwell.dialects.gpu import ops as gpu
from stepwell.dialects.gpu.registers import registers_of
from stepwell.dialects.tile.layout import WARP
from stepwell.dialects.tile.ops import For, Kernel, Load, Store, volume

LOOP_REGISTERS = 24
"""What the loop over K needs beside its accumulators."""


def sink_epilogue(kernel: Kernel) -> None:
    ops, schedule = list(kernel.body), kernel.schedule
    loops = [op for op in ops if isinstance(op, For) and op.body.find(gpu.TensorProduct)]
    if not loops or loops[-1] is ops[-1]:
        return
    loop, order = loops[-1], list(kernel.body.walk())
    position = ops.index(loop)
    following = ops[position + 1]
    later = set(order[order.index(following) :])
    if not later.issuperset(kernel.body.find(Store)):
        return
    early: list[Op] = []
    for op in reversed(ops[:position]):
        users = {user for result in op.results for user in result.users}
        if op.effect is Effect.NONE and not op.declared and users and users <= later:
            early.insert(0, op)
            later.add(op)
    held = [*loop.results, *(op.result for op in early if isinstance(op, Load))]
    held_bytes = sum(volume(x.axes) * x.dtype.bytes for x in held)
    registers = registers_of(schedule, producer_warps=0 if schedule.self_fed else 1).consumer
    if held_bytes / (4 * WARP * schedule.warps) + LOOP_REGISTERS > registers:
        for op in early:
            kernel.body.insert(op, following)
