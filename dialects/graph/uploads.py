"""One copy for all the numbers that a function moves from the CPU to the GPU.

A symbolic Python float is such a number.
A plain copy waits until the GPU is idle. One of a few new bytes does not, as the driver takes them at once.
"""

from collections import defaultdict

from stepwell.dialects.core.ir import Block, Builder
from stepwell.dialects.core.types import DType, Tensor
from stepwell.dialects.host.ops import Alias, Call

COPY = "aten._to_copy.default"


def _uploads_a_number(call: Call) -> bool:
    if call.target != COPY or call.computes:
        return False
    (x,) = call.inputs
    return x.op is None and x.tensor.on_host and not x.rank


def upload_numbers_together(block: Block) -> None:
    groups: dict[DType, list[Call]] = defaultdict(list)
    for call in filter(_uploads_a_number, block.find(Call)):
        groups[call.result.dtype].append(call)
    for dtype, calls in groups.items():
        b, numbers = Builder.ahead_of(calls[0]), tuple(call.inputs[0] for call in calls)
        here, there = (Tensor(dtype, (len(calls),), (1,), on_host) for on_host in (True, False))
        listed = ", ".join(f"input[{n}]" for n in range(len(calls)))
        stacked = b.emit(Call("aten.stack.default", numbers, (here,), f"[{listed}]", computes=False))
        arguments = f"{calls[0].arguments}, non_blocking=True"
        moved = b.emit(Call(COPY, (stacked,), (there,), arguments, computes=False))
        for position, call in enumerate(calls):
            call.replace_with(Builder.ahead_of(call).emit(Alias(moved, call.result.tensor, position)))
