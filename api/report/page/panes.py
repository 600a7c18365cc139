"""The levels side by side, with each line linked to those that it came from."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from stepwell.dialects.core.origins import Origin, Source
from stepwell.report.page.pane import Pane
from stepwell.report.page.source import source_pane
from stepwell.report.recording import Recording


def _nearest(origin: Origin, is_known: Collection[Origin]) -> Iterator[Origin]:
    """The closest ancestors that have lines of their own."""
    pending, seen = list(origin.parents), set[Origin]()
    while pending:
        if (each := pending.pop()) not in seen:
            seen.add(each)
            if each in is_known or isinstance(each, Source):
                yield each
            else:
                pending += each.parents


def _lines_used(origins: Iterable[Origin]) -> dict[str, set[int]]:
    """The files that gave the most ops come first, and those that only call others come last."""
    sources = [each for each in origins if isinstance(each, Source) and each.file]
    used: dict[str, set[int]] = {}
    for each in {frame for source in sources for frame in (source, *source.callers)}:
        used.setdefault(each.file, set()).add(each.line)
    counts = Counter(source.file for source in sources)
    return dict(sorted(used.items(), key=lambda item: (-counts[item[0]], item[0])))


def panes_of(recording: Recording) -> tuple[list[Pane], dict[str, int]]:
    """The panes that have lines, and the line for each "file:number" of the source."""
    levels = {level: recording.rows(level) for level in ("graph", "loop", "tile")}
    # The host program does not change below the loop level.
    listings = recording.listings()
    levels["tile"] = {label: levels["tile"][label] for label in listings}
    functions = (rows for level in levels.values() for copies in level.values() for rows in copies)
    marks = dict.fromkeys(row.mark for rows in functions for row in rows if row.mark)
    parents = {mark: list(_nearest(mark, marks)) for mark in marks}
    first, locations = source_pane(_lines_used(each for found in parents.values() for each in found))
    panes, line_of = [first], dict[Origin, int]()

    def lines_of(origins: Iterable[Origin]) -> list[int]:
        found = (
            locations.get(each.location) if isinstance(each, Source) else line_of.get(each)
            for each in origins
        )
        return sorted({line for line in found if line is not None})

    on_gpu = "ptx" in recording.levels
    for title, level in zip(("Graph", "Loop", "GPU" if on_gpu else "CPU"), levels.values(), strict=True):
        panes.append(pane := Pane(title, "ir", panes[-1].end))
        for label, copies in level.items():
            pane.begin(label)
            for rows in zip(*copies, strict=False):
                own = [row.mark for row in rows if row.mark]
                behind = [parent for mark in own for parent in parents[mark]]
                line = pane.add(rows[0].text, lines_of(behind))
                line_of |= dict.fromkeys(own, line)
                if callers := lines_of(
                    c for each in behind if isinstance(each, Source) for c in each.callers
                ):
                    pane.callers[line] = callers
    starts = {label: panes[-1].start + line for line, label in panes[-1].sections}
    panes.append(pane := Pane(*(("PTX", "ptx") if on_gpu else ("LLVM", "llvm")), panes[-1].end))
    for label, listing in listings.items():
        pane.begin(label)
        for text, number in listing.ptx or listing.llvm:
            if text.strip() and "inline asm" not in text:
                pane.add(text, () if number is None else (starts[label] + number,))
    return [pane for pane in panes if pane.lines], locations
