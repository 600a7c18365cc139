"""From LLVM IR to a cubin. Numba CUDA's undocumented calls are all in this file."""

import importlib.util
import re
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from stepwell.backends.llvm import machine
from stepwell.dialects.core.errors import StepwellError
from stepwell.dialects.targets.gpu import GPUS, Capability, Gpu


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


def _link(ptx: str, capability: Capability) -> bytes:
    from numba.cuda.cudadrv.driver import _Linker

    is_specific = re.search(r"^\.target sm_\d+a\b", ptx, re.MULTILINE)
    linker = _Linker(cc=(*capability, "a") if is_specific else capability, lineinfo=".loc\t" in ptx)
    linker.add_ptx(ptx.encode())
    return bytes(linker.complete().code)


def assemble(ptx: str, capability: Capability) -> bytes:
    """A cubin for the GPU with this compute capability.

    The assembler may be older than the GPU, which also runs code for the earlier ones of its major version.
    """
    require_numba_cuda()
    from cuda.bindings.nvjitlink import nvJitLinkError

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
