"""Operators whose results torch's tracing predicts wrongly. These decompositions trace them as eager runs."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import Node, map_aggregate, map_arg

from stepwell.frontend.values.strides import is_in_order, memory_order, usual
from stepwell.internals.modes import outside_tracing, traced_node
from stepwell.internals.operators import Decompositions, named_arguments
from stepwell.internals.tensors import leaves

aten = torch.ops.aten

_MISPREDICTED_STRIDES = {
    **dict.fromkeys((aten.index.Tensor, aten.max_unpool2d.default, aten.nll_loss2d_forward.default), 0),
    **dict.fromkeys((aten.copysign.Tensor, aten.div.Tensor_mode, aten.floor_divide.default), 1),
    aten.channel_shuffle.default: 0,
}
"""Each with a value that is valid in all of its operands."""

_NORMS = (
    aten.native_layer_norm.default,
    aten.native_group_norm.default,
    aten.native_batch_norm.default,
    aten._native_batch_norm_legit.no_stats,
    aten._native_batch_norm_legit_functional.default,
)
_ATTENTION_ON_CPU = aten._scaled_dot_product_flash_attention_for_cpu.default

_correcting = ContextVar("correcting", default=False)


def _miniature(x: Any, value: int) -> Any:
    """A real stand-in with sizes of at most 2, whose strides compare with each other as those of `x` do."""
    if not isinstance(x, Tensor):
        return min(usual(x), 2) if type(x) in (int, torch.SymInt) else x
    shape, strides = [min(usual(size), 2) for size in x.shape], list(map(usual, x.stride()))
    ranked = sorted(set(strides) - {0})
    small = [stride and 1 << ranked.index(stride) for stride in strides]
    return torch.full([sum(small) + 1], value, dtype=x.dtype, device=x.device).as_strided(shape, small)


def _zeros_like(x: Any, strides: list[int] | None = None) -> Any:
    """A real stand-in with the sizes that `x` was traced with, and by default its strides."""
    if not isinstance(x, Tensor):
        return usual(x) if isinstance(x, torch.SymInt) else x
    shape, strides = list(map(usual, x.shape)), strides or list(map(usual, x.stride()))
    return torch.empty_strided(shape, strides, dtype=x.dtype, device=x.device).zero_()


def _in_order(x: Tensor, order: list[int]) -> Any:
    if order == memory_order(x):
        return x
    laid_out = x.new_empty([x.size(dim) for dim in order])
    return aten.copy(laid_out.permute([order.index(dim) for dim in range(x.dim())]), x)


def _uncorrected(operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    token = _correcting.set(True)
    try:
        return operator(*args, **kwargs)
    finally:
        _correcting.reset(token)


def _with_eagers_strides(operator: Any, stock: Callable[..., Any] | None, *args: Any, **kwargs: Any) -> Any:
    """Eager runs the operator on miniatures, and so shows how it lays out the result."""
    operands = [x for x in leaves(args) if isinstance(x, Tensor)]
    is_plain = all(usual(a) >= usual(b) > 0 for x in operands for a, b in pairwise(x.stride()))
    has_mask = operator is aten.index.Tensor and any(x.element_size() == 1 for x in operands[1:])
    if is_plain or has_mask or _correcting.get():
        return stock(*args, **kwargs) if stock else NotImplemented
    traced = _uncorrected(stock or operator, *args, **kwargs)
    result, *others = leaves(traced)
    if 0 in map(usual, result.shape):
        return traced
    with outside_tracing():
        small = map_aggregate(args, partial(_miniature, value=_MISPREDICTED_STRIDES[operator]))
        order = memory_order(leaves(operator(*small, **kwargs))[0])
    result = _in_order(result, order)
    return (result, *others) if others else result


def _is_view(node: Node) -> bool:
    is_view = getattr(node.target, "is_view", False) or node.target is aten._unsafe_view.default
    return is_view and node.target is not aten.as_strided.default and isinstance(node.meta.get("val"), Tensor)


def _viewed_again(node: Node) -> Any:
    """A real stand-in for a node's value, with its views taken as eager takes them."""
    if callable(node.target) and _is_view(node):
        return node.target(*map_arg(node.args, _viewed_again), **node.kwargs)
    return _zeros_like(node.meta["val"])


def _eagers_strides(x: Tensor) -> list[int]:
    """Tracing gives a view's dimensions of size 1 other strides than eager does."""
    node = traced_node(x) if 1 in map(usual, x.shape) else None
    with outside_tracing():
        return list(map(usual, (_viewed_again(node) if node and _is_view(node) else x).stride()))


def _convolution(stock: Callable[..., Any], x: Tensor, weight: Tensor, *others: Any) -> Any:
    """Eager reads a layout even from strides that span nothing. And some CPU libraries convolve one group at
    a time, and join the results in a layout of their own.

    The sizes choose the library, so eager runs on stand-ins of the full size.
    """
    if _correcting.get() or not x.is_cpu:
        return stock(x, weight, *others)
    traced = _uncorrected(aten.convolution.default, x, weight, *others)
    strides = [_eagers_strides(each) for each in (x, weight)]
    is_as_traced = strides == [list(map(usual, each.stride())) for each in (x, weight)]
    if is_as_traced and (usual(others[-1]) == 1 or all(map(is_in_order, (x, weight, traced)))):
        return traced
    with outside_tracing():
        operands = (_zeros_like(each, own) for each, own in zip((x, weight), strides, strict=True))
        order = memory_order(aten.convolution.default(*operands, *map_aggregate(others, _zeros_like)))
    return _in_order(traced, order)


def _unique_consecutive(*args: Any, **kwargs: Any) -> Any:
    """Tracing gives a result of the wrong rank for `dim=-1`."""
    given = named_arguments(aten.unique_consecutive.default, args, kwargs)
    if given["dim"] is None or given["dim"] >= 0:
        return NotImplemented
    x, *flags, dim = given.values()
    return aten.unique_consecutive.default(x, *flags, dim + x.dim())


def _attention_on_cpu(query: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Eager's result has all of a dense query's strides. Those that span nothing order later results."""
    if _correcting.get() or 1 not in map(usual, query.shape):
        return NotImplemented
    output, *others = _uncorrected(_ATTENTION_ON_CPU, query, *args, **kwargs)
    strides = zip(query.shape, query.stride(), output.stride(), strict=True)
    if {usual(size) for size, given, traced in strides if usual(given) != usual(traced)} == {1}:
        output = aten.copy(output.new_empty_strided(output.shape, query.stride()), output)
    return output, *others


def _norm(operator: Any, stock: Callable[..., Any] | None, x: Tensor, *args: Any) -> Any:
    """With float32 parameters, as under autocast, a CPU keeps the statistics of a 16-bit input in float32.
    Tracing rounds them, and the gradients would suffer."""
    is_mixed = x.itemsize == 2 and any(isinstance(each, Tensor) and each.itemsize == 4 for each in args)
    if not (x.is_cpu and is_mixed):
        return stock(x, *args) if stock else NotImplemented
    result, *statistics = operator(x.float(), *args)
    return result.to(x.dtype), *statistics


def restoring_eager_strides(table: Decompositions) -> Decompositions:
    restrided = {op: partial(_with_eagers_strides, op, table.get(op)) for op in _MISPREDICTED_STRIDES}
    others: Decompositions = {
        aten.convolution.default: partial(_convolution, table[aten.convolution.default]),
        aten.unique_consecutive.default: _unique_consecutive,
        _ATTENTION_ON_CPU: _attention_on_cpu,
    }
    norms = {op: partial(_norm, op, table.get(op)) for op in _NORMS}
    return table | restrided | norms | others
