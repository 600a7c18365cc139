"""What the assembler says that a kernel needs. This works without a GPU."""

import importlib.util
import re
from typing import NamedTuple

from stepwell.dialects.targets.gpu import Gpu


class Resources(NamedTuple):
    registers: int
    """For each thread."""
    spills: int
    """The bytes that each thread stores to local memory for want of registers."""


def can_assemble() -> bool:
    return importlib.util.find_spec("numba_cuda") is not None


def resources_of(ptx: str, gpu: Gpu) -> Resources:
    """On the target's own first devices, for which the PTX may name an older architecture."""
    from cuda.core import Linker, LinkerOptions, ObjectCode

    architecture = gpu.architecture if gpu.architecture.startswith(gpu.name) else gpu.name
    # A result from the driver's cache would come with no log.
    options = LinkerOptions(arch=architecture, ptxas_options=["-v"], no_cache=True)
    linker = Linker(ObjectCode.from_ptx(ptx.encode()), options=options)
    linker.link("cubin")
    log = linker.get_info_log()
    linker.close()
    registers, spills = (re.findall(rf"(\d+) {what}", log) for what in ("registers", "bytes spill stores"))
    return Resources(max(map(int, registers)), sum(map(int, spills)))
