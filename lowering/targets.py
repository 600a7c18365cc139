"""What the scheduler and LLVM need to know of this CPU."""

from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Cpu:
    name: str
    features: str
    vector_bytes: int
    vector_registers: int


@cache
def host_cpu() -> Cpu:
    features = llvm.get_host_cpu_features()
    wide, has_neon = features.get("avx512f"), features.get("neon")
    vector_bytes = 64 if wide else 32 if features.get("avx2") else 16
    return Cpu(llvm.get_host_cpu_name(), features.flatten(), vector_bytes, 32 if wide or has_neon else 16)
