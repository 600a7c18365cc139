"""The hypothesis strategy for whole programs."""

from dataclasses import replace

import torch
from hypothesis import assume
from hypothesis import strategies as st

from stepwell.testing.drafts import LARGEST_FLOAT, MOST_ELEMENTS, SIZES, Draft, run_on_shapes
from stepwell.testing.operations import FAMILIES
from stepwell.testing.programs import Program

MIX = ("pointwise",) * 5 + ("movement",) * 3 + ("reduction", "matmul", *FAMILIES)
"""Mostly the ops that fuse into others, as that is where a compiler has the most to get wrong."""


def _is_tame(program: Program, device: str = "cpu", floats: torch.dtype | None = None) -> bool:
    """Whether eager accepts it, and every tensor that it shows is finite and of moderate size."""
    try:
        values = program.run(0, device, floats).values()
    except (RuntimeError, IndexError):
        return False
    return all(v.numel() <= MOST_ELEMENTS and (v.double().abs() <= LARGEST_FLOAT).all() for v in values)


def _is_small(program: Program) -> bool:
    """Found from the shapes alone. Eager would take gigabytes for some resized programs."""
    try:
        return all(value.numel() <= MOST_ELEMENTS for value in run_on_shapes(program))
    except (RuntimeError, IndexError):
        return False


def _resize(draft: Draft, program: Program) -> tuple[int, int] | None:
    """A change of one size, under which the program stays tame."""
    sizes = sorted({size for recipe in program.inputs for size in recipe.shape if size > 1})
    if not sizes:
        return None
    change = draft.choose(sizes), draft.choose([size for size in SIZES if size > 1])
    every_value = replace(program, outputs=tuple(draft.variables), by=()).resized(*change)
    if not _is_small(every_value):
        return None
    # An index may be out of range for some of the inputs only, so the highest ones are tried too.
    highest = tuple(replace(each, values="highest") if each.below else each for each in every_value.inputs)
    stays_tame = all(
        map(_is_tame, (program.resized(*change), every_value, replace(every_value, inputs=highest)))
    )
    return change if stays_tame else None


def _differentiated(draft: Draft, program: Program, device: str) -> Program:
    """By most of the inputs that allow it. One that is updated in place does not."""
    for n, recipe in enumerate(program.inputs):
        wider = replace(program, by=(*program.by, n))
        if recipe.dtype.is_floating_point and not draft.one_in(5) and _is_tame(wider):
            program = wider
    # What eager saves, and so what may be updated, depends on the device and on the dtype.
    assume(program.by and all(_is_tame(program, device, d) for d in (None, torch.float32, torch.float64)))
    return program


@st.composite
def programs(
    draw: st.DrawFn, featuring: str = "pointwise", gradients: bool = False, device: str = "cpu"
) -> Program:
    """Programs with an op of the family `featuring`, and any others before and after it."""
    draft = Draft(draw, differentiable=gradients)

    def extend(family: str) -> bool:
        return draft.extend(draft.choose(FAMILIES[family]))

    for _ in range(draft.choose(range(4))):
        extend(draft.choose(MIX))
    assume(extend(featuring) or extend(featuring))
    for _ in range(draft.choose(range(6))):
        extend(draft.choose(MIX))
    # A result that is both used and returned must be stored, however its users are fused.
    also = [
        name for name in draft.variables if name[0] == "v" and name not in draft.unused and draft.one_in(5)
    ]
    program = replace(draft.program, outputs=(*also, *draft.unused))
    if gradients:
        program = _differentiated(draft, program, device)
    return replace(program, dynamic=True, resize=_resize(draft, program)) if draft.one_in(4) else program
