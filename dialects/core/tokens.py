"""Text as a stream of tokens that know their locations, and the limits on what is read."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn, TypeVar

from stepwell.dialects.core.errors import IRError
from stepwell.dialects.core.origins import Source

T = TypeVar("T")

LONGEST_TEXT = 32 << 20
TOO_LONG = f"the text is longer than the limit of {LONGEST_TEXT >> 20} MiB"
DEEPEST_NESTING = 64
"""Of regions and of brackets in an index, together."""
TOO_DEEP = f"this is nested deeper than the limit of {DEEPEST_NESTING}"

TOKEN = re.compile(
    r"""\s*+ (?: \#.* | (
        "(?:[^"\\]|\\.)*+"? | (?<![\w)])%\w+ | \$?[A-Za-z_][\w.]* | \d+(?:\.\d*)?(?:[eE][-+]?\d+)?
        | // | <= | >= | -> | \S ))""",
    re.VERBOSE,
)
END_OF_LINE, END_OF_TEXT = "the end of the line", "the end of the text"

LINE_BREAK = re.compile(r"\r\n?|\n")
_SOURCE_COMMENT = re.compile(r'# from ("(?:[^"\\]|\\.)*+"):(\d{1,9})(?: ([\w.]+))?$')
_EXCERPT = 50
"""How much of a long line an error shows on each side of its column."""

Location = tuple[int, int]
"""The number of a line, from 0, and of a token in it."""


class Tokens:
    """Lines are split as they are reached, so an early mistake is refused at once."""

    def __init__(self, text: str, file: str, has_limits: bool) -> None:
        self.file, self.has_limits, self.depth = file, has_limits, 0
        if has_limits and len(text) > LONGEST_TEXT:
            where = f"{file}:1:1" if file else "line 1"
            raise IRError(f"{where}: {TOO_LONG}")
        self.lines = LINE_BREAK.split(text.removeprefix("\ufeff").rstrip())
        self.line, self.position, self.words = -1, 0, list[str]()
        self._next_line()

    def _next_line(self) -> None:
        for line in range(self.line + 1, len(self.lines)):
            if words := list(filter(None, TOKEN.findall(self.lines[line].rstrip()))):
                self.line, self.position, self.words = line, 0, [*words, END_OF_LINE, END_OF_LINE]
                return
        self.line, self.position, self.words = len(self.lines), 0, [END_OF_TEXT] * 2

    @property
    def location(self) -> Location:
        return self.line, self.position

    def peek(self, ahead: int = 0) -> str:
        return self.words[self.position + ahead]

    def take(self) -> str:
        word = self.words[self.position]
        if word is END_OF_TEXT:
            self.fail("the text ends too early")
        if word is END_OF_LINE:
            self._next_line()
        else:
            self.position += 1
        return word

    def accept(self, text: str) -> bool:
        return self.words[self.position] == text and bool(self.take())

    def expect(self, text: str) -> None:
        if not self.accept(text):
            self.unexpected(text if text is END_OF_LINE else f"`{text}`")

    def items(self, read: Callable[[], T], closer: str | None = None) -> tuple[T, ...]:
        """A list with commas between its items, up to and including `closer`."""
        items: list[T] = []
        if self.peek() not in ("]", ")", "}", ">", END_OF_LINE):
            items.append(read())
            while self.accept(","):
                items.append(read())
        if closer:
            self.expect(closer)
        return tuple(items)

    @contextmanager
    def nested(self) -> Iterator[None]:
        self.depth += 1
        if self.depth > DEEPEST_NESTING:
            self.past_limit(TOO_DEEP)
        yield
        self.depth -= 1

    def source(self, line: int) -> Source | None:
        """Where the op on a line came from: what its comment says, or else the line itself."""
        text = self.lines[line].rstrip()
        if comment := _SOURCE_COMMENT.match(text, max(text.find('# from "'), 0)):
            with suppress(ValueError):
                return Source(json.loads(comment[1]), int(comment[2]), comment[3] or "")
        return Source(self.file, line + 1) if self.file else None

    def unexpected(self, wanted: str) -> NoReturn:
        found = self.peek()
        shown = found if found in (END_OF_LINE, END_OF_TEXT) else f"`{_printable(found[:_EXCERPT])}`"
        self.fail(f"expected {wanted}, found {shown}")

    def past_limit(self, message: str) -> None:
        if self.has_limits:
            self.fail(message)

    def fail(self, message: str, location: Location | None = None) -> NoReturn:
        number, position = location or self.location
        line = self.lines[min(number, len(self.lines) - 1)].rstrip()
        starts = [match.start(1) for match in TOKEN.finditer(line) if match[1]]
        column = starts[position] if number < len(self.lines) and position < len(starts) else len(line)
        number, start = min(number + 1, len(self.lines)), max(column - _EXCERPT, 0)
        where = f"{self.file}:{number}:{column + 1}" if self.file else f"line {number}"
        excerpt = f"\n  {_printable(line[start : column + _EXCERPT])}\n  {' ' * (column - start)}^"
        raise IRError(f"{where}: {message}{excerpt if line else ''}") from None


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else " " if c.isspace() else "?" for c in text)
