"""What a value depends on, and which stages are contractions."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from stepwell.dialects.core.index import Index, Symbol, calls_in, stride_along, symbols_of
from stepwell.dialects.core.ir import Op, Value, symbols_in
from stepwell.dialects.core.slicing import backward_slice
from stepwell.dialects.core.types import BYTES
from stepwell.dialects.host.ops import Program
from stepwell.dialects.loop.ops import Access, Load, Nest, Read, Stage, Store, stages_of
from stepwell.dialects.scalar.functions import Combiner
from stepwell.dialects.scalar.ops import Apply, Bind, Cast, Constant, applied, before_widening

MIN_CONTIGUOUS = 16
"""A factor needs this many contiguous elements to gain from vector loads."""
CHEAP_REDUCTION, CHEAP_TOTAL = 16, 256
"""A reduction of so few terms may be repeated by every block that needs its result: one for each row, or
one to a single number."""


def symbols_used(op: Op) -> set[Symbol]:
    """The symbols that decide what an op in a stage gives, apart from those behind its operands."""
    if isinstance(op, Apply | Cast | Constant):
        return set()
    if isinstance(op, Access):
        return set(symbols_of(op.offset)).union(*(bound.symbols for bound in op.mask))
    return set(op.source.axes) if isinstance(op, Read) else op.symbols


def cone(stage: Stage, roots: Iterable[Op | None]) -> list[Op]:
    """The `roots` and the ops of the stage that they depend on, in order."""
    binds = {bind.symbol: bind for bind in stage.body.find(Bind)}

    def binds_used(op: Op) -> list[Bind]:
        return [binds[symbol] for symbol in symbols_used(op) if symbol in binds]

    needed = backward_slice(roots, implicit=binds_used if binds else None)
    return [op for op in stage.body if op in needed]


def unused_binds(stage: Stage) -> list[Bind]:
    """Binds that no address depends on, as when the source is broadcast. They still check their range."""
    binds = stage.body.find(Bind)
    used = {s for op in stage.body if binds and not isinstance(op, Bind) for s in symbols_used(op)}
    return [bind for bind in binds if bind.symbol not in used]


def axes_behind(stage: Stage, *roots: Op | None) -> frozenset[Symbol]:
    """The axes of the stage along which the `roots` may vary."""
    return frozenset(stage.declared) & {symbol for op in cone(stage, roots) for symbol in symbols_used(op)}


def stages_behind(ops: Iterable[Op]) -> list[Stage]:
    """The stages that `ops` read, directly or not, each after those that it reads."""
    found: set[Stage] = set()
    pending = list(ops)
    while pending:
        if isinstance(op := pending.pop(), Read) and op.stage not in found:
            found.update((op.stage, *op.stage.span_stages))
            pending.extend(op for stage in (op.stage, *op.stage.span_stages) for op in stage.body)
    kernel = next((stage.parent for stage in found), None)
    return [stage for stage in kernel or () if isinstance(stage, Stage) and stage in found]


def sharing_a_loop(stage: Stage, candidates: Sequence[Stage]) -> list[Stage]:
    """Those reductions over the same axes that can run with `stage`, itself included.

    They are a maximum and the sums that it rescales, or else peers that need the same earlier reductions.
    """
    for maximum in candidates:
        online = [maximum, *(other for other in candidates if other.maximum is maximum.result)]
        if len(online) > 1 and stage in online:
            return online

    def is_earlier(source: Stage) -> bool:
        """A reduction that is needed at each step of the loop runs inside it."""
        return not set(stage.reduce) <= set(source.parallel)

    def needs(stage: Stage) -> object:
        return (
            set(stage.parallel),
            stage.points_taken,
            [s for s in stages_behind(stage.body) if s.reduce and is_earlier(s)],
        )

    return [other for other in candidates if needs(other) == needs(stage)]


def column_axis(stages: Sequence[Stage], axes: Collection[Symbol]) -> Symbol | None:
    """Of a matrix's two axes, the one along which its rows lie in memory."""
    offsets = (access.offset for stage in stages for access in stage.body.find(Access))
    whole = next((offset for offset in offsets if set(axes) <= symbols_of(offset)), 0)
    return next((axis for axis in axes if stride_along(whole, axis) == 1), None)


def is_triangular(stage: Stage, axis: Symbol) -> bool:
    """Whether the stage's reduction gets longer along `axis`."""
    return any(bound.index in stage.reduce and stride_along(bound.limit, axis) == 1 for bound in stage.mask)


@dataclass(frozen=True)
class Factor:
    value: Value
    """The operand as it is stored: a 16-bit float has not been widened yet."""
    axes: frozenset[Symbol]


