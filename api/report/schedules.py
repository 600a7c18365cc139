"""A kernel's schedule as a report tells it: its tile, its blocks, and the candidates that it beat."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import asdict

from stepwell.backends.tuning.search import MOST_CANDIDATES
from stepwell.dialects.core.index import ceil_div
from stepwell.dialects.core.remarks import Remark, listening
from stepwell.dialects.loop.ops import Kernel
from stepwell.dialects.loop.schedule import Schedule
from stepwell.dialects.loop.windows import as_window
from stepwell.dialects.targets.gpu import Gpu
from stepwell.lowering.schedules.choose import candidates_for
from stepwell.lowering.schedules.shape import KernelShape
from stepwell.report.records import Candidate


def _labels(shape: KernelShape) -> dict[str, str]:
    """M, N and K, by the names of their axes. A later product of a chain adds an N2 or a K2."""
    found = None if as_window(shape.stages, shape.hint) else shape.products()
    if found is None:
        return {}
    labels = {found[0].name: "M"}
    for number, product in enumerate(found[1], 1):
        for axis, letter in ((product.n, "N"), (product.k, "K")):
            labels.setdefault(axis.name, f"{letter}{number}" if letter in labels.values() else letter)
    return labels


def _tile(schedule: Schedule, labels: dict[str, str]) -> dict[str, int]:
    others = {axis: extent for axis, extent in sorted(schedule.tile.items()) if axis not in labels}
    return {label: schedule.extent(axis) for axis, label in labels.items()} | others


def _blocks(shape: KernelShape, schedule: Schedule) -> int:
    sizes = {axis.name: size for axis, size in shape.size.items()}
    return math.prod(ceil_div(sizes[a], schedule.block.get(a, schedule.extent(a))) for a in schedule.grid)


def candidates(kernel: Kernel, gpu: Gpu | None) -> Iterator[Candidate]:
    """The scheduler's best first. A schedule that was pinned, and is none of them, comes last."""
    if kernel.schedule is None:
        return
    shape, remarks, seen = KernelShape(kernel), list[Remark](), list[Schedule]()
    labels = _labels(shape)
    with listening(remarks.append):
        offered = itertools.islice(candidates_for(kernel, gpu), MOST_CANDIDATES)
        estimated = [(schedule, remarks[-1].estimates[""] if remarks else None) for schedule in offered]
    for schedule, estimate in (*estimated, (kernel.schedule, None)):
        if schedule not in seen:
            seen.append(schedule)
            tile, blocks = _tile(schedule, labels), _blocks(shape, schedule)
            yield Candidate(asdict(schedule), tile, blocks, estimate, schedule == kernel.schedule)
