"""The ops of the loop dialect.

A kernel is a DAG of stages over shared axes. A stage runs its scalar body at every point of its axes,
and its result is a value for each point of its parallel axes. Later stages `read` that value at the
point where they are, so an intermediate never needs an address.
"""

from collections.abc import Iterator
from dataclasses import field
from functools import lru_cache

from stepwell.dialects.core.function import SIGNATURE, Function
from stepwell.dialects.core.index import Index, Symbol, linear_offset
from stepwell.dialects.core.ir import Block, Declared, Effect, Op, Value, op, yielded
from stepwell.dialects.core.masks import Mask
from stepwell.dialects.core.types import DType, Tile
from stepwell.dialects.host.control import Control
from stepwell.dialects.host.ops import Alias, Alloc, Program, is_fresh, is_in_memory
from stepwell.dialects.loop.schedule import Schedule
from stepwell.dialects.scalar.functions import Combiner
from stepwell.dialects.scalar.networks import fits_network
from stepwell.dialects.scalar.ops import Check


@op("loop.kernel", *SIGNATURE, effect=Effect.WRITE)
class Kernel(Function):
    settled: tuple[int, ...] = ()
    """The read-only buffers, by position: no kernel writes them in any segment where this one runs."""
    schedule: Schedule | None = None
    backwards: bool = False
    """Whether the blocks take the grid from its end."""

    def verify(self) -> None:
        _verify_stages(self, self.body)


@op("loop.nest", effect=Effect.WRITE)
class Nest(Op):
    """A kernel that still stands in the host program and uses its buffers, where fusion can reach it."""

    body: Block

    def verify(self) -> None:
        _verify_stages(self, self.body)


@op(
    "loop.stage",
    "parallel($parallel)",
    "reduce($reduce)",
    "scan($scan)",
    "with $combiner",
    "if $mask",
    "from $start",
    "until $stop",
    "rescaled by $maximum",
    effect=Effect.WRITE,
)
class Stage(Op):
    """Yields a value, or has effects. What it yields is combined over `reduce`, or along `scan`.

    A reduction starts from `initial` if that is given, and leaves out the points where `mask` fails.
    It may also have a *span*, which depends on data: it takes only the points at which
    `start <= position // granule < stop`. Both ends are results of earlier stages, and are not negative.

    `maximum` changes no result. It promises that the body is proportional to `2**(-rate * maximum)`, so a
    sum may start before the maximum is final and be rescaled when it grows.

    A scan with `min` that `sorts` gives at each position the least value that no earlier position has given.
    """

    body: Block
    parallel: tuple[Declared, ...] = ()
    reduce: tuple[Declared, ...] = ()
    scan: Declared | None = None
    combiner: Combiner | None = None
    mask: Mask = ()
    initial: float | None = None
    maximum: Value | None = None
    rate: float = 1.0
    tf32: bool = False
    """Whether the factors of a float32 contraction may be rounded to TF32."""
    precise: bool = False
    """Whether a contraction of narrow factors needs float32's accuracy, and so short partial sums."""
    sorts: bool = False
    bitonic: bool = False
    """A promise that the values to sort rise and then fall."""
    start: Value | None = None
    stop: Value | None = None
    position: Index = 0
    granule: int = 1
    of_bytes: bool = False
    """Whether the factors of a contraction, which are widened from 8 bits, may be multiplied as they were."""
    unordered: bool = False
    """Whether the terms may be added in an order that changes from run to run."""

    def infer(self) -> list[Tile]:
        self.require(
            all(axis.limit is not None for axis in self.declared), "each axis needs a limit: `i < n`"
        )
        combines = bool(self.reduce or self.scan)
        self.require(
            combines == bool(self.combiner) and not (self.reduce and self.scan),
            "combines by reduce or by scan",
        )
        self.require(self.reduce or not self.mask, "only a reduction takes a mask")
        self.require((self.reduce and self.stop) or not self.ends, "a span needs a reduction, and a `stop`")
        self.require(len(values := yielded(self.body)) <= 1, "yields at most one value")
        self.require(
            not self.combiner or (values and not values[0].dtype.is_narrow), "must yield a widened value"
        )
        if self.sorts:
            fits = (
                self.scan and self.combiner is Combiner.MIN and fits_network(values[0].dtype, self.scan.size)
            )
            self.require(fits, "sorts a power of two of i32 or i64, as a scan with min")
        return [Tile(value.dtype, self.kept) for value in values]

    def verify(self) -> None:
        self.require(not (self.combiner and self.effects), "cannot both combine and store")
        for end in self.ends:
            fits = end.defined_by(Stage) and end.dtype is DType.I64 and set(end.axes) <= set(self.parallel)
            self.require(fits, "an end of its span must be a stage's i64 over its parallel axes")
        for inner in self.body:
            self.require(not inner.has_region, f"cannot hold a {inner.name}")
            self.require(all(not result.axes for result in inner.results), "its body computes scalars")

    def run_over(self, parallel: tuple[Symbol, ...]) -> None:
        """Change the parallel axes, and with them the result's type."""
        self.parallel = parallel
        for result, type in zip(self.results, self.result_types(), strict=True):
            result.type = type

    @property
    def kept(self) -> tuple[Symbol, ...]:
        """The axes of the result."""
        return (*self.parallel, self.scan) if self.scan else self.parallel

    @property
    def ends(self) -> list[Value]:
        """Of its span."""
        return [end for end in (self.start, self.stop) if end]

    @property
    def span_stages(self) -> list["Stage"]:
        return [stage for end in self.ends if (stage := end.defined_by(Stage))]

    @property
    def points_taken(self) -> object:
        """Reductions for which this is equal can share a loop."""
        return self.reduce, self.mask, self.start, self.stop, self.position, self.granule

    @property
    def value(self) -> Value:
        return yielded(self.body)[0]

    @property
    def effects(self) -> list["Store | Check"]:
        return [inner for inner in self.body if isinstance(inner, Store | Check)]


