"""The reference semantics of a graph function, one whole tensor at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from stepwell.dialects.core.arrays import Array, convert, from_torch, to_torch
from stepwell.dialects.core.function import Return
from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.types import Tensor
from stepwell.dialects.graph.control import If, Loop, Repeat, RunsRegion, While
from stepwell.dialects.graph.ops import Func, Materialize, Pack, Sizes, TensorOp, Unpack, Update, concrete
from stepwell.dialects.host.interpreter import TORCH, Caller, part_of
from stepwell.dialects.host.ops import Alias, Call
from stepwell.dialects.scalar.ops import Check, Elementwise


def _empty(type: Tensor, sizes: Sizes) -> torch.Tensor:
    geometry = concrete(type.shape, sizes), concrete(type.strides or (), sizes)
    return torch.empty_strided(*geometry, dtype=TORCH[type.dtype])


def _run_regions(op: RunsRegion, sizes: Sizes, buffers: list[Any], values: dict[Value, Any]) -> None:
    def run(label: str, *first: torch.Tensor) -> None:
        region = op.region_named(label)
        interpret(region, concrete(region.sizes, sizes), [*first, *buffers])

    if isinstance(op, While):
        run(op.test, flag := _empty(op.flag_type, sizes))
        while flag:
            run(op.function)
            run(op.test, flag)
    elif isinstance(op, If):
        run(op.function if values[op.flag] else op.otherwise)
    else:
        for _ in range(concrete([op.count], sizes)[0] if isinstance(op, Repeat) else 1):
            run(op.function)


def interpret(func: Func, sizes: Sequence[int], inputs: Sequence[Any]) -> tuple[list[Any], list[int]]:
    """Run `func` on CPU tensors. Buffers are torch tensors, and other values are arrays."""
    symbols = dict(zip(func.sizes, sizes, strict=True))
    values: dict[Value, Any] = dict(zip(func.body.arguments, inputs, strict=True))
    updates: list[tuple[torch.Tensor, torch.Tensor]] = []

    def array(value: Value) -> Array:
        held = values[value]
        return from_torch(held) if isinstance(held, torch.Tensor) else held

    for op in func.body:
        results: Any = ()
        match op:
            case TensorOp() | Elementwise():
                with np.errstate(all="ignore"):
                    computed = op.evaluate(symbols, *map(array, op.operands))
                results = [
                    np.broadcast_to(convert(held, result.dtype), concrete(result.shape, symbols))
                    for result, held in zip(
                        op.results, computed if op.results[1:] else [computed], strict=True
                    )
                ]
            case Check():
                op.evaluate(symbols, array(op.condition))
            case Materialize(x, type):
                results = [_empty(type, symbols).copy_(to_torch(array(x)))]
            case RunsRegion():
                results = [_empty(result.tensor, symbols) for result in op.results]
                for buffer, x in zip(results, op.initial if isinstance(op, Loop) else (), strict=False):
                    buffer.copy_(to_torch(array(x)))
                _run_regions(op, symbols, [*results, *(values[x] for x in op.inputs)], values)
            case Alias(buffer, type, offset):
                geometry = concrete(type.shape, symbols), concrete(type.strides or (), symbols)
                start = values[buffer].storage_offset() + concrete([offset], symbols)[0]
                results = [values[buffer].as_strided(*geometry, start)]
            case Pack(buffers, offsets, type):
                results = [torch.zeros(concrete(type.shape, symbols), dtype=torch.uint8)]
                for buffer, offset in zip(buffers, offsets, strict=True):
                    part_of(results[0], offset, buffer.tensor, symbols).copy_(values[buffer].detach())
            case Unpack(bundle, type, offset):
                results = [part_of(values[bundle], offset, type, symbols)]
            case Call():
                results = Caller(op)([values[operand] for operand in op.inputs], symbols)
            case Update(argument, x):
                updates.append((values[argument], to_torch(array(x))))
            case Return():
                for argument_tensor, update in updates:
                    argument_tensor.detach().copy_(update)
                return [values[value] for value in op.values], concrete(op.sizes, symbols)
            case _:
                op.require(False, "does not belong in a graph function")
        values.update(zip(op.results, results, strict=True))
    raise AssertionError("a verified function ends with a return")
