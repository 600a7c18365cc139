"""Contractions that slide a window over each channel, or over each small group of channels.

They have too little reuse for the tensor cores. What they have is overlap: neighbouring windows share loads.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stepwell.dialects.core.index import Index, Symbol, product, stride_along
from stepwell.dialects.core.ir import Op
from stepwell.dialects.loop.analysis import Contraction, cone, reusing_contractions
from stepwell.dialects.loop.ops import Load, Stage

Hint = Callable[[Index], int]
Strides = dict[Symbol, int]

MOST_FILTERS = 8
"""A group with more fills enough of a matrix instruction."""


@dataclass(frozen=True)
class Window:
    contraction: Contraction
    loads: tuple[Load, Load]
    """Of the image, and of what slides over it: a filter, or the gradient of the output."""
    strides: tuple[Strides, Strides]
    """Of each load, along the axes that move it."""
    taps: dict[Symbol, Symbol]
    """For each axis of positions, the shorter one that steps through the same addresses. One is reduced."""

    @property
    def stage(self) -> Stage:
        return self.contraction.stage

    @property
    def groups(self) -> list[Symbol]:
        """The parallel axes along which nothing is reused."""
        return [axis for axis in self.stage.parallel if all(axis in strides for strides in self.strides)]

    @property
    def across(self) -> Symbol:
        """The axis of groups or of positions whose neighbours are nearest in the image."""
        return min([*self.groups, *self.taps], key=self.strides[0].__getitem__)


def as_window(stages: Sequence[Stage], hint: Hint) -> Window | None:
    found = reusing_contractions(stages)
    if len(found) != 1 or sum(1 for stage in stages if stage.combiner) != 1:
        return None
    contraction, stage = found[0], found[0].stage
    loads = [largest_load(cone(stage, [factor.value.op]), hint) for factor in contraction.factors]
    for side in (0, 1):
        image, other = loads[side], loads[1 - side]
        if not image or not other:
            return None
        strides = _strides(image, stage, hint), _strides(other, stage, hint)
        if taps := _taps(contraction.own_axes(side), stage.reduce, strides[0], hint):
            window = Window(contraction, (image, other), strides, taps)
            filters = hint(product(axis.size for axis in contraction.own_axes(1 - side)))
            is_narrow = not contraction.is_product or (window.groups and filters <= MOST_FILTERS)
            return window if is_narrow else None
    return None


def largest_load(ops: list[Op], hint: Hint) -> Load | None:
    loads = (op for op in ops if isinstance(op, Load))
    return max(loads, key=lambda load: hint(load.buffer.tensor.numel), default=None)


def _strides(load: Load, stage: Stage, hint: Hint) -> Strides:
    found = {axis: stride_along(load.offset, axis) for axis in stage.declared}
    return {axis: abs(hint(stride)) for axis, stride in found.items() if stride is not None and hint(stride)}


def _taps(own: list[Symbol], reduced: Sequence[Symbol], strides: Strides, hint: Hint) -> dict[Symbol, Symbol]:
    """Pairs up axes whose ranges of addresses overlap, those with the most alike strides first."""
    pairs = [
        sorted((a, b), key=strides.__getitem__) for a in own for b in reduced if {a, b} <= strides.keys()
    ]
    taps: dict[Symbol, Symbol] = {}
    for near, far in sorted(pairs, key=lambda pair: strides[pair[1]] / strides[pair[0]]):
        if strides[far] < strides[near] * hint(near.size) and not {near, far} & {*taps, *taps.values()}:
            tap, position = sorted((near, far), key=lambda axis: (hint(axis.size), axis in own))
            taps[position] = tap
    return taps
