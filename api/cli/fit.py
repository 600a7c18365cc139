"""`stepwell fit`: timing the kernels of a sweep, and fitting the cost model to what was recorded."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import torch

from stepwell.backends.compile.driver import Executable, capability_of, compile_module
from stepwell.backends.compile.kernels import compile_kernels
from stepwell.backends.tuning import timings
from stepwell.backends.tuning.fitting import Fit
from stepwell.backends.tuning.recording import record
from stepwell.cli.benchmark.blocks.sweep import draw_blocks
from stepwell.cli.benchmark.blocks.trial import Step
from stepwell.cli.terminal import console, progress
from stepwell.dialects.core.errors import StepwellError
from stepwell.dialects.core.module import Module
from stepwell.dialects.targets.gpu import GPUS
from stepwell.frontend.backend import make_backend
from stepwell.frontend.importer.imported import Imported
from stepwell.frontend.options import Options
from stepwell.lowering.pipeline import Pipeline
from stepwell.lowering.schedules.gpu.streaming_cost import FITTED
from stepwell.lowering.settings import Settings


def record_sweep(path: Path, count: int, seed: int, device: str) -> None:
    if not path.parent.is_dir():
        raise StepwellError(f"cannot write {path}, as there is no folder {path.parent}")
    graphs: list[tuple[Module, Settings]] = []

    def keep(imported: Imported, settings: Settings) -> Executable:
        graphs.append((Module(*(op.clone({}) for op in imported.module)), settings))
        return compile_module(imported.module, settings)

    with progress(f"{count} block(s)") as announce:
        for spec in draw_blocks(count, seed, (), True, device):
            announce(str(spec))
            block, backend = spec.build(device), make_backend(Options(), keep)
            torch.compiler.reset()
            Step(spec, block, torch.compile(block.function, backend=backend, dynamic=False))()
            while graphs:
                module, settings = graphs.pop()
                Pipeline(settings).to_loops(module)
                capability = capability_of(torch.device(device))
                compile_all = partial(compile_kernels, settings=settings, capability=capability)
                timings.append(path, record(module, settings, compile_all))


def print_constants(path: Path) -> None:
    recorded = timings.read(path)
    targets = {trial.schedule.target for timed in recorded for trial in timed.trials}
    if len(targets) != 1 or not targets <= GPUS.keys():
        raise StepwellError(f"{path} must hold the timings of one GPU target, and has {len(targets)}")
    fit = Fit(recorded, GPUS[targets.pop()])
    fitted, out = fit.best(), console()
    out.print(f"{len(fit.cycles)} timings of {len(recorded)} kernels, in geometric mean:")
    for name, constants in (("present", FITTED), ("fitted", fitted)):
        line = f"With the {name} constants, an estimate is off by {fit.error(constants) - 1:.1%}"
        if len(regrets := fit.regrets(constants)):
            line += f", and the preferred schedule takes {geometric_mean(regrets) - 1:.1%} over the fastest"
        out.print(f"{line}.", soft_wrap=True)
    for name, value in asdict(fitted).items():
        out.print(f"    {name}: float = {value:g}")
