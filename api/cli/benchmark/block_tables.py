"""Blocks as a table with the worst first, and the kernels of each."""

import statistics
from collections.abc import Mapping, Sequence

from rich.console import Console

from stepwell.cli.benchmark.results import EAGER, INDUCTOR, STEPWELL, Figures, KernelFigures, Measurement
from stepwell.cli.benchmark.tables import number, print_notes, verdict

LONG_MS = 0.03
"""A shorter block mostly measures the price of a launch."""
_TUNED = f"{STEPWELL} max-autotune"


def _print_columns(rows: Sequence[Mapping[str, str]], prose: int, out: Console) -> None:
    """The last `prose` columns are text, and come unwrapped, so that a name can be copied."""
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    texts = list(rows[0])[-prose:]
    widths = {heading: max(len(heading), *(len(row[heading]) for row in rows)) for heading in headings}
    for row in {heading: heading for heading in headings}, *rows:
        cells = (row[h].ljust(widths[h]) if h in texts else row[h].rjust(widths[h]) for h in headings)
        out.print("  ".join(cells).rstrip(), soft_wrap=True)


def _microseconds(milliseconds: float | None) -> str:
    return number(milliseconds, "{:.1f}", 1e-3)


def _ratio(first: float | None, second: float | None) -> float | None:
    return first / second if first and second else None


def _ours(block: Measurement) -> Figures:
    """In the first mode that was asked for."""
    return next(iter(block.of(STEPWELL).values()), Figures())


def _peer_ms(block: Measurement) -> float | None:
    return min(filter(None, map(block.fastest, (EAGER, INDUCTOR))), default=None)


def _our_ms(block: Measurement) -> float | None:
    """A wrong result does not count."""
    return _ours(block).step_ms if _ours(block).passed else None


def _floor_ms(block: Measurement) -> float | None:
    return block.block.floor_ms if block.block else None


def _speed(block: Measurement) -> float | None:
    return _ratio(_peer_ms(block), _our_ms(block))


def _share_of_floor(block: Measurement) -> float | None:
    return _ratio(_floor_ms(block), _our_ms(block))


def _share_of_tuned(block: Measurement) -> float | None:
    tuned = block.compilers.get(_TUNED)
    return (
        _ratio(tuned.step_ms, _our_ms(block))
        if tuned and tuned.passed and tuned is not _ours(block)
        else None
    )


def _check(block: Measurement) -> str:
    verdicts = [verdict(each).partition(" ")[0] for each in block.of(STEPWELL).values()]
    return next((each for each in verdicts if each != "ok"), "ok")


def _row(name: str, block: Measurement, labels: Sequence[str]) -> dict[str, str]:
    return {
        **{label: _microseconds(block.compilers.get(label, Figures()).step_ms) for label in labels},
        "floor": _microseconds(_floor_ms(block)),
        "speed": number(_speed(block), "{:.2f}"),
        "of floor": number(_share_of_floor(block), "{:.2f}"),
        "of tuned": number(_share_of_tuned(block), "{:.2f}"),
        "kernels": number(_ours(block).kernels, "{:.0f}"),
        "check": _check(block),
        "block": name,
    }


def _kernel_row(kernel: KernelFigures) -> dict[str, str]:
    return {
        "us": _microseconds(kernel.ms),
        "floor": _microseconds(kernel.floor_ms),
        "launches": str(kernel.launches),
        "MB": number(kernel.bytes, "{:.1f}", 1e6),
        "registers": number(kernel.registers, "{:.0f}"),
        "spills": number(kernel.spills or None, "{:.0f}"),
        "kernel": kernel.name,
        "operators; schedule": f"{kernel.operators}; {kernel.schedule}",
    }


def _print_mean(what: str, ratios: Sequence[float | None], out: Console) -> None:
    if known := [ratio for ratio in ratios if ratio]:
        mean = statistics.geometric_mean(known)
        counted = f"{len(known)} of {len(ratios)}"
        out.print(f"{what}: {mean:.2f} in geometric mean over {counted}, and {min(known):.2f} at worst")


def print_blocks(blocks: Mapping[str, Measurement], out: Console) -> None:
    """The table and the means come last, where a long output ends."""
    ranked = sorted(blocks.items(), key=lambda item: _speed(item[1]) or _share_of_floor(item[1]) or 0)
    for name, block in ranked:
        if block.block and block.block.kernels:
            out.print(f"\nThe kernels of {name}, each timed alone:", soft_wrap=True)
            _print_columns([_kernel_row(each) for each in block.block.kernels], 2, out)
    out.print("\nMicroseconds a step. The speed is the faster peer's time divided by Stepwell's.")
    labels = list(dict.fromkeys(label for block in blocks.values() for label in block.compilers))
    _print_columns([_row(name, block, labels) for name, block in ranked], 2, out)
    for name, block in ranked:
        print_notes(block, f"{name}: ", out, brief=True)
        for label, figures in block.compilers.items():
            if figures.accurate is False:
                out.print(f"{name}: {label}: {verdict(figures)}", soft_wrap=True)
        if block.block and block.block.kernels_failure:
            out.print(f"{name}: timing its kernels failed: {block.block.kernels_failure}", soft_wrap=True)
    every = list(blocks.values())
    long = [block for block in every if (_peer_ms(block) or 0) > LONG_MS]
    _print_mean("Speed", [_speed(block) for block in every], out)
    if len(long) < len(every):
        _print_mean(f"Speed where the peer takes over {1000 * LONG_MS:.0f} us", [*map(_speed, long)], out)
    _print_mean("The floor's time over ours", [_share_of_floor(block) for block in every], out)
    _print_mean("The tuned time over ours", [_share_of_tuned(block) for block in every], out)
