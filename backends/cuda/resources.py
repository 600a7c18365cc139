"""What the assembler says that a kernel needs. This works without a GPU."""

import importlib.util
import re
from typing import NamedTuple

from stepwell.backends.cuda.toolchain import as_whole_program
from stepwell.dialects.targets.gpu import Gpu


class Resources(NamedTuple):
    registers: int
    """For each thread of the role that has the most."""
    spills: int
    """The bytes that each thread stores to local memory for want of registers."""


def can_assemble() -> bool:
    return importlib.util.find_spec("numba_cuda") is not None


def assembler_log(ptx: str, gpu: Gpu) -> str:
    """On the target's own first devices, for which the PTX may name an older architecture."""
    if whole := as_whole_program(ptx):
        return whole[1]
    from cuda.core import Linker, LinkerOptions, ObjectCode

    architecture = gpu.architecture if gpu.architecture.startswith(gpu.name) else gpu.name
    # A result from the driver's cache would come with no log.
    options = LinkerOptions(arch=architecture, ptxas_options=["-v"], no_cache=True)
    linker = Linker(ObjectCode.from_ptx(ptx.encode()), options=options)
    linker.link("cubin")
    log: str = linker.get_info_log()
    linker.close()
    return log


def resources_of(ptx: str, gpu: Gpu) -> Resources:
    log = assembler_log(ptx, gpu)
    registers, spills = (re.findall(rf"(\d+) {what}", log) for what in ("registers", "bytes spill stores"))
    registers += re.findall(r"setmaxnreg\S* (\d+)", ptx)
    return Resources(max(map(int, registers)), sum(map(int, spills)))
