"""What the scheduler and LLVM need to know of this CPU."""

import ctypes
import os
import sys
from dataclasses import dataclass, field
from functools import cache

import llvmlite.binding as llvm

from stepwell.dialects.core.index import Index, highest
from stepwell.dialects.core.types import DType

_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18


@dataclass(frozen=True)
class MatrixInstruction:
    """Each 32-bit lane of its sums gains the products of as many neighbours along K as fill 32 bits."""

    name: str
    feature: str
    """LLVM's name for what a CPU needs."""
    factors: DType
    """It takes factors whose values this dtype holds exactly."""
    operands: DType
    """How they are packed for it."""
    lanes: int
    m: int
    """The rows of sums that the registers hold. Each row is two vectors long."""
    speed: float
    """Its multiply-adds in the time of one float32 multiply-add in each lane."""
    has_tiles: bool = False
    """Whether it works on AMX's tile registers, and not on vectors."""

    @property
    def sums(self) -> DType:
        return DType.F32 if self.operands.is_float else DType.I32

    @property
    def group(self) -> int:
        return 4 // self.operands.bytes

    @property
    def n(self) -> int:
        return 2 * self.lanes

    @property
    def k(self) -> int:
        """The operands in a vector. Panels are padded to a multiple of it."""
        return self.lanes * self.group

    def height(self, width: int) -> int:
        """The rows of sums that the registers hold. A panel of one vector leaves room for more."""
        return 2 * self.m if width == self.lanes and not self.has_tiles else self.m

    def pitch(self, length: int) -> int:
        """With an odd number of cache lines in a row, the rows do not evict each other."""
        return (length // self.k | 1) * self.k


MATRIX_INSTRUCTIONS = {
    each.name: each
    for each in (
        MatrixInstruction("tdpbssd", "amx-int8", DType.I8, DType.I8, 16, 32, 32, has_tiles=True),
        MatrixInstruction("tdpbf16ps", "amx-bf16", DType.BF16, DType.BF16, 16, 32, 16, has_tiles=True),
        MatrixInstruction("vpdpbusd", "avx512vnni", DType.I8, DType.I8, 16, 8, 4),
        MatrixInstruction("vpdpwssd", "avx512vnni", DType.I8, DType.I16, 16, 8, 2),
        MatrixInstruction("vdpbf16ps", "avx512bf16", DType.BF16, DType.BF16, 16, 8, 2),
        MatrixInstruction("vpmaddwd", "avx2", DType.I8, DType.I16, 8, 4, 2),
    )
}
"""The fastest first."""


@dataclass(frozen=True)
class Cpu:
    name: str
    features: str
    vector_bytes: int
    vector_registers: int
    cores: int = field(default=1, repr=False)
    """Schedules depend on it, and a kernel's code only on its schedule."""

    def has(self, feature: str) -> bool:
        """By LLVM's name for it."""
        return f"+{feature}" in self.features.split(",")

    @property
    def narrowest_masked(self) -> int:
        """The bytes of the narrowest elements that a masked load or store takes."""
        return 1 if self.has("avx512bw") else 4 if self.has("avx") else 16

    @property
    def matrix_instructions(self) -> list[MatrixInstruction]:
        found = (each for each in MATRIX_INSTRUCTIONS.values() if self.has(each.feature))
        return [each for each in found if 4 * each.lanes == self.vector_bytes]

    def multiplies(self, dtype: DType, *sides: Index) -> bool:
        """Whether a matrix instruction takes such factors, so that rounding one to the dtype pays.

        Each side must be able to fill a vector. A symbolic one's hint has no say.
        """
        shortest = min(map(highest, sides))
        return any(each.factors is dtype and each.lanes <= shortest for each in self.matrix_instructions)


def _may_use_tiles() -> bool:
    """Linux kills a process that uses AMX without asking. Permission covers its threads and forks."""
    request = map(ctypes.c_long, (_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*request)


@cache
def host_cpu() -> Cpu:
    features = llvm.get_host_cpu_features()
    if features.get("amx-tile") and not _may_use_tiles():
        features.update({name: False for name in features if name.startswith("amx")})
    wide, has_neon = features.get("avx512f"), features.get("neon")
    vector_bytes = 64 if wide else 32 if features.get("avx2") else 16
    registers = 32 if wide or has_neon else 16
    return Cpu(llvm.get_host_cpu_name(), features.flatten(), vector_bytes, registers, os.cpu_count() or 1)
