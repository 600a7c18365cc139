"""The rows of a report."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from stepwell.backends.cuda.resources import Resources
from stepwell.dialects.core.remarks import Estimate
from stepwell.report.snapshots import Snapshot, hunks


@dataclass(frozen=True)
class Candidate:
    """A schedule that a kernel might have."""

    schedule: Mapping[str, object] = field(hash=False)
    tile: Mapping[str, int] = field(hash=False)
    """A product's axes are labelled M, N and K, and the others have their names in the IR."""
    blocks: int
    """The output tiles of one launch on a GPU, and its tasks on a CPU."""
    estimate: Estimate | None
    """None if the scheduler orders its candidates by rules, and has no cost model."""
    chosen: bool


@dataclass(frozen=True)
class Split:
    """What a pass made of splitting a kernel's reduction into parts."""

    step: str
    reason: str
    estimates: Mapping[str, Estimate] = field(hash=False)


@dataclass(frozen=True)
class Kernel:
    name: str
    launches: int
    """How many launches of it the program has. Identical kernels are compiled once."""
    schedule: Mapping[str, object] = field(hash=False)
    """As the option `schedules` takes it."""
    bytes: int
    """What one launch must read and write at least."""
    flops: int
    operators: tuple[str, ...]
    sources: tuple[str, ...]
    cached: bool
    seconds: float | None
    """For one launch, if it was measured."""
    roofline_seconds: float | None
    """What its bytes or its FLOPs would take at the device's peak, whichever is longer."""
    declined: tuple[str, ...]
    """What its schedule asks for and a pass did not do, each with the reason."""
    candidates: tuple[Candidate, ...]
    splits: tuple[Split, ...]
    estimated_seconds: float | None
    """The cost model's estimate, at the measured device's speed."""
    bound: str | None
    """What sets the roofline: "memory", "compute", or "launch" if either would take less than one."""
    _resources: Callable[[], Resources | None] = field(repr=False, compare=False)

    @property
    def tile(self) -> Mapping[str, int]:
        return next((candidate.tile for candidate in self.candidates if candidate.chosen), {})

    @property
    def lost_seconds(self) -> float | None:
        """By how much all its launches together exceed their rooflines."""
        if self.seconds is None or self.roofline_seconds is None:
            return None
        return self.launches * max(self.seconds - self.roofline_seconds, 0)

    @property
    def registers(self) -> int | None:
        """For each thread, as the assembler reports. None on the CPU, or without Numba CUDA."""
        resources = self._resources()
        return resources.registers if resources else None

    @property
    def spills(self) -> int | None:
        """The bytes that each thread stores to local memory for want of registers."""
        resources = self._resources()
        return resources.spills if resources else None


@dataclass(frozen=True)
class Step:
    """One run of a pass on one graph. "import" and "lower" are the steps into a level."""

    graph: str
    level: str
    name: str
    seconds: float
    _before: Snapshot = field(repr=False)
    _after: Snapshot = field(repr=False)

    @property
    def changed(self) -> bool:
        return self._before.keys != self._after.keys

    def diff(self) -> str:
        """What the step changed, as a unified diff. Lines that only had their values renumbered are equal."""
        return "".join(f"{line}\n" for line in hunks(self._before, self._after))


@dataclass(frozen=True)
class Fusion:
    """Two nests that a pass joined into one kernel, or left apart."""

    graph: str
    step: str
    first: str
    second: str
    source: str
    """The line where the second starts."""
    refusal: str | None
    """Why they stay apart, if they do."""
    kernels: tuple[str, str] = ("", "")
    """The kernels that the two ended in."""
    final: bool = True
    """False for a refusal that a later fusion overturned, or that its pass later judged again."""


@dataclass(frozen=True)
class Separation:
    """Why two kernels are not one. They run one after the other, share a buffer, or were compared."""

    graph: str
    first: str
    second: str
    feeds: bool
    """Whether the second reads what the first writes."""
    reasons: tuple[tuple[str, str], ...]
    """Each pass's name with its last word on them. The name is empty if no pass compared them."""
    times: int


@dataclass(frozen=True)
class Buffer:
    graph: str
    type: str
    bytes: int
    arena: int | None
    """Which of the graph's arenas holds it. With None, it lies in a tensor that torch owns."""
    offset: int
    lifetime: tuple[int, int]
    """The first and the last launch or call of ATen that use it, counted through the graph."""
    name: str
    """In the host program's text."""
    holder: str
    """The name of the arena or of the bundle of saved tensors that it is a part of, if any."""
    writer: str
    """The kernel or the ATen operator that first writes it."""
    source: str


@dataclass(frozen=True)
class Event:
    """Something that Dynamo did before any graph reached us."""

    source: str
    reason: str

    def __str__(self) -> str:
        return f"{self.source}: {self.reason}"
