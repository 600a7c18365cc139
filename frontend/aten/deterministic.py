"""Scatters whose results do not depend on which thread comes first, for `use_deterministic_algorithms`.

A maximum and a sum of integers are the same in any order, so everything here is made of those two.
"""

from dataclasses import replace

from stepwell.dialects.core.index import highest, product
from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.types import DType
from stepwell.dialects.graph.movement import Gather, Scatter
from stepwell.dialects.scalar.functions import Combiner
from stepwell.dialects.scalar.ops import Bitcast
from stepwell.frontend.aten.builder import OpBuilder, Unsupported

_FORMATS = {DType.F32: (DType.I32, 8, 23), DType.F64: (DType.I64, 11, 52)}
"""The integers of the same size, the bits of the exponent, and those of the fraction."""
_GUARD_BITS = 16
"""A sum keeps this many bits below the last place of its largest term."""
_MOST_COUNT_BITS = 40


def _combined(b: OpBuilder, scatter: Scatter, start: int, updates: Value, combiner: Combiner) -> Value:
    target = b.full(start, updates.dtype, scatter.x.shape)
    return b.emit(Scatter(target, scatter.indices, scatter.dims, updates, combiner))


def _picked(b: OpBuilder, scatter: Scatter, x: Value) -> Value:
    return b.emit(Gather(x, scatter.indices, scatter.dims))


def _last_wins(b: OpBuilder, scatter: Scatter) -> Value:
    """Every update of an element writes the value of the last one."""
    count = product(scatter.domain)
    last = _combined(b, scatter, 0, b.reshape(b.iota(count), scatter.domain), Combiner.MAX)
    winners = Gather(b.reshape(scatter.updates, (count,)), (_picked(b, scatter, last),), (None,))
    return b.emit(replace(scatter, updates=b.emit(winners)))


def _fixed_point_sum(b: OpBuilder, scatter: Scatter, most_terms: int) -> Value:
    """Each element adds its terms as integer digits, in units of its largest term's power of two."""
    dtype = scatter.x.dtype
    integers, exponent_bits, fraction_bits = _FORMATS[dtype]
    exponent_mask = ((1 << exponent_bits) - 1) << fraction_bits
    exponents = b.apply("and", b.emit(Bitcast(scatter.updates, integers)), exponent_mask)
    finite = b.less(exponents, exponent_mask)
    largest = _combined(b, scatter, 1 << fraction_bits, b.where(finite, exponents, 0), Combiner.MAX)
    units = b.emit(Bitcast(largest, dtype))
    rest = b.div(b.where(finite, scatter.updates, 0), _picked(b, scatter, units))
    width = 62 - min(most_terms.bit_length(), _MOST_COUNT_BITS)
    sums = []
    for _ in range(0, fraction_bits + _GUARD_BITS, width):
        rest = b.mul(rest, 2.0**width)
        digits = b.cast(rest, DType.I64)
        rest = b.sub(rest, b.cast(digits, dtype))
        sums.append(b.cast(_combined(b, scatter, 0, digits, Combiner.ADD), dtype))
    total = b.full(0, dtype)
    for digit_sum in reversed(sums):
        total = b.mul(b.add(total, digit_sum), 2.0**-width)
    # Infinities, NaNs and zeros add up alike in any order.
    special = b.emit(replace(scatter, updates=b.where(finite, -0.0, scatter.updates)))
    return b.where(b.equal(total, 0), special, b.add(special, b.mul(total, units)))


def deterministic_scatter(b: OpBuilder, scatter: Scatter) -> Value:
    most_terms = highest(product(size for dim, size in enumerate(scatter.domain) if dim not in scatter.dims))
    if most_terms > 1 and scatter.combiner is None:
        return _last_wins(b, scatter)
    if most_terms > 1 and scatter.x.dtype.is_float:
        if scatter.combiner is Combiner.MUL:
            raise Unsupported("its product would depend on the order of the threads")
        if scatter.combiner is Combiner.ADD:
            return _fixed_point_sum(b, scatter, most_terms)
    return b.emit(scatter)
