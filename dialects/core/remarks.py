"""What a pass decided, and why, for whoever is listening."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import StrEnum
from typing import Literal, NamedTuple, TypeVar

from stepwell.dialects.core.ir import Op

T = TypeVar("T")

Topic = Literal[
    "fused", "refused", "weighed", "split", "inlined", "outlined", "estimated", "declined", "cached"
]
"""Two nests were fused, or refused. Splitting a nest was weighed, and a new nest was split off an old one.
An op of a region was copied to where the region is run. A nest was outlined into a launch. A scheduler
estimated its next candidate. A pass declined what a kernel's schedule asks. Kernels were found in the
cache."""


class Unit(StrEnum):
    """What a cost model counts time in."""

    CYCLES = "cycles"
    FLOPS = "FLOPs"
    """Those that the whole machine could do in that time."""


class Estimate(NamedTuple):
    amount: float
    unit: Unit


class Remark(NamedTuple):
    topic: Topic
    ops: tuple[Op, ...]
    """Their regions are valid only until the pass goes on."""
    reason: str
    estimates: dict[str, Estimate]
    """Of the options that were compared, by their descriptions."""


_listeners: ContextVar[tuple[Callable[[Remark], None], ...]] = ContextVar("listeners", default=())


def remark(topic: Topic, *ops: Op, reason: object = "", estimates: dict[str, Estimate] | None = None) -> None:
    for listener in _listeners.get():
        listener(Remark(topic, ops, str(reason), estimates or {}))


@contextmanager
def listening(listener: Callable[[Remark], None]) -> Iterator[None]:
    token = _listeners.set((*_listeners.get(), listener))
    try:
        yield
    finally:
        _listeners.reset(token)


def cheapest_first(
    options: Iterable[T], cost: Callable[[T], float], unit: Unit, scale: float = 1
) -> Iterator[T]:
    """Each option comes after a remark of its cost, which `scale` converts to `unit`."""
    for amount, option in sorted(((cost(option), option) for option in options), key=lambda pair: pair[0]):
        remark("estimated", estimates={"": Estimate(amount * scale, unit)})
        yield option
