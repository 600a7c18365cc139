"""Ops on elements. On tensors and tiles they apply to each element."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from stepwell.dialects.core.arrays import NUMPY, Array, convert
from stepwell.dialects.core.errors import IRError
from stepwell.dialects.core.index import Index, Symbol, evaluate
from stepwell.dialects.core.ir import OPS, Builder, Declared, Effect, Op, Value, op
from stepwell.dialects.core.masks import Mask, holds
from stepwell.dialects.core.types import DType, Tensor, Tile, Type
from stepwell.dialects.scalar.functions import FUNCTIONS, Combiner, Fault


class Elementwise(Op):
    __slots__ = ()

    def evaluate(self, symbols: Mapping[Symbol, Any], *operands: Array) -> Any:
        """The reference result, which may still have to be broadcast to the result's shape."""
        raise NotImplementedError

    def joined(self, values: Sequence[Value], dtype: DType) -> Type:
        """Tiles broadcast by the names of their axes. Among tensors, only those without dimensions do."""
        if not isinstance(values[0].type, Tensor):
            return Tile(dtype, tuple(axis for value in values for axis in value.axes))
        widest = max((value.tensor for value in values), key=lambda tensor: len(tensor.shape))
        for value in values:
            self.require(value.shape in ((), widest.shape), f"{value.type} and {widest} differ in shape")
            self.require(value.tensor.on_host == widest.on_host, "its operands are on different devices")
        return Tensor(dtype, widest.shape, on_host=widest.on_host)


@op("const", "$value")
class Constant(Elementwise):
    """The same number everywhere."""

    value: int | float
    type: Type

    def infer(self) -> Type:
        if isinstance(self.value, int) and not self.type.dtype.is_float:
            self.value = (
                (self.value + 2**63) % 2**64 - 2**63
                if self.type.dtype is not DType.BOOL
                else bool(self.value)
            )
        else:
            self.value = float(self.value)
        self.value = convert(self.value, self.type.dtype).item()
        return self.type

    def evaluate(self, symbols: Mapping[Symbol, Any], *operands: Array) -> Any:
        return convert(self.value, self.type.dtype)


@op("index", "$index")
class IndexValue(Elementwise):
    """An index expression as an integer value."""

    index: Index
    type: Type

    def infer(self) -> Type:
        self.require(self.type.dtype in (DType.I32, DType.I64), "gives i32 or i64")
        return self.type

    def evaluate(self, symbols: Mapping[Symbol, Any], *operands: Array) -> Any:
        return convert(evaluate(self.index, symbols), self.type.dtype)


@op("", "$inputs")
class Apply(Elementwise):
    """One of `FUNCTIONS`. In text the op goes by the function's name."""

    inputs: tuple[Value, ...]
    function: str

    @property
    def name(self) -> str:
        return self.function

    def infer(self) -> Type:
        if (signature := FUNCTIONS.get(self.function)) is None:
            raise IRError(f"{self.function!r} is not a function; choose from {', '.join(sorted(FUNCTIONS))}")
        self.require(len(self.inputs) == signature.arity, f"takes {signature.arity} operands")
        data = self.inputs
        if self.function == "select":
            self.require(data[0].dtype is DType.BOOL, "its condition must be bool")
            data = data[1:]
        dtype = data[0].dtype
        self.require(all(value.dtype is dtype for value in data), "its operands differ in dtype")
        self.require(dtype in signature.dtypes, f"is not defined on {dtype}; cast first")
        return self.joined(self.inputs, DType.BOOL if signature.compares else dtype)

    def evaluate(self, symbols: Mapping[Symbol, Any], *operands: Array) -> Any:
        with np.errstate(all="ignore"):
            return np.asarray(FUNCTIONS[self.function].reference(*operands), NUMPY[self.result.dtype])


OPS.update({name: partial(Apply, function=name) for name in FUNCTIONS})
Apply.implied = ("function",)


@op("cast", "$x to $dtype")
class Cast(Elementwise):
    """Floats round to nearest, and towards zero on their way to integers. Integers wrap."""

    x: Value
    dtype: DType

    def infer(self) -> Type:
        return self.joined([self.x], self.dtype)

    def evaluate(self, symbols: Mapping[Symbol, Any], *operands: Array) -> Any:
        return convert(operands[0], self.dtype)


