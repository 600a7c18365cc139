"""Machine code for the kernels of a module, from the cache or from LLVM."""

import torch

from stepwell.backends import cache
from stepwell.backends.binary import Binary
from stepwell.backends.cpu import emit as cpu
from stepwell.backends.cuda import emit as cuda
from stepwell.backends.cuda import launcher, toolchain
from stepwell.backends.llvm import machine
from stepwell.dialects.core.printer import print_op
from stepwell.dialects.core.text import Module
from stepwell.dialects.gpu import ops as gpu
from stepwell.dialects.gpu.allocation import shared_bytes
from stepwell.dialects.gpu.machine import GPUS
from stepwell.dialects.loop import ops as loop
from stepwell.dialects.tile import ops as tile
from stepwell.lowering.pipeline import Pipeline
from stepwell.lowering.settings import Observer
from stepwell.lowering.targets import host_cpu

Capability = tuple[int, int]


def emit(kernel: tile.Kernel, observer: Observer | None = None) -> str:
    """LLVM IR for the CPU, or PTX."""
    on_cpu = kernel.schedule.target == "cpu"
    text = str((cpu if on_cpu else cuda).emit_kernel(kernel))
    if observer:
        observer.emitted("llvm", kernel.label, text)
    if not on_cpu:
        text = toolchain.to_ptx(text, GPUS[kernel.schedule.target])
        if observer:
            observer.emitted("ptx", kernel.label, text)
    return text


def _compile(kernel: tile.Kernel, text: str, capability: Capability) -> Binary:
    if kernel.schedule.target == "cpu":
        return Binary(machine.compile_kernel(text))
    stores = [op.buffer for op in kernel.body.find(tile.Store)]
    stores += [
        mapped.buffer for op in kernel.body.find(gpu.TmaStore) if (mapped := op.map.defined_by(gpu.TensorMap))
    ]
    return Binary(
        machine.compile_glue(launcher.emit_launcher(kernel)),
        toolchain.assemble(text, capability),
        shared_bytes(kernel),
        bool(kernel.body.find(gpu.AwaitPrevious)),
        launcher.aligned_arguments(kernel),
        tuple(n for n, buffer in enumerate(kernel.body.arguments) if buffer in stores),
    )


def _key(kernel: loop.Kernel | tile.Kernel, pipeline: Pipeline, capability: Capability) -> str:
    """Size hints have had their say in the schedule, so they are left out."""
    canonical = kernel.clone({})
    canonical.size_hints = {}
    return cache.key_of(
        print_op(canonical), repr((host_cpu(), capability, sorted(pipeline.settings.skip_passes)))
    )


def compile_kernels(module: Module, pipeline: Pipeline) -> dict[str, Binary]:
    """The binaries of a module's scheduled kernels, by label. Cached ones are lowered only if observed."""
    device = torch.device(pipeline.settings.device)
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
    kernels = [op for op in module if isinstance(op, loop.Kernel | tile.Kernel)]
    keys = {kernel.label: _key(kernel, pipeline, capability) for kernel in kernels}
    binaries = {
        label: Binary.deserialised(entry) for label, key in keys.items() if (entry := cache.read(key))
    }
    pending = module if pipeline.observer else Module(*(k for k in kernels if k.label not in binaries))
    pipeline.to_tiles(pending)
    for kernel in pending.find(tile.Kernel):
        text = emit(kernel, pipeline.observer)
        if kernel.label not in binaries:
            binaries[kernel.label] = _compile(kernel, text, capability)
            cache.write(keys[kernel.label], binaries[kernel.label].serialised())
    return binaries
