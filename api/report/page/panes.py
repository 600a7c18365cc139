"""The levels side by side. Lines are numbered through all panes, and each knows its parents further left."""

import ast
import linecache
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from pygments.lexers.python import PythonLexer
from pygments.token import Comment, Keyword, Name, Number, String, is_token_subtype

from stepwell.dialects.core.origins import Origin, Source
from stepwell.report.recording import Recording

CONTEXT = 2
LONGEST_FUNCTION = 150
_STYLES = {Comment: "comment", Keyword: "word", Name.Function: "op", Number: "number", String: "string"}

Tokens = list[tuple[str, str]]


@dataclass
class Pane:
    title: str
    language: str
    start: int
    lines: list[str] = field(default_factory=list)
    parents: list[list[int] | int] = field(default_factory=list)
    """A lone parent stands by itself, and -1 means none, as there may be half a million lines."""
    sections: list[tuple[int, str]] = field(default_factory=list)
    """Where each file or function starts."""
    numbers: list[int] = field(default_factory=list)
    """For source files, each line's number there. A heading or a gap has 0."""
    tokens: list[Tokens | None] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.start + len(self.lines)

    def add(self, text: str, parents: Collection[int] = ()) -> int:
        self.lines.append(text)
        self.parents.append(sorted(parents) if len(parents) > 1 else next(iter(parents), -1))
        return self.end - 1

    def begin(self, section: str) -> None:
        if self.lines and not self.numbers:
            self.add("")
        self.sections.append((len(self.lines), section))


def _highlighted(lines: list[str]) -> list[Tokens]:
    rows: list[Tokens] = [[]]
    for kind, text in PythonLexer(stripnl=False).get_tokens("\n".join(lines)):
        style = next((style for parent, style in _STYLES.items() if is_token_subtype(kind, parent)), "")
        first, *others = text.split("\n")
        rows[-1].append((style, first))
        rows += ([(style, part)] for part in others)
    return rows


def _shown(lines: list[str], used: set[int], is_python: bool) -> list[int]:
    """The lines that were used, with the functions around them."""
    spans: list[range] = []
    try:
        nodes = ast.walk(ast.parse("\n".join(lines))) if is_python else iter(())
        spans = [range(n.lineno, (n.end_lineno or 0) + 1) for n in nodes if isinstance(n, ast.FunctionDef)]
    except (SyntaxError, ValueError):
        pass  # The file has changed since, or is a notebook's cell with magics.
    shown = set(used)
    for line in used:
        # The walk goes breadth first, so the last is the innermost.
        around = [span for span in spans if line in span and len(span) <= LONGEST_FUNCTION]
        near = range(max(line - CONTEXT, 1), min(line + CONTEXT, len(lines)) + 1)
        shown |= set(around[-1] if around else near)
    return sorted(shown)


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


def _source_pane(used: dict[str, set[int]]) -> tuple[Pane, dict[str, int]]:
    pane, locations = Pane("Source", "ir", 0), {}

    def add(text: str, number: int = 0, tokens: Tokens | None = None) -> int:
        pane.numbers.append(number)
        pane.tokens.append(tokens)
        return pane.add(text)

    for file, numbers in used.items():
        lines, is_python = (
            [line.rstrip("\r\n") for line in linecache.getlines(file)],
            not file.endswith(".sw"),
        )
        tokens, previous = _highlighted(lines) if is_python else [], 0
        pane.begin(file)
        add(file, 0, [("heading", os.path.basename(file))])
        for number in _shown(lines, numbers, is_python):
            if previous and number > previous + 1:
                add("")
            is_there, previous = 1 <= number <= len(lines), number
            text = lines[number - 1] if is_there else "# This line is not at hand."
            locations[f"{file}:{number}"] = add(
                text, number, tokens[number - 1] if is_there and tokens else None
            )
    return pane, locations


def panes_of(recording: Recording) -> tuple[list[Pane], dict[str, int]]:
    """The panes that have lines, and the line for each "file:number" of the source."""
    levels = {level: recording.rows(level) for level in ("graph", "loop", "tile")}
    # The host program does not change below the loop level.
    listings = recording.listings()
    levels["tile"] = {label: levels["tile"][label] for label in listings}
    every = (
        row
        for functions in levels.values()
        for copies in functions.values()
        for rows in copies
        for row in rows
    )
    marks = dict.fromkeys(row.mark for row in every if row.mark)
    parents = {mark: list(_nearest(mark, marks)) for mark in marks}
    used: dict[str, set[int]] = {}
    for source in (each for found in parents.values() for each in found if isinstance(each, Source)):
        if source.file:
            used.setdefault(source.file, set()).add(source.line)
    source_pane, locations = _source_pane(used)
    panes, line_of = [source_pane], dict[Origin, int]()
    on_gpu = "ptx" in recording.levels
    for title, functions in zip(("Graph", "Loop", "GPU" if on_gpu else "CPU"), levels.values(), strict=True):
        panes.append(pane := Pane(title, "ir", panes[-1].end))
        for label, copies in functions.items():
            pane.begin(label)
            for rows in zip(*copies, strict=False):
                own = [row.mark for row in rows if row.mark]
                found = (
                    locations.get(p.location) if isinstance(p, Source) else line_of.get(p)
                    for m in own
                    for p in parents[m]
                )
                line_of |= dict.fromkeys(own, pane.add(rows[0].text, {n for n in found if n is not None}))
    starts = {label: panes[-1].start + line for line, label in panes[-1].sections}
    panes.append(pane := Pane(*(("PTX", "ptx") if on_gpu else ("LLVM", "llvm")), panes[-1].end))
    for label, listing in listings.items():
        pane.begin(label)
        for text, line in listing.ptx or listing.llvm:
            if text.strip() and "inline asm" not in text:
                pane.add(text, () if line is None else (starts[label] + line,))
    return [pane for pane in panes if pane.lines], locations
