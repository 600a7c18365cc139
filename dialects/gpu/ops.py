"""The ops of the GPU dialect. They stand in a `tile.kernel`, among tile and scalar ops.

Every thread of a role runs every op, apart from those that say that one thread issues them.
"""

from dataclasses import dataclass, field

from stepwell.dialects.core.index import Index, Symbol, round_up
from stepwell.dialects.core.ir import Block, Declared, Effect, Op, OpT, Value, op
from stepwell.dialects.core.masks import Mask
from stepwell.dialects.core.parser import TYPE_SYNTAX, Parser
from stepwell.dialects.core.types import DType, Tile, Type
from stepwell.dialects.targets.gpu import GPUS, MMA_SYNC, WARPGROUP, WGMMA, Gpu, MatrixInstruction
from stepwell.dialects.tile.layout import WARP
from stepwell.dialects.tile.ops import Access, Axis, Kernel, Shared, axes_of, volume, width


@dataclass(frozen=True, slots=True)
class Handle(Type):
    """A tensor map, some mbarriers or a counter."""

    kind: str

    def __repr__(self) -> str:
        return self.kind


TENSOR_MAP, MBARRIERS, COUNTER = HANDLES = [
    Handle(DType.I64, kind) for kind in ("tensor_map", "mbarriers", "counter")
]


@dataclass(frozen=True, slots=True)
class Pending(Type):
    """An accumulator that the tensor cores may still be writing. It is no tile, so nothing can read it."""

    tile: Tile

    def __repr__(self) -> str:
        return f"pending {self.tile}"


def _parse_pending(parser: Parser) -> Pending:
    tile = parser.type()
    return Pending(tile.dtype, tile) if isinstance(tile, Tile) else parser.unexpected("a tile")


TYPE_SYNTAX["pending"] = _parse_pending
TYPE_SYNTAX.update({handle.kind: lambda _, handle=handle: handle for handle in HANDLES})


def target_of(kernel: Kernel) -> Gpu:
    return GPUS[kernel.schedule.target]


def shared_type(value: Value) -> Shared:
    if value.op is not None:
        value.op.require(isinstance(value.type, Shared), "does not give a matrix in shared memory")
    assert isinstance(value.type, Shared)
    return value.type


@op("gpu.role", effect=Effect.WRITE)
class Role(Op):
    """Only these warps run the body. They count their threads from zero, and roles run side by side.

    With `registers`, each thread of their warpgroups first gives up or takes registers until it has so many.
    """

    body: Block
    first_warp: int
    warps: int
    registers: int | None = None

    @property
    def occupied_warps(self) -> int:
        return round_up(self.warps, WARPGROUP) if self.registers else self.warps


@op("gpu.cluster", "$rank", effect=Effect.WRITE)
class Cluster(Op):
    """Each point of the grid is run by a cluster of blocks, which `rank` numbers."""

    rank: Declared


def rank_of(kernel: Kernel) -> Symbol | None:
    return next((op.rank for op in kernel.body if isinstance(op, Cluster)), None)


def cluster_size(kernel: Kernel) -> int:
    return width(rank) if (rank := rank_of(kernel)) else 1


@op("gpu.reduce_scatter", "$x along $along as $part signal $barrier", effect=Effect.WRITE)
class ReduceScatter(Op):
    """Sums `x` over the cluster's blocks, and gives each its own `part` of the positions `along` an axis.

    They send each other their terms, which arrive at byte `exchange` of shared memory and signal the
    `barrier`. A block may run this only once.
    """

    x: Value
    along: Symbol
    part: Symbol
    barrier: Value
    exchange: int | None = None

    def infer(self) -> Tile:
        self.require(self.along in self.x.axes and self.x.dtype.bytes == 4, "needs 32 bits along that axis")
        return Tile(self.x.dtype, tuple(self.part if axis is self.along else axis for axis in self.x.axes))

    def verify(self) -> None:
        kernel = next(op for op in self.ancestors() if isinstance(op, Kernel))
        blocks = cluster_size(kernel)
        self.require(
            width(self.along) == blocks * width(self.part), f"needs a part for each of {blocks} blocks"
        )

    @property
    def received_bytes(self) -> int:
        return self.x.dtype.bytes * (volume(self.x.axes) - volume(self.result.axes))


