"""Compiling kernels and segments for this CPU, and running them on torch's own threads."""

import ctypes
import re
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import torch
from llvmlite import ir

from stepwell.backends.cpu.arenas import shared_arenas
from stepwell.backends.cpu.arithmetic import SLEEF_PREFIX
from stepwell.backends.cpu.emit import FAULTS, OUT_OF_MEMORY
from stepwell.backends.cpu.sharing import OPENMP_FUNCTIONS
from stepwell.backends.llvm import machine
from stepwell.backends.llvm.code import F32, F64, I32, POINTER, Code
from stepwell.backends.runtime.addresses import segment_runner
from stepwell.backends.runtime.segment import SEGMENT_SYMBOL, FrameReader, Run, Segment
from stepwell.dialects.core.errors import StepwellError
from stepwell.dialects.core.origins import describe
from stepwell.internals.tensors import library_path

STATUSES = OUT_OF_MEMORY + 1
"""A segment's status also tells which of its launches failed."""
_SLEEF_FUNCTION = re.compile(SLEEF_PREFIX.encode() + rb"[a-z0-9]+_u\d\d")


@cache
def _in_torch(symbol: str) -> int:
    """The address of a function that torch has loaded, or 0."""
    function = getattr(ctypes.CDLL(library_path()), symbol, None)
    return machine.address_of(function) if function else 0


def _parallel_region() -> int:
    """A pool of our own would fight torch's for the cores."""
    return _in_torch("GOMP_parallel")


def _imports(kernels: Sequence[bytes]) -> dict[str, int]:
    names = {name.decode() for kernel in kernels for name in _SLEEF_FUNCTION.findall(kernel)}
    if missing := sorted(name for name in names if not _in_torch(name)):
        raise StepwellError(f"this build of torch lacks {', '.join(missing)}; the wheels from PyPI have them")
    # Without OpenMP there is one thread, and the stand-in addresses are never called.
    return {name: _in_torch(name) or 1 for name in (*names, *OPENMP_FUNCTIONS)}


def emit_narrowing(module: ir.Module) -> None:
    """LLVM may join two casts into this call to its runtime library, which a process need not have."""
    code = Code(module, "__truncdfhf2", ir.HalfType(), [F64])
    code.ret(code.fptrunc(code.fptrunc(*code.function.args, F32), ir.HalfType()))


def emit_segment(segment: Segment) -> ir.Module:
    module = ir.Module()
    code = Code(module, SEGMENT_SYMBOL, I32, [POINTER, I32])
    frame, threads = code.function.args
    reader = FrameReader(segment, code, frame)
    for number, launch in enumerate(segment.launches):
        status = code.external(launch.kernel, I32, reader.arguments(launch), threads)
        with code.when(code.icmp_signed("!=", status, I32(0)), likely=False):
            code.ret(code.add(status, I32(number * STATUSES)))
    code.ret(I32(0))
    return module


def load_segment(segment: Segment, kernels: Iterable[bytes]) -> Run:
    emit_narrowing(module := emit_segment(segment))
    objects = [machine.compile_glue(module), *kernels]
    library = machine.Library(objects, _imports(objects), [SEGMENT_SYMBOL])
    address, has_threads = library.address(SEGMENT_SYMBOL), bool(_parallel_region())
    arenas, has_arena, native = shared_arenas(), segment.arena_bytes != 0, segment_runner()

    def run(sizes: tuple[int, ...], tensors: Sequence[Any], keep_alive: object = library) -> None:
        threads = torch.get_num_threads() if has_threads else 1
        if has_arena:
            arena = arenas.take(segment.arena_size(sizes))
            status = native(address, threads, tuple(sizes), (*tensors, arena))
            arenas.give_back(arena)
        else:
            status = native(address, threads, tuple(sizes), tuple(tensors))
        number, status = divmod(status, STATUSES)
        if status == OUT_OF_MEMORY:
            raise MemoryError("a compiled kernel could not allocate its scratch memory")
        if status:
            error, launch = FAULTS[status - 1].error(), segment.launches[number]
            error.add_note(
                f"in the kernel {launch.kernel}, for {describe(launch.origin) or 'no known source'}"
            )
            raise error

    return run
