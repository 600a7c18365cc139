"""What the schedulers and passes need to know of each machine."""

from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

from stepwell.dialects.gpu.machine import GPUS, Gpu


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


def machine_for(target: str) -> Cpu | Gpu:
    """The machine that a schedule's `target` names."""
    return host_cpu() if target == "cpu" else GPUS[target]
