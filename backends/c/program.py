"""A host program that C calls. Its buffers are addresses, and its own lie in the caller's workspace."""

from collections.abc import Mapping

from stepwell.backends.c.machines import Machine
from stepwell.backends.host.walk import HostEmitter
from stepwell.backends.llvm.code import I8, I32, I64, Code, Register
from stepwell.backends.llvm.indices import Indices
from stepwell.backends.runtime.segment import Segment
from stepwell.dialects.core.function import Return
from stepwell.dialects.core.index import Index
from stepwell.dialects.core.ir import Value
from stepwell.dialects.host.ops import Alias, Alloc, Call, Program


class Emitter(HostEmitter):
    def __init__(
        self,
        program: Program,
        indices: Indices,
        machine: Machine,
        addresses: Mapping[Value, Register],
        workspace: tuple[Register, Mapping[Value, Index]],
    ) -> None:
        """The function's first parameter is the loaded code, and its last the threads or the stream."""
        code: Code = indices.code
        super().__init__(program, code, indices)
        self.machine, self.addresses, (self.workspace, self.offsets) = machine, addresses, workspace
        self.opened, *_, self.context = code.function.args
        self.frame = code.stack(I64, max((each.frame_words for each in self.segments.values()), default=0))

    def address(self, buffer: Value) -> Register:
        if buffer in self.addresses:
            return self.addresses[buffer]
        if view := buffer.defined_by(Alias):
            start, offset = self.address(view.buffer), view.offset * buffer.dtype.bytes
        elif (part := buffer.defined_by(Alloc)) and part.arena:
            start, offset = self.address(part.arena), part.offset
        else:
            start, offset = self.workspace, self.offsets[buffer]
        return self.code.add(start, self.indices.value(offset))

    def run_segment(self, segment: Segment) -> None:
        buffers = [*segment.buffers, *filter(None, [segment.arena])]
        for n, word in enumerate([*map(self.indices.value, segment.sizes), *map(self.address, buffers)]):
            self.code.store(word, self.code.element_at(self.frame, n, I64))
        self.machine.run(segment, self.code, self.frame, self.opened, self.context)

    def call(self, op: Call) -> None:
        op.require(False, "cannot run without torch")

    def read_flag(self, flag: Value) -> Register:
        byte = self.machine.read_flag(self.code, self.address(flag), self.context)
        return self.code.icmp_unsigned("!=", byte, I8(0))

    def finish(self, op: Return) -> None:
        self.code.ret(I32(0))
