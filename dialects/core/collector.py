"""Building IR makes many objects that live on, and Python's collector would visit them over and over."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

RARELY = 50_000
"""Allocations between collections. Python's default is some hundreds, and costs a third of a compile."""


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """The collector serves the whole process, so it stays on, and other threads' cycles are still freed.

    Only the first of several threads changes the threshold, and so only that one puts it back.
    """
    usual = gc.get_threshold()[0]
    if is_ours := 0 < usual < RARELY:
        gc.set_threshold(RARELY)
    try:
        yield
    finally:
        if is_ours:
            gc.set_threshold(usual)
