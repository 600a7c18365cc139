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


@contextmanager
def time_limit(seconds: int, doing: str) -> Iterator[None]:
    if not seconds:
        yield
        return
    earlier = signal.signal(signal.SIGALRM, _expire)
    signal.alarm(seconds)
    try:
        yield
    except _Expired:
        raise StepwellError(f"{doing} took more than {seconds} s") from None
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, earlier)
