"""Trying each kernel's most promising schedules, and keeping the fastest."""

import logging
from collections.abc import Callable
from itertools import islice

import torch
from rich.console import Console
from rich.progress import track

from stepwell.backends.binary import Binary
from stepwell.backends.tuning import records
from stepwell.backends.tuning.bench import Bench
from stepwell.dialects.core.errors import IRError, StepwellError
from stepwell.dialects.core.module import Module
from stepwell.dialects.core.printer import print_attribute
from stepwell.dialects.loop.ops import Kernel
from stepwell.dialects.scalar.ops import Bind, Check
from stepwell.dialects.targets.gpu import GPUS
from stepwell.lowering.pipeline import Pipeline
from stepwell.lowering.schedules.gpu.scheduler import gpu_candidates
from stepwell.lowering.schedules.shape import KernelShape
from stepwell.lowering.settings import Settings

log = logging.getLogger("stepwell.tuning")

MOST_CANDIDATES = 8
FEWEST_POINTS = 1 << 17
"""A smaller kernel takes as long as its launch, whatever its schedule."""
CLEAR_GAIN = 0.97
"""A candidate must take less than this fraction of the cost model's choice. A smaller gain may be noise."""


def tune(module: Module, settings: Settings, compile_kernels: Callable[[Module], dict[str, Binary]]) -> None:
    device = torch.device(settings.device)
    hardware, untuned = torch.cuda.get_device_name(device), {}
    for kernel in module.find(Kernel):
        if len(schedules := candidates(kernel, settings)) > 1:
            key = records.key_of(kernel, f"{hardware} as {settings.target}")
            if record := records.read(key):
                kernel.schedule = record.schedule
            else:
                untuned[kernel] = key, [each for each in schedules if fits(each, settings)]
    every = Module(*(variant for _, variants in untuned.values() for variant in variants))
    binaries = compile_kernels(every)
    console = Console(stderr=True)
    with torch.cuda.device(device):
        for kernel in track(
            untuned,
            "Stepwell is tuning",
            console=console,
            transient=True,
            disable=not untuned or not console.is_terminal,
        ):
            key, variants = untuned[kernel]
            microseconds, best = _fastest(kernel, variants, binaries, device)
            assert best.schedule is not None
            kernel.schedule = best.schedule
            records.write(key, records.Record(kernel.label, hardware, best.schedule, microseconds))


def candidates(kernel: Kernel, settings: Settings, most: int = MOST_CANDIDATES) -> list[Kernel]:
    """Copies of the kernel with a schedule each, its own first. Empty if it is not to be tuned."""
    shape, own = KernelShape(kernel), kernel.schedule
    # Made-up data could fail a check.
    checks_data = any(isinstance(op, Bind | Check) for op in kernel.body.walk())
    points = max(shape.volume(stage.declared) for stage in shape.stages)
    if (
        own is None
        or own.target == "cpu"
        or kernel.label in settings.schedules
        or checks_data
        or points < FEWEST_POINTS
    ):
        return []
    schedules = {print_attribute(s): s for s in gpu_candidates(shape, settings.gpu or GPUS[own.target])}
    if own != next(iter(schedules.values())):
        return []  # a user wrote it
    copies = []
    for n, schedule in enumerate(islice(schedules.values(), most)):
        copies.append(copy := kernel.clone({}))
        copy.label, copy.schedule = f"{kernel.label}_{n}" if n else kernel.label, schedule
    return copies


def fits(variant: Kernel, settings: Settings) -> bool:
    """A candidate may ask for more shared memory than there is, or for a tile that has no layout."""
    try:
        Pipeline(settings).to_tiles(Module(variant.clone({})))
    except IRError:
        return False
    return True


def _fastest(
    kernel: Kernel, variants: list[Kernel], binaries: dict[str, Binary], device: torch.device
) -> tuple[float, Kernel]:
    bench = Bench(kernel, device)
    first, *others = variants
    usual, expected = bench.run(first.label, binaries[first.label])
    best = usual, first
    log.info("%s %.2f us %s", first.label, usual, print_attribute(first.schedule))
    for variant in others:
        microseconds, results = bench.run(variant.label, binaries[variant.label])
        log.info("%s %.2f us %s", variant.label, microseconds, print_attribute(variant.schedule))
        if not all(map(_agree, results, expected)):
            raise StepwellError(
                f"the kernel {kernel.label} gives other results with the schedule"
                f" {print_attribute(variant.schedule)}. That is a fault in Stepwell"
            )
        if microseconds < min(best[0], CLEAR_GAIN * usual):
            best = microseconds, variant
    return best


def _agree(got: torch.Tensor, want: torch.Tensor) -> bool:
    """A schedule changes the order of sums, and so a few roundings, which may even tip a comparison."""
    if not got.is_floating_point():
        return bool((got != want).sum() <= got.numel() // 100)
    got, want = (x.float().nan_to_num(0, 0, 0) for x in (got, want))
    return bool(torch.dist(got, want) <= 0.02 * torch.linalg.vector_norm(want))
