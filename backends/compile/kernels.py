"""Machine code for the kernels of a module, from the cache or from LLVM.

Worker processes import this file, so it must not import torch.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial
from importlib import metadata

from stepwell.backends.binary import Binary
from stepwell.backends.cache import KERNELS
from stepwell.backends.compile import workers
from stepwell.backends.cpu import emit as cpu
from stepwell.backends.cuda import emit as cuda
from stepwell.backends.cuda import launcher, toolchain
from stepwell.backends.llvm import machine
from stepwell.backends.llvm.lines import line_tables
from stepwell.dialects.core.ancestry import adopt_orphans
from stepwell.dialects.core.function import Function
from stepwell.dialects.core.module import Module
from stepwell.dialects.core.parser import parse_module
from stepwell.dialects.core.printer import print_ops
from stepwell.dialects.core.remarks import remark
from stepwell.dialects.gpu import ops as gpu
from stepwell.dialects.gpu.allocation import shared_bytes
from stepwell.dialects.loop import ops as loop
from stepwell.dialects.targets.cpu import host_cpu
from stepwell.dialects.targets.gpu import Capability
from stepwell.dialects.tile import ops as tile
from stepwell.lowering.pipeline import Pipeline
from stepwell.lowering.settings import Observer, Settings


def emit(kernel: tile.Kernel, observer: Observer) -> str:
    """LLVM IR for the CPU, or PTX."""
    on_cpu = kernel.schedule.target == "cpu"
    text = str((cpu if on_cpu else cuda).emit_kernel(kernel))
    observer.emitted("llvm", kernel.label, text)
    if not on_cpu:
        text = toolchain.to_ptx(text, gpu.target_of(kernel))
        observer.emitted("ptx", kernel.label, text)
    return text


def _compile(source: str, settings: Settings, capability: Capability) -> Binary:
    """From the text of one scheduled kernel, which is all that its code depends on."""
    module = parse_module(source)
    Pipeline(settings).to_tiles(module)
    (kernel,) = module.find(tile.Kernel)
    adopt_orphans(kernel.body)
    with line_tables(settings.line_info):
        text = emit(kernel, Observer())
    if kernel.schedule.target == "cpu":
        return Binary(machine.compile_kernel(text))
    stores = [op.buffer for op in kernel.body.find(tile.Store)]
    stores += [gpu.mapped_buffer(op.map) for op in kernel.body.find(gpu.TmaStore)]
    return Binary(
        machine.compile_glue(launcher.emit_launcher(kernel), is_portable=True),
        toolchain.assemble(text, capability),
        shared_bytes(kernel),
        bool(kernel.body.find(gpu.AwaitPrevious)),
        launcher.aligned_arguments(kernel),
        tuple(n for n, buffer in enumerate(kernel.body.arguments) if buffer in stores),
    )


def load_toolchain(on_gpu: bool) -> None:
    """A job that leaves a worker with everything imported."""
    machine.host_machine()
    if on_gpu:
        toolchain.load()


def _canonical_text(kernel: loop.Kernel | tile.Kernel, with_sources: bool) -> str:
    """Size hints only steer the schedule, which is already chosen, so they are left out."""
    canonical = kernel.clone({})
    canonical.size_hints = {}
    return print_ops([canonical], with_sources)


@cache
def assembler_version() -> str:
    """An older driver may refuse what a newer assembler made."""
    found = []
    tools = (f"nvidia-{tool}{suffix}" for tool in ("nvjitlink", "cuda-nvcc") for suffix in ("", "-cu12"))
    for package in ("numba-cuda", *tools):
        with suppress(metadata.PackageNotFoundError):
            found.append(f"{package} {metadata.version(package)}")
    return ", ".join(found)


def _sources(module: Module, settings: Settings) -> dict[str, str]:
    kernels = (op for op in module if isinstance(op, loop.Kernel | tile.Kernel))
    return {kernel.label: _canonical_text(kernel, settings.line_info) for kernel in kernels}


def circumstances(settings: Settings, capability: Capability) -> str:
    """What a kernel's code depends on, beside its text."""
    return repr((host_cpu(), capability, assembler_version(), sorted(settings.skip_passes)))


def _keys(sources: Mapping[str, str], settings: Settings, capability: Capability) -> dict[str, str]:
    rest = circumstances(settings, capability)
    return {label: KERNELS.key_of(source, rest) for label, source in sources.items()}


def kernel_keys(module: Module, settings: Settings, capability: Capability) -> dict[str, str]:
    """Where the cache has each kernel of the module, by label."""
    return _keys(_sources(module, settings), settings, capability)


def cached_kernels(keys: Mapping[str, str]) -> dict[str, Binary]:
    """Those that the cache still has."""
    return {label: Binary.deserialised(entry) for label, key in keys.items() if (entry := KERNELS.read(key))}


def _compile_graph(text: str, settings: Settings, capability: Capability) -> list[tuple[str, Binary]]:
    module = parse_module(text)
    Pipeline(settings).to_loops(module)
    return [(each, _compile(each, settings, capability)) for each in _sources(module, settings).values()]


def fill_cache_ahead(module: Module, settings: Settings, capability: Capability) -> None:
    """Has a worker lower a graph and compile its kernels, and does not wait for it."""
    rest, text = circumstances(settings, capability), print_ops(module, with_sources=True)
    folder = KERNELS.folder

    def keep(compiled: list[tuple[str, Binary]]) -> None:
        for source, binary in compiled if KERNELS.folder == folder else ():
            KERNELS.write(KERNELS.key_of(source, rest), binary.serialised())

    workers.run_ahead(partial(_compile_graph, text, settings, capability), keep)


def compile_kernels(module: Module, settings: Settings, capability: Capability) -> dict[str, Binary]:
    """The binaries of a module's scheduled kernels, by label."""
    sources = _sources(module, settings)
    keys = _keys(sources, settings, capability)
    binaries = cached_kernels(keys)
    remark("cached", *(op for op in module if isinstance(op, Function) and op.label in binaries))
    missing = sorted(sources.keys() - binaries.keys(), key=lambda label: (-len(sources[label]), label))

    def keep(label: str, binary: Binary) -> None:
        binaries[label] = binary
        KERNELS.write(keys[label], binary.serialised())

    workers.run_all(
        {label: partial(_compile, sources[label], settings, capability) for label in missing}, keep
    )
    return binaries
