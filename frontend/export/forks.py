"""Further programs for the dynamic sizes at which a model's Python forks.

Models often treat a size of 1 apart. A language model's attention needs no causal mask for a single token,
so the graph of a prompt does not serve for decoding. Each set of such sizes is traced again as 1.
"""

import logging
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any

import sympy
import torch
from torch import Tensor

from stepwell.dialects.core.errors import StepwellError
from stepwell.frontend.export.inputs import LiftedProgram, Root
from stepwell.frontend.values.strides import usual
from stepwell.internals.exporting import Call, declared_minimum, export_with_leaves
from stepwell.internals.symbols import expression_of
from stepwell.internals.tensors import leaves

log = logging.getLogger("stepwell")

MOST_FORKS = 3
"""Each doubles the number of programs."""


def _inputs_of(call: Call, lifted: LiftedProgram) -> list[Any]:
    pairs = zip(leaves((call.args, call.kwargs)), lifted.leaves, strict=True)
    return [given for given, traced in pairs if isinstance(traced, Tensor | torch.SymInt)]


def find_forks(call: Call, dynamic_shapes: Any, lifted: LiftedProgram) -> list[Root]:
    """The sizes that the user allows to be 1, and that the traced program does not."""
    lows = {expression_of(root.size): lifted.retracing.range_of(root.size)[0] for root in lifted.roots}
    ones = {size: sympy.Integer(1) for size, low in lows.items() if size.is_Symbol and low == 1}
    broken = [guard for guard in lifted.retracing.guards() if guard.xreplace(ones) is sympy.false]
    excluded = {size for size, low in lows.items() if size.is_Symbol and low == 2}
    excluded.update(*(guard.free_symbols for guard in broken))
    forks: dict[Any, Root] = {}
    for root in lifted.roots:
        size = expression_of(root.size)
        if size in excluded and root.dim is not None and (root.factor, root.offset) == (1, 0):
            leaf = _inputs_of(call, lifted)[root.input]
            if declared_minimum(call, dynamic_shapes, leaf, root.dim) <= 1:
                forks.setdefault(size, root)
    if len(forks) > MOST_FORKS:
        raise StepwellError(
            f"the model treats a size of 1 apart in {len(forks)} dynamic dimensions, and an export allows "
            f"{MOST_FORKS}; give min=2 to those that are never 1"
        )
    return list(forks.values())


def _numbers(x: Any) -> dict[int | None, Any]:
    return (
        dict(enumerate(x.shape))
        if isinstance(x, Tensor)
        else {None: x}
        if isinstance(x, torch.SymInt)
        else {}
    )


def _traced_with_ones(call: Call, lifted: LiftedProgram, roots: Sequence[Root]) -> LiftedProgram:
    ones = {expression_of(root.size): 1 for root in roots}
    values = {expression_of(root.size): usual(root.size) for root in lifted.roots} | ones
    examples, dynamic = [], []
    for x, traced in zip(leaves((call.args, call.kwargs)), lifted.leaves, strict=True):
        sizes = {dim: expression_of(n) for dim, n in _numbers(traced).items() if isinstance(n, torch.SymInt)}
        for dim, size in sizes.items():
            if size.free_symbols & ones.keys():
                x = (
                    int(size.subs(values))
                    if dim is None
                    else x.narrow(dim, 0, int(size.subs(values))).clone()
                )
        examples.append(x)
        dynamic.append([dim for dim, size in sizes.items() if size.free_symbols - ones.keys()])
    limits = {
        (position, dim): lifted.retracing.range_of(n)
        for position, x in enumerate(lifted.inputs)
        for dim, n in _numbers(x).items()
        if isinstance(n, torch.SymInt) and not expression_of(n).free_symbols & ones.keys()
    }
    return LiftedProgram(*export_with_leaves(call, examples, dynamic), limits)


def trace_forks(
    call: Call, lifted: LiftedProgram, forks: Sequence[Root]
) -> Iterator[tuple[tuple[int, ...], LiftedProgram]]:
    """Each program comes with the forks that are 1 in it, by position."""
    for count in range(1, len(forks) + 1):
        for ones in combinations(range(len(forks)), count):
            try:
                yield ones, _traced_with_ones(call, lifted, [forks[n] for n in ones])
            except Exception as error:  # The model may refuse the size, as a batch norm in training does.
                log.warning(
                    "The export will refuse a size of 1, as the model cannot be traced with it: %s", error
                )
