"""The reference semantics of the GPU dialect. Each role is a coroutine that works on whole tiles."""

import copy
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from stepwell.backends.emulator.ordering import Clock, Event, Matrix, MBarrier
from stepwell.dialects.core import points
from stepwell.dialects.core.arrays import Array
from stepwell.dialects.core.index import Index
from stepwell.dialects.core.ir import Block, Op, Value
from stepwell.dialects.core.masks import holds
from stepwell.dialects.gpu import ops as gpu
from stepwell.dialects.gpu.swizzle import matrix_bytes
from stepwell.dialects.scalar.functions import FUNCTIONS
from stepwell.dialects.tile.interpreter import Interpreter
from stepwell.dialects.tile.layout import WARP
from stepwell.dialects.tile.ops import Shared, width

THREADS, COPIES, PRODUCTS, STORES = "threads", "copies", "products", "stores"
ARRIVALS = "arrivals in other blocks"


class Emulator(Interpreter):
    """One group of warps: the whole block, or a role."""

    def run_block(self) -> None:
        """Runs a block, or all the blocks of a cluster side by side."""
        # Blocks and roles are shallow copies of this object, so all of them share these.
        self.forked: list[Emulator] = []
        self.blocks: list[Emulator] = []
        self.progress = Counter[str]()
        self.roles: list[Iterator[Op]] = []
        self.remote_arrivals: list[tuple[int, Event]] = []
        self.sent: dict[Op, dict[int, Array]] = {}
        self.meeting = MBarrier(gpu.cluster_size(self.kernel), None)
        for rank in range(gpu.cluster_size(self.kernel)):
            self.rank = rank
            self.blocks.append(self.fork(self.kernel.body, Clock()))
        while self.roles:
            before = self.progress.total()
            waiting = [(role, next(role, None)) for role in list(self.roles)]
            self.roles[:] = [role for role, op in waiting if op] + self.roles[len(waiting) :]
            if self.roles and self.progress.total() == before:
                raise points.KernelMisbehaved(
                    "deadlock: every role waits for an mbarrier that nothing will signal"
                )
        for rank, arrival in self.remote_arrivals:
            own = (group for group in self.forked if group.rank == rank)
            if all(group.known.get(arrival.agent, 0) < arrival.number for group in own):
                raise points.KernelMisbehaved("a block ends while another may still arrive at its barriers")
        for group in self.forked:
            if group.finished.get((group, STORES), 0) < group.started[STORES]:
                raise points.KernelMisbehaved(
                    "the block ends while a gpu.tma_store may still read shared memory"
                )

    def fork(self, body: Block, known: Clock) -> "Emulator":
        group = copy.copy(self)
        group.symbols, group.values = dict(self.symbols), dict(self.values)
        group.start(known)
        self.forked.append(group)
        self.roles.append(group.region(body))
        return group

    def start(self, known: Clock) -> None:
        self.known = known
        """What every thread of the group knows."""
        self.finished = Clock()
        """What each thread knows of its own work. A barrier or an arrival shares it."""
        self.started = Counter[str]()
        self.unfenced: list[Event] = []

    def event(self, unit: str, op: Op) -> Event:
        self.started[unit] += 1
        event = Event((self, unit), self.started[unit], op.name)
        if unit == THREADS:
            self.finish(unit)
            event.fence = math.inf
            self.unfenced.append(event)
        return event

    def finish(self, unit: str, in_flight: int = 0) -> None:
        self.finished.learn(Clock({(self, unit): self.started[unit] - in_flight}))

    def step(self, op: Op) -> Iterator[Op]:
        self.progress["ops"] += 1
        if isinstance(op, gpu.Role):
            self.fork(op.body, Clock(self.known))
        elif isinstance(op, gpu.Barrier) and op.cluster:
            self.known.learn(self.finished)
            phase = self.meeting.phase
            self.meeting.signal(self.known, arrivals=1)
            while self.meeting.phase == phase:
                yield op
            self.known.learn(self.meeting.published)
        elif isinstance(op, gpu.ReduceScatter):
            yield from self.reduce_scatter(op)
        elif isinstance(op, gpu.FirstWarp):
            known_to_all, self.known = self.known, Clock(self.known)
            yield from self.region(op.body)
            self.known = known_to_all
        elif isinstance(op, gpu.Wait):
            barrier = self.barrier(op, op.barriers, op.index)
            while barrier.phase % 2 == self.index(op.parity):
                yield op
            self.known.learn(barrier.published)
        else:
            yield from super().step(op)

    def reduce_scatter(self, op: gpu.ReduceScatter) -> Iterator[Op]:
        for block in self.blocks:
            self.barrier(op, op.barrier, 0, block)
        terms, blocks, own = self.sent.setdefault(op, {}), len(self.blocks), self.rank
        if own in terms:
            raise points.KernelMisbehaved(f"race in shared memory: a block runs {op.name} twice")
        terms[own] = self.values[op.x]
        while len(terms) < blocks:
            yield op
        sums = sum(terms[(own + n) % blocks] for n in range(blocks))
        along, part = (self.space.dims[axis] for axis in (op.along, op.part))
        self.values[op.result] = np.split(sums, blocks, along)[own].swapaxes(along, part)

    def barrier(self, op: Op, barriers: Value, index: Index, block: "Emulator | None" = None) -> MBarrier:
        if barriers not in (block or self).values:
            raise points.KernelMisbehaved(f"{op.name} reaches a block that may not have started")
        barrier: MBarrier = (block or self).values[barriers][self.index(index)]
        assert barrier.set_up_by is not None
        self.known.require_after(barrier.set_up_by, op.name)
        return barrier

    def arrive(self, op: gpu.Arrive, block: "Emulator") -> None:
        barrier = self.barrier(op, op.barriers, op.index, block)
        if block.rank != self.rank:
            self.remote_arrivals.append((block.rank, self.event(ARRIVALS, op)))
            barrier.signal(Clock({(self, ARRIVALS): self.started[ARRIVALS]}))
        barrier.signal(self.known)
        barrier.signal(self.finished, arrivals=op.arrivals)

    def land(self, op: gpu.TmaLoad, block: "Emulator") -> None:
        barrier, type = self.barrier(op, op.barriers, op.index, block), gpu.shared_type(op.matrix)
        slot = op.matrix.defined_by(gpu.Slot)
        matrix = block.values[slot.ring][self.index(slot.index)] if slot else block.values[op.matrix][0]
        landing = Event(barrier, barrier.phase + 1, op.name)
        matrix.write(landing, self.known, self.fetched(op.map, op.start, type), asynchronous=True)
        barrier.signal(Clock({barrier: landing.number}), bytes_due=-matrix_bytes(type))

    def contents(self, matrix: Value, event: Event, asynchronous: bool) -> Array:
        """A shared matrix, rows by columns. Until a pass gives it memory it is just a value."""
        held, type = self.values[matrix], gpu.shared_type(matrix)
        if isinstance(held, list):
            slot: Matrix = held[0]
            return slot.read(event, self.known, asynchronous)
        return self.as_matrix(held, type.rows, type.columns)

    def box(self, tensor_map: Value, start: tuple[Index, ...], type: Shared) -> tuple[Array, Any, Any]:
        """The memory that TMA touches, the offset of each element of the matrix, and which are in range."""
        described = tensor_map.defined_by(gpu.TensorMap)
        assert described is not None
        rows = np.unravel_index(np.arange(width(type.rows))[:, None], described.box[1:], order="F")
        steps = [np.arange(width(type.columns)), *rows, 0, 0, 0]
        offset, inside = self.index(described.offset), True
        aligned = [offset, self.index(start[0]), *map(self.index, described.strides[1:])]
        if any(elements * type.dtype.bytes % 16 for elements in aligned):
            raise points.KernelMisbehaved("TMA needs offsets and strides that are multiples of 16 bytes")
        for first, step, size, stride in zip(start, steps, described.sizes, described.strides, strict=False):
            position = self.index(first) + step
            offset, inside = (
                offset + position * self.index(stride),
                inside & (position >= 0) & (position < self.index(size)),
            )
        return self.values[described.buffer], offset, inside

    def fetched(self, tensor_map: Value, start: tuple[Index, ...], type: Shared) -> Array:
        matrix = points.load(*self.box(tensor_map, start, type))
        rounds = isinstance(tensor_map.op, gpu.TensorMap) and tensor_map.op.rounds_to_tf32
        return np.asarray(FUNCTIONS["round_tf32"].reference(matrix)) if rounds else matrix

    def compute(self, op: Op, *operands: Any) -> Any:
        match op:
            case gpu.Allocate(_, slots):
                return [Matrix() for _ in range(slots)]
            case gpu.Slot(_, index):
                return [operands[0][self.index(index)]]
            case gpu.MBarriers(count, arrivals):
                set_up = self.event(THREADS, op)
                return [MBarrier(arrivals, set_up) for _ in range(count)]
            case gpu.Counter():
                return [0]
            case gpu.Count(_, symbol, step):
                self.symbols[symbol] = operands[0][0]
                operands[0][0] = (operands[0][0] + step) % self.index(symbol.size)
            case gpu.Barrier():
                self.known.learn(self.finished)
            case gpu.Fence():
                fence = self.event(THREADS, op)
                for access in self.unfenced:
                    access.fence = fence.number
                self.unfenced = []
            case gpu.Cluster(rank):
                self.symbols[rank] = self.rank
            case gpu.Arrive(_, _, mask):
                if holds(mask, self.symbols):
                    for block in self.blocks if op.cluster else [self]:
                        self.arrive(op, block)
            case gpu.Expect(barriers, index, expected):
                self.barrier(op, barriers, index).signal(self.known, arrivals=1, bytes_due=expected)
            case gpu.Read(matrix, row, column, type):
                contents = self.contents(matrix, self.event(THREADS, op), asynchronous=False)
                return self.space.spread(contents[self.index(row), self.index(column)], type.axes)
            case gpu.Write(matrix, row, column):
                type_written = gpu.shared_type(matrix)
                contents = np.zeros(
                    (width(type_written.rows), width(type_written.columns)), operands[1].dtype
                )
                contents[self.index(row), self.index(column)] = operands[1]
                operands[0][0].write(self.event(THREADS, op), self.known, contents)
            case gpu.TensorMap() | gpu.Accumulator():
                return operands[0]
            case gpu.StartNext() | gpu.AwaitPrevious() | gpu.TmaPrefetch() | gpu.TakeTurn() | gpu.PassTurn():
                pass
            case _:
                return self.asynchronous(op, *operands)
        return None

    def asynchronous(self, op: Op, *operands: Any) -> Any:
        match op:
            case gpu.Fetch(tensor_map, start, type):
                return self.as_tile(self.fetched(tensor_map, start, type), type.rows, type.columns)
            case gpu.TmaLoad(mask=mask):
                if holds(mask, self.symbols):
                    for block in self.blocks if op.multicast else [self]:
                        self.land(op, block)
            case gpu.CopyAsync(_, offset, _, row, column):
                self.check_run(op)
                loaded = points.load(operands[0], self.index(offset), holds(op.mask, self.symbols))
                contents = self.as_matrix(self.space.spread(loaded, op.axes), row, column)
                operands[1][0].write(self.event(COPIES, op), self.known, contents)
            case gpu.ArriveAfterCopies(barriers, index):
                landed = Clock({(self, COPIES): self.started[COPIES]})
                self.barrier(op, barriers, index).signal(landed, arrivals=WARP * gpu.warps_running(op))
            case gpu.TmaStore(matrix, tensor_map, start, adds):
                contents = self.contents(matrix, self.event(STORES, op), asynchronous=True)
                points.store(
                    *self.box(tensor_map, start, gpu.shared_type(matrix)), contents, np.add if adds else None
                )
            case gpu.TmaDrain():
                self.finish(STORES)
            case gpu.TensorProduct(a, b):
                is_wgmma = isinstance(op, gpu.Wgmma)
                product = self.event(PRODUCTS if is_wgmma else THREADS, op)
                factors = (
                    self.as_tile(
                        self.contents(x, product, asynchronous=is_wgmma), x.type.rows, x.type.columns
                    )
                    if isinstance(x.type, Shared)
                    else self.values[x]
                    for x in (a, b)
                )
                return self.dot(next(factors), next(factors), operands[2])
            case gpu.WgmmaWait(in_flight):
                self.finish(PRODUCTS, in_flight)
            case gpu.WgmmaResult(_, in_flight):
                self.finish(PRODUCTS, in_flight)
                return operands[0]
            case _:
                return super().compute(op, *operands)
        return None
