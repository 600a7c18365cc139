"""What a host program does: which launch waits for which, and where its buffers lie."""

from collections.abc import Iterator, Mapping

import networkx as nx

from stepwell.dialects.core.ir import Op, Value
from stepwell.dialects.core.printer import names_in
from stepwell.dialects.core.types import Tensor
from stepwell.dialects.host.control import Control
from stepwell.dialects.host.ops import Alloc, Arena, Call, Launch, Program, storage_of
from stepwell.dialects.loop.ops import Kernel, Store
from stepwell.report.records import Buffer
from stepwell.report.work import location


def _name(action: Launch | Call) -> str:
    return action.kernel if isinstance(action, Launch) else action.target


class Plan:
    def __init__(self, program: Program, kernels: Mapping[str, Kernel]) -> None:
        self.program, self.names = program, names_in(program)
        self.actions = [op for op in program.body.walk() if isinstance(op, Launch | Call)]
        self.feeds: dict[tuple[Op, Op], list[Value]] = {}
        """The buffers that the second of two actions reads and the first wrote."""
        self._stored = {
            label: [any(isinstance(user, Store) for user in buffer.users) for buffer in kernel.body.arguments]
            for label, kernel in kernels.items()
        }
        self._first_writer: dict[Value, Launch | Call] = {}
        writer: dict[Value, Op] = {}
        for op in self.actions:
            for buffer in op.operands:
                if source := writer.get(storage_of(buffer)):
                    self.feeds.setdefault((source, op), []).append(buffer)
            for buffer in map(storage_of, self.written(op)):
                writer[buffer] = op
                self._first_writer.setdefault(buffer, op)

    def written(self, op: Launch | Call) -> list[Value]:
        if isinstance(op, Call):
            return list(op.results)
        return [
            x for x, is_stored in zip(op.buffers, self._stored.get(op.kernel, ()), strict=False) if is_stored
        ]

    def dataflow(self) -> "nx.DiGraph[tuple[str, int]]":
        """A node for each launch and each call of ATen, and an edge wherever one reads what another wrote."""
        graph: nx.DiGraph[tuple[str, int]] = nx.DiGraph()
        nodes: dict[Op, tuple[str, int]] = {op: (self.program.label, n) for n, op in enumerate(self.actions)}
        for op in self.actions:
            kind = "kernel" if isinstance(op, Launch) else "aten"
            around = [each.name.removeprefix("host.") for each in op.ancestors() if isinstance(each, Control)]
            inside = " > ".join(reversed(around))
            graph.add_node(nodes[op], name=_name(op), kind=kind, source=location(op.origin), inside=inside)
        for (first, second), buffers in self.feeds.items():
            named = [f"{self.names[buffer]}: {buffer.type}" for buffer in dict.fromkeys(buffers)]
            graph.add_edge(nodes[first], nodes[second], type=str(buffers[-1].type), buffers=named)
        return graph

    def buffers(self) -> Iterator[Buffer]:
        """What the program allocates, and the tensors that ATen makes for it."""
        program, lifetimes = self.program, self._lifetimes()
        arenas: dict[Op | None, int] = {arena: n for n, arena in enumerate(program.body.find(Arena))}
        for op in program.body.walk():
            holder, offset = (op.arena, op.offset) if isinstance(op, Alloc) else (None, 0)
            for x in op.results if isinstance(op, Alloc | Call) else ():
                if x in lifetimes and isinstance(x.type, Tensor):
                    writer = self._first_writer.get(x)
                    yield Buffer(
                        graph=program.label,
                        type=str(x.type),
                        bytes=max(program.hint(x.type.span), 0) * x.dtype.bytes,
                        arena=arenas.get(holder.op) if holder else None,
                        offset=program.hint(offset),
                        lifetime=lifetimes[x],
                        name=self.names[x],
                        holder=self.names[holder] if holder else "",
                        writer=_name(writer) if writer else "",
                        source=location(op.origin) or location(writer.origin if writer else None),
                    )

    def _lifetimes(self) -> dict[Value, tuple[int, int]]:
        """A bundle lives for as long as any of its parts, and what is returned lives to the end."""

        def with_holder(buffer: Value) -> list[Value]:
            alloc = (storage := storage_of(buffer)).defined_by(Alloc)
            return [storage, alloc.arena] if alloc and alloc.arena else [storage]

        uses: dict[Value, list[int]] = {}
        for position, op in enumerate(self.actions):
            for buffer in (each for x in (*op.operands, *op.results) for each in with_holder(x)):
                uses.setdefault(buffer, []).append(position)
        last = self.program.body.last
        returned = set(map(storage_of, last.operands if last else ()))
        end = len(self.actions) - 1
        return {
            x: (at[0], end if returned.intersection(with_holder(x)) else at[-1]) for x, at in uses.items()
        }
