"""The machine code of an exported model, and where it can run."""

import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from stepwell.backends.binary import Binary
from stepwell.backends.cache import compiler_version
from stepwell.backends.compile.driver import Executable, build_module, capability_of, load_module
from stepwell.dialects.core.module import Module
from stepwell.dialects.core.parser import parse_unverified
from stepwell.dialects.core.printer import print_ops
from stepwell.dialects.host.ops import Call, Launch, Program
from stepwell.dialects.targets.cpu import host_cpu
from stepwell.dialects.targets.gpu import GPUS
from stepwell.lowering.settings import Settings


@dataclass(frozen=True)
class Requirements:
    """What the code needs of the machine that runs it."""

    compiler: str
    """A digest of Stepwell's source, as kernels and the code that launches them change together."""
    architecture: str
    cpu_features: list[str]
    target: str
    capability: list[int]
    shared_bytes: int

    def unmet_on(self, device: torch.device) -> str | None:
        """Why the code cannot run there."""
        if self.compiler != compiler_version():
            return "was compiled by another version of Stepwell"
        if self.architecture != platform.machine():
            return f"was compiled for {self.architecture}, and this machine is {platform.machine()}"
        if lacking := sorted(set(self.cpu_features) - set(_cpu_features())):
            return f"was compiled for a CPU with {', '.join(lacking)}, which this one lacks"
        if (self.target == "cpu") != (device.type == "cpu"):
            return f"was compiled for {self.target}, and is to run on {device}"
        if device.type == "cuda":
            gpu: Any = torch.cuda.get_device_properties(device)
            major, minor = self.capability
            if (
                gpu.major != major
                or gpu.minor < minor
                or gpu.shared_memory_per_block_optin < self.shared_bytes
            ):
                return (
                    f"was compiled for compute capability {major}.{minor}, and cannot run on the {gpu.name}"
                )
        return None


def _cpu_features() -> list[str]:
    return [feature[1:] for feature in host_cpu().features.split(",") if feature.startswith("+")]


@dataclass(frozen=True)
class Code:
    programs: list[str]
    """The text of each host program."""
    binaries: Mapping[str, Binary]
    """By `NUMBER/LABEL`. Two programs may schedule one kernel in two ways."""
    requirements: Requirements


def build(modules: Sequence[Module], settings: Settings) -> Code:
    """Lowers the modules in place. A GPU's code is for the device in the settings, or else for the target."""
    device, gpu = torch.device(settings.device), GPUS.get(settings.target)
    capability = gpu.capability if gpu and device.type == "cpu" else capability_of(device)
    binaries: dict[str, Binary] = {}
    for number, module in enumerate(modules):
        own = build_module(module, settings, capability)
        binaries |= {f"{number}/{label}": binary for label, binary in own.items()}
    requirements = Requirements(
        compiler_version(),
        platform.machine(),
        [] if all(binary.cubin for binary in binaries.values()) else _cpu_features(),
        settings.target,
        list(capability),
        max((binary.shared_bytes for binary in binaries.values()), default=0),
    )
    return Code(
        [print_ops(module.find(Program), with_sources=True) for module in modules], binaries, requirements
    )


def load_code(code: Code, number: int, traced_on: str, device: torch.device) -> tuple[Program, Executable]:
    """One of the programs, and what runs it."""
    module = parse_unverified(code.programs[number])
    for call in module.find(Call):
        call.arguments = call.arguments.replace(f"device({traced_on!r})", f"device({str(device)!r})")
    binaries = {launch.kernel: code.binaries[f"{number}/{launch.kernel}"] for launch in module.find(Launch)}
    (program,) = module.find(Program)
    return program, load_module(module, binaries, device)
