"""Rearranging a nest's axes: merging two that run together, splitting pairs, and ordering those of a sum."""

from enum import Enum, auto
from itertools import permutations

from stepwell.dialects.core.index import (
    Index,
    Symbol,
    calls_in,
    fresh_symbol,
    is_multiple,
    product,
    recombine,
    round_up,
    stride_along,
    substitute,
    symbols_of,
)
from stepwell.dialects.core.ir import Value, symbols_in
from stepwell.dialects.host.ops import Program
from stepwell.dialects.loop.analysis import (
    MIN_CONTIGUOUS,
    Contraction,
    cone,
    factor_loads,
    reusing_contractions,
    symbols_used,
    taps_in,
)
from stepwell.dialects.loop.ops import Access, Load, Nest, Read, Stage, Store, stages_of
from stepwell.dialects.loop.windows import as_window, largest_load

FILLS_TILES = 256
"""An axis this long wastes little of a contraction's tiles."""
FILLS_VECTORS = 64
"""An axis this long wastes little of a streaming kernel's wide accesses."""
STEP_BYTES, SHORTEST_STEP, FULL_STEPS = 128, 0.75, 0.8
"""A GPU's step along K, the part of one that even a shorter step costs, and how full steps should be."""
TILE_UNIT = 64
"""The rows of a GPU's tile, and its step along K, are multiples of this."""
FEWEST_ROWS = 4
"""With M or N below this, a CPU computes a product as several matrix-vector products."""
LANES, SHORTEST_RUN, GATHERING = 16, 4, 64
"""A CPU's widest vector, the shortest runs that it joins into one, and a gather's cost in multiply-adds."""


class _Rule(Enum):
    """Which axes may be merged although that takes a division."""

    PARALLEL = auto()
    PACKED = auto()
    """Also a product's last two reduce axes, if a CPU packs them as well when they are one."""
    SUMS = auto()
    """Only the parallel axes of maps and sums, if what divides is small and the same in each step."""
    GPU = auto()
    """Also those two, however the factors lie."""


def merge_axes(program: Program) -> None:
    """Merge axes where that needs no division."""
    for nest in program.body.find(Nest):
        _merge(nest, program, None)


def merge_product_axes(program: Program) -> None:
    """A division turns a CPU's loads into gathers. Only a product may divide, as it packs its operands."""
    for nest in program.body.find(Nest):
        sides = (
            min(program.hint(product(axis.size for axis in found.own_axes(side))) for side in (0, 1))
            for found in reusing_contractions(stages_of(nest.body))
        )
        if max(sides, default=0) >= FEWEST_ROWS:
            _merge(nest, program, _Rule.PACKED)


def merge_summed_axes(program: Program) -> None:
    for nest in program.body.find(Nest):
        if not reusing_contractions(stages_of(nest.body)):
            _merge(nest, program, _Rule.SUMS)


def merge_groups(nest: Nest, program: Program) -> None:
    """Fill a CPU's vectors with several short rows, such as groups of channels that have their own sums."""
    stages = stages_of(nest.body)
    domains = {stage.parallel for stage in stages if stage.effects}
    if len(domains) == 1 and not any(stage.combiner for stage in stages):
        (domain,) = domains
        for stage in stages:
            stage.run_over(domain)
    _merge(nest, program, _Rule.SUMS)