@dataclass(frozen=True)
class Contraction:
    """A sum of products of two factors, which both vary along every reduce axis."""

    stage: Stage
    factors: tuple[Factor, Factor]

    def own_axes(self, side: int) -> list[Symbol]:
        """The axes that only one factor uses: M for side 0, N for side 1. The other is reused along them."""
        own = self.factors[side].axes - self.factors[1 - side].axes
        return [axis for axis in self.stage.parallel if axis in own]

    @property
    def is_product(self) -> bool:
        """Whether both factors are reused, as two matrices are."""
        return bool(self.own_axes(0) and self.own_axes(1))

    def k_axis(self, hint: Callable[[Index], int]) -> Symbol:
        """The reduce axis to tile as K: the last that is long enough to fill a matrix instruction."""
        return max(reversed(self.stage.reduce), key=lambda axis: min(hint(axis.size), 16))

    @property
    def has_reuse(self) -> bool:
        return bool(self.own_axes(0) or self.own_axes(1))


def _as_stored(stage: Stage) -> list[Value]:
    """The two factors of the stage's terms, before they are widened. Of integers, only bytes count."""
    product = applied(stage.value, "mul")
    narrow = [cast.x for x in product if (cast := x.defined_by(Cast))] if stage.of_bytes else []
    if len(narrow) == 2 and narrow[0].dtype is narrow[1].dtype and narrow[0].dtype in BYTES:
        return narrow
    return list(map(before_widening, product)) if stage.value.dtype.is_float else []


def as_contraction(stage: Stage) -> Contraction | None:
    if stage.combiner is not Combiner.ADD or not stage.reduce or not (stored := _as_stored(stage)):
        return None
    left, right = (Factor(value, axes_behind(stage, value.op)) for value in stored)
    masked = set(symbols_in(stage.mask)) & set(stage.declared)
    if set(stage.reduce) <= left.axes & right.axes and (masked <= left.axes or masked <= right.axes):
        return Contraction(stage, (left, right))
    return None


def scattered_product(stage: Stage) -> Store | None:
    """The stage's one effect, if that adds the terms of a product of matrices to memory."""
    store = stage.body.last
    if stage.effects != [store] or not isinstance(store, Store):
        return None
    if store.combiner is not Combiner.ADD or store.over:
        return None
    axes = [axes_behind(stage, factor.op) for factor in applied(store.x, "mul")]
    summed = set(stage.parallel) - symbols_of(store.offset)
    is_product = axes and axes[0] - axes[1] and axes[1] - axes[0] and summed and summed <= axes[0] & axes[1]
    return store if is_product and not stage.body.find(Bind) else None


def reusing_contractions(stages: Iterable[Stage]) -> list[Contraction]:
    return [found for stage in stages if (found := as_contraction(stage)) and found.has_reuse]


def taps_in(contraction: Contraction, side: int, hint: Callable[[Index], int]) -> list[Symbol]:
    """The factor's own axes that slide along a longer reduce axis, as in the gradient of a filter."""
    stage = contraction.stage
    loads = (op for op in cone(stage, [contraction.factors[side].value.op]) if isinstance(op, Load))
    positions = [symbols_of(position) for load in loads for position in load.index]
    return [
        axis
        for axis in contraction.own_axes(side)
        if any(
            {axis, k} <= both and hint(k.size) > hint(axis.size) for both in positions for k in stage.reduce
        )
    ]


def factor_loads(nest: Nest, program: Program) -> Iterator[tuple[Load, list[Symbol]]]:
    """The loads of a product's factors, each with the axes along which it would gain by being contiguous."""
    for contraction in reusing_contractions(stages_of(nest.body)):
        for side, factor in enumerate(contraction.factors):
            taps, k_axis = taps_in(contraction, side, program.hint), contraction.k_axis(program.hint)
            own = [axis for axis in contraction.own_axes(side) if axis not in taps]
            # Several M or N axes will be merged into one, which has no single stride.
            # The tensor cores take TF32 and 8-bit operands only if they are contiguous along K.
            is_k_major = contraction.stage.tf32 or contraction.stage.of_bytes
            usable = [k_axis, *(own if len(own) == 1 and not is_k_major else ())]
            ops = cone(contraction.stage, [factor.value.op]) if contraction.is_product else []
            is_computed = any(isinstance(op, Apply) for op in ops)
            for load in (op for op in ops if isinstance(op, Load)):
                # What a prologue reads once for several steps along K is packed, or is a group's scale.
                if not (is_computed and any(k_axis in call.symbols for call in calls_in(load.offset))):
                    yield load, usable
