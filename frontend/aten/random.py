"""Random numbers from Philox2x32-10, a counter-based generator.

Each call of a graph draws one seed from torch's generator. An element's bits are then a pure function of
that seed, the op and the element's position, so a kernel may compute them in any order, or twice.
"""

import math

import torch

from stepwell.dialects.core.index import Index, ceil_div, product
from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.types import DType, Shape, Tensor
from stepwell.dialects.graph.algebra import Scan
from stepwell.dialects.host.interpreter import TORCH
from stepwell.dialects.host.ops import Call
from stepwell.dialects.scalar.functions import Combiner, Fault
from stepwell.frontend.aten.builder import Number, OpBuilder, Operand, Unsupported
from stepwell.frontend.aten.ordering import first_in_order, searchsorted, sort_keys
from stepwell.frontend.aten.table import lowers

_WORD = 32
_LEAST, _GREATEST = -(1 << 63), (1 << 63) - 1
_COUNTERS_PER_OP = 1 << 44
_SIGNIFICAND_BITS = {DType.BF16: 8, DType.F16: 11, DType.F32: 24, DType.F64: 53}


def _seed(b: OpBuilder) -> Value:
    """A key and a first counter. They are drawn on entry, so that no ATen call comes between kernels."""
    if b.on_host not in b.state.seeds:
        type = Tensor(DType.I64, (2,), (1,), b.on_host)
        device = "cpu" if b.on_cpu else str(b.memory.device)
        arguments = f"{1 << 62}, [2], dtype=torch.int64, device=device({device!r})"
        draw = Call("aten.randint.default", (), (type,), arguments, computes=False)
        b.state.seeds[b.on_host] = b.block.insert(draw, b.block.first).result
    return b.state.seeds[b.on_host]


def _draw(b: OpBuilder, seed: Value, stream: int, positions: Value) -> Value:
    first = b.add(b.select(seed, 0, 1), stream * _COUNTERS_PER_OP)
    return b.apply("philox", b.add(positions, first), b.select(seed, 0, 0))


def _new_stream(b: OpBuilder) -> tuple[Value, int]:
    b.state.draws += 1
    return _seed(b), b.state.draws


def survivors(b: OpBuilder, seed: Value, stream: int, shape: Shape, p: float) -> Value:
    """Where dropout keeps an element. Two neighbours share a draw, and take a word each."""
    count = product(shape)
    pairs = (ceil_div(count, 2), 2)

    def spread(x: Value) -> Value:
        return b.reshape(b.slice(b.reshape(b.broadcast(x, pairs), [product(pairs)]), 0, 0, count), shape)

    drawn = _draw(b, seed, stream, spread(b.iota(pairs[0], 1)))
    word = b.apply("and", b.apply("shr", drawn, b.mul(spread(b.iota(2)), _WORD)), (1 << _WORD) - 1)
    return b.apply("le", round(p * (1 << _WORD)), word)


def surviving_weights(b: OpBuilder, seed: Value, shape: Shape, p: float) -> Value:
    """The same for 16-bit attention, whose kernels would spend most of their time drawing.

    Four weights share a draw, and take 16 bits each. They lie eight apart along both sides, so one thread of
    the tensor cores holds them all, whether it multiplies the weights or their transpose.
    """
    *batch, rows, keys = shape
    down, across = ceil_div(rows, 16), ceil_div(keys, 16)
    squares = (*batch, down, 2, 8, across, 2, 8)

    def spread(numbered: Shape) -> Value:
        x = b.broadcast(b.reshape(b.iota(product(numbered)), numbered), squares)
        x = b.reshape(x, (*batch, 16 * down, 16 * across))
        return b.slice(b.slice(x, len(batch), 0, rows), len(batch) + 1, 0, keys)

    drawn = _draw(b, seed, 0, spread((*batch, down, 1, 8, across, 1, 8)))
    bits = b.apply("and", b.apply("shr", drawn, b.mul(spread((2, 1, 1, 2, 1)), 16)), (1 << 16) - 1)
    return b.apply("le", round(p * (1 << 16)), bits)