@op("gpu.first_warp", effect=Effect.WRITE)
class FirstWarp(Op):
    """The first warp runs the body, and the others go on. They learn nothing from its waits."""

    body: Block


def warps_running(op: Op) -> int:
    for owner in op.ancestors():
        if isinstance(owner, FirstWarp):
            return 1
        if isinstance(owner, Role):
            return owner.warps
        if isinstance(owner, Kernel):
            return owner.schedule.warps
    raise AssertionError("the op is in no kernel")


def block_warps(kernel: Kernel) -> int:
    ends = (role.first_warp + role.occupied_warps for role in kernel.body.find(Role))
    return max(ends, default=kernel.schedule.warps)


@op("gpu.start_next", effect=Effect.WRITE)
class StartNext(Op):
    """Lets the next kernel start, once every block of this one has come here."""


@op("gpu.await_previous", effect=Effect.WRITE)
class AwaitPrevious(Op):
    """Waits for the kernel launched before this one to end."""


@op("gpu.barrier", effect=Effect.WRITE)
class Barrier(Op):
    """Waits for all threads of the role, or outside roles of the block, or of the whole `cluster`."""

    cluster: bool = False


@op("gpu.take_turn", effect=Effect.WRITE)
class TakeTurn(Op):
    """Each warpgroup waits until the one before it has passed the turn. It orders no access to memory."""


@op("gpu.pass_turn", effect=Effect.WRITE)
class PassTurn(Op):
    """Each warpgroup lets the next one go on. The op that `opens` the round only lets the first one."""

    opens: bool = False


@op("gpu.fence", effect=Effect.WRITE)
class Fence(Op):
    """Orders this thread's accesses to shared memory before those of TMA and the tensor cores."""


@op("gpu.counter", effect=Effect.READ)
class Counter(Op):
    """A number that starts at zero. It tells which slot of a ring is next, across any nest of loops."""

    def infer(self) -> Type:
        return COUNTER


@op("gpu.count", "$counter as $symbol", effect=Effect.WRITE)
class Count(Op):
    """Names the counter's value, and then adds `step` to it, modulo the symbol's limit."""

    counter: Value
    symbol: Declared
    step: int = 1


@op("gpu.shared", effect=Effect.READ)
class Allocate(Op):
    """A ring of matrices in shared memory, from byte `offset` on. Used as a matrix it is its first slot."""

    type: Shared
    slots: int = 1
    offset: int | None = None


@op("gpu.slot", "$ring[$index]")
class Slot(Op):
    """One matrix of a ring. A product may know its rows and columns by other `axes` of the same widths."""

    ring: Value
    index: Index
    axes: tuple[Symbol, ...] = ()

    def infer(self) -> Type:
        self.require(self.ring.defined_by(Allocate), "picks from a gpu.shared")
        own = list(map(width, axes_of(self.ring)))
        self.require(not self.axes or list(map(width, self.axes)) == own, "its axes differ from the ring's")
        return Shared(self.ring.dtype, *self.axes) if self.axes else self.ring.type


@op("")
class SharedAccess(Op):
    """Each thread moves `run` neighbours `along` an axis at once."""

    matrix: Value
    row: Index
    column: Index
    along: Symbol | None = field(default=None, kw_only=True)
    run: int = field(default=1, kw_only=True)


@op("gpu.read", "$matrix[$row, $column]", effect=Effect.READ)
class Read(SharedAccess):
    type: Tile


@op("gpu.write", "$matrix[$row, $column], $x", effect=Effect.WRITE)
class Write(SharedAccess):
    x: Value


@op("gpu.mbarriers", effect=Effect.READ)
class MBarriers(Op):
    """Barriers that one thread sets up. A phase ends after so many `arrivals` and all expected bytes."""

    count: int
    arrivals: int
    offset: int | None = None

    def infer(self) -> Type:
        return MBARRIERS


@op("gpu.wait", "$barriers[$index] parity $parity", effect=Effect.WRITE)
class Wait(Op):
    """Waits while the barrier is in a phase of this parity. Phases count from 0."""

    barriers: Value
    index: Index
    parity: Index