@op("loop.read")
class Read(Op):
    """An earlier stage's result, at the current point."""

    source: Value

    def infer(self) -> Tile:
        self.require(self.source.defined_by(Stage), "reads the result of a stage")
        return Tile(self.source.dtype)

    def verify(self) -> None:
        missing = set(self.source.axes) - set(next(self.ancestors()).declared)
        self.require(
            not missing, f"this stage lacks the axes {sorted(map(str, missing))} of the one it reads"
        )

    @property
    def stage(self) -> Stage:
        assert isinstance(self.source.op, Stage)
        return self.source.op


_offset = lru_cache(maxsize=1 << 14)(linear_offset)


@op("")
class Access(Op):
    """Touches one element of a buffer, unless the mask fails."""

    buffer: Value
    index: tuple[Index, ...]
    mask: Mask = field(default=(), kw_only=True)

    def verify(self) -> None:
        self.require(is_in_memory(self.buffer.type), "needs a buffer, which has strides")
        self.require(
            len(self.index) == self.buffer.rank, f"{self.buffer.type} needs {self.buffer.rank} indices"
        )

    @property
    def offset(self) -> Index:
        return _offset(self.index, self.buffer.tensor.strides)


@op("loop.load", "$buffer[$index]", "if $mask")
class Load(Access):
    """Gives zero where the mask fails. It sees the buffer as it was before the kernel."""

    def infer(self) -> Tile:
        return Tile(self.buffer.dtype)


@op("loop.store", "$buffer[$index], $x", "with $combiner", "over $over", "if $mask", effect=Effect.WRITE)
class Store(Access):
    """With a `combiner`, it combines `x` into the element.

    With `over` too, the points that share an element differ only along that axis, and their combination
    replaces the element. A schedule must give that axis tiles that are just so many points.
    """

    x: Value
    combiner: Combiner | None = None
    over: Symbol | None = None

    def infer(self) -> tuple[()]:
        self.require(self.combiner or not self.over, "needs a combiner to store over an axis")
        self.require(self.x.dtype is self.buffer.dtype, f"cannot store {self.x.dtype} in {self.buffer.type}")
        return ()


def stages_of(body: Block) -> list[Stage]:
    return [stage for stage in body if isinstance(stage, Stage)]


def is_private(buffer: Value) -> bool:
    """Whether only nests see the buffer, so that how and when it is stored is ours to choose."""
    return is_fresh(buffer) and all(isinstance(user, Access) for user in buffer.users)


def nests_by_segment(program: Program | Control) -> Iterator[tuple[list[Nest], Op]]:
    """Each sequence of nests that runs without a return to Python, and the op that ends it."""
    nests: list[Nest] = []
    for each in program.body:
        if isinstance(each, Nest):
            nests.append(each)
        elif not isinstance(each, Alloc | Alias):
            yield nests, each
            nests = []


def updates_in_place_safely(stages: list[Stage], accesses: list[Access]) -> bool:
    """Whether each element that these accesses load is stored only at the same point of the same axes."""
    pointwise = len({frozenset(s.declared) for s in stages}) == 1 and not any(s.combiner for s in stages)
    return pointwise and len({(access.buffer, access.offset) for access in accesses}) == 1


def _verify_stages(owner: Op, body: Block) -> None:
    stages = stages_of(body)
    owner.require(len(stages) == len(list(body)), "holds only stages")
    axes = {axis for stage in stages for axis in stage.declared}
    owner.require(len(axes) == len({axis.name for axis in axes}), "an axis must have one limit in all stages")
    accesses = body.find(Access)
    loaded = {access.buffer for access in accesses if isinstance(access, Load)}
    for buffer in loaded & {access.buffer for access in accesses if isinstance(access, Store)}:
        safe = updates_in_place_safely(stages, [access for access in accesses if access.buffer is buffer])
        owner.require(
            safe, "loads from a buffer that it stores to elsewhere; read the stage's result instead"
        )