def survivors_gain(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0


def _all_bits(b: OpBuilder, shape: Shape) -> Value:
    return _draw(b, *_new_stream(b), b.reshape(b.iota(product(shape)), shape))


def _bits(b: OpBuilder, shape: Shape, count: int) -> Value:
    """Integers below `2 ** count`."""
    return b.apply("and", _all_bits(b, shape), (1 << count) - 1)


def _unit(b: OpBuilder, shape: Shape, dtype: DType) -> Value:
    """Uniform in [0, 1), and exact in `dtype`, so that rounding to it never gives 1."""
    count = _SIGNIFICAND_BITS.get(dtype, _SIGNIFICAND_BITS[DType.F32])
    bits = _bits(b, shape, count)
    return b.mul(b.cast(bits, DType.F64 if dtype is DType.F64 else DType.F32), 2.0**-count)


def _open_unit(b: OpBuilder, shape: Shape, dtype: DType) -> Value:
    """Uniform in (0, 1), which has a logarithm."""
    return b.apply("max", _unit(b, shape, dtype.widened), 2.0 ** -(_SIGNIFICAND_BITS[dtype.widened] + 1))


@lowers("rand", "rand_like")
def rand(b: OpBuilder) -> Value:
    return _unit(b, b.shape, b.dtype)


@lowers("uniform")
def uniform(b: OpBuilder, _: Value, low: Number, high: Number) -> Value:
    start, end = b.rounded(low, b.dtype), b.rounded(high, b.dtype)
    drawn = b.rounded(b.add(b.mul(_unit(b, b.shape, b.dtype), b.sub(end, start)), start), b.dtype)
    return b.where(b.equal(drawn, end), start, drawn)


def _unsigned_remainder(b: OpBuilder, x: Value, divisor: Value) -> Value:
    """Of 64-bit integers without a sign. Half of `x` fits a signed division, and its last bit joins after."""
    half = b.apply("and", b.apply("shr", x, 1), _GREATEST)
    half = b.where(b.less(divisor, 0), half, b.apply("rem", half, divisor))
    x = b.apply("or", b.apply("shl", half, 1), b.apply("and", x, 1))
    return b.where(b.less(b.apply("xor", x, _LEAST), b.apply("xor", divisor, _LEAST)), x, b.sub(x, divisor))


def _rounding_margin(b: OpBuilder, x: Value) -> Value:
    """How far rounding to the result's floating-point dtype can move an integer near `x`."""
    below_magnitude = b.apply("max", b.apply("max", b.apply("not", x), b.sub(x, 1)), 0)
    return b.apply("shr", below_magnitude, _SIGNIFICAND_BITS[b.dtype])


def _integers_held(dtype: DType) -> tuple[int, int]:
    if dtype is DType.BOOL:
        return 0, 1
    limits = torch.finfo(TORCH[dtype]) if dtype.is_float else torch.iinfo(TORCH[dtype])
    return max(int(limits.min), _LEAST), min(int(limits.max), _GREATEST)


@lowers("randint", "randint_like")
def randint(b: OpBuilder, *, low: Index = 0, high: Operand) -> Value:
    least, greatest = _integers_held(b.dtype)
    first, end = b.operand(low, DType.I64), b.operand(high, DType.I64)
    last = b.sub(end, 1)
    if not (isinstance(low, int) and isinstance(high, int)):
        fits = b.apply("and", b.apply("le", least, first), b.apply("le", last, greatest))
        b.check(b.apply("and", b.less(first, end), fits), Fault.ASSERTION)
    elif not least <= low < high <= greatest + 1:
        raise Unsupported("its range is empty, or does not fit its dtype")
    drawn = b.add(_unsigned_remainder(b, _all_bits(b, b.shape), b.sub(end, first)), first)
    if not b.dtype.is_float:
        return drawn
    drawn = b.apply("max", drawn, b.add(first, _rounding_margin(b, first)))
    return b.apply("min", drawn, b.sub(last, _rounding_margin(b, last)))


@lowers("randn", "randn_like")
def randn(b: OpBuilder) -> Value:
    """The Box-Muller transform."""
    radius = b.apply("sqrt", b.mul(b.apply("log", _open_unit(b, b.shape, b.dtype)), -2))
    return b.mul(radius, b.apply("cos", b.mul(_unit(b, b.shape, b.dtype.widened), 2 * math.pi)))


@lowers("normal", "normal_functional")
def normal(b: OpBuilder, *, mean: Operand, std: Operand) -> Value:
    return b.add(b.mul(randn(b), b.opmath(std)), b.opmath(mean))


@lowers("log_normal")
def log_normal(b: OpBuilder, *, mean: Number, std: Number) -> Value:
    return b.apply("exp", normal(b, mean=mean, std=std))


@lowers("exponential")
def exponential(b: OpBuilder, *, lambd: Number) -> Value:
    return b.div(b.apply("neg", b.apply("log", _open_unit(b, b.shape, b.dtype))), lambd)


@lowers("cauchy")
def cauchy(b: OpBuilder, *, median: Number, sigma: Number) -> Value:
    return b.add(
        b.mul(b.apply("tan", b.mul(b.sub(_open_unit(b, b.shape, b.dtype), 0.5), math.pi)), sigma), median
    )


@lowers("geometric")
def geometric(b: OpBuilder, *, p: float) -> Value:
    unit = _open_unit(b, b.shape, DType.F64 if b.dtype is DType.F64 else DType.F32)
    return b.apply("ceil", b.div(b.apply("log", unit), math.log1p(-p)))


@lowers("bernoulli.p", "bernoulli.Tensor")
def bernoulli(b: OpBuilder, *, p: Operand) -> Value:
    unit = _unit(b, b.shape, b.dtype.widened)
    return b.less(unit, b.operand(p, unit.dtype))


@lowers("bernoulli.default")
def bernoulli_of(b: OpBuilder, chances: Value) -> Value:
    return bernoulli(b, p=chances)


@lowers("randperm")
def randperm(b: OpBuilder) -> Value:
    return first_in_order(b, _bits(b, b.shape, 63), b.shape[0])


def _with_replacement(b: OpBuilder, weights: Value, peak: Value) -> Value:
    """A binary search of the cumulative sums. As integers those are exact, so a weight of 0 is never hit."""
    last, length = weights.rank - 1, weights.shape[-1]
    relative = b.div(b.cast(weights, DType.F64), b.cast(peak, DType.F64))
    shares = b.mul(relative, b.div(2.0**62, b.operand(length, DType.F64)))
    sums = b.emit(Scan(Combiner.ADD, b.cast(shares, DType.I64), last))
    total = b.slice(sums, last, length - 1, 1)
    drawn = b.cast(b.mul(_unit(b, b.shape, DType.F64), b.cast(total, DType.F64)), DType.I64)
    return searchsorted(b, sums, b.apply("min", drawn, b.sub(total, 1)), right=True)


def _without_replacement(b: OpBuilder, weights: Value, peak: Value) -> Value:
    """A race: each category arrives after an exponential time at its own rate, and the first ones win.

    The times are compared by their logarithms, which float32 holds for weights of any size.
    """
    log_rates = b.cast(b.sub(b.apply("log", weights), b.apply("log", peak)), DType.F32)
    waits = b.apply("neg", b.apply("log", _open_unit(b, weights.shape, DType.F32)))
    arrivals = b.sub(b.apply("log", waits), log_rates)
    return first_in_order(b, sort_keys(b, arrivals, descending=False), b.shape[-1])


@lowers("multinomial")
def multinomial(b: OpBuilder, weights: Value, *, replacement: bool) -> Value:
    weights = b.widen(weights)
    peak = b.reduce(Combiner.MAX, weights, [weights.rank - 1])
    b.check(b.apply("and", b.apply("le", 0, weights), b.less(weights, math.inf)), Fault.ASSERTION)
    b.check(b.less(0, peak), Fault.ASSERTION)
    return (_with_replacement if replacement else _without_replacement)(b, weights, peak)


@lowers("native_dropout")
def dropout(b: OpBuilder, x: Value, p: float, train: bool | None) -> tuple[Value, Value]:
    if train is False:
        return x, b.full(True, DType.BOOL)
    kept = survivors(b, *_new_stream(b), b.shape, p)
    return thinned(b, x, kept, survivors_gain(p)), kept


@lowers("native_dropout_backward")
def thinned(b: OpBuilder, x: Value, kept: Value, gain: Number) -> Value:
    wide = b.widen(x)
    return b.mul(b.mul(wide, b.cast(kept, wide.dtype)), gain)


@lowers("stepwell:dropout")
def seeded_dropout(b: OpBuilder, x: Value, seed: Value, stream: int, p: float) -> Value:
    return thinned(b, x, survivors(b, seed, stream, b.shape, p), survivors_gain(p))