@op("gpu.arrive", "$barriers[$index]", "if $mask", effect=Effect.WRITE)
class Arrive(Op):
    """Each warp arrives once, or `each_thread` does. With `cluster`, it does so in every block of that.

    One lane may speak for its warp, but compute-sanitizer's racecheck credits that lane alone. So each thread
    arrives where threads both write and read the memory that the barrier guards.
    """

    barriers: Value
    index: Index
    mask: Mask = ()
    each_thread: bool = False
    cluster: bool = False

    @property
    def arrivals(self) -> int:
        return warps_running(self) * (WARP if self.each_thread else 1)


@op("gpu.expect", "$barriers[$index] bytes $bytes", effect=Effect.WRITE)
class Expect(Op):
    """One thread arrives, and announces bytes that TMA will bring."""

    barriers: Value
    index: Index
    bytes: int


@op("gpu.copy_async", "$buffer[$offset] -> $matrix[$row, $column]", "if $mask", effect=Effect.WRITE)
class CopyAsync(Access):
    """Each thread starts copying its runs. Where the mask fails, zeros arrive."""

    matrix: Value
    row: Symbol
    column: Symbol

    @property
    def axes(self) -> tuple[Symbol, ...]:
        return Tile(self.buffer.dtype, (self.row, self.column)).axes


@op("gpu.arrive_after_copies", "$barriers[$index]", effect=Effect.WRITE)
class ArriveAfterCopies(Op):
    """Each thread arrives once the copies that it has started have landed."""

    barriers: Value
    index: Index


@op("gpu.tensor_map", "$buffer", "at $offset")
class TensorMap(Op):
    """Describes part of a buffer to TMA, innermost dimension first. The host fills it in at each launch.

    TMA moves `box` elements of the first dimensions at once: the columns, and then the rows as one digit
    or several. It reads zeros and writes nothing outside.
    """

    buffer: Value
    sizes: tuple[Index, ...]
    strides: tuple[Index, ...]
    box: tuple[int, ...]
    offset: Index = 0
    rounds_to_tf32: bool = False

    def infer(self) -> Type:
        self.require(2 <= len(self.sizes) == len(self.strides) <= 5, "has from two to five dimensions")
        self.require(
            self.strides[0] == 1 and 2 <= len(self.box) <= len(self.sizes), "needs a unit stride, and a box"
        )
        return TENSOR_MAP


def mapped_buffer(tensor_map: Value) -> Value:
    assert isinstance(tensor_map.op, TensorMap)
    return tensor_map.op.buffer


@op("gpu.fetch", "$map[$start]")
class Fetch(Op):
    """The matrix that starts at these coordinates. A later pass says when it is copied, and to where.

    `multicast` says that all blocks of the cluster fetch the same matrices here. With `slots`, its ring has
    no more than those.
    """

    map: Value
    start: tuple[Index, ...]
    type: Shared
    multicast: bool = False
    slots: int | None = None


@op("gpu.tma_load", "$map[$start] -> $matrix signal $barriers[$index]", "if $mask", effect=Effect.WRITE)
class TmaLoad(Op):
    """One thread starts a copy, whose bytes count towards the barrier.

    A `multicast` fills that slot, and signals that barrier, in every block of the cluster.
    """

    map: Value
    start: tuple[Index, ...]
    matrix: Value
    barriers: Value
    index: Index
    mask: Mask = ()
    multicast: bool = False


@op("gpu.tma_prefetch", "$map[$start] columns $columns", "if $mask", effect=Effect.WRITE)
class TmaPrefetch(Op):
    """One thread asks for a matrix to be brought into the L2 cache."""

    map: Value
    start: tuple[Index, ...]
    columns: int
    mask: Mask = ()


@op("gpu.tma_store", "$matrix -> $map[$start]", effect=Effect.WRITE)
class TmaStore(Op):
    """One thread starts a copy, or one that `adds` float32 elements to what is there, each atomically."""

    matrix: Value
    map: Value
    start: tuple[Index, ...]
    adds: bool = False

    def verify(self) -> None:
        self.require(not self.adds or self.matrix.dtype is DType.F32, "adds only f32")


@op("gpu.tma_drain", effect=Effect.WRITE)
class TmaDrain(Op):
    """The thread that started TMA stores waits until they have read shared memory."""


