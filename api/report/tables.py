"""A report in brief, for a terminal or a notebook."""

import io
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from html import escape
from typing import Literal, NamedTuple

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from stepwell.report.findings import Findings
from stepwell.report.records import Kernel

SLOWEST_STEPS, WORST_KERNELS = 5, 10
WIDTH = 120

NOTHING_COMPILED = (
    'Nothing was compiled. Either no function under torch.compile(backend="stepwell") ran an op on tensors, '
    "or it had been compiled before: torch.compiler.reset() forgets that. "
    "torch.compile(model).generate() calls the original model, so use model.compile() there."
)


class Section(NamedTuple):
    title: str
    columns: Sequence[str]
    """Those that start with ">" are aligned to the right."""
    rows: Sequence[Sequence[object]]


def _count(number: float) -> str:
    power = min(len(str(int(number))) - 1, 14) // 3
    return f"{number / 1000**power:.3g}{' KMGT'[power]}".strip()


def _tile(kernel: Kernel) -> str:
    return " ".join(f"{label}={extent}" for label, extent in kernel.tile.items())


def _microseconds(seconds: float | None) -> str | None:
    return None if seconds is None else f"{seconds * 1e6:.1f} us"


def _losses(kernels: Sequence[Kernel]) -> Section:
    worst = sorted((k for k in kernels if k.lost_seconds), key=lambda k: -(k.lost_seconds or 0))[
        :WORST_KERNELS
    ]
    rows = [
        (
            k.name,
            *map(_microseconds, (k.lost_seconds, k.seconds, k.roofline_seconds, k.estimated_seconds)),
            k.bound,
        )
        for k in worst
    ]
    return Section(
        "Furthest from their rooflines",
        ("kernel", ">lost in all", ">time", ">roofline", ">estimate", "bound"),
        rows,
    )


def _kernels(kernels: Sequence[Kernel]) -> Section:
    columns: dict[str, list[object]] = {
        ">launches": [k.launches for k in kernels],
        "kernel": [k.name for k in kernels],
        "tile": list(map(_tile, kernels)),
        ">bytes": [decimal(k.bytes) for k in kernels],
        ">FLOPs": [_count(k.flops) for k in kernels],
        ">registers": [k.registers for k in kernels],
        ">spills": [k.spills for k in kernels],
        ">time": [_microseconds(k.seconds) for k in kernels],
        ">of roofline": [
            k.seconds and k.roofline_seconds and f"{k.roofline_seconds / k.seconds:.0%}" for k in kernels
        ],
        "source": [os.path.basename(k.sources[0]) if k.sources else None for k in kernels],
    }
    columns = {name: cells for name, cells in columns.items() if any(cell is not None for cell in cells)}
    return Section("Kernels", list(columns), list(zip(*columns.values(), strict=True)))


def scratch_bytes(report: Findings) -> int:
    """The size of the largest arena."""
    return max((b.offset + b.bytes for b in report.buffers if b.arena is not None), default=0)


def _facts(report: Findings, targets: Sequence[str]) -> Iterator[str]:
    kernels, in_arenas = report.kernels, sum(b.bytes for b in report.buffers if b.arena is not None)
    if targets:
        yield f"target: {', '.join(targets)}"
    if not report.graphs:
        yield NOTHING_COMPILED
        return
    yield f"graphs: {len(report.graphs)} ({', '.join(report.graphs)})"
    yield f"kernels: {len(kernels)} (launches: {sum(kernel.launches for kernel in kernels)})"
    if seconds := sum((kernel.seconds or 0) * kernel.launches for kernel in kernels):
        yield f"time in kernels: {seconds * 1e6:.1f} us, each timed alone"
    if any(step.level == "machine" for step in report.steps):
        yield f"cache hits: {sum(1 for kernel in kernels if kernel.cached)} of {len(kernels)} kernels"
    refused = Counter(fusion.refusal is not None for fusion in report.fusions if fusion.final)
    yield f"fusions: {refused[False]} (refused: {refused[True]})"
    yield f"scratch memory: {decimal(scratch_bytes(report))}, for {decimal(in_arenas)} of buffers"
    yield f"fallbacks: {len(report.fallbacks)}"


def _sections(report: Findings) -> list[Section]:
    refusals = Counter(fusion.refusal for fusion in report.fusions if fusion.refusal and fusion.final)
    declined = Counter(reason for kernel in report.kernels for reason in kernel.declined)
    seconds = defaultdict[str, float](float)
    for step in report.steps:
        seconds[f"{step.level}/{step.name}"] += step.seconds
    slowest = sorted(seconds.items(), key=lambda item: -item[1])[:SLOWEST_STEPS]
    events = {
        "Graph breaks": report.graph_breaks,
        "Recompiles": report.recompiles,
        "Frames left in eager": report.eager_frames,
    }
    sections = [
        _kernels(report.kernels),
        _losses(report.kernels),
        Section("Refused fusions", (">times", "reason"), [(n, why) for why, n in refusals.most_common()]),
        Section(
            "Declined by passes", (">kernels", "reason"), [(n, why) for why, n in declined.most_common()]
        ),
        Section(
            "Fallbacks",
            (">times", "op", "source", "reason"),
            [(n, f.op, f.source, f.reason) for f, n in Counter(report.fallbacks).items()],
        ),
        *(
            Section(title, ("source", "reason"), [(event.source, event.reason) for event in each])
            for title, each in events.items()
        ),
        Section(
            f"Slowest steps, of {sum(seconds.values()):.2f} s in all",
            (">time", "step"),
            [(f"{time * 1e3:.1f} ms", name) for name, time in slowest],
        ),
    ]
    return [section for section in sections if section.rows]


def _cell(cell: object) -> str:
    return "" if cell is None else str(cell)


def as_text(report: Findings, targets: Sequence[str]) -> str:
    text = io.StringIO()
    console = Console(
        file=text,
        width=WIDTH,
        markup=False,
        emoji=False,
        highlight=False,
        color_system=None,
        force_jupyter=False,
    )
    console.print("\n".join(_facts(report, targets)))
    for title, columns, rows in _sections(report):
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=0, safe_box=True)
        for name in columns:
            wraps = name in ("source", "reason", "tile")
            justify: Literal["left", "right"] = "right" if name.startswith(">") else "left"
            table.add_column(name.lstrip(">"), justify=justify, no_wrap=not wraps, overflow="fold")
        for row in rows:
            table.add_row(*map(_cell, row))
        console.print(f"\n{title}", table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def as_html(report: Findings, targets: Sequence[str]) -> str:
    """Plain tables, which take the notebook's own style."""

    def line(tag: str, columns: Sequence[str], cells: Sequence[object]) -> str:
        sides = ("right" if name.startswith(">") else "left" for name in columns)
        pairs = zip(sides, map(escape, map(_cell, cells)), strict=True)
        return (
            "<tr>" + "".join(f'<{tag} style="text-align: {s}">{text}</{tag}>' for s, text in pairs) + "</tr>"
        )

    parts = [f"<p>{'<br>'.join(map(escape, _facts(report, targets)))}</p>"]
    for title, columns, rows in _sections(report):
        head = line("th", columns, [name.lstrip(">") for name in columns])
        body = "".join(line("td", columns, row) for row in rows)
        parts.append(f"<h4>{escape(title)}</h4><table><thead>{head}</thead><tbody>{body}</tbody></table>")
    return "\n".join(parts)
