"""What the scheduler and LLVM need to know of this CPU."""

import os
from dataclasses import dataclass, field
from functools import cache

import llvmlite.binding as llvm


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


@cache
def host_cpu() -> Cpu:
    features = llvm.get_host_cpu_features()
    wide, has_neon = features.get("avx512f"), features.get("neon")
    vector_bytes = 64 if wide else 32 if features.get("avx2") else 16
    registers = 32 if wide or has_neon else 16
    return Cpu(llvm.get_host_cpu_name(), features.flatten(), vector_bytes, registers, os.cpu_count() or 1)
