"""Results as a table, and two runs side by side."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

from stepwell.cli.benchmark.results import STEPWELL, Figures, Measurement, Results
from stepwell.dialects.core.errors import StepwellError

_NAMES = ("workload", "compiler")
_MEGABYTE = 1 << 20
_BRIEF_FAILURE = 400
"""Characters. Many blocks may fail alike, and the JSON file has each whole text."""


def _print_table(rows: Sequence[Mapping[str, str]], out: Console) -> None:
    """A column with nothing in it is left out. The last one is prose."""
    headings = [heading for heading in (rows[0] if rows else ()) if any(row[heading] for row in rows)]
    columns = (
        Column(heading, justify="left" if heading in (*_NAMES, headings[-1]) else "right", overflow="fold")
        for heading in headings
    )
    table = Table(*columns, box=box.SIMPLE_HEAD, collapse_padding=True)
    for place, row in enumerate(rows):
        is_first = not place or row["workload"] != rows[place - 1]["workload"]
        if is_first:
            table.add_section()
        table.add_row(*(row[heading] if is_first or heading != "workload" else "" for heading in headings))
    # In a narrow terminal, long lines are better than figures cut short.
    out.width = max(out.width, out.measure(table, options=out.options.update_width(1000)).minimum + 20)
    out.print(table)


def number(value: float | None, form: str, unit: float = 1) -> str:
    return "" if value is None else form.format(value / unit)


def verdict(figures: Figures) -> str:
    if figures.failure or figures.accurate is None:
        return "FAILED" if figures.failure else ""
    errors = f"error {number(figures.error, '{:.1e}')}, eager's {number(figures.eager_error, '{:.1e}')}"
    return f"{'ok' if figures.accurate else 'MISMATCH'} ({errors})"


def _rows(name: str, measurement: Measurement) -> Iterator[dict[str, str]]:
    ours = measurement.fastest(STEPWELL)
    for label, figures in measurement.compilers.items():
        yield {
            "workload": name,
            "compiler": label,
            "ms a\nstep": number(figures.step_ms, "{:.3f}"),
            "tokens\na second": number(figures.tokens_per_second, "{:.0f}"),
            "first\ncall, s": number(figures.first_call_s, "{:.1f}"),
            "warm,\ns": number(figures.warm_first_call_s, "{:.1f}"),
            "Dynamo's part\nof warm, s": number(figures.warm_tracing_s, "{:.1f}"),
            "Stepwell's\nspeed-up": number(figures.step_ms, "{:.2f}x", ours)
            if ours and figures.step_ms != ours
            else "",
            "peak,\nMiB": number(figures.peak_bytes, "{:.0f}", _MEGABYTE),
            "kernels": number(figures.kernels, "{:.0f}"),
            "against float64": verdict(figures),
        }


def print_notes(measurement: Measurement, prefix: str, out: Console, brief: bool = False) -> None:
    for label, figures in measurement.compilers.items():
        if figures.failure:
            failure = textwrap.shorten(figures.failure, _BRIEF_FAILURE) if brief else figures.failure
            out.print(f"{prefix}{label} failed: {failure}", soft_wrap=True)
        if figures.fallbacks:
            out.print(f"{prefix}{label} left to ATen: {figures.fallbacks}", soft_wrap=True)
        if (grown := (figures.grown_bytes or 0) // _MEGABYTE) > 0:
            out.print(f"{prefix}{label} held {grown} MiB more after the timed steps than before")


def print_workloads(workloads: Mapping[str, Measurement], out: Console) -> None:
    _print_table([row for name, each in workloads.items() for row in _rows(name, each)], out)
    for name, measurement in workloads.items():
        out.print(f"{name}: {measurement.description}", soft_wrap=True)
        print_notes(measurement, "  ", out)


def _change(old: float | None, new: float | None) -> float | None:
    """In percent."""
    return 100 * (new / old - 1) if old and new else None


def print_comparison(old: Results, new: Results, threshold: float, out: Console) -> bool:
    """Whether Stepwell is nowhere slower or larger by more than `threshold` percent, nor newly wrong."""
    rows, regressed = [], False
    for name, measurement in new.workloads.items():
        earlier = old.workloads.get(name, Measurement())
        for label, after in measurement.compilers.items():
            if not (before := earlier.compilers.get(label)):
                continue
            time, memory = (
                _change(before.step_ms, after.step_ms),
                _change(before.peak_bytes, after.peak_bytes),
            )
            signs = {
                "slower": (time or 0) > threshold,
                "more memory": (memory or 0) > threshold,
                "fails": before.passed and not after.passed,
            }
            worse = [sign for sign, shows in signs.items() if shows and label.startswith(STEPWELL)]
            regressed |= bool(worse)
            fine = "ok" if label.startswith(STEPWELL) else ""
            rows.append(
                {
                    "workload": name,
                    "compiler": label,
                    "ms before": number(before.step_ms, "{:.3f}"),
                    "ms now": number(after.step_ms, "{:.3f}"),
                    "time": number(time, "{:+.1f}%"),
                    "memory": number(memory, "{:+.1f}%"),
                    "first call": number(_change(before.first_call_s, after.first_call_s), "{:+.0f}%"),
                    "verdict": f"REGRESSION: {', '.join(worse)}" if worse else fine,
                }
            )
    if not any(row["verdict"] for row in rows):
        raise StepwellError("the two runs have no workload and mode of Stepwell in common")
    _print_table(rows, out)
    if old.machine != new.machine:
        out.print(f"The earlier run was on another machine: {old.machine}", soft_wrap=True)
    if missing := [name for name in old.workloads if name not in new.workloads]:
        out.print(f"Only in the earlier run: {', '.join(missing)}", soft_wrap=True)
    return not regressed
