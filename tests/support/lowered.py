"""Compiling while keeping every level's text, and running kernels on their own."""

from unittest.mock import patch

import torch

import stepwell
from stepwell.accuracy import Sample, in_float64, judge_each, perturbed
from stepwell.backends.compile.driver import compile_module, interpret_module, lower_module
from stepwell.backends.runtime import interpreted
from stepwell.backends.runtime.interpreted import flat_memory, run_kernel
from stepwell.dialects.targets.gpu import gpus_for
from stepwell.frontend.backend import make_backend
from stepwell.frontend.options import Options
from stepwell.internals.tensors import leaves
from stepwell.lowering.pipeline import Pipeline
from stepwell.lowering.settings import Observer, Settings

GPU_TARGETS = ["emulator", "sm_90", "sm_80"] if torch.cuda.is_available() else ["emulator"]
TARGETS = ["cpu", *GPU_TARGETS]


def forms_of(target):
    """A target's emulator, and the target itself if a GPU here runs it."""
    runnable = gpus_for(torch.cuda.get_device_capability()) if torch.cuda.is_available() else []
    return [f"emulator_{target}", *(gpu.name for gpu in runnable if gpu.name == target)]


def device_of(target):
    return "cuda" if target.startswith("sm_") else "cpu"


class Record(Observer):
    """The last text of each level, and the code of each kernel."""

    def __init__(self):
        self.text, self.code = {}, {"llvm": [], "ptx": []}

    def changed(self, level, step, module):
        self.text[level] = str(module)

    def emitted(self, level, kernel, text):
        self.code[level].append(text)

    @property
    def launches(self):
        return self.text["loop"].count("host.launch")


def compile_recording(function, target, skip=(), dynamic=False):
    record = Record()
    options = Options(fallback="error", target=target, skip_passes=skip)
    backend = make_backend(
        options, lambda imported, settings: compile_module(imported.module, settings, record)
    )
    torch.compiler.reset()
    return torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True), record


def assert_as_accurate_as_eager(run, function, arguments):
    """`run` stands in for `function`, and each of its results meets the accuracy rule."""

    def draw(number):
        given = perturbed(arguments, number)
        results = map(leaves, (run(*given), function(*given), function(*in_float64(given))))
        return {position: Sample(*each) for position, each in enumerate(zip(*results, strict=True))}

    for position, accuracy in judge_each(draw).items():
        assert accuracy.holds, f"result {position} {accuracy.problem}"


def run_and_check(function, arguments, target, skip=(), dynamic=False):
    arguments = [x.to(device_of(target)) for x in arguments]
    compiled, record = compile_recording(function, target, skip, dynamic)
    assert_as_accurate_as_eager(compiled, function, arguments)
    return record


def with_gradients(function):
    """It takes the gradient of the result as its last argument."""

    def run(*arguments):
        *operands, upstream = (x.detach().requires_grad_(x.is_floating_point()) for x in arguments)
        result = function(*operands)
        return result, *torch.autograd.grad(
            result, [x for x in operands if x.requires_grad], upstream.detach()
        )

    return run


def check_training(function, arguments, target, dynamic=False):
    compiled, record = compile_recording(function, target, dynamic=dynamic)
    arguments = [x.to(device_of(target)) for x in arguments]
    assert_as_accurate_as_eager(with_gradients(compiled), with_gradients(function), arguments)
    return record


def lower_text(text, target="sm_90", skip=(), **settings):
    module, record = stepwell.parse(text), Record()
    lower_module(module, Settings(target, skip_passes=frozenset(skip), **settings), record)
    return module, record


def interpret_kernel(kernel, sizes, *tensors):
    run_kernel(kernel, sizes, [flat_memory(tensor) for tensor in tensors])


def lowered_kernels(function, *arguments, target="sm_90", level="gpu"):
    """The kernels of both passes, at that level. None of them runs, so sizes may be large."""
    kernels = []

    def lower(imported, settings):
        module, pipeline = imported.module, Pipeline(Settings(target))
        pipeline.to_loops(module)
        program = interpret_module(module)
        if level == "gpu":
            pipeline.to_tiles(module)
        kernels.extend(op for op in module if hasattr(op, "schedule"))
        return program

    torch.compiler.reset()
    backend = make_backend(Options(fallback="error", target="emulator"), lower)
    with patch.object(interpreted, "load_segment", lambda segment, kernels: lambda sizes, tensors: None):
        results = leaves(torch.compile(function, backend=backend, dynamic=False, fullgraph=True)(*arguments))
        if trained := [x for x in results if x.requires_grad]:
            torch.autograd.backward(trained, [torch.empty_like(x) for x in trained])
    return kernels
