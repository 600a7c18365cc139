"""The least that a kernel must move and compute, at the sizes that were traced."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from stepwell.dialects.core.index import Symbol, product
from stepwell.dialects.core.types import DType
from stepwell.dialects.loop.analysis import as_contraction, axes_behind
from stepwell.dialects.loop.ops import Access, Kernel, Stage, Store, stages_of
from stepwell.dialects.scalar.ops import Apply


@dataclass(frozen=True)
class Cost:
    bytes: int
    flops: int
    """Masked points count too, so causal attention is charged for the tiles that it skips."""
    dtype: DType
    """What most of the arithmetic is done in."""
    tf32: bool
    is_masked: bool = False
    """Whether it may skip some of its FLOPs."""


def cost_of(kernel: Kernel) -> Cost:
    def points(axes: Iterable[Symbol]) -> int:
        return kernel.hint(product(axis.size for axis in axes))

    touched, flops = Counter[tuple[object, bool]](), Counter({DType.F32: 0})
    for stage in stages_of(kernel.body):
        for access in stage.body.find(Access):
            # An element counts once, however many points reach it.
            type, key = access.buffer.tensor, (access.buffer, isinstance(access, Store))
            most = max(kernel.hint(type.span), 0) * type.dtype.bytes
            touched[key] = min(touched[key] + points(axes_behind(stage, access)) * type.dtype.bytes, most)
        applied = [op for op in stage.body.find(Apply) if op.inputs[-1].dtype.is_float]
        count = sum(points(axes_behind(stage, op)) for op in applied)
        count += points(stage.declared) if stage.combiner and stage.result.dtype.is_float else 0
        flops[_dtype_of(stage, applied)] += count
    tf32 = bool(kernel.schedule and kernel.schedule.tf32)
    is_masked = any(stage.mask for stage in stages_of(kernel.body))
    return Cost(touched.total(), flops.total(), flops.most_common(1)[0][0], tf32, is_masked)


def _dtype_of(stage: Stage, applied: list[Apply]) -> DType:
    if contraction := as_contraction(stage):
        return contraction.factors[0].value.dtype
    return applied[-1].inputs[-1].dtype if applied else DType.F32