@op("gpu.accumulator")
class Accumulator(Op):
    x: Value

    def infer(self) -> Type:
        self.require(
            self.x.dtype in (DType.F32, DType.I32) and len(self.x.axes) == 2, "needs an f32 or i32 matrix"
        )
        return Pending(self.x.dtype, Tile(self.x.dtype, self.x.axes))


@op("", effect=Effect.WRITE)
class TensorProduct(Op):
    """`accumulator + a*b` on the tensor cores. Only `a` may be in registers.

    Of float32 operands it sees only the bits of TF32.
    """

    a: Value
    b: Value
    accumulator: Value

    def require_fit(self, instruction: MatrixInstruction) -> None:
        dtype = self.a.dtype
        self.require(
            dtype is self.b.dtype and dtype in instruction.dtypes, f"takes one of {instruction.dtypes}"
        )
        self.require(
            dtype.is_float == self.accumulator.dtype.is_float, "sums floats in f32, and bytes in i32"
        )
        self.require(isinstance(self.b.type, Shared), "needs b in shared memory")
        self.require(len(set(axes_of(self.a)) & set(axes_of(self.b))) == 1, "a and b must share one axis")
        m, n, k = map(width, self.axes)
        fits = m % instruction.m == n % instruction.n == k % instruction.k(dtype) == 0
        self.require(fits and n <= 256, f"cannot multiply {m} by {k} by {n}")
        k_major = all(isinstance(x.type, Shared) and x.type.columns is self.axes[2] for x in (self.a, self.b))
        self.require(
            dtype.is_half or k_major, f"takes {dtype} only from shared memory, with K as its columns"
        )

    @property
    def axes(self) -> tuple[Symbol, Symbol, Symbol]:
        """M, N and K."""
        a, b = set(axes_of(self.a)), set(axes_of(self.b))
        return (a - b).pop(), (b - a).pop(), (a & b).pop()


@op("gpu.mma", effect=Effect.WRITE)
class Mma(TensorProduct):
    """Each warp loads its part of the operands into registers, and multiplies them there."""

    def infer(self) -> Type:
        self.require(
            self.accumulator.dtype is DType.F32 and len(self.accumulator.axes) == 2, "needs a float32 matrix"
        )
        self.require_fit(MMA_SYNC)
        return self.accumulator.type


@op("gpu.wgmma", effect=Effect.WRITE)
class Wgmma(TensorProduct):
    """Only starts the product, which then reads shared memory by itself."""

    def infer(self) -> Type:
        self.require(isinstance(self.accumulator.type, Pending), "needs a gpu.accumulator")
        self.require_fit(WGMMA)
        return self.accumulator.type


@op("gpu.wgmma_wait", "$in_flight", effect=Effect.WRITE)
class WgmmaWait(Op):
    """Waits until at most this many of the warp's products are still reading their operands."""

    in_flight: int


@op("gpu.wgmma_result", effect=Effect.WRITE)
class WgmmaResult(Op):
    """Waits for all but the last `in_flight` of the warp's products, and gives the accumulator as a tile."""

    accumulator: Value
    in_flight: int = 0

    @property
    def later_products(self) -> int:
        """How many have started since the accumulator's own, if that is in the same block."""
        count, op = 0, self.previous
        while op and op is not self.accumulator.op:
            count, op = count + isinstance(op, Wgmma), op.previous
        return count if isinstance(op, Wgmma) else 0

    def verify(self) -> None:
        self.require(self.in_flight <= self.later_products, "leaves its own product in flight")

    def infer(self) -> Type:
        pending = self.accumulator.type
        self.require(isinstance(pending, Pending), "needs a pending accumulator")
        return pending.tile if isinstance(pending, Pending) else pending


def accumulator_axes(kernel: Kernel) -> set[frozenset[Symbol]]:
    """Those of the tiles that have an accumulator's layout."""
    products = (product.axes[:2] for product in kernel.body.find(TensorProduct))
    return set(map(frozenset, (*products, *(op.result.axes for op in kernel.body.find(ReduceScatter)))))


def first_op_of_work(kernel: Kernel) -> Op | None:
    """The op ahead of which declarations go."""
    declarations = Axis | Cluster | TensorMap | Allocate | MBarriers
    return next((op for op in kernel.body if not isinstance(op, declarations)), None)


def declare(kernel: Kernel, declaration: OpT) -> OpT:
    return kernel.body.insert(declaration, first_op_of_work(kernel))
