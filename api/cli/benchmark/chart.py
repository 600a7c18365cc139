"""A chart of each compiler's best mode, as a speed-up over eager."""

from pathlib import Path
from typing import Any

from stepwell.cli.benchmark.results import EAGER, INDUCTOR, STEPWELL, Results
from stepwell.dialects.core.errors import StepwellError

FORMATS = (".svg", ".png", ".pdf")
_COLOURS = {EAGER: "#b8bec6", INDUCTOR: "#e0a040", STEPWELL: "#1f6fb2"}
_STYLE: Any = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "stepwell", "font.size": 9}


def require_drawable(path: Path) -> None:
    """Called before a run, which is long."""
    if path.suffix.lower() not in FORMATS:
        raise StepwellError(f"a chart's name ends in one of {', '.join(FORMATS)}, and {path} does not")
    import matplotlib  # noqa: F401


def draw(results: Results, path: Path) -> None:
    """Without eager's times, the slowest compiler takes its place."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    times = {
        name: {family: ms for family in _COLOURS if (ms := measurement.fastest(family))}
        for name, measurement in results.workloads.items()
    }
    families = [family for family in _COLOURS if any(family in row for row in times.values())]
    if not families:
        raise StepwellError("there is no time to draw")
    with rc_context(_STYLE):
        figure = Figure((7.5, 1.1 + 0.21 * len(times) * (len(families) + 0.5)), layout="constrained")
        axes, height = figure.subplots(), 0.84 / len(families)
        for rank, family in enumerate(families):
            rows = {place: row for place, row in enumerate(times.values()) if family in row}
            places = [place + (rank - (len(families) - 1) / 2) * height for place in rows]
            gains = [row.get(EAGER, max(row.values())) / row[family] for row in rows.values()]
            bars = axes.barh(places, gains, 0.9 * height, color=_COLOURS[family], label=family.capitalize())
            axes.bar_label(bars, [f"{row[family]:.3g} ms" for row in rows.values()], padding=3, fontsize=8)
        has_eager = all(EAGER in row for row in times.values())
        axes.set_xlabel(f"Speed-up over {'eager' if has_eager else 'the slowest'} ({results.machine})")
        axes.set_yticks(range(len(times)), list(times))
        axes.invert_yaxis()
        axes.margins(x=0.12, y=0.02)
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside upper center", ncols=len(families), frameon=False)
        try:
            figure.savefig(path)
        except OSError as error:
            raise StepwellError(f"cannot write {path}: {error.strerror}") from None
