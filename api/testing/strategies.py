"""The hypothesis strategy for whole programs."""

from dataclasses import replace

from hypothesis import assume
from hypothesis import strategies as st

from stepwell.testing.drafts import LARGEST_FLOAT, MOST_ELEMENTS, SIZES, Draft
from stepwell.testing.operations import FAMILIES
from stepwell.testing.programs import Program

MIX = ("pointwise",) * 5 + ("movement",) * 3 + ("reduction", "matmul", *FAMILIES)
"""Mostly the ops that fuse into others, as that is where a compiler has the most to get wrong."""


def _resize(draft: Draft) -> tuple[int, int] | None:
    """A change of one size that eager accepts, and whose new values stay tame."""
    sizes = sorted({size for recipe in draft.program.inputs for size in recipe.shape if size > 1})
    if not sizes:
        return None
    old, new = draft.choose(sizes), draft.choose([size for size in SIZES if size > 1])
    try:
        values = replace(draft.program, outputs=tuple(draft.variables)).resized(old, new).run().values()
    except (RuntimeError, IndexError):
        return None
    tame = all(v.numel() <= MOST_ELEMENTS and (v.double().abs() <= LARGEST_FLOAT).all() for v in values)
    return (old, new) if tame else None


@st.composite
def programs(draw: st.DrawFn, featuring: str = "pointwise") -> Program:
    """Programs with an op of the family `featuring`, and any others before and after it."""
    draft = Draft(draw)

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
    return replace(program, dynamic=True, resize=_resize(draft)) if draft.one_in(4) else program
