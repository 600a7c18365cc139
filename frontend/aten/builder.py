"""What a lowering builds with: the graph builder, plus what eager knows about the op at hand."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, reduce
from typing import Any, TypeAlias

import torch
from torch import fx

from stepwell.dialects.core.index import Expr, Index, Symbol, stride_along
from stepwell.dialects.core.ir import Block, Value
from stepwell.dialects.core.types import DType, Shape, Tensor, Type
from stepwell.dialects.graph.builder import GraphBuilder
from stepwell.dialects.graph.movement import Iota
from stepwell.dialects.host.interpreter import TORCH
from stepwell.dialects.scalar.functions import Fault
from stepwell.dialects.scalar.ops import Check, Constant, IndexValue
from stepwell.frontend.aten.numbers import Symbolic, compute
from stepwell.frontend.values.memory import DTYPES, Memory, example_of

Number: TypeAlias = Index | float | Symbolic
Operand: TypeAlias = Value | Number


class Unsupported(Exception):
    """A lowering declines, and ATen runs the op. It must not have emitted a check."""


@dataclass
class GraphState:
    """What the lowerings of one graph share."""

    body: Block
    memory: Memory
    deterministic: bool
    """Whether `torch.use_deterministic_algorithms` was on when the graph was traced."""
    floats: dict[Any, Value] = field(default_factory=dict)
    """For each float symbol, the tensor that holds its value."""
    seeds: dict[bool, Value] = field(default_factory=dict)
    """The random seeds drawn so far, by whether they are `on_host`."""
    draws: int = 0


_LARGEST_ROUNDED_TO_E4M3 = 464.0


@cache
def _overflows_to_nan() -> bool:
    """Whether eager's cast to float8_e4m3fn does, as in torch 2.11. Later releases saturate."""
    return bool(torch.tensor(1e3, device="cpu").to(torch.float8_e4m3fn).float().isnan())


def _dtype_of(operand: Operand) -> DType:
    """A Python float counts as torch's default dtype."""
    if isinstance(operand, Value):
        return operand.dtype
    if isinstance(operand, Symbolic):
        return DTYPES[torch.get_default_dtype()] if operand.dtype.is_float else operand.dtype
    if isinstance(operand, float):
        return DTYPES[torch.get_default_dtype()]
    return DType.BOOL if type(operand) is bool else DType.I64


def promoted(*operands: Operand) -> DType:
    """Eager's common dtype. Tensors outrank those without dimensions, which outrank Python numbers, but
    a float always outranks an integer, and an integer a bool."""

    def standing(operand: Operand) -> tuple[bool, bool, int]:
        dtype = _dtype_of(operand)
        return (
            dtype.is_float,
            dtype is not DType.BOOL,
            min(operand.rank, 1) if isinstance(operand, Value) else -1,
        )

    best = max(map(standing, operands))
    return DTYPES[reduce(torch.promote_types, (TORCH[_dtype_of(o)] for o in operands if standing(o) == best))]


