"""How a pass says why it does not do what a kernel's schedule asks."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from stepwell.dialects.core.remarks import remark
from stepwell.dialects.tile.ops import Kernel

log = logging.getLogger("stepwell.schedules")


class Declined(Exception):
    """Holds the reason. It is raised before the kernel is changed, so the kernel stays correct."""


def decline(kernel: Kernel, request: str, reason: object) -> None:
    """`request` is a field of the schedule, or a part of the machine such as "TMA"."""
    log.debug("%s: %s: %s", kernel.label, request, reason)
    remark("declined", kernel, reason=f"{request}: {reason}")


@contextmanager
def declining(kernel: Kernel, request: str) -> Iterator[None]:
    """Reports a `Declined` that ends the block, and goes on after it."""
    try:
        yield
    except Declined as reason:
        decline(kernel, request, reason)
