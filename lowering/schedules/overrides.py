"""The option `schedules`, by which a user fixes some or all fields of a kernel's schedule."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any

from stepwell.dialects.core.errors import IRError, StepwellError
from stepwell.dialects.core.index import round_up
from stepwell.dialects.core.module import Module
from stepwell.dialects.core.parser import Parser
from stepwell.dialects.core.printer import print_attribute
from stepwell.dialects.loop.ops import Kernel
from stepwell.dialects.loop.schedule import Schedule
from stepwell.lowering.settings import Settings

log = logging.getLogger("stepwell")

_mentioned: set[str] = set()
"""The kernel names that have matched a kernel, or that a warning has already named."""


def _changed(schedule: Schedule, changes: Mapping[str, Any]) -> Schedule:
    """Each change is printed and parsed back, so that the parser checks its type."""
    names = [field.name for field in fields(Schedule)]
    if unknown := [name for name in changes if name not in names]:
        raise StepwellError(f"a schedule has no {unknown[0]!r}; choose from {', '.join(map(repr, names))}")
    for name, given in changes.items():
        held: Any = tuple(given) if isinstance(given, list) else given
        try:
            text = print_attribute(replace(schedule, **{name: held}))
            parsed: Schedule = Parser(text).attribute(Schedule)
        except IRError:
            parsed = schedule
        if getattr(parsed, name) != held:
            raise StepwellError(f"{given!r} is not a value of a schedule's {name!r}")
        schedule = parsed
    return schedule


def _with_whole_tiles(schedule: Schedule) -> Schedule:
    blocks = {axis: round_up(n, max(schedule.extent(axis), 1)) for axis, n in schedule.block.items()}
    return replace(schedule, block=blocks)


def check_pins(pins: object) -> None:
    if not isinstance(pins, Mapping) or not all(
        type(name) is str and isinstance(pins[name], Mapping) for name in pins
    ):
        raise StepwellError(
            f"the option 'schedules' takes a dict such as {{'sum_1f2e3d4c': {{'warps': 8}}}}, not {pins!r}"
        )
    for changes in pins.values():
        _changed(Schedule("cpu"), changes)


def pin_schedules(settings: Settings, schedule: Callable[[Module], object], module: Module) -> None:
    """Fields that the user leaves out are those that the pass `schedule` would choose."""
    for kernel in module:
        if isinstance(kernel, Kernel) and kernel.label in settings.schedules:
            schedule(Module(copy := kernel.clone({})))
            assert copy.schedule is not None
            changes = settings.schedules[kernel.label]
            kernel.schedule = _changed(copy.schedule, changes)
            if "block" not in changes:
                kernel.schedule = _with_whole_tiles(kernel.schedule)
            try:
                same_target = kernel.schedule.target == copy.schedule.target
                kernel.require(same_target, f"it is compiled for {copy.schedule.target}")
                schedule(Module(kernel.clone({})))
            except IRError as error:
                raise StepwellError(f"the schedule pinned for {kernel.label} does not fit: {error}") from None
            _mentioned.add(kernel.label)
    for name in sorted(settings.schedules.keys() - _mentioned):
        _mentioned.add(name)
        log.warning("the option 'schedules' names %s, and no kernel compiled so far has that name", name)
