"""Eager with long double's digits, as the reference for float64 results. It shares nothing with the compiler.

torch has no wider float. So each float64 element gets a remainder, which is what rounding took from it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from stepwell.accuracy import magnitude
from stepwell.internals.modes import OperatorMode
from stepwell.internals.operators import named_decompositions
from stepwell.internals.tensors import leaves, map_tensors, with_memory

Wide = np.ndarray[Any, np.dtype[np.longdouble]]

LEADING_BITS = 16
"""Products of numbers this short, and sums of many of those, are exact in float64."""
FAR = 2.0**LEADING_BITS


def _erf(x: Wide) -> Wide:
    """By the series whose terms all have one sign. Past 7, the result is 1 to every digit."""
    term = total = x = np.clip(x, -7, 7)
    for n in range(1, 160):
        term = term * x * x / np.longdouble(n + 0.5)
        total = total + term
    result: Wide = total * np.exp(-x * x) / np.sqrt(np.arctan(np.longdouble(1)))
    return result


POINTWISE: dict[str, Callable[..., Wide]] = {
    **{
        name: getattr(np, name)
        for name in ("exp", "log", "log1p", "sin", "cos", "tanh", "sqrt", "reciprocal")
    },
    "add": lambda x, y, alpha=1: x + alpha * y,
    "sub": lambda x, y, alpha=1: x - alpha * y,
    "rsub": lambda x, y, alpha=1: y - alpha * x,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": _erf,
}
SUMS = {
    *("sum", "cumsum", "dot", "mv", "mm", "bmm", "addmm", "addmv", "convolution", "convolution_backward"),
    *("scatter_add", "index_add", "index_put", "_index_put_impl", "embedding_dense_backward"),
}
"""Each is affine in every operand."""
COMPOSED = (
    *(
        "_softmax",
        "_safe_softmax",
        "_log_softmax",
        "logsumexp",
        "native_layer_norm",
        "gelu",
        "silu",
        "softplus",
    ),
    *("_softmax_backward_data", "_log_softmax_backward_data", "native_layer_norm_backward"),
    *("gelu_backward", "silu_backward", "softplus_backward", "sigmoid_backward", "tanh_backward"),
)


def _mean(x: torch.Tensor, dims: list[int] | None = None, keepdim: bool = False) -> torch.Tensor:
    total = x.sum(dims, keepdim)
    return total / (x.numel() // max(total.numel(), 1))


def _var_mean(
    x: torch.Tensor, dims: list[int] | None = None, *, correction: float = 1, keepdim: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    squares = ((x - _mean(x, dims, keepdim=True)) ** 2).sum(dims, keepdim)
    return squares / max(x.numel() // max(squares.numel(), 1) - correction, 0), _mean(x, dims, keepdim)


def _is_double(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.dtype is torch.float64


def _leading_part(x: torch.Tensor) -> torch.Tensor:
    grid = 2.0 ** max(int(np.frexp(magnitude(x))[1]) - LEADING_BITS, -1000)
    return (x / grid).round() * grid


class _Remainders(OperatorMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._by_storage = WeakKeyDictionary[torch.UntypedStorage, torch.Tensor]()
        self._composed: dict[Any, Callable[..., Any]] = {
            **named_decompositions(COMPOSED),
            torch.ops.aten.mean.dim: _mean,
            torch.ops.aten.var_mean.correction: _var_mean,
            torch.ops.aten.var.correction: lambda *args, **kwargs: _var_mean(*args, **kwargs)[0],
        }

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__.removesuffix("_")
        args = map_tensors(with_memory, args)
        if func.is_view or not any(map(_is_double, leaves(args))):
            return func(*args, **kwargs)
        with self:
            if (results := self._composed.get(func, func.decompose)(*args, **kwargs)) is not NotImplemented:
                return results
        with np.errstate(all="ignore"):
            if name in POINTWISE and "rounding_mode" not in kwargs:
                wide = [POINTWISE[name](*map(self._wide, args), **kwargs)]
            else:
                wide = self._interpolated(partial(func, **kwargs), args, name in SUMS)
            results = func(*args, **kwargs)
            for result, value in zip(filter(_is_double, leaves(results)), wide, strict=False):
                self._keep(result, value)
        return results

    def _interpolated(self, op: Callable[..., Any], args: Any, is_sum: bool) -> list[Wide]:
        """`op(lead + t * rest)` at `t = 1`, from a parabola through `t = 0` and two points far away.

        At zero the op rounds nothing, and what it rounds elsewhere is divided by that distance.
        """

        def moved(t: float, x: torch.Tensor) -> torch.Tensor:
            if not _is_double(x):
                return x.clone()
            lead = _leading_part(x) if is_sum else x
            return lead + t * ((x - lead).nan_to_num(0.0) + self._remainder(x))

        def at(t: float) -> list[Wide]:
            return [self._wide(y) for y in leaves(op(*map_tensors(partial(moved, t), args))) if _is_double(y)]

        def at_one(before: Wide, middle: Wide, after: Wide) -> Wide:
            return middle + (after - before) / (2 * FAR) + (after + before - 2 * middle) / (2 * FAR**2)

        return list(map(at_one, at(-FAR), at(0), at(FAR)))

    def _remainder(self, x: torch.Tensor) -> torch.Tensor:
        storage = x.untyped_storage()
        if storage not in self._by_storage:
            self._by_storage[storage] = x.new_zeros(storage.nbytes() // x.itemsize)
        return self._by_storage[storage].as_strided(x.shape, x.stride(), x.storage_offset())

    def _wide(self, x: torch.Tensor | float) -> Wide:
        wide = np.asarray(x.detach().numpy() if isinstance(x, torch.Tensor) else x, np.longdouble)
        return wide + self._remainder(x).numpy() if isinstance(x, torch.Tensor) and _is_double(x) else wide

    def _keep(self, result: torch.Tensor, wide: Wide) -> None:
        """NaN and infinities stay as eager has them. NumPy writes, since torch refuses an expanded tensor."""
        rounded = result.detach().numpy()
        is_finite = np.isfinite(rounded) & np.isfinite(wide)
        np.copyto(rounded, wide, where=is_finite)
        self._remainder(result).numpy()[...] = np.where(is_finite, wide - rounded, 0)


class _ScaledOnce(TorchFunctionMode):
    """torch's written-out attention multiplies queries and keys by the scale's root, which is rounded."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention and "scale" not in (kwargs or {}):
            query, *others = args
            root = query.new_full((), query.shape[-1]).sqrt()
            return func(query / root, *others, **{**(kwargs or {}), "scale": 1.0})
        return func(*args, **kwargs or {})


@contextmanager
def extended_precision() -> Iterator[None]:
    """Here, float64 results on the CPU are rounded only once. An op that no table names rounds as usual."""
    with sdpa_kernel(SDPBackend.MATH), _ScaledOnce(), _Remainders():
        yield
