"""Giving up on one slow compiler, so that the others are still timed."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from stepwell.dialects.core.errors import StepwellError


class _Expired(BaseException):
    """Inductor's tuning would take an `Exception` for one candidate's failure, and go on."""


def _expire(*_: object) -> NoReturn:
    raise _Expired


def overdue(seconds: int, doing: str) -> str:
    return f"{doing} took more than {seconds} s"


@contextmanager
def time_limit(seconds: int, doing: str, ends_process: bool = False) -> Iterator[None]:
    """An exception cannot interrupt a backward pass or a wait for threads, but the end of the process can."""
    if not seconds:
        yield
        return
    earlier = signal.signal(signal.SIGALRM, signal.SIG_DFL if ends_process else _expire)
    signal.alarm(seconds)
    try:
        yield
    except _Expired:
        raise StepwellError(overdue(seconds, doing)) from None
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, earlier)