class OpBuilder(GraphBuilder):
    def __init__(self, state: GraphState, node: fx.Node, new_sizes: tuple[Symbol, ...]) -> None:
        super().__init__(state.body)
        self.state, self.memory, self.node = state, state.memory, node
        self.unread_sizes = new_sizes
        """The sizes of the results that depend on data, until the lowering has read them."""
        example = example_of(node)
        self.types = [
            self.memory.type_of(e) for e in (example if isinstance(example, list | tuple) else [example])
        ]
        operands = (self.memory.type_of(example_of(source)) for source in node.all_input_nodes)
        first_tensor = next(
            (type for types in (self.types, operands) for type in types if isinstance(type, Tensor)), None
        )
        self.on_host = first_tensor.on_host if first_tensor else self.memory.has_gpu

    @property
    def type(self) -> Tensor:
        return self.result_type(0)

    @property
    def dtype(self) -> DType:
        """Of the operator's first result."""
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        """Of the operator's first result."""
        return self.type.shape

    @property
    def on_cpu(self) -> bool:
        return self.on_host or not self.memory.has_gpu

    def result_type(self, position: int) -> Tensor:
        """The type that one of the op's results had when traced."""
        type = self.types[position]
        if not isinstance(type, Tensor):
            raise Unsupported(f"its result {position} is no tensor that Stepwell represents")
        return type

    def require_representable(self, example: Any) -> None:
        if not isinstance(self.memory.type_of(example), Tensor):
            what = type(example).__name__
            if isinstance(example, torch.Tensor):
                what = f"{example.dtype} tensor with layout {example.layout} on {example.device}"
            raise Unsupported(f"Stepwell has no kernels for a {what}")

    def argument(self, argument: Any) -> Any:
        """An argument of the node as its lowering sees it, with tensors on the device of the result."""
        if isinstance(argument, list | tuple):
            return [self.argument(item) for item in argument]
        if isinstance(argument, complex):
            raise Unsupported("it takes a complex number")
        if not isinstance(argument, fx.Node):
            return argument
        value = self.memory.values[argument]
        if not isinstance(value, Value):
            return value
        self.require_representable(example_of(argument))
        return self.memory.moved(value, self.on_host)

    def broadcast(self, x: Value, shape: Sequence[Index]) -> Value:
        """Renaming a size to one that it does not equal would read out of bounds."""
        for size, wanted in zip(reversed(x.shape), reversed(shape), strict=False):
            if size != 1 and self.memory.sizes.differed(size, wanted):
                raise AssertionError(f"{x.type} does not broadcast to {list(shape)}")
        return super().broadcast(x, shape)

    def cast(self, x: Value, dtype: DType) -> Value:
        if dtype is DType.F8E4M3 and x.dtype is not dtype and _overflows_to_nan():
            x = super().cast(x, DType.F32)
            x = self.where(self.less(_LARGEST_ROUNDED_TO_E4M3, self.apply("abs", x)), math.nan, x)
        return super().cast(x, dtype)

    def conform(self, x: Value, type: Type) -> Value:
        assert isinstance(type, Tensor)
        return self.broadcast(self.cast(x, type.dtype), type.shape)

    def read_size(self, count: Value, size: Index) -> None:
        """Wait for `count`, which is the value of `size`. What the user has promised of it is checked."""
        count = self.cast(count, DType.I64)
        if self.unread_sizes:
            symbol, *others = self.unread_sizes
            factor = stride_along(size, symbol)
            if others or not factor or size != factor * symbol:
                raise Unsupported("the size of its result depends on data")
            self.memory.to_python(count if factor == 1 else self.div(count, factor), (symbol,))
            self.unread_sizes = ()
            if factor == 1:
                return
        self.check(self.equal(count, size), Fault.ASSERTION)

    def full(self, value: float, dtype: DType, shape: Sequence[Index] = ()) -> Value:
        """The same number everywhere."""
        return self.emit(Constant(value, Tensor(dtype, tuple(shape), on_host=self.on_host)))

    def iota(self, size: Index, trailing: int = 0) -> Value:
        """`0, 1, ...`, ahead of `trailing` dimensions of size 1."""
        return self.emit(Iota(0, Tensor(DType.I64, (size,) + (1,) * trailing, on_host=self.on_host)))

    def positions(self, shape: Shape, dim: int) -> Value:
        """The position along `dim`, shaped to broadcast to `shape`."""
        return self.iota(shape[dim], len(shape) - dim - 1)

    def operand(self, x: Operand, dtype: DType) -> Value:
        """A tensor or any kind of number, as a tensor of `dtype`."""
        if isinstance(x, Symbolic):
            x = compute(self, x.expression, self._leaf)
        elif isinstance(x, Expr):
            x = self.emit(IndexValue(x, Tensor(DType.I64, (), on_host=self.on_host)))
        return self.cast(x, dtype) if isinstance(x, Value) else self.full(x, dtype)

    def _leaf(self, expression: Any) -> Value:
        if expression in self.state.floats:
            return self.memory.moved(self.state.floats[expression], self.on_host)
        if expression.is_integer:
            self.memory.sizes.require_64_bits(index := self.memory.sizes.index(expression))
            return self.operand(index, DType.I64)
        return self.full(float(expression), DType.F64)

    def rounded(self, x: Operand, dtype: DType) -> Value:
        """`x` rounded to `dtype`, and widened again for computing."""
        return self.widen(self.operand(x, dtype))

    def opmath(self, x: Operand, dtype: DType | None = None) -> Value:
        """`x` ready for arithmetic in `dtype`, by default the result's. Scalars are not rounded to it."""
        dtype = dtype or self.dtype
        return self.rounded(x, dtype) if isinstance(x, Value) and x.rank else self.operand(x, dtype.widened)

    def apply(self, function: str, *inputs: Operand) -> Value:
        """Numbers take the dtype of the last tensor among the inputs."""
        dtype = next(x.dtype for x in reversed(inputs) if isinstance(x, Value))
        return super().apply(
            function, *(x if isinstance(x, Value) else self.operand(x, dtype) for x in inputs)
        )

    def add(self, left: Operand, right: Operand) -> Value:
        """`left + right`."""
        return self.apply("add", left, right)

    def sub(self, left: Operand, right: Operand) -> Value:
        """`left - right`."""
        return self.apply("sub", left, right)

    def mul(self, left: Operand, right: Operand) -> Value:
        """`left * right`."""
        return self.apply("mul", left, right)

    def div(self, left: Operand, right: Operand) -> Value:
        """`left / right`, in the operands' own dtype."""
        return self.apply("div", left, right)

    def less(self, left: Operand, right: Operand) -> Value:
        """`left < right`."""
        return self.apply("lt", left, right)

    def equal(self, left: Operand, right: Operand) -> Value:
        """`left == right`."""
        return self.apply("eq", left, right)

    def where(self, condition: Value, chosen: Operand, otherwise: Operand) -> Value:
        """`chosen` where the condition holds, and else `otherwise`."""
        return self.apply("select", condition, chosen, otherwise)

    def is_nan(self, x: Value) -> Value:
        """Whether each element is NaN."""
        return self.apply("ne", x, x)

    def scaled(self, x: Value, factor: Operand) -> Value:
        return x if factor == 1 else self.mul(x, factor)

    def check(self, condition: Value, fault: Fault) -> None:
        self.insert(Check(condition, fault))


def dim_of(x: Value, dim: int) -> int:
    """`dim` counted from the front. A tensor without dimensions accepts 0 and -1."""
    return dim % max(x.rank, 1)


def static(*numbers: Number) -> tuple[int, ...]:
    """Arguments that must not change from call to call."""
    ints = tuple(number for number in numbers if isinstance(number, int))
    if len(ints) != len(numbers):
        raise Unsupported("a step or dimension of it is symbolic")
    return ints