@op("bitcast", "$x to $dtype")
class Bitcast(Elementwise):
    x: Value
    dtype: DType

    def infer(self) -> Type:
        self.require(self.x.dtype.bytes == self.dtype.bytes, "the two dtypes differ in width")
        self.require(DType.BOOL not in (self.x.dtype, self.dtype), "is not defined on bool")
        return self.joined([self.x], self.dtype)

    def evaluate(self, symbols: Mapping[Symbol, Any], *operands: Array) -> Any:
        return np.asarray(operands[0]).view(NUMPY[self.dtype])


@op("masked", "$x", "if $mask", "else $otherwise")
class Masked(Elementwise):
    """`x` where every bound of the mask holds."""

    x: Value
    otherwise: Value
    type: Tile
    mask: Mask = ()

    def infer(self) -> Type:
        joined = self.joined(self.operands, self.x.dtype)
        fits = isinstance(joined, Tile) and set(joined.axes) <= set(self.type.axes)
        self.require(fits and self.x.dtype is self.otherwise.dtype is self.type.dtype, "the types differ")
        return self.type

    def evaluate(self, symbols: Mapping[Symbol, Any], *operands: Array) -> Any:
        return np.where(holds(self.mask, symbols), operands[0], operands[1])


@op("bind", "$x as $symbol", "if $mask", effect=Effect.WRITE)
class Bind(Op):
    """Lets indices use `x`. It is a fault for `x` to be out of the symbol's range where the mask holds."""

    x: Value
    symbol: Declared
    mask: Mask = ()

    def infer(self) -> tuple[()]:
        self.require(self.x.dtype is DType.I64 and self.symbol.limit is not None, "needs an i64 and a limit")
        return ()

    def evaluate(self, symbols: Mapping[Symbol, Any], x: Array) -> Array:
        active = holds(self.mask, symbols)
        if np.any(active & ((x < 0) | (x >= evaluate(self.symbol.size, symbols)))):
            raise Fault.INDEX.error()
        return np.where(active, x, 0)


@op("check", "$condition else $fault", effect=Effect.WRITE)
class Check(Op):
    """Raises on the CPU, and traps on a GPU, unless the condition holds everywhere."""

    condition: Value
    fault: Fault

    def infer(self) -> tuple[()]:
        self.require(self.condition.dtype is DType.BOOL, "its condition must be bool")
        return ()

    def evaluate(self, symbols: Mapping[Symbol, Any], condition: Array) -> None:
        if not np.all(condition):
            raise self.fault.error()


def constant_of(value: Value) -> int | float | None:
    constant = value.defined_by(Constant)
    return constant.value if constant else None


def applied(value: Value, function: str) -> tuple[Value, ...]:
    """The operands of `function`, if that is what made `value`."""
    apply = value.defined_by(Apply)
    return apply.inputs if apply and apply.function == function else ()


def before_widening(value: Value) -> Value:
    cast = value.defined_by(Cast)
    return cast.x if cast and cast.x.dtype.is_half and cast.dtype is DType.F32 else value


class ScalarBuilder(Builder):
    def constant(self, value: int | float, dtype: DType, like: Value | None = None) -> Value:
        """A scalar, or a tensor without dimensions if `like` is a tensor."""
        if like is not None and isinstance(like.type, Tensor):
            return self.emit(Constant(value, like.type.with_shape(()).with_dtype(dtype)))
        return self.emit(Constant(value, Tile(dtype)))

    def apply(self, function: str, *inputs: Value | int | float) -> Value:
        """A function of the scalar dialect. Numbers take the dtype of the last value among the inputs."""
        like = next(value for value in reversed(inputs) if isinstance(value, Value))
        values = tuple(x if isinstance(x, Value) else self.constant(x, like.dtype, like) for x in inputs)
        return self.emit(Apply(values, function))

    def cast(self, x: Value, dtype: DType) -> Value:
        """Floats round to nearest, and towards zero on their way to integers. Integers wrap."""
        return x if x.dtype is dtype else self.emit(Cast(x, dtype))

    def widen(self, x: Value) -> Value:
        """Casts a float that is narrower than float32 to float32, as arithmetic is not defined on it."""
        return self.cast(x, x.dtype.widened)

    def combined_alone(self, combiner: Combiner, x: Value) -> Value:
        """A reduction of one term. A sum starts from 0.0, which turns -0.0 into 0.0."""
        return self.apply("add", x, 0.0) if combiner is Combiner.ADD and x.dtype.is_float else x