def split_pairs(program: Program) -> None:
    """Give the two halves of a pair their own axis, where a CPU's map computes them from common loads.

    An interleaved rotary embedding then loads each element once.
    """
    for nest in program.body.find(Nest):
        stages, largest = stages_of(nest.body), largest_load(nest.body.find(Load), program.hint)
        if not largest or any(stage.combiner for stage in stages):
            continue
        for axis in stages[-1].parallel:
            is_stored_along = all(stride_along(op.offset, axis) == 1 for op in nest.body.find(Store))
            is_even = is_multiple(axis.size, 2) and program.hint(axis.size) >= LANES
            if is_stored_along and is_even and any(call == axis // 2 for call in calls_in(largest.offset)):
                names = {symbol.name for op in nest.body.walk() for symbol in op.declared}
                pair, half = fresh_symbol("pair", axis.size // 2, names), fresh_symbol("half", 2, names)
                _replace(nest, {axis: (pair, half)}, {axis: 2 * pair + half})


def merge_short_axes(program: Program) -> None:
    """A GPU's threads each have an address of their own, so any kernel may divide to fill its tiles."""
    for nest in program.body.find(Nest):
        merge_axes_of(nest, program, on_gpu=True)


def merge_axes_of(nest: Nest, program: Program, on_gpu: bool = False) -> None:
    """A division would hide which loads neighbouring windows share."""
    is_window = as_window(stages_of(nest.body), program.hint)
    _merge(nest, program, None if is_window else _Rule.GPU if on_gpu else _Rule.PARALLEL)


def order_taps(program: Program, of_small_groups: bool = False) -> None:
    """Put a window's axes in the order of the image's strides, so that merging them keeps its rows whole.

    That matters for the gradient of a filter, and for an image with too few channels to fill a step.
    A GPU has kernels of its own for small groups, which keep their axes apart.
    """
    for nest in program.body.find(Nest):
        stages = stages_of(nest.body)
        found = reusing_contractions(stages)
        if len(found) != 1 or not found[0].is_product:
            continue
        if not of_small_groups and as_window(stages, program.hint):
            continue
        stage, sides = found[0].stage, [side for side in (0, 1) if taps_in(found[0], side, program.hint)]
        if not sides and not (stage.reduce[1:] and program.hint(stage.reduce[-1].size) < MIN_CONTIGUOUS):
            continue
        factors = [found[0].factors[side].value.op for side in sides or (0, 1)]
        if image := largest_load(cone(stage, factors), program.hint):
            place = {a: -abs(program.hint(stride_along(image.offset, a) or 0)) for a in stage.declared}
            stage.update(reduce=tuple(sorted(stage.reduce, key=place.__getitem__)))
            own = sorted(found[0].own_axes(sides[0]), key=place.__getitem__) if sides else []
            for each in stages:
                each.run_over(tuple(sorted(each.parallel, key=lambda a: own.index(a) if a in own else -1)))


def order_images(program: Program) -> None:
    """Let a tile of sliding windows take a few pixels of many images, if an image's width does not divide it.

    The tile is then a box that TMA moves, with zeros for the padding, and no part of it is wasted.
    """
    for nest in program.body.find(Nest):
        stages = stages_of(nest.body)
        found = reusing_contractions(stages)
        if len(found) != 1 or not found[0].is_product or as_window(stages, program.hint):
            continue
        for side, factor in enumerate(found[0].factors):
            image, pixels = (
                largest_load(cone(found[0].stage, [factor.value.op]), program.hint),
                found[0].own_axes(side),
            )
            if (
                not image
                or taps_in(found[0], side, program.hint)
                or not _batch_suits_tiles(pixels, image, program)
            ):
                continue
            if any(stride_along(store.offset, pixels[-1]) == 1 for store in nest.body.find(Store)):
                continue  # A tile's neighbours would be stored far apart.
            for stage in stages:
                others = [axis for axis in stage.parallel if axis is not pixels[0]]
                if pixels[0] in stage.parallel and pixels[-1] in others:
                    others.insert(others.index(pixels[-1]) + 1, pixels[0])
                    stage.run_over(tuple(others))


def _batch_suits_tiles(pixels: list[Symbol], image: Load, program: Program) -> bool:
    """Whether the first axis counts images, and suits tiles better than the last, along which windows slide.

    Small images are all merged into one axis, which wastes nothing either.
    """

    def suits(axis: Symbol) -> bool:
        size = axis.size
        return isinstance(size, int) and size > 0 and (TILE_UNIT % size == 0 or size % TILE_UNIT == 0)

    if len(pixels) < 2 or any(stride_along(image.offset, axis) == 1 for axis in pixels):
        return False
    batch, last = pixels[0], pixels[-1]
    slides = any(last in symbols_of(at) and symbols_of(at) - set(pixels) for at in image.index)
    shortest = min(
        program.hint(batch.size * last.size), program.hint(product(axis.size for axis in pixels[1:]))
    )
    is_long = program.hint(last.size) < FILLS_TILES <= shortest
    return slides and is_long and batch in image.index and suits(batch) and not suits(last)


def _merge(nest: Nest, program: Program, rule: _Rule | None) -> None:
    while _merge_a_pair(nest, program, None) or (rule and _merge_a_pair(nest, program, rule)):
        pass


def _merge_a_pair(nest: Nest, program: Program, rule: _Rule | None) -> bool:
    stages = stages_of(nest.body)
    axes = list(dict.fromkeys(axis for stage in stages for axis in stage.declared))
    groups = [group for stage in stages for group in (stage.parallel, stage.reduce, (stage.scan,))]
    pairs = [
        (a, b) for a, b in permutations(axes, 2) if all((a in group) == (b in group) for group in groups)
    ]
    ops = list(nest.body.walk())
    offsets = {op: op.offset for op in ops if isinstance(op, Access)} if pairs else {}
    for outer, inner in reversed(pairs):
        merged = fresh_symbol(
            "m", outer.size * inner.size, {symbol.name for op in ops for symbol in op.declared}
        )
        parts: dict[Symbol, Index] = {outer: merged // inner.size, inner: merged % inner.size}
        dividing = [
            access
            for access, offset in offsets.items()
            if any(merged in symbols_of(call) for call in calls_in(recombine(substitute(offset, parts))))
        ]
        in_values = (op for op in ops if not isinstance(op, Access | Stage | Read))
        used = {s for op in in_values for s in symbols_used(op)} | set(
            symbols_in(tuple(op.mask for op in ops if isinstance(op, Access | Stage)))
        )
        if rule:
            in_order = axes.index(outer) < axes.index(inner)
            wanted = in_order and _is_worth_dividing(stages, outer, inner, dividing, program, rule)
        else:
            wanted = not dividing and not {outer, inner} & used
        if wanted:
            _replace(nest, {outer: (), inner: (merged,)}, parts)
            return True
    return False


def _wastes_steps(contraction: Contraction) -> bool:
    """Whether the last reduce axis fills a product's steps along K badly, as three channels do."""
    size, step = contraction.stage.reduce[-1].size, STEP_BYTES // contraction.factors[0].value.dtype.bytes
    if not contraction.is_product or not isinstance(size, int):
        return False
    taken = round_up(size, step) if size > step else max(round_up(size, 16), SHORTEST_STEP * step)
    return size < FULL_STEPS * taken


def _has_padded_rows(contraction: Contraction, length: int) -> bool:
    """Whether rows of this length are padded to be copied in vectors, which merging them would prevent."""
    return length > MIN_CONTIGUOUS and length * contraction.factors[0].value.dtype.bytes % 16 > 0


def _packs_as_well(found: Contraction, inner: Symbol, dividing: list[Access], program: Program) -> bool:
    """Whether a CPU packs both factors anyway, and copies neither in shorter runs than before.

    It packs those that lie across K, as in a filter's gradient, and those that are narrow.
    """
    ops = cone(found.stage, [factor.value.op for factor in found.factors])
    offsets = (op.offset for op in ops if isinstance(op, Access))
    if all(stride_along(offset, k) != 1 for offset in offsets for k in found.stage.reduce):
        return found.is_product and program.hint(inner.size) < FILLS_VECTORS
    load = largest_load(ops, program.hint)
    is_longer = load is not None and load not in dividing and stride_along(load.offset, inner) == 1
    return (
        is_longer and all(factor.value.dtype.is_narrow for factor in found.factors) and _wastes_steps(found)
    )


def _gathers_too_much(found: Contraction, inner: Symbol, dividing: list[Access], program: Program) -> bool:
    """Whether a CPU loses more by gathering a factor than by leaving the ends of its vectors empty."""
    length, other = program.hint(inner.size), found.own_axes(inner in found.own_axes(0))
    cut = [op for op in dividing if isinstance(op, Load) and stride_along(op.offset, inner) == 1]
    # Where the axis was merged from padded rows, those end the runs too.
    rows = (
        call.right for op in cut for bound in op.mask for call in calls_in(bound.index) if call.left is inner
    )
    has_runs = all(program.hint(run) % SHORTEST_RUN == 0 for run in (inner.size, *rows))
    reuse = program.hint(product(axis.size for axis in other))
    gathering = GATHERING * (2 if found.factors[0].value.dtype.is_narrow else 1)
    return bool(cut) and not has_runs and gathering * length > reuse * (-length % LANES)


def _is_worth_dividing(
    stages: list[Stage], outer: Symbol, inner: Symbol, dividing: list[Access], program: Program, rule: _Rule
) -> bool:
    """Whether `inner` is so short that longer tiles pay for dividing in these accesses."""
    length = program.hint(inner.size)
    if contractions := reusing_contractions(stages):
        if (outer, inner) == contractions[0].stage.reduce[-2:]:
            if rule is _Rule.PACKED:
                return len(contractions) == 1 and _packs_as_well(contractions[0], inner, dividing, program)
            is_wasteful = len(contractions) == 1 and _wastes_steps(contractions[0])
            return rule is _Rule.GPU and is_wasteful and not _has_padded_rows(contractions[0], length)
        if rule is _Rule.PACKED and _gathers_too_much(contractions[0], inner, dividing, program):
            return False
        sides = (contraction.own_axes(side) for contraction in contractions for side in (0, 1))
        neighbours = any([outer, inner] == side[-2:] for side in sides)
        # Tiles take the longest axis, and a CPU's would otherwise run down a large image's columns.
        is_outdone = rule is _Rule.PACKED and length <= program.hint(outer.size)
        return len(contractions) == 1 and neighbours and (length < FILLS_TILES or is_outdone)
    measured = next((stage for stage in stages if stage.reduce and rule is _Rule.SUMS), stages[-1])
    points = program.hint(product(axis.size for axis in measured.declared))
    small = all(program.hint(access.buffer.tensor.numel) * FILLS_VECTORS <= points for access in dividing)
    if rule is _Rule.SUMS:
        reduced = {axis for stage in stages for axis in stage.reduce}
        others = (op for stage in stages for op in stage.body.find(Access) if op not in dividing)
        passed = (op for op in others if op.symbols & reduced or not reduced)
        is_contiguous = any(stride_along(op.offset, inner) == 1 for op in passed)
        is_steady = all(isinstance(op, Load) and not op.symbols & reduced for op in dividing)
        is_short = length < FILLS_VECTORS and length % LANES > 0 and inner not in reduced
        is_merged = length > LANES and any(inner in c.symbols for op in dividing for c in calls_in(op.offset))
        return small and is_short and is_steady and is_contiguous and not is_merged
    return small and length < FILLS_VECTORS and not any(stage.combiner for stage in stages)


def _replace(nest: Nest, new: dict[Symbol, tuple[Symbol, ...]], parts: dict[Symbol, Index]) -> None:
    stages, values = stages_of(nest.body), dict[Value, Value]()
    for stage in stages:
        stage.parallel, stage.reduce = (
            tuple(each for axis in axes for each in new.get(axis, (axis,)))
            for axes in (stage.parallel, stage.reduce)
        )
        nest.body.insert(stage.clone(values, parts))
    for stage in stages:
        stage.erase()


def order_sums(program: Program) -> None:
    """Give a product's innermost loop to the reduce axis along which its factors are most contiguous."""
    for nest in program.body.find(Nest):
        loads = [load for load, _ in factor_loads(nest, program)]
        combining = [stage for stage in stages_of(nest.body) if stage.combiner]
        if loads and len(combining) == 1:
            (stage,) = combining
            merit = {
                axis: min(program.hint(axis.size), MIN_CONTIGUOUS)
                * (1 + [stride_along(load.offset, axis) for load in loads].count(1))
                for axis in stage.reduce
            }
            stage.update(reduce=tuple(sorted(stage.reduce, key=merit.__getitem__)))
