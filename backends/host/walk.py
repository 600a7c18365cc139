"""The walk over a host program that emits its LLVM IR.

It knows the order of the steps and the control flow between them. What a buffer is, and how a segment is
run, depends on who calls the program: Python has tensors, and C has addresses.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from stepwell.backends.llvm.code import Code, Register
from stepwell.backends.llvm.indices import Indices
from stepwell.backends.runtime.segment import Segment
from stepwell.dialects.core.function import Return
from stepwell.dialects.core.ir import Op, Value, Yield
from stepwell.dialects.host.control import Control, Else, If, Repeat, While
from stepwell.dialects.host.memory_planning import segments
from stepwell.dialects.host.ops import Alias, Alloc, Arena, Call, Keep, Launch, Program, Release


class HostEmitter(ABC):
    def __init__(self, program: Program, code: Code, indices: Indices) -> None:
        self.program, self.code, self.indices = program, code, indices
        self.segments: dict[Op, Segment] = {each[-1]: Segment(each) for each in segments(program)}
        """By their last launches."""

    def emit(self) -> None:
        ops = list(self.program.body)
        if keep := next((op for op in ops if isinstance(op, Keep)), None):
            with self.once_for_the_weights(keep):
                self.steps(ops[: ops.index(keep)])
            ops = ops[ops.index(keep) + 1 :]
        self.steps(ops)

    def steps(self, ops: Iterable[Op]) -> None:
        for op in ops:
            if op in self.segments:
                self.run_segment(self.segments[op])
            elif isinstance(op, Call):
                self.call(op)
            elif isinstance(op, Return):
                self.finish(op)
            elif isinstance(op, If | While | Repeat):
                self.control(op)
            else:
                is_known = isinstance(op, Launch | Arena | Alloc | Alias | Release | Else | Yield)
                op.require(is_known, "does not belong in a host program that is to be compiled")
            self.after(op)

    def control(self, op: If | While | Repeat) -> None:
        code = self.code
        self.before_regions([op, op.next] if isinstance(op.next, Else) else [op])
        if isinstance(op, If):
            with code.if_else(self.read_flag(op.flag)) as (then, otherwise):
                with then:
                    self.region(op)
                with otherwise:
                    if isinstance(op.next, Else):
                        self.region(op.next)
        elif isinstance(op, While):
            test = code.append_basic_block()
            code.branch(test)
            code.position_at_end(test)
            with code.when(self.read_flag(op.flag)):
                self.region(op)
                code.branch(test)
        else:
            code.repeat(self.indices.value(op.count), [], lambda *_: self.region(op))

    def region(self, op: Control) -> list[Register]:
        with self.code.scope():
            self.steps(op.body)
        return []

    @contextmanager
    def once_for_the_weights(self, keep: Keep) -> Iterator[None]:
        """Around the steps that fold frozen weights. Unless their results are kept, each call runs them."""
        yield

    def before_regions(self, ops: list[Control]) -> None:  # noqa: B027
        """Ahead of a loop, or of the branches of a condition."""

    def after(self, op: Op) -> None:  # noqa: B027
        """Where buffers that are no longer needed can be freed."""

    @abstractmethod
    def run_segment(self, segment: Segment) -> None: ...

    @abstractmethod
    def call(self, op: Call) -> None: ...

    @abstractmethod
    def read_flag(self, flag: Value) -> Register:
        """An `i1`. For a flag on a GPU, the host has to wait."""

    @abstractmethod
    def finish(self, op: Return) -> None: ...
