"""The GPUs that kernels are lowered for."""

from dataclasses import dataclass

from stepwell.dialects.core.index import ceil_div

WARPGROUP = 4
"""The warps that issue one `wgmma` together."""
WGMMA_ROWS = 64
WGMMA_DEPTH_BYTES = 32
"""Also those of `mma.sync`."""
MMA_SIDE = 16
"""The rows, and the columns, whose operands one `ldmatrix` loads."""


@dataclass(frozen=True)
class Gpu:
    name: str
    architecture: str
    multiprocessors: int
    shared_bytes: int
    """The most shared memory that one block may have."""
    is_hopper: bool
    """Whether it has TMA, `wgmma` and early launch."""
    is_turing: bool = False
    """Whether it lacks `cp.async`, mbarriers, bfloat16 and the shapes of `mma.sync` that we use."""


GPUS = {
    "sm_75": Gpu("sm_75", "sm_75", 40, 64 * 1024, is_hopper=False, is_turing=True),
    "sm_80": Gpu("sm_80", "sm_80", 108, 99 * 1024, is_hopper=False),
    "sm_90": Gpu("sm_90", "sm_90a", 132, 227 * 1024, is_hopper=True),
}
"""The two numbers are for compiling without a device, which otherwise gives its own."""


def registers_per_thread(warps: int) -> int:
    """For a block alone on its multiprocessor. Roles get the same: the linker ignores `setmaxnreg`."""
    return min(512 // ceil_div(warps, WARPGROUP) // 8 * 8, 255)
