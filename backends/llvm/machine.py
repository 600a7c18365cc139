"""Running LLVM: optimising a module, and generating or loading its code."""

import ctypes
import threading
import weakref
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from stepwell.dialects.targets.cpu import host_cpu

LOCK = threading.RLock()
"""LLVM's context and target machines are shared, and a compilation takes many calls."""


@cache
def target_machine(triple: str, cpu: str, features: str, level: int = 3) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    target = llvm.Target.from_triple(triple)
    if triple.startswith("nvptx"):
        return target.create_target_machine(cpu, features, opt=level)
    return target.create_target_machine(cpu, features, opt=level, reloc="pic", codemodel="small")


def host_machine(level: int = 3) -> Any:
    # SSE4a has no AVX encoding, and on AMD's cores each such instruction among AVX ones stalls.
    features = host_cpu().features.replace("+sse4a", "-sse4a")
    return target_machine(llvm.get_process_triple(), host_cpu().name, features, level)


def parse(text: str, machine: Any) -> Any:
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    return module


def optimise(module: Any, machine: Any) -> None:
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    # Tiles are vectorised and unrolled already.
    options.loop_vectorization = options.loop_interleaving = options.loop_unrolling = False
    options.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    manager = builder.getModulePassManager()
    manager.run(module, builder)
    # llvmlite never frees this one by itself.
    llvm.ffi.lib.LLVMPY_DisposeNewModulePassManger(manager)
    manager.detach()


def compile_kernel(text: str) -> bytes:
    """An optimised object file for this CPU."""
    with LOCK:
        module = parse(text, host_machine())
        optimise(module, host_machine())
        return bytes(host_machine().emit_object(module))


def any_machine(level: int = 3) -> Any:
    """Its code runs on every CPU of this architecture."""
    return target_machine(llvm.get_process_triple(), "", "", level)


def compile_glue(module: ir.Module, is_portable: bool = False) -> bytes:
    """An object file of code that only passes arguments on, and is not worth optimising."""
    with LOCK:
        target = (any_machine if is_portable else host_machine)(level=0)
        return bytes(target.emit_object(parse(str(module), target)))


class Library:
    """Object files linked into this process. The code lives as long as this object."""

    def __init__(self, objects: Iterable[bytes], imports: Mapping[str, int], exports: Iterable[str]) -> None:
        builder = llvm.JITLibraryBuilder().add_current_process()
        for code in objects:
            builder.add_object_img(code)
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        with LOCK:
            # The older linker may put code and constants further apart than they can address.
            jit = llvm.create_lljit_compiler(use_jit_link=True)
            self._code = builder.link(jit, "program")
        weakref.finalize(self, _unload, self._code, jit).atexit = False

    def address(self, name: str) -> int:
        return int(self._code[name])

    def function(self, name: str, *parameters: Any) -> Any:
        """A function that returns a status. A call releases Python's lock."""
        return ctypes.CFUNCTYPE(ctypes.c_int32, *parameters)(self._code[name])


def _unload(code: Any, jit: Any) -> None:
    code.close()
    jit.close()


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
