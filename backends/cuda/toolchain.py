"""From LLVM IR to a cubin. Numba CUDA's undocumented calls are all in this file.

Its linker assembles relocatable code, in which `setmaxnreg` is ignored. Kernels that use it go to `ptxas`.
"""

import importlib.util
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from stepwell.backends.llvm import machine
from stepwell.dialects.core.errors import StepwellError
from stepwell.dialects.targets.gpu import GPUS, Capability, Gpu

FIRST_PTXAS = (12, 3)
"""The first that reads our version of PTX."""


def require_numba_cuda() -> None:
    if importlib.util.find_spec("numba_cuda") is None:
        raise StepwellError(
            "compiling for an NVIDIA GPU needs Numba CUDA, which is not installed. Install Stepwell with"
            ' the extra that matches torch.version.cuda: pip install "stepwell[cu13]", or "stepwell[cu12]"'
        )


@cache
def _libdevice() -> Any:
    require_numba_cuda()
    from numba.cuda.cudadrv.libs import open_libdevice

    return llvm.parse_bitcode(open_libdevice())


def load() -> None:
    """Importing Numba takes about a second, and so does the linker's first run."""
    _libdevice()
    gpu = next(iter(GPUS.values()))
    header = ".version {}.{}\n.target {}\n".format(*gpu.ptx_version, gpu.architecture)
    assemble(header + ".address_size 64\n.entry empty() { ret; }", gpu.capability)


def to_ptx(text: str, gpu: Gpu) -> str:
    with machine.LOCK:
        target = machine.target_machine(
            "nvptx64-nvidia-cuda", gpu.architecture, "+ptx{}{}".format(*gpu.ptx_version)
        )
        module = machine.parse(text, target)
        if any(function.name.startswith("__nv_") for function in module.functions):
            library = _libdevice().clone()
            library.triple, library.data_layout = module.triple, module.data_layout
            module.link_in(library)
            for function in module.functions:
                if function.name.startswith("__") and not function.is_declaration:
                    function.linkage = "internal"
        machine.optimise(module, target)
        return str(target.emit_assembly(module))


def _architecture(ptx: str) -> str:
    return str(re.findall(r"^\.target (\w+)", ptx, re.MULTILINE)[0])


def _link(ptx: str, capability: Capability) -> bytes:
    from numba.cuda.cudadrv.driver import _Linker

    is_specific = _architecture(ptx).endswith("a")
    linker = _Linker(cc=(*capability, "a") if is_specific else capability, lineinfo=".loc\t" in ptx)
    linker.add_ptx(ptx.encode())
    return bytes(linker.complete().code)


@cache
def ptxas() -> tuple[str, str] | None:
    """Its path and version. One of another major version than the linker's might not suit the driver."""
    if importlib.util.find_spec("numba_cuda") is None:
        return None
    from cuda.bindings import nvjitlink
    from cuda.pathfinder import find_nvidia_binary_utility

    if not (path := find_nvidia_binary_utility("ptxas")):
        return None
    said = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
    version = re.search(r"V(\d+)\.(\d+)\S*", said)
    if (
        not version
        or (int(version[1]), int(version[2])) < FIRST_PTXAS
        or int(version[1]) != nvjitlink.version()[0]
    ):
        return None
    return path, version[0]


def as_whole_program(ptx: str) -> tuple[bytes, str] | None:
    """The cubin and the assembler's log, for a kernel that needs `ptxas`, if that is installed."""
    if "setmaxnreg" not in ptx or not (found := ptxas()):
        return None
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx, encoding="utf-8")
        flags = ["--verbose", f"--gpu-name={_architecture(ptx)}", *(["-lineinfo"] if ".loc\t" in ptx else [])]
        done = subprocess.run([found[0], *flags, "-o", cubin, source], capture_output=True, text=True)
        if done.returncode:
            raise StepwellError(f"{found[0]} could not assemble a kernel: {done.stderr.strip()}")
        return cubin.read_bytes(), done.stderr


def assemble(ptx: str, capability: Capability) -> bytes:
    """A cubin for the GPU with this compute capability.

    The assembler may be older than the GPU, which also runs code for the earlier ones of its major version.
    """
    require_numba_cuda()
    from cuda.bindings.nvjitlink import nvJitLinkError

    if whole := as_whole_program(ptx):
        return whole[0]
    major, minor = capability
    for tried in dict.fromkeys((minor, 0)):
        try:
            return _link(ptx, (major, tried))
        except nvJitLinkError as error:
            if "UNRECOGNIZED" not in str(error):
                raise
    raise StepwellError(
        f"the installed nvJitLink knows no GPU of compute capability {major}.{minor}; "
        "install a build of torch for a newer CUDA, and then Stepwell's extra that matches it"
    )
