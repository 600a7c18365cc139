"""How a kernel's axes map onto a machine."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Schedule:
    """A schedule changes speed and the order of sums. It is right for every size. Axes go by name."""

    target: str
    grid: tuple[str, ...] = ()
    """The axes that are spread over blocks, slowest first. The others run inside a block."""
    tile: dict[str, int] = field(default_factory=dict)
    """How much of an axis is worked on at once. The default is 1."""
    block: dict[str, int] = field(default_factory=dict)
    """Whole tiles: what one block covers of a grid axis, or one partial sum of a reduce axis."""
    deferred: tuple[str, ...] = ()
    """Reduce axes that keep an accumulator for each position in the tile, and join them after the loop."""
    lanes: dict[str, int] = field(default_factory=dict)
    """The axes that lie along vectors, and how long those are. On a GPU each lane is a thread."""
    rows: str | None = None
    """GPU: if set, contractions take their operands from shared memory, and this is the row axis of each."""
    tf32: bool = False
    """GPU: whether the contractions that allow it round their factors to TF32, for the tensor cores."""
    warps: int = 1
    stages: int = 1
    """GPU: the depth of the software pipeline, which is how many tiles of an operand may be in flight."""
    occupancy: int = 1
    """GPU: how many blocks should fit on a multiprocessor, which limits their registers and shared memory."""
    resident_blocks: int | None = None
    """GPU: if set, the kernel is persistent: at most this many blocks start, and each takes several tiles."""

    finishing_warps: int = 0
    """GPU: extra warps that run one output tile's epilogue while the others multiply the next tile."""

    shared_bytes: int | None = None
    """GPU: the shared memory that a block may have, if that is not what is usual for the target."""

    strip: int | None = None
    """GPU: blocks cover the last two grid axes in strips this many tiles, or clusters, wide."""

    self_fed: bool = False
    """GPU: whether the consumer warps issue their own copies, which saves a producer warp's registers."""

    registers: int | None = None
    """GPU: the registers of each consumer thread, if the other roles are to hand theirs over."""

    cluster: str | None = None
    """GPU: the axis along which blocks form clusters. Along a grid axis they fetch their common operands
    once, and along a product's K each sums a part."""
    cluster_size: int = 2

    lag: bool = False
    """GPU: whether a chain's last products start a step late, to run beside the next step's arithmetic."""

    take_turns: bool = False
    """GPU: whether the consumer warpgroups start their products in turn."""

    prologue_in_registers: bool = False
    """GPU: whether the consumer warps compute the factor that has the `rows`, and multiply it from there."""
    prefetch: int = 0
    """GPU: how many steps ahead a memory-bound loop asks the L2 cache for its tiles."""
    starts_late: bool = False
    """GPU: whether it starts only once the previous kernel has ended, so that its blocks spread evenly."""
    rolled: dict[str, int] = field(default_factory=dict)
    """CPU: the axes to strip-mine, as their tiles outgrow the registers, and each one's strip length."""
    instruction: str | None = None
    """CPU: the matrix instruction that the kernel's product takes, such as AMX's `tdpbf16ps`."""

    def extent(self, axis: str) -> int:
        return self.tile.get(axis, 1)
