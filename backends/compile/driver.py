"""From a module of IR to something that runs."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch

from stepwell.backends.binary import Binary
from stepwell.backends.compile.dump import with_dump
from stepwell.backends.compile.kernels import compile_kernels, emit, fill_cache_ahead
from stepwell.backends.cpu import runtime as cpu
from stepwell.backends.cuda.runtime import CudaSegment
from stepwell.backends.cuda.toolchain import ptxas, require_numba_cuda
from stepwell.backends.host.python import load_program
from stepwell.backends.llvm.lines import line_tables
from stepwell.backends.runtime import interpreted
from stepwell.backends.runtime.programs import ProgramInterpreter
from stepwell.backends.runtime.segment import Run, Segment
from stepwell.backends.tuning.search import tune
from stepwell.dialects.core.errors import StepwellError
from stepwell.dialects.core.function import Function
from stepwell.dialects.core.module import Module
from stepwell.dialects.graph.interpreter import interpret
from stepwell.dialects.graph.ops import Func
from stepwell.dialects.host.ops import Program, entry_of
from stepwell.dialects.targets.gpu import GPUS, Capability, Feature, gpus_for
from stepwell.dialects.tile.ops import Kernel
from stepwell.lowering import extensions
from stepwell.lowering.pipeline import Pipeline
from stepwell.lowering.settings import EMULATORS, Observer, Settings

LoadSegment = Callable[[Segment], Run]


class Executable(Protocol):
    def __call__(self, sizes: Sequence[int], inputs: Sequence[Any], /) -> tuple[list[Any], list[int]]:
        """The buffers and the ints that the program returns."""


def _program(module: Module) -> Program:
    program = entry_of(module)
    assert isinstance(program, Program)
    return program


def _for_the_device(settings: Settings) -> Settings:
    if settings.gpu is None and settings.target in GPUS and torch.device(settings.device).type == "cuda":
        device: Any = torch.cuda.get_device_properties(settings.device)
        gpu = GPUS[settings.target].on_device(
            (device.major, device.minor), device.multi_processor_count, device.shared_memory_per_block_optin
        )
        settings = replace(settings, gpu=gpu)
    if (
        settings.target in GPUS
        and (gpu := settings.gpu or GPUS[settings.target]).has(Feature.SET_REGISTERS)
        and not ptxas()
    ):
        settings = replace(settings, gpu=replace(gpu, features=gpu.features & ~Feature.SET_REGISTERS))
    return settings


def _pipeline(module: Module, settings: Settings, observer: Observer | None) -> Pipeline:
    return Pipeline(_for_the_device(settings), with_dump(observer, getattr(module.last, "label", "empty")))


def interpret_module(module: Module) -> Executable:
    """Runs a module on CPU tensors by the reference semantics of whatever level it has reached."""
    entry = entry_of(module)
    if isinstance(entry, Func):
        return partial(interpret, entry)
    assert isinstance(entry, Program)
    return ProgramInterpreter(entry, _interpreting(module))


def _interpreting(module: Module) -> LoadSegment:
    return partial(
        interpreted.load_segment, kernels={op.label: op for op in module if isinstance(op, Function)}
    )


def _lower_kernels(module: Module, pipeline: Pipeline) -> None:
    pipeline.to_tiles(module)
    if pipeline.observer and pipeline.observer.reads_code:
        with line_tables(pipeline.settings.line_info):
            for kernel in module.find(Kernel):
                emit(kernel, pipeline.observer)


def lower_module(module: Module, settings: Settings, observer: Observer | None = None) -> None:
    """Lower a module in place as far as the IR goes. An observer sees the code too. This needs no GPU."""
    pipeline = _pipeline(module, settings, observer)
    pipeline.to_loops(module)
    _lower_kernels(module, pipeline)


def compile_module(
    module: Module,
    settings: Settings,
    observer: Observer | None = None,
    intercept: Callable[[LoadSegment, Segment], Run] | None = None,
) -> Executable:
    """Compile a module of any level, which this uses up. `intercept` may load segments in its own way."""
    if settings.target in EMULATORS:
        lower_module(module, settings, observer)
        return load_program(_program(module), torch.device("cpu"), _interpreting(module))
    device = torch.device(settings.device)
    binaries = build_module(module, settings, observer=observer)
    return load_module(module, binaries, device, intercept)


def build_module(
    module: Module, settings: Settings, capability: Capability | None = None, observer: Observer | None = None
) -> dict[str, Binary]:
    """Lower a module in place to a host program and its kernels, and give their code. This needs no GPU."""
    device = torch.device(settings.device)
    if settings.target in GPUS:
        require_numba_cuda()
    capability = capability or capability_of(device)
    pipeline = _pipeline(module, settings, observer)
    pipeline.to_loops(module)
    if settings.autotune and device.type == "cuda":
        compile_all = partial(compile_kernels, settings=pipeline.settings, capability=capability)
        pipeline.step(module, "loop", "autotune", lambda module: tune(module, pipeline.settings, compile_all))
    if extensions.reach_tiles():
        pipeline.to_tiles(module)  # Neither the workers nor the cache know the user's passes.
    with pipeline.observer.around("machine", "code", module) if pipeline.observer else nullcontext():
        binaries = compile_kernels(module, pipeline.settings, capability)
    if pipeline.observer:
        _lower_kernels(module, pipeline)
    return binaries


def compile_ahead(module: Module, settings: Settings) -> None:
    """So that a later `compile_module` finds its kernels in the cache."""
    fill_cache_ahead(module, _for_the_device(settings), capability_of(torch.device(settings.device)))


def capability_of(device: torch.device) -> Capability:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)


def load_module(
    module: Module,
    binaries: Mapping[str, Binary],
    device: torch.device,
    intercept: Callable[[LoadSegment, Segment], Run] | None = None,
) -> Executable:
    """Only the module's host program is read."""

    def load_segment(segment: Segment) -> Run:
        used = {launch.kernel: binaries[launch.kernel] for launch in segment.launches}
        if any(binary.cubin for binary in used.values()):
            return CudaSegment(segment, used, device)
        return cpu.load_segment(segment, [binary.host_code for binary in used.values()])

    return load_program(
        _program(module), device, partial(intercept, load_segment) if intercept else load_segment
    )


def targets_for(device: torch.device) -> tuple[str, ...]:
    """The targets that run on `device`, the best first."""
    if device.type == "cpu":
        return "cpu", *EMULATORS
    if device.type != "cuda":
        raise StepwellError(f"Stepwell compiles for CPUs and NVIDIA GPUs, and the tensors are on {device}")
    major, minor = torch.cuda.get_device_capability(device)
    if not (gpus := gpus_for((major, minor))):
        oldest = ".".join(map(str, min(gpu.capability for gpu in GPUS.values())))
        raise StepwellError(
            f"{device} has compute capability {major}.{minor}, and Stepwell needs {oldest} or later; "
            "move the model to the CPU or to a newer GPU"
        )
    return tuple(gpu.name for gpu in gpus)
