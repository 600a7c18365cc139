"""Running `host.call`.

Its `arguments` are the text of a Python argument list, which is parsed and never executed. It holds
literals, lists, tuples, `inf`, `nan`, `complex(a, b)`, `device("cpu")`, `operator("aten.neg.default")`,
constants such as `torch.float32`, `input[n]` for an operand and `size[n]` for one of the op's sizes.

The op's results are the leaves of what the operator returns. A symbol that it `binds` takes its value
from the first size or stride of a result that is just that symbol, or else from a result that is a number.
"""

import ast
import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch

from stepwell.dialects.core.arrays import DTYPE_NAMES
from stepwell.dialects.core.errors import IRError, StepwellError
from stepwell.dialects.core.index import Index, Symbol, evaluate
from stepwell.dialects.core.types import DType, Tensor
from stepwell.dialects.host.ops import Call

TORCH: dict[DType, torch.dtype] = {dtype: getattr(torch, name) for dtype, name in DTYPE_NAMES.items()}

Argument = Callable[[dict[str, Sequence[Any]]], Any]


def part_of(bundle: torch.Tensor, offset: Index, type: Tensor, symbols: dict[Symbol, int]) -> torch.Tensor:
    """The buffer that lies in some bytes from `offset` on."""
    shape, strides = ([evaluate(n, symbols) for n in group or ()] for group in (type.shape, type.strides))
    start = evaluate(offset, symbols)
    elements = bundle[start : start + evaluate(type.span, symbols) * type.dtype.bytes].view(TORCH[type.dtype])
    return elements.as_strided(shape, strides)


def _operator(name: str) -> Any:
    try:
        return reduce(getattr, name.split("."), torch.ops)
    except AttributeError:
        raise StepwellError(
            f"this process has no operator {name}; first import the library that defines it"
        ) from None


def _leaves(returned: Any) -> list[Any]:
    if isinstance(returned, list | tuple):
        return [leaf for part in returned for leaf in _leaves(part)]
    return [returned]


def _argument(node: ast.expr) -> Argument:
    match node:
        case ast.Subscript(ast.Name("input" | "size" as group), ast.Constant(int(position))):
            return lambda given: given[group][position]
        case ast.List(items) | ast.Tuple(items):
            parts, kind = [_argument(item) for item in items], list if isinstance(node, ast.List) else tuple
            return lambda given: kind([part(given) for part in parts])
    constant = _constant(node)
    return lambda given: constant


def _constant(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.Name("inf" | "nan" as name):
            return getattr(math, name)
        case ast.UnaryOp(ast.USub(), operand):
            return -_constant(operand)
        case ast.Call(ast.Name("device" | "complex" as name), parts):
            return (torch.device if name == "device" else complex)(*map(_constant, parts))
        case ast.Call(ast.Name("operator"), [ast.Constant(str(name))]):
            return _operator(name)
        case ast.Attribute(ast.Name("torch"), name) if isinstance(
            getattr(torch, name, None), torch.dtype | torch.layout | torch.memory_format
        ):
            return getattr(torch, name)
    raise IRError(f"host.call: `{ast.unparse(node)}` is not an argument that it can pass")


class Caller:
    """A `host.call`, ready to run."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.operator = _operator(call.target)
        parsed = ast.parse(f"f({call.arguments})", mode="eval").body
        assert isinstance(parsed, ast.Call)
        self.positional = [_argument(node) for node in parsed.args]
        self.keywords = {str(keyword.arg): _argument(keyword.value) for keyword in parsed.keywords}
        self.fixed_arguments = None if call.inputs or call.sizes else self._arguments({})

    @property
    def seed_limit(self) -> int | None:
        """What the integers stay below, if the call only draws a graph's seed."""
        is_seed = self.call.target == "aten.randint.default" and not self.call.computes
        return int(self.fixed_arguments[0][0]) if is_seed and self.fixed_arguments else None

    def _arguments(self, given: dict[str, Sequence[Any]]) -> tuple[list[Any], dict[str, Any]]:
        keywords = {name: argument(given) for name, argument in self.keywords.items()}
        return [argument(given) for argument in self.positional], keywords

    def __call__(self, inputs: Sequence[Any], symbols: dict[Symbol, int]) -> list[Any]:
        """The results, with the strides that their types state. Adds what the op binds to `symbols`."""
        given = {"input": inputs, "size": [evaluate(size, symbols) for size in self.call.sizes]}
        args, kwargs = self.fixed_arguments or self._arguments(given)
        results = _leaves(self.operator(*args, **kwargs))
        results = results if self.call.types else []
        for symbol in self.call.binds:
            symbols[symbol] = self._value_of(symbol, results)
        return [
            self._laid_out(result, type, symbols) if isinstance(type, Tensor) else result
            for result, type in zip(results, self.call.types, strict=True)
        ]

    def _value_of(self, symbol: Symbol, results: Sequence[Any]) -> int:
        for result, type in zip(results, self.call.types, strict=True):
            if isinstance(type, Tensor) and symbol in (stated := (*type.shape, *(type.strides or ()))):
                return int((*result.shape, *result.stride())[stated.index(symbol)])
        return int(next(result for result in results if isinstance(result, int)))

    def _laid_out(self, result: torch.Tensor, type: Tensor, symbols: dict[Symbol, int]) -> torch.Tensor:
        is_as_stated = (result.shape, result.stride(), result.dtype) == (
            type.shape,
            type.strides,
            TORCH[type.dtype],
        )
        if is_as_stated and not result.is_neg():
            return result
        shape = tuple(evaluate(size, symbols) for size in type.shape)
        strides = tuple(evaluate(stride, symbols) for stride in type.strides or ())
        if result.shape != shape or result.dtype is not TORCH[type.dtype]:
            found = f"{result.dtype}{list(result.shape)}"
            raise StepwellError(f"{self.call.target} returned {found}, but was traced as returning {type}")
        result = result.resolve_neg()
        if result.stride() == strides:
            return result
        return torch.empty_strided(shape, strides, dtype=result.dtype, device=result.device).copy_(result)
