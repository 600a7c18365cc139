"""All that tracing a graph of Dynamo's depends on, as text. What has no sure spelling is not cached."""

import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, fx

from stepwell.internals.dynamo import tracing_settings, unwrapped_numpy
from stepwell.internals.operators import namespace_of, native_functions, overridden_operators
from stepwell.internals.symbols import SymbolicNumber, expression_of, traced_value
from stepwell.internals.tensors import dynamo_example_of, is_view, storage_id

_LITERALS = (
    *(type(None), type(...), bool, int, float, complex, str),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_TORCHS_OPERATORS = ("aten", "prims", "_c10d_functional", "_c10d_functional_autograd")
"""Any other operator has a fake kernel and a gradient that its author may edit."""
_BUILT_IN = ("builtins", "_operator", "math", "torch")
_UNCHANGING = {"torch", "typing_extensions", *sys.stdlib_module_names} - {"unittest", "__main__"}


class Uncacheable(Exception):
    pass


def _function(target: Any) -> str:
    """Only Python's and torch's own functions are the same for as long as their versions are."""
    module = getattr(target, "__module__", None) or ""
    if namespace_of(target) in _TORCHS_OPERATORS:
        return f"operator {target}"
    if isinstance(target, BuiltinFunctionType) and module.partition(".")[0] in _BUILT_IN:
        return f"{module}.{target.__qualname__}"
    if (wrapped := unwrapped_numpy(target)) is not None:
        return f"{type(target).__name__}({_spelt(wrapped)})"
    homes = module, module.rpartition(".")[0]
    is_global = any(
        getattr(sys.modules.get(home), getattr(target, "__name__", ""), None) is target for home in homes
    )
    code = target.__code__.co_filename if isinstance(target, FunctionType) else ""
    if is_global and module.partition(".")[0] == "torch" and code.startswith(torch.__path__[0]):
        return f"{module}.{target.__name__}"
    if target is torch.Size or target is Tensor:
        return str(target)
    raise Uncacheable(f"it uses {target!r}")


def _spelt(argument: Any) -> str:
    if type(argument) in _LITERALS:
        return repr(argument)
    match argument:
        case fx.Node():
            return f"%{argument.name}"
        case slice():
            return f"slice{_spelt((argument.start, argument.stop, argument.step))}"
        case tuple() | list():
            return f"{type(argument).__name__}({', '.join(map(_spelt, argument))})"
        case Mapping():
            return f"dict{_spelt(list(argument.items()))}"
        case Tensor() if argument.layout is torch.strided and not argument.is_nested:
            geometry = *argument.shape, *argument.stride(), argument.storage_offset()
            kind = (
                type(argument).__name__,
                argument.dtype,
                argument.device,
                argument.untyped_storage().nbytes(),
            )
            autograd = argument.requires_grad, argument.is_leaf, argument.is_inference(), is_view(argument)
            return _spelt((geometry, kind, autograd, argument.is_conj(), argument.is_neg()))
    return f"<{expression_of(argument)}>" if isinstance(argument, SymbolicNumber) else _function(argument)


def _nodes(graph: fx.GraphModule) -> Iterator[str]:
    """With their source lines, which messages quote."""
    for node in graph.graph.nodes:
        if node.op in ("get_attr", "call_module") or node.meta.get("custom"):
            raise Uncacheable(f"{node} refers to something outside it")
        example = dynamo_example_of(node)
        if node.op == "placeholder" and example is None:
            raise Uncacheable(f"its input {node} has no example")
        if node.op != "placeholder" and not isinstance(example, torch.SymFloat):
            example = None
        yield _spelt(
            (node, node.op, node.target, node.args, node.kwargs, example, node.meta.get("stack_trace"))
        )


def _is_foreign(function: Any) -> bool:
    """Whether it is neither torch's nor Python's. `functools.wraps` copies `__module__`, but no globals."""
    match function:
        case partial():
            return True
        case MethodType():
            return _is_foreign(function.__func__)
        case FunctionType():
            home = function.__globals__.get("__name__", "")
        case BuiltinFunctionType():
            home = function.__module__ or "torch"
        case _:
            home = type(function).__module__
    return home.partition(".")[0] not in _UNCHANGING


def _operator_attributes() -> Iterator[tuple[str, str, Any]]:
    """What torch's functions and decompositions may call by name while they are traced."""
    for space in (Tensor, torch.nn.functional, torch.functional, torch.linalg, torch.special, torch.fft):
        yield from ((space.__name__, name, value) for name, value in vars(space).items())
    yield from (("torch", name, vars(torch)[name]) for name in native_functions() & vars(torch).keys())


def _aliases_in_torch() -> Iterator[str]:
    """The names in torch that stand for another of its functions. One that stands for the user's code may
    mean anything in the next process, and so may an ATen operator that the user has given a kernel."""
    for space, name, value in _operator_attributes():
        if isinstance(value, type | ModuleType) or not callable(value):
            continue
        if _is_foreign(value) or _is_foreign(inspect.unwrap(value)):
            raise Uncacheable(f"{space}.{name} has been replaced")
        if (own_name := getattr(value, "__name__", name)) != name:
            yield f"{space}.{name} is {own_name}"
    for operator in overridden_operators():
        raise Uncacheable(f"{operator} has been overridden")


def machine() -> str:
    """torch picks its kernels, and so their strides, by these, and we pick schedules."""
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    properties = map(torch.cuda.get_device_properties, gpus)
    described = [(gpu.name, gpu.major, gpu.minor, gpu.multi_processor_count) for gpu in properties]
    current = torch.cuda.current_device() if described else 0
    return repr((described, current, torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()))


def _global_state() -> str:
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    autocast = [(torch.is_autocast_enabled(each), torch.get_autocast_dtype(each)) for each in ("cpu", "cuda")]
    autograd = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_cache_enabled()
    attention = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled()
    more_attention = cuda.cudnn_sdp_enabled(), cuda.fp16_bf16_reduction_math_sdp_allowed()
    libraries = cudnn.enabled, cudnn.deterministic, torch.backends.mkldnn.enabled
    einsum = torch.backends.opt_einsum.enabled, torch.backends.opt_einsum.strategy
    defaults = (
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.are_deterministic_algorithms_enabled(),
    )
    return repr(
        (autocast, autograd, attention, more_attention, libraries, einsum, defaults, tracing_settings())
    )


def fingerprint(graph: fx.GraphModule, inputs: Sequence[Any]) -> list[str]:
    """It has the sizes of this call too, as they steer what is saved and how it is scheduled."""
    first_users: dict[int | None, int] = {}
    sharing = [first_users.setdefault(storage_id(given), position) for position, given in enumerate(inputs)]
    sizes = [traced_value(given) for given in inputs if isinstance(given, torch.SymInt)]
    if None in sizes:
        raise Uncacheable("a size of it is unbacked")
    versions = sys.version, torch.__version__, str(torch.version.git_version)
    return [
        *versions,
        *_aliases_in_torch(),
        machine(),
        _global_state(),
        _spelt((inputs, sharing, sizes)),
        *_nodes(graph),
    ]
