"""Operators: their names, schemas and stock decompositions."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from operator import getitem
from typing import Any, NamedTuple, cast

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
from torch._decomp.decompositions import upsample_compute_output_size
from torch._dynamo.convert_frame import compile_lock
from torch._higher_order_ops.out_dtype import out_dtype, out_dtype_fallback
from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket

Decompositions = dict[Any, Callable[..., Any]]

assert_on_device = torch._assert_async
"""Checks a tensor of one bool without waiting for it."""

resampled_sizes: Callable[..., Sequence[Any]] = upsample_compute_output_size
"""The sides of an `interpolate`'s result, from its input's shape and either those sides or the factors."""


def named_decompositions(names: Iterable[str]) -> Decompositions:
    aten = torch.ops.aten
    return {**get_decompositions([getattr(aten, name) for name in names if hasattr(aten, name)])}


def _with_result_dtype(operator: OpOverload, dtype: torch.dtype, *args: Any) -> Any:
    """Quantised models write their int8 products so. Widening the factors would lose the tensor cores."""
    is_product = operator is torch.ops.aten.mm.default and dtype is torch.int32
    if is_product and all(x.dtype is torch.int8 for x in args):
        return torch._int_mm(*args)
    return out_dtype_fallback(operator, dtype, *args)


def stock_decompositions(beyond_core: Iterable[str]) -> Decompositions:
    """torch's decompositions into core ATen, and those that it has for the named operators."""
    core = _core_aten_decompositions_post_autograd()
    return {**core, **named_decompositions(beyond_core), out_dtype: _with_result_dtype}


@contextmanager
def replacing_composites(kernels: Mapping[Any, Callable[..., Any] | None]) -> Iterator[None]:
    """Replaces or removes the Python kernels by which tracing splits operators before autograd sees them."""
    keys = torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd

    def install(operator: Any, own: Mapping[Any, Any]) -> None:
        operator.py_kernels.clear()
        operator.py_kernels.update(own)
        operator._dispatch_cache.clear()

    with compile_lock, ExitStack() as restoring:
        for operator, kernel in kernels.items():
            restoring.callback(install, operator, stock := dict(operator.py_kernels))
            kept = {key: each for key, each in stock.items() if key not in keys}
            install(operator, kept | dict.fromkeys(keys if kernel else (), kernel))
        yield


def operator_name(target: Any) -> str | None:
    """The path under `torch.ops`, such as "aten.add.Tensor"."""
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order.{target.name()}"
    return str(target) if isinstance(target, OpOverload) else None


def namespace_of(target: Any) -> str | None:
    """Such as "aten", for an operator or one of its overloads."""
    return str(target).partition(".")[0] if isinstance(target, OpOverload | OpOverloadPacket) else None


def is_functional(target: Any) -> bool:
    return isinstance(target, OpOverload) and not target._schema.is_mutable


def named_arguments(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument of an operator in the order of its schema, defaults included."""
    return {
        formal.name: args[position] if position < len(args) else kwargs.get(formal.name, formal.default_value)
        for position, formal in enumerate(target._schema.arguments)
    }


def overloads_of(operator: Any) -> list[Any]:
    """Those of an overload, of a packet such as `torch.ops.aten.add`, or of a `torch.library.custom_op`."""
    if isinstance(operator, OpOverloadPacket):
        return [getattr(operator, name) for name in operator.overloads()]
    overload = operator._opoverload if isinstance(operator, CustomOpDef) else operator
    return [overload] if isinstance(overload, OpOverload) else []


def has_kernel(overload: Any, dispatch_key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), dispatch_key)


def is_composite(overload: Any) -> bool:
    """Whether autograd splits the operator into others, or no dispatcher knows it. No graph then holds it."""
    is_known = torch._C._dispatch_has_kernel(overload.name())
    return not is_known or has_kernel(overload, "CompositeImplicitAutograd")


def strided_operands(node: torch.fx.Node) -> list[torch.fx.Node]:
    """Those whose memory the node addresses by strides of its own, as `as_strided` does."""
    if any(name.endswith("_storage_offset") for name in node.kwargs):
        return _updated_tensors(node)
    is_strided = isinstance(node.target, OpOverload) and "as_strided" in node.target.__name__
    return node.all_input_nodes[:1] if is_strided else []


def anchored_operands(node: torch.fx.Node) -> list[torch.fx.Node]:
    """Those that it also addresses from the start of their storage, as `as_strided` with an offset does."""
    operands = strided_operands(node)
    if operands and isinstance(node.target, OpOverload):
        given = named_arguments(node.target, node.args, node.kwargs)
        return [] if given.get("storage_offset") is None else operands
    return operands


def _updated_tensors(node: torch.fx.Node) -> list[Any]:
    """torch's functional form of a mutating operator clones these, and returns them after its results."""
    is_wrapper = operator_name(node.target) == "higher_order.auto_functionalized_v2"
    return list(cast(Any, node.kwargs["_all_bases"])) if is_wrapper else []


def wrapped_name(node: torch.fx.Node) -> str | None:
    """The name by which the user knows the node's operator, if the node is that functional form."""
    return operator_name(node.args[0]) if _updated_tensors(node) else None


class WrappedUpdate(NamedTuple):
    call: torch.fx.Node
    old: torch.fx.Node


def updated_by(value: torch.fx.Node) -> WrappedUpdate | None:
    """If `value` is the new contents of a tensor that such a call updates."""
    if value.target is not getitem or not (tensors := _updated_tensors(call := value.all_input_nodes[0])):
        return None
    position = cast(int, value.args[1]) - (len(call.meta["val"]) - len(tensors))
    return WrappedUpdate(call, tensors[position]) if position >= 0 else None


def without_cloning(call: torch.fx.Node, tensors: Collection[torch.fx.Node]) -> dict[str, Any]:
    """The keyword with which such a call updates these tensors in place."""
    others = (n for n, tensor in enumerate(_updated_tensors(call)) if tensor not in tensors)
    return {"_only_clone_these_bases": tuple(others)}


@cache
def native_functions() -> set[str]:
    """The names under which `torch` offers ATen's operators."""
    return {name for name in dir(torch._C._VariableFunctions) if not name.startswith("__")}


def overridden_operators() -> Iterator[Any]:
    """The overloads in ATen for which someone other than torch has registered a kernel from Python."""
    for registration in sorted(torch.library._impls):
        namespace, name, key = registration.split("/")
        if namespace == "aten" and key != "Meta":
            table = torch._C._dispatch_dump(f"aten::{name}")
            files = re.findall(rf"^{key}\S*: registered at (.+?):\d+ ::", table, re.MULTILINE)
            # `torch.library.impl` registers in its own name.
            if any(
                file == torch.library.__file__ or not file.startswith(torch.__path__[0]) for file in files
            ):
                packet, _, overload = name.partition(".")
                yield getattr(getattr(torch.ops.aten, packet), overload or "default")
