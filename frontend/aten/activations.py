"""The activations that torch does not decompose, or that are common enough to be worth tracing whole."""

import math

from stepwell.dialects.core.ir import Value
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


@lowers("gelu")
def gelu(b: OpBuilder, x: Value, *, approximate: str) -> Value:
    x = b.widen(x)
    if approximate == "tanh":
        cubic = b.add(x, b.mul(b.mul(b.mul(x, x), x), _GELU_CUBIC))
        step = b.apply("tanh", b.mul(cubic, _GELU_SLOPE))
    else:
        step = b.apply("erf", b.mul(x, math.sqrt(0.5)))
    return b.mul(b.mul(x, 0.5), b.add(step, 1))
