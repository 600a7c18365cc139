"""Timing each memory-bound kernel of a module under many schedules, for the cost model to be fitted to."""

from collections.abc import Callable, Iterator

import torch

from stepwell.backends.binary import Binary
from stepwell.backends.cuda import driver
from stepwell.backends.tuning.bench import Bench
from stepwell.backends.tuning.search import candidates, fits
from stepwell.backends.tuning.timings import Timed, Trial
from stepwell.dialects.core.module import Module
from stepwell.dialects.loop.ops import Kernel
from stepwell.lowering.settings import Settings

MOST_TRIALS = 20
_NUM_REGS = 4  # from cuda.h


def record(
    module: Module, settings: Settings, compile_kernels: Callable[[Module], dict[str, Binary]]
) -> Iterator[Timed]:
    """The module must be lowered to scheduled loop kernels."""
    for kernel in module.find(Kernel):
        if not kernel.schedule or kernel.schedule.rows or kernel.schedule.lanes:
            continue
        if variants := [each for each in candidates(kernel, settings, MOST_TRIALS) if fits(each, settings)]:
            binaries, trials = compile_kernels(Module(*variants)), []
            bench = Bench(kernel, torch.device(settings.device))
            for variant in variants:
                assert variant.schedule is not None
                microseconds, _ = bench.run(variant.label, binary := binaries[variant.label])
                trials.append(Trial(variant.schedule, microseconds, _registers(variant.label, binary)))
            yield Timed(kernel, trials)


def _registers(label: str, binary: Binary) -> int:
    module = driver.create("cuModuleLoadData", binary.cubin)
    function = driver.create("cuModuleGetFunction", module, label.encode())
    count = driver.create("cuFuncGetAttribute", _NUM_REGS, function)
    driver.call("cuModuleUnload", module)
    return count
