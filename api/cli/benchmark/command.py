"""Running the chosen workloads or blocks, or reading earlier results, and reporting them."""

from collections.abc import Callable, Sequence
from pathlib import Path

from stepwell.cli.benchmark import chart
from stepwell.cli.benchmark.block_tables import print_blocks
from stepwell.cli.benchmark.plan import Plan
from stepwell.cli.benchmark.results import Measurement, Results
from stepwell.cli.benchmark.tables import print_comparison, print_workloads
from stepwell.cli.terminal import console, describe_device, progress
from stepwell.dialects.core.errors import StepwellError

USUAL_WORKLOADS = "gpt2_prefill", "gpt2_decode"


def _measure_workloads(names: Sequence[str], device: str, plan: Plan, json: Path | None) -> Results:
    from stepwell.cli.benchmark.choosing import Choice
    from stepwell.cli.benchmark.measure import Job
    from stepwell.cli.benchmark.processes import run_wave

    choices = [Choice.parse(name) for name in dict.fromkeys(names or USUAL_WORKLOADS)]
    jobs = [
        Job(choice, *compiler, device, plan.rounds, plan.timeout)
        for choice in choices
        for compiler in plan.compilers()
    ]
    size = plan.jobs or 1
    crowd = f", with first calls {min(size, len(jobs))} at a time" if size > 1 else ""
    results = Results(describe_device(device), f"median of {plan.rounds} rounds{crowd}")
    for start in range(0, len(jobs), size):
        wave = jobs[start : start + size]
        with progress(f"{start + len(wave)} of {len(jobs)}") as announce:
            for outcomes in run_wave(wave, bool(plan.jobs), plan.warm, announce):
                for job, (description, figures) in outcomes.items():
                    measurement = results.workloads.setdefault(job.choice.text, Measurement())
                    measurement.description = description or measurement.description
                    measurement.compilers[job.label] = figures
                if json:  # A long run that is cut short keeps the figures so far.
                    results.save(json)
        for job, (_, figures) in outcomes.items():
            step = f"{figures.step_ms:.3f} ms a step" if figures.step_ms else "failed"
            console(stderr=True).print(f"{job.choice.text} with {job.label}: {step}", soft_wrap=True)
    return results


def _measure_blocks(names: Sequence[str], device: str, plan: Plan, json: Path | None) -> Results:
    from stepwell.cli.benchmark.blocks.named import NAMED
    from stepwell.cli.benchmark.blocks.scheduler import Scheduler
    from stepwell.cli.benchmark.blocks.spec import Spec
    from stepwell.cli.benchmark.blocks.sweep import draw_blocks

    specs = {name: Spec.parse(name, device) for name in names or (NAMED if plan.blocks else ())}
    if sweep := plan.sweep:
        drawn = draw_blocks(sweep.count, sweep.seed, sweep.kinds, sweep.memory_bound, device)
        specs |= {str(spec): spec for spec in drawn}
    results = Results(describe_device(device), f"the device's time in the median of {plan.rounds} rounds")

    def save(measurements: dict[str, Measurement]) -> None:
        results.workloads = measurements
        if json:
            results.save(json)

    with progress(f"{len(specs)} block(s)") as announce:
        Scheduler(specs, device, plan, announce).run(save)
    return results


def _print(results: Results) -> None:
    out, everything = console(), results.workloads.items()
    out.print(f"{results.machine}; {results.method}")
    if workloads := {name: each for name, each in everything if not each.block}:
        print_workloads(workloads, out)
    if blocks := {name: each for name, each in everything if each.block}:
        print_blocks(blocks, out)


def _read(names: Sequence[str]) -> Results:
    results, *others = (Results.load(Path(name)) for name in names)
    for other in others:
        results.include(other)
    return results


def run(
    names: Sequence[str],
    device: Callable[[], str],
    plan: Plan,
    json: Path | None = None,
    earlier: Path | None = None,
    threshold: float = 10,
    picture: Path | None = None,
) -> bool:
    """Whether Stepwell compiled every workload, matched eager, and did not regress."""
    files = [name for name in names if name.lower().endswith(".json")]
    if files and (len(files) < len(names) or plan.blocks or plan.sweep):
        raise StepwellError("give either workloads or blocks to run, or .json files of results, and not both")
    before = earlier and Results.load(earlier)
    for path in filter(None, (json, picture)):
        if not path.parent.is_dir():
            raise StepwellError(f"cannot write {path}, as there is no folder {path.parent}")
    if picture:
        chart.require_drawable(picture)
    measure = _measure_blocks if plan.blocks or plan.sweep else _measure_workloads
    results = _read(files) if files else measure(names, device(), plan, json)
    _print(results)
    if json:
        results.save(json)
    if picture:
        chart.draw(results, picture)
    return (not before or print_comparison(before, results, threshold, console())) and results.passed
