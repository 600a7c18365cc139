"""One block under each compiler, in stages. Its operands are made anew for each, so that many blocks fit."""

import gc
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from stepwell.accuracy import Sample, in_float64, judge_each
from stepwell.cli.benchmark.blocks.block import DTYPES, Block
from stepwell.cli.benchmark.blocks.kernels import KernelTimer
from stepwell.cli.benchmark.blocks.spec import Spec
from stepwell.cli.benchmark.blocks.timing import floor_seconds, seconds_per_step
from stepwell.cli.benchmark.compilers import OurCompiler, inductor
from stepwell.cli.benchmark.results import EAGER, STEPWELL, BlockFigures, Compiler, Figures
from stepwell.internals.dynamo import mark_likely_dynamic
from stepwell.internals.tensors import leaves

TRAINING_FLOPS = 3
"""The backward pass has two products for each of the forward pass."""


def _with_own_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo compiles one code object only a few times."""

    def call(*operands: Any) -> Any:
        return function(*operands)

    return FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(x.nbytes for x in tensors)


class Step:
    """Gives the block's result, then any gradients. `ignored` masks elements of the result out of both."""

    def __init__(
        self, spec: Spec, block: Block, function: Callable[..., Any], ignored: Tensor | None = None
    ) -> None:
        self.spec, self.block, self.function, self.ignored = spec, block, function, ignored
        trained = leaves(block.operands[: block.trained]) if spec.train else []
        self.trained = [x.requires_grad_() for x in trained if x.is_floating_point()]
        self.upstream: Tensor | None = None

    def __call__(self) -> list[Tensor]:
        with torch.set_grad_enabled(self.spec.train):
            result = self.function(*self.block.operands)
        if not self.spec.train:
            return [] if result is None else [result]
        if self.upstream is None:
            random = torch.Generator(result.device).manual_seed(1 << 20)
            noise = torch.randn(result.shape, generator=random, device=result.device)
            self.upstream = torch.empty_like(result).copy_(self._masked(noise.to(DTYPES[self.spec.dtype])))
        return [result, *torch.autograd.grad(result, self.trained, self.upstream)]

    def results(self) -> list[Tensor]:
        results = [x.detach() for x in self()]
        if updated := self.block.operands[: self.block.updated]:
            return [torch.cat([x.flatten() for x in tensors]) for tensors in updated]
        return [self._masked(results[0]), *results[1:]]

    def _masked(self, x: Tensor) -> Tensor:
        return x if self.ignored is None else x.masked_fill(self.ignored, 0)


class BlockTrial:
    def __init__(self, spec: Spec, device: str, rounds: int) -> None:
        self.spec, self.device, self.rounds = spec, device, rounds
        block = spec.build(device)
        self.symbolic: list[set[int]] = []
        """The dimensions of each operand that are compiled as symbols."""
        if spec.dynamic:
            pairs = zip(leaves(block.operands), leaves(spec.grown().build(device).operands), strict=True)
            self.symbolic = [{n for n in range(x.dim()) if x.shape[n] != y.shape[n]} for x, y in pairs]
        self.block = replace(block, operands=())
        self.functions: dict[Compiler, Callable[..., Any]] = {}
        self.ours: dict[Compiler, OurCompiler] = {}

    def compile(self, compiler: Compiler, figures: Figures, shared: BlockFigures) -> None:
        torch.backends.cudnn.benchmark = True
        function = _with_own_code(self.block.function)
        if compiler.family == EAGER:
            function = self.block.eager or self.block.function
        elif compiler.family == STEPWELL:
            self.ours[compiler] = OurCompiler("allow", compiler.mode)
            function = self.ours[compiler](function, dynamic=False)
        else:
            function = inductor(compiler.mode or "default")(function, dynamic=False)
        self.functions[compiler], step = function, self._step(function)
        self._count_work(step, step(), shared)
        if ours := self.ours.get(compiler):
            figures.kernels, figures.fallbacks = ours.launches_of(step), ours.fallbacks

    def time(self, compiler: Compiler, figures: Figures, shared: BlockFigures) -> None:
        torch.backends.cudnn.benchmark = True
        step = self._step(self.functions[compiler])
        figures.step_ms = 1000 * seconds_per_step(step, self.device, self.rounds)
        if self.device == "cuda":
            held = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            step()
            figures.peak_bytes = torch.cuda.max_memory_allocated() - held
        factor_bytes = self.block.factor_bytes or DTYPES[self.spec.dtype].itemsize
        shared.floor_ms = 1000 * floor_seconds(shared.bytes, shared.flops, factor_bytes, self.device)

    def check(self, compiler: Compiler, figures: Figures, shared: BlockFigures) -> None:
        torch.backends.cudnn.benchmark = False  # Trying every algorithm in float64 takes seconds.
        verdicts = judge_each(partial(self._samples, self.functions[compiler]), self.block.precision)
        worst = max(verdicts.values(), key=lambda each: (not each.holds, each.error))
        figures.error, figures.eager_error, figures.accurate = worst.error, worst.eager_error, worst.holds

    def compile_kernels(self, compiler: Compiler, figures: Figures, shared: BlockFigures) -> None:
        self.kernel_timer = KernelTimer(_with_own_code(self.block.function))
        self.kernel_timer.prepare(self._step(self.kernel_timer.function))

    def time_kernels(self, compiler: Compiler, figures: Figures, shared: BlockFigures) -> None:
        shared.kernels = self.kernel_timer.measure(self._step(self.kernel_timer.function))

    def free_memory(self) -> None:
        """Other processes need it. Compiling leaves operands in cycles, but collecting those is slow."""
        if self.device == "cuda":
            if torch.cuda.memory_allocated() > 1 << 29:
                gc.collect()
            torch.cuda.empty_cache()

    def _step(self, function: Callable[..., Any], seed: int = 0, ignored: Tensor | None = None) -> Step:
        block = self.spec.build(self.device, seed)
        for x, dimensions in zip(leaves(block.operands), self.symbolic, strict=False):
            if dimensions:
                mark_likely_dynamic(x, dimensions)
        return Step(self.spec, block, function, ignored)

    def _count_work(self, step: Step, results: list[Tensor], shared: BlockFigures) -> None:
        """Each operand is read once and each result written once. Training also reads a gradient."""
        block = step.block
        written = [*results, *leaves(block.operands[: block.updated])]
        read = [*leaves(block.operands), *(results[:1] if self.spec.train else ())]
        shared.bytes = _bytes(read) - block.unread_bytes + _bytes(written)
        shared.flops = round(block.flops * (TRAINING_FLOPS if self.spec.train else 1))

    def _samples(self, function: Callable[..., Any], seed: int) -> dict[int, Sample]:
        block = self.spec.build(self.device, seed)
        wide = replace(block, operands=in_float64(block.operands))
        ignored = block.ambiguous(*wide.operands) if block.ambiguous else None
        eager = block.eager or block.function
        exact = Step(self.spec, wide, block.reference or eager, ignored).results()
        del wide
        expected = Step(self.spec, block, eager, ignored).results()
        got = self._step(function, seed, ignored).results()
        return {n: Sample(*each) for n, each in enumerate(zip(got, expected, exact, strict=True))}
