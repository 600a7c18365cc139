"""Running the chosen workloads or reading earlier results, and reporting them."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from stepwell.cli.benchmark import chart
from stepwell.cli.benchmark.results import EAGER, INDUCTOR, STEPWELL, Measurement, Results
from stepwell.cli.benchmark.tables import print_comparison, print_results
from stepwell.cli.terminal import console, describe_device, progress
from stepwell.dialects.core.errors import StepwellError


@dataclass(frozen=True)
class Plan:
    without: Collection[str]
    inductor_modes: Sequence[str]
    modes: Sequence[str]
    rounds: int
    jobs: int
    """How many processes compile at once. With 0, all runs in this one."""
    warm: bool
    timeout: int

    def compilers(self) -> list[tuple[str, str]]:
        """Each family and mode. The usual mode goes unnamed."""
        inductor = [(INDUCTOR, "" if mode == "usual" else mode) for mode in self.inductor_modes]
        ours = [(STEPWELL, "" if mode == "default" else mode) for mode in self.modes]
        return [
            each for each in dict.fromkeys([(EAGER, ""), *inductor, *ours]) if each[0] not in self.without
        ]


def _measure(names: Sequence[str], device: str, plan: Plan, json: Path | None) -> Results:
    from stepwell.cli.benchmark.choosing import Choice
    from stepwell.cli.benchmark.measure import Job
    from stepwell.cli.benchmark.processes import run_wave

    choices = [Choice.parse(name) for name in dict.fromkeys(names)]
    jobs = [
        Job(choice, *compiler, device, plan.rounds, plan.timeout)
        for choice in choices
        for compiler in plan.compilers()
    ]
    crowd = f", with first calls {min(plan.jobs, len(jobs))} at a time" if plan.jobs > 1 else ""
    results, size = (
        Results(describe_device(device), f"median of {plan.rounds} rounds{crowd}"),
        max(plan.jobs, 1),
    )
    for start in range(0, len(jobs), size):
        wave = jobs[start : start + size]
        with progress(f"{start + len(wave)} of {len(jobs)}") as announce:
            outcomes = run_wave(wave, plan.jobs > 0, plan.warm, announce)
        for job, (description, figures) in outcomes.items():
            measurement = results.workloads.setdefault(job.choice.text, Measurement())
            measurement.description = description or measurement.description
            measurement.compilers[job.label] = figures
            # A long run that is cut short keeps the figures so far.
            step = f"{figures.step_ms:.3f} ms a step" if figures.step_ms else "failed"
            console(stderr=True).print(f"{job.choice.text} with {job.label}: {step}", soft_wrap=True)
        if json:
            results.save(json)
    return results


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
    if files and len(files) < len(names):
        raise StepwellError("give either workloads to run or .json files of results, and not both")
    before = earlier and Results.load(earlier)
    for path in filter(None, (json, picture)):
        if not path.parent.is_dir():
            raise StepwellError(f"cannot write {path}, as there is no folder {path.parent}")
    if picture:
        chart.require_drawable(picture)
    results = _read(files) if files else _measure(names, device(), plan, json)
    print_results(results, console())
    if json:
        results.save(json)
    if picture:
        chart.draw(results, picture)
    return (not before or print_comparison(before, results, threshold, console())) and results.passed
