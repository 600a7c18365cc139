"""The hypothesis strategy for whole programs."""

from dataclasses import replace

from hypothesis import assume
from hypothesis import strategies as st

from stepwell.testing.drafts import Draft
from stepwell.testing.operations import FAMILIES
from stepwell.testing.programs import Program

MIX = ("pointwise",) * 5 + ("movement",) * 3 + ("reduction", "matmul", *FAMILIES)
"""Mostly the ops that fuse into others, as that is where a compiler has the most to get wrong."""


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
    return replace(draft.program, outputs=(*also, *draft.unused), dynamic=draft.one_in(5))
