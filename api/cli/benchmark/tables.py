"""Results as a table, and two runs side by side."""

from collections.abc import Iterator, Mapping, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

from stepwell.cli.benchmark.results import STEPWELL, Figures, Measurement, Results
from stepwell.dialects.core.errors import StepwellError

_NAMES = ("workload", "compiler")
_MEGABYTE = 1 << 20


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


def _number(value: float | None, form: str, unit: float = 1) -> str:
    return "" if value is None else form.format(value / unit)


def _verdict(figures: Figures) -> str:
    if figures.failure or figures.accurate is None:
        return "FAILED" if figures.failure else ""
    errors = f"error {_number(figures.error, '{:.1e}')}, eager's {_number(figures.eager_error, '{:.1e}')}"
    return f"{'ok' if figures.accurate else 'MISMATCH'} ({errors})"


def _rows(name: str, measurement: Measurement) -> Iterator[dict[str, str]]:
    ours = measurement.fastest(STEPWELL)
    for label, figures in measurement.compilers.items():
        yield {
            "workload": name,
            "compiler": label,
            "ms a\nstep": _number(figures.step_ms, "{:.3f}"),
            "tokens\na second": _number(figures.tokens_per_second, "{:.0f}"),
            "first\ncall, s": _number(figures.first_call_s, "{:.1f}"),
            "warm,\ns": _number(figures.warm_first_call_s, "{:.1f}"),
            "Dynamo's part\nof warm, s": _number(figures.warm_tracing_s, "{:.1f}"),
            "Stepwell's\nspeed-up": _number(figures.step_ms, "{:.2f}x", ours)
            if ours and figures.step_ms != ours
            else "",
            "peak,\nMiB": _number(figures.peak_bytes, "{:.0f}", _MEGABYTE),
            "kernels": _number(figures.kernels, "{:.0f}"),
            "against float64": _verdict(figures),
        }


def print_results(results: Results, out: Console) -> None:
    out.print(f"{results.machine}; {results.method}")
    _print_table([row for name, each in results.workloads.items() for row in _rows(name, each)], out)
    for name, measurement in results.workloads.items():
        out.print(f"{name}: {measurement.description}", soft_wrap=True)
        for label, figures in measurement.compilers.items():
            if figures.failure:
                out.print(f"  {label} failed: {figures.failure}", soft_wrap=True)
            if (grown := (figures.grown_bytes or 0) // _MEGABYTE) > 0:
                out.print(f"  {label} held {grown} MiB more after the timed steps than before")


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
            rows.append(
                {
                    "workload": name,
                    "compiler": label,
                    "ms before": _number(before.step_ms, "{:.3f}"),
                    "ms now": _number(after.step_ms, "{:.3f}"),
                    "time": _number(time, "{:+.1f}%"),
                    "memory": _number(memory, "{:+.1f}%"),
                    "first call": _number(_change(before.first_call_s, after.first_call_s), "{:+.0f}%"),
                    "verdict": f"REGRESSION: {', '.join(worse)}"
                    if worse
                    else "ok" * label.startswith(STEPWELL),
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
