"""The reference semantics of a host program, at any step between lowering and native code."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from stepwell.backends.runtime.interpreted import flat_memory
from stepwell.backends.runtime.segment import Run, Segment
from stepwell.dialects.core.function import Return
from stepwell.dialects.core.index import Index, Symbol, evaluate
from stepwell.dialects.core.ir import Block, Op, Value, Yield
from stepwell.dialects.host.control import Else, If, Invoke, Repeat, While, callee
from stepwell.dialects.host.interpreter import TORCH, Caller, part_of
from stepwell.dialects.host.memory_planning import segments
from stepwell.dialects.host.ops import Alias, Alloc, Arena, Call, Keep, Launch, Program, Release
from stepwell.dialects.loop import interpreter as loop
from stepwell.dialects.loop.ops import Access, Nest


class ProgramInterpreter:
    """It runs on CPU tensors, and folds frozen weights on every call."""

    def __init__(self, program: Program, load_segment: Callable[[Segment], Run]) -> None:
        self._program, self._load_segment = program, load_segment
        self._segments: dict[Op, Segment] = {each[-1]: Segment(each) for each in segments(program)}

    def __call__(self, sizes: Sequence[int], inputs: Sequence[Any]) -> tuple[list[Any], list[int]]:
        body, symbols = self._program.body, dict(zip(self._program.sizes, sizes, strict=True))
        tensors = dict(zip(body.arguments, inputs, strict=True))
        self._run(body, symbols, tensors)
        assert isinstance(body.last, Return)
        return [tensors[x] for x in body.last.values], [evaluate(size, symbols) for size in body.last.sizes]

    def _run(self, block: Block, symbols: dict[Symbol, int], tensors: dict[Value, Any]) -> None:
        def ints(indices: Iterable[Index] | None) -> tuple[int, ...]:
            return tuple(evaluate(index, symbols) for index in indices or ())

        for op in block:
            match op:
                case Alloc(type, None):
                    tensors[op.result] = torch.empty_strided(
                        ints(type.shape), ints(type.strides), dtype=TORCH[type.dtype], device="cpu"
                    )
                case Alloc(type, bundle, offset):
                    if bundle in tensors:  # A segment has its own arena.
                        tensors[op.result] = part_of(tensors[bundle], offset, type, symbols)
                case Alias(buffer, type, offset):
                    start = tensors[buffer].storage_offset() + evaluate(offset, symbols)
                    tensors[op.result] = (
                        tensors[buffer].detach().as_strided(ints(type.shape), ints(type.strides), start)
                    )
                case Launch() if segment := self._segments.get(op):
                    self._load_segment(segment)(ints(segment.sizes), [tensors[x] for x in segment.buffers])
                case Nest(body):
                    loop.interpret(
                        body, symbols, {a.buffer: flat_memory(tensors[a.buffer]) for a in body.find(Access)}
                    )
                case Call():
                    tensors.update(
                        zip(op.results, Caller(op)([tensors[x] for x in op.inputs], symbols), strict=True)
                    )
                case Invoke(label, buffers):
                    program = callee(op, label)
                    assert isinstance(program, Program)
                    sizes, arguments = ints(program.sizes), [tensors[x] for x in buffers]
                    ProgramInterpreter(program, self._load_segment)(sizes, arguments)
                case If(body, flag):
                    if tensors[flag]:
                        self._run(body, symbols, tensors)
                    elif isinstance(op.next, Else):
                        self._run(op.next.body, symbols, tensors)
                case While(body, flag):
                    while tensors[flag]:
                        self._run(body, symbols, tensors)
                case Repeat(body, count):
                    for _ in range(evaluate(count, symbols)):
                        self._run(body, symbols, tensors)
                case _:
                    is_known = isinstance(op, Launch | Arena | Keep | Release | Else | Yield | Return)
                    op.require(is_known, "does not belong in a host program")
