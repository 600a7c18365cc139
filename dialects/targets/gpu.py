"""The GPUs that kernels are lowered for. This is the only list of them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Flag, auto

from stepwell.dialects.core.index import ceil_div
from stepwell.dialects.core.types import BYTES, DType

Capability = tuple[int, int]
"""A device's compute capability: its major and minor version."""

WARPGROUP = 4
"""The warps in a warpgroup. A multiprocessor has as many schedulers, each with its own registers."""
CLUSTER = 2
"""The blocks in a cluster that leaves no multiprocessor without one."""
CACHE_LINE_BYTES = 128


class Feature(Flag):
    NONE = 0
    BFLOAT16 = auto()
    """An instruction that rounds to bfloat16."""
    BFLOAT16_ARITHMETIC = auto()
    """Sums and products of pairs of bfloat16s."""
    NAN_MIN_MAX = auto()
    """`min.NaN` and `max.NaN`, which propagate NaN."""
    ASYNC_COPY = auto()
    """`cp.async`."""
    MBARRIERS = auto()
    TRY_WAIT = auto()
    """`mbarrier.try_wait`, which suspends a thread where `test_wait` spins."""
    ELECT = auto()
    """`elect.sync`."""
    TMA = auto()
    """Copies of whole tiles through the async proxy, and the fence that orders other accesses with them."""
    DEPENDENT_LAUNCH = auto()
    """Programmatic dependent launch."""
    CLUSTERS = auto()
    SET_REGISTERS = auto()
    """`setmaxnreg`, by which warpgroups hand registers to each other."""
    VECTOR_ATOMICS = auto()
    """`red.add.v4.f32`. It flushes subnormal numbers, as the scalar atomic and so eager do."""


@dataclass(frozen=True)
class MatrixInstruction:
    """An M by N by K product on the tensor cores, which accumulates in float32, or int8 in i32."""

    name: str
    dtypes: tuple[DType, ...]
    """Of both operands. It reads float32 as TF32."""
    warps: int
    """How many issue it together."""
    m: int
    n: int
    """A tile's N is a multiple of this."""
    k_bytes: int
    is_asynchronous: bool
    """Whether it reads shared memory by itself, through the async proxy, while the warps go on."""

    def k(self, dtype: DType) -> int:
        return self.k_bytes // dtype.bytes


_DTYPES = DType.F16, DType.BF16, DType.F32
# The instruction's own N is 8, but one `ldmatrix` loads the operands of two.
MMA_SYNC = MatrixInstruction("mma.sync", _DTYPES, warps=1, m=16, n=16, k_bytes=32, is_asynchronous=False)
WGMMA = MatrixInstruction(
    "wgmma", _DTYPES + BYTES, warps=WARPGROUP, m=64, n=8, k_bytes=32, is_asynchronous=True
)


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: Capability
    """Of the first devices that it is meant for."""
    architecture: str
    """PTX's `.target`: the oldest with every instruction in use. The cubin is for the device itself."""
    ptx_version: tuple[int, int]
    multiprocessors: int
    shared_bytes: int
    """The most shared memory that one block may have. A device gives its own value for these two."""
    features: Feature = Feature.NONE
    matrix_instructions: tuple[MatrixInstruction, ...] = ()
    """The fastest first."""
    cache_bytes: int = 4 << 20
    """Of the L2 cache."""
    memory_bytes: int = 180
    """What memory delivers in a clock cycle: nine tenths of the peak, on the best-known card."""

    def has(self, feature: Feature) -> bool:
        return feature in self.features

    def clustered_blocks(self, size: int) -> int:
        """How many blocks surely run at once in clusters of this size, one on each multiprocessor.

        A cluster stays within a group of at most 18, and which groups have lost some differs by card.
        """
        return self.multiprocessors - max(size - CLUSTER, 0) * ceil_div(self.multiprocessors, 24)

    def matrix_instruction(self, dtypes: Iterable[DType], tf32: bool) -> MatrixInstruction | None:
        """The instruction for a kernel whose products have operands of these dtypes, if the tensor cores
        can take them. `tf32` says whether float32 may be rounded."""
        dtype, *others = set(dtypes)
        if others or (dtype is DType.F32 and not tf32):
            return None
        return next((each for each in self.matrix_instructions if dtype in each.dtypes), None)

    def can_run(self, other: "Gpu") -> bool:
        """Whether it has everything that the other's kernels use."""
        return self.has(other.features) and set(other.matrix_instructions) <= set(self.matrix_instructions)

    def on_device(self, capability: Capability, multiprocessors: int, shared_bytes: int) -> "Gpu":
        """An older device that stands in for the target gets no more shared memory than the target has."""
        if capability < self.capability:
            shared_bytes = min(shared_bytes, self.shared_bytes)
        return replace(self, multiprocessors=multiprocessors, shared_bytes=shared_bytes)


_AMPERE = Feature.BFLOAT16 | Feature.NAN_MIN_MAX | Feature.ASYNC_COPY | Feature.MBARRIERS
_HOPPER = (
    _AMPERE
    | Feature.BFLOAT16_ARITHMETIC
    | Feature.TRY_WAIT
    | Feature.ELECT
    | Feature.TMA
    | Feature.DEPENDENT_LAUNCH
    | Feature.CLUSTERS
    | Feature.VECTOR_ATOMICS
)
_SM_90A = _HOPPER | Feature.SET_REGISTERS

GPUS = {
    gpu.name: gpu
    for gpu in (
        # Its `mma.sync` has other shapes than those that we emit.
        Gpu("sm_75", (7, 5), "sm_75", (8, 3), 40, 64 * 1024),
        Gpu("sm_80", (8, 0), "sm_80", (8, 3), 108, 99 * 1024, _AMPERE, (MMA_SYNC,), 40 << 20, 1300),
        Gpu("sm_90", (9, 0), "sm_90a", (8, 3), 132, 227 * 1024, _SM_90A, (WGMMA, MMA_SYNC), 50 << 20, 1700),
        Gpu("sm_100", (10, 0), "sm_90", (8, 6), 148, 227 * 1024, _HOPPER, (MMA_SYNC,), 126 << 20, 3700),
        Gpu("sm_120", (12, 0), "sm_90", (8, 6), 170, 99 * 1024, _HOPPER, (MMA_SYNC,), 96 << 20, 670),
    )
}
"""Oldest first."""
DEFAULT_GPU = "sm_90"
"""What is lowered for when there is no device to ask."""


def gpus_for(capability: Capability) -> list[Gpu]:
    """The targets whose kernels a device runs, its own first. None if it is older than all of them."""
    own = next((gpu for gpu in reversed(GPUS.values()) if gpu.capability <= capability), None)
    if own is None:
        return []
    return [own, *(gpu for gpu in GPUS.values() if gpu is not own and own.can_run(gpu))]


def registers_per_thread(warps: int) -> int:
    """What each thread starts with, if so many warps share a multiprocessor."""
    return min(512 // ceil_div(warps, WARPGROUP) // 8 * 8, 255)
