"""One column of the Code tab. Lines are numbered through all panes, and know their parents further left."""

from collections.abc import Sequence
from dataclasses import dataclass, field

Tokens = list[tuple[str, str]]


@dataclass
class Pane:
    title: str
    language: str
    start: int
    lines: list[str] = field(default_factory=list)
    parents: list[Sequence[int] | int] = field(default_factory=list)
    """A lone parent stands by itself, and -1 means none, as there may be half a million lines."""
    callers: dict[int, Sequence[int]] = field(default_factory=dict)
    """For a line whose parent is Python, the lines whose calls led there."""
    sections: list[tuple[int, str]] = field(default_factory=list)
    """Where each file or function starts."""
    numbers: list[int] = field(default_factory=list)
    """For source files, each line's number there. A heading or a gap has 0."""
    tokens: list[Tokens | None] = field(default_factory=list)
    scopes: list[str] = field(default_factory=list)
    """For source files, the class and the function that each line is in."""
    spans: dict[int, tuple[int, int]] = field(default_factory=dict)
    """The lines that a click on one takes: all of a class, of a function or of a statement."""

    @property
    def end(self) -> int:
        return self.start + len(self.lines)

    def add(self, text: str, parents: Sequence[int] = ()) -> int:
        self.lines.append(text)
        self.parents.append(parents if len(parents) > 1 else next(iter(parents), -1))
        return self.end - 1

    def begin(self, section: str) -> None:
        if self.lines and not self.numbers:
            self.add("")
        self.sections.append((len(self.lines), section))
