"""The activations that torch does not decompose, or that are common enough to be worth tracing whole."""

import math

from stepwell.dialects.core.ir import Value
from stepwell.dialects.scalar.activations import over_one_plus_exp, short_erf
from stepwell.frontend.aten.builder import Number, OpBuilder
from stepwell.frontend.aten.table import lowers

_GELU_CUBIC = 0.044715
_GELU_SLOPE = math.sqrt(2 / math.pi)


@lowers("relu")
def relu(b: OpBuilder, x: Value) -> Value:
    return b.apply("max", b.widen(x), 0)


@lowers("leaky_relu")
def leaky_relu(b: OpBuilder, x: Value, slope: Number) -> Value:
    x = b.widen(x)
    return b.where(b.less(0, x), x, b.mul(x, slope))


@lowers("elu")
def elu(b: OpBuilder, x: Value, alpha: Number, scale: Number, input_scale: Number) -> Value:
    x = b.widen(x)
    negative = b.scaled(b.apply("expm1", b.scaled(x, input_scale)), alpha)
    return b.scaled(b.where(b.less(0, x), x, negative), scale)


def _one_plus_exp_of_minus(b: OpBuilder, x: Value) -> Value:
    return b.add(b.apply("exp", b.apply("neg", x)), 1)


@lowers("sigmoid")
def sigmoid(b: OpBuilder, x: Value) -> Value:
    return b.div(1, _one_plus_exp_of_minus(b, b.opmath(x)))


@lowers("silu")
def silu(b: OpBuilder, x: Value) -> Value:
    x = b.widen(x)
    return b.div(x, _one_plus_exp_of_minus(b, x))


def _logistic(b: OpBuilder, x: Value) -> Value:
    """In its short form if the result has 16 bits. No later pass could tell that a derivative allows that."""
    if b.dtype.is_half:
        return over_one_plus_exp(b, b.apply("neg", x))
    return b.div(1, _one_plus_exp_of_minus(b, x))


@lowers("silu_backward")
def silu_backward(b: OpBuilder, grad: Value, x: Value) -> Value:
    x = b.opmath(x)
    step = _logistic(b, x)
    return b.mul(b.mul(b.opmath(grad), step), b.apply("fma", x, b.sub(1, step), 1))


def _twice_the_cubic(b: OpBuilder, x: Value) -> Value:
    """`(1 + tanh(u)) / 2` is the logistic function of `2 * u`. That is shorter, and enough for 16 bits."""
    return b.mul(x, b.apply("fma", b.mul(x, x), 2 * _GELU_CUBIC * _GELU_SLOPE, 2 * _GELU_SLOPE))


def _tanh_of_cubic(b: OpBuilder, x: Value) -> Value:
    return b.apply("tanh", b.mul(b.add(x, b.mul(b.mul(b.mul(x, x), x), _GELU_CUBIC)), _GELU_SLOPE))


@lowers("gelu")
def gelu(b: OpBuilder, x: Value, *, approximate: str) -> Value:
    x = b.widen(x)
    if approximate == "tanh" and b.dtype.is_half:
        return b.mul(x, _logistic(b, _twice_the_cubic(b, x)))
    step = _tanh_of_cubic(b, x) if approximate == "tanh" else b.apply("erf", b.mul(x, math.sqrt(0.5)))
    return b.mul(b.mul(x, 0.5), b.add(step, 1))


@lowers("gelu_backward")
def gelu_backward(b: OpBuilder, grad: Value, x: Value, *, approximate: str) -> Value:
    """GELU is `x * step`, so its slope is the step plus `x` times the step's own slope."""
    x, is_short = b.opmath(x), b.dtype.is_half
    square = b.mul(x, x)
    if approximate == "tanh":
        if is_short:
            step = _logistic(b, _twice_the_cubic(b, x))
            bell, gain = b.mul(step, b.sub(1, step)), 2 * _GELU_SLOPE
        else:
            tanh = _tanh_of_cubic(b, x)
            step = b.apply("fma", tanh, 0.5, 0.5)
            bell, gain = b.apply("fma", b.apply("neg", tanh), tanh, 1), _GELU_SLOPE / 2
        factors = b.mul(x, bell), b.apply("fma", square, 3 * _GELU_CUBIC * gain, gain)
    else:
        scaled = b.mul(x, math.sqrt(0.5))
        step = b.apply("fma", short_erf(b, scaled) if is_short else b.apply("erf", scaled), 0.5, 0.5)
        exponential, rate = ("exp2_flush", math.log2(math.e)) if is_short else ("exp", 1)
        factors = b.mul(x, _GELU_SLOPE / 2), b.apply(exponential, b.mul(square, -rate / 2))
    return b.mul(b.opmath(grad), b.apply("fma", *factors, step))
