"""Where ops come from.

Each op points at an `Origin`, and origins form a DAG whose roots are lines of the user's source. A clone, or
an op built in another's place, shares that op's origin. Origins are no part of an op's text or meaning, so
equal layers stay equal.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from types import TracebackType


class Origin:
    __slots__ = ("name", "parents")

    def __init__(self, parents: Iterable[Origin | None] = (), name: str = "") -> None:
        self.parents = tuple(filter(None, parents))
        self.name = name
        """The op of the level above, if this stands for the lowering of one."""


class Source(Origin):
    """A line of a file. In Python, with the ATen `operator` that it led to."""

    __slots__ = ("callers", "file", "line", "operator")

    def __init__(self, file: str, line: int, operator: str = "", callers: tuple[Source, ...] = ()) -> None:
        self.parents, self.name, self.file, self.line, self.operator = (), "", file, line, operator
        self.callers = callers
        """The lines whose calls led to this one, innermost first. Text does not keep them."""

    @property
    def location(self) -> str:
        return f"{self.file}:{self.line}" if self.file else ""

    def __str__(self) -> str:
        return " at ".join(filter(None, (self.operator, self.location)))


def joined(origins: Iterable[Origin | None]) -> Origin | None:
    """The origin of an op that does the work of several."""
    distinct = list(dict.fromkeys(filter(None, origins)))
    return Origin(distinct) if distinct[1:] else next(iter(distinct), None)


def lineage(origin: Origin | None) -> Iterator[Origin]:
    """`origin` and all behind it, depth first."""
    pending, seen = [origin] if origin else [], set[Origin]()
    while pending:
        if (each := pending.pop()) not in seen:
            seen.add(each)
            yield each
            pending += reversed(each.parents)


def sources(origin: Origin | None) -> Iterator[Source]:
    return (each for each in lineage(origin) if isinstance(each, Source))


def describe(origin: Origin | None, most: int = 4) -> str:
    """Such as "aten.add.Tensor at model.py:12", or nothing."""
    distinct = list(dict.fromkeys(map(str, sources(origin))))
    return ", ".join(distinct[:most]) + (f" and {len(distinct) - most} more" if distinct[most:] else "")


_WHILE = "while working on "


def blame(error: BaseException, origin: Origin | None) -> None:
    """Note on an error which of the user's lines led to it. The innermost blame stands."""
    blamed = any(note.startswith(_WHILE) for note in getattr(error, "__notes__", ()))
    if not blamed and (described := describe(origin)):
        error.add_note(_WHILE + described)


current: ContextVar[Origin | None] = ContextVar("origin", default=None)


class coming_from:
    """Ops made inside get this origin, and errors name it."""

    __slots__ = ("origin", "token")

    def __init__(self, origin: Origin | None) -> None:
        self.origin = origin or current.get()

    def __enter__(self) -> None:
        self.token = current.set(self.origin)

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        current.reset(self.token)
        if error is not None:
            blame(error, self.origin)
