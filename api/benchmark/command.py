"""Running the chosen workloads and printing their table."""

import os
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from rich import box
from rich.table import Column, Table

from stepwell.benchmark.measure import PEERS, STEPS_PER_ROUND, STEPWELL, Measurement, measure
from stepwell.benchmark.workloads import WORKLOADS
from stepwell.dialects.core.errors import StepwellError
from stepwell.terminal import console, describe_device, progress

CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "STEPWELL_CACHE_DIR")


@contextmanager
def _empty_caches() -> Iterator[None]:
    """So that a first call compiles everything, whatever ran before."""
    with (
        tempfile.TemporaryDirectory(prefix="stepwell-bench-", ignore_cleanup_errors=True) as root,
        patch.dict(os.environ, {name: str(Path(root, name.lower())) for name in CACHE_VARIABLES}),
    ):
        yield


def _rows(measurement: Measurement) -> Iterator[list[str]]:
    ours = measurement.timings.get(STEPWELL)
    for name, timing in measurement.timings.items():
        row = [name, f"{timing.step_milliseconds:.3f}", f"{timing.first_call_seconds:.1f}"]
        if name == STEPWELL:
            yield [*row, "", str(measurement.kernels), str(measurement.accuracy or "not checked")]
        else:
            yield [*row, f"{timing.step_milliseconds / ours.step_milliseconds:.2f}x" if ours else ""]
    for name in measurement.failures:
        yield [name, "", "", "", "", "FAILED"]


def table(measurements: Mapping[str, Measurement]) -> Table:
    figures = ("ms a\nstep", "first\ncall, s", "Stepwell's\nspeed-up", "kernels")
    result = Table(
        Column("workload", no_wrap=True),
        Column("compiler", no_wrap=True),
        *(Column(heading, justify="right", no_wrap=True) for heading in figures),
        "against float64",
        box=box.SIMPLE_HEAD,
        collapse_padding=True,
    )
    for workload, measurement in measurements.items():
        for number, row in enumerate(_rows(measurement)):
            result.add_row("" if number else workload, *row)
        result.add_section()
    return result


def run(names: Sequence[str], device: str, without: Collection[str], rounds: int) -> bool:
    """Whether Stepwell compiled every workload and matched eager."""
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise StepwellError(f"{unknown[0]!r} is not a workload; choose from {', '.join(WORKLOADS)}")
    peers = [name for name in PEERS if name not in without]
    torch.backends.cudnn.benchmark = True
    # Dynamo sets itself up on first use, which is no cost of the compiler that happens to go first.
    torch.compile(lambda x: x + 1, backend="aot_eager")(torch.zeros(1, device=device))
    measurements = {}
    for name in names:
        with _empty_caches(), progress(name) as announce:
            announce("building the model")
            torch.manual_seed(0)
            measurements[name] = measure(WORKLOADS[name](device), device, peers, rounds, announce)
        if name != names[-1]:  # A long run that is cut short keeps the figures so far.
            console(stderr=True).print(table({name: measurements[name]}))
    out = console()
    out.print(f"{describe_device(device)}; median of {rounds} rounds of {STEPS_PER_ROUND} steps")
    out.print(table(measurements))
    for name, measurement in measurements.items():
        out.print(f"{name}: {measurement.description}")
        for compiler, error in measurement.failures.items():
            out.print(f"  {compiler} failed with {type(error).__name__}: {error}", soft_wrap=True)
    return all(measurement.passed for measurement in measurements.values())
