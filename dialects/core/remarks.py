"""What a pass decided, and why, for whoever is listening."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from stepwell.dialects.core.ir import Op


class Remark(NamedTuple):
    topic: str
    """One of "fused", "refused", "declined" and "cached"."""
    ops: tuple[Op, ...]
    """Valid only until the pass goes on."""
    reason: str


_listeners: ContextVar[tuple[Callable[[Remark], None], ...]] = ContextVar("listeners", default=())


def remark(topic: str, *ops: Op, reason: object = "") -> None:
    for listener in _listeners.get():
        listener(Remark(topic, ops, str(reason)))


@contextmanager
def listening(listener: Callable[[Remark], None]) -> Iterator[None]:
    token = _listeners.set((*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)
