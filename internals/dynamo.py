"""Dynamo's settings, records and frames."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any, TypeVar

import torch
from torch._dynamo import config as dynamo_config
from torch._dynamo import convert_frame, exc
from torch._dynamo import utils as dynamo_utils
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd import runtime_wrappers
from torch._guards import TracingContext
from torch._subclasses.fake_impls import register_op_impl
from torch.fx.experimental import _config as shape_config

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

mark_likely_dynamic: Callable[[torch.Tensor, set[int]], None] = getattr(
    runtime_wrappers, "mark_dynamo_propagated_dynamic_indices", None
) or getattr(runtime_wrappers, "maybe_mark_dynamic_helper")  # noqa: B009


def first_call_is_fake() -> bool:
    """DDP splits a graph, and finds the inputs of each part by calling the one before on fake tensors."""
    return bool(getattr(TracingContext.try_get(), "fakify_first_call", False))


def traced_frame() -> Any:
    """The `OutputGraph` of the frame that Dynamo is tracing in this thread, or None."""
    try:
        return InstructionTranslator.current_tx().output
    except AttributeError:
        return None


def is_tracing_for_stepwell() -> bool:
    """Dynamo calls a backend by its registered name, or else by its function's."""
    backend = getattr(traced_frame(), "compiler_fn", None)
    return "stepwell" in getattr(backend, "__name__", "")


def register_own_fake(overload: Any, fake: Callable[..., Any]) -> None:
    """As `torch.library.register_fake`, but other backends and meta tensors go on without it."""

    @register_op_impl(lambda called: called is overload and is_tracing_for_stepwell())
    def run(fake_mode: Any, _: Any, *args: Any, **kwargs: Any) -> Any:
        with fake_mode:
            return fake(*args, **kwargs)


def never_traced(function: FunctionT) -> FunctionT:
    """As `torch.compiler.disable`, but with no wrapper to call. Nor are its callees traced."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def unwrapped_numpy(target: Any) -> Any:
    """The function or the method's name behind one of the wrappers with which Dynamo traces NumPy."""
    fields = {
        "numpy_to_tensor_wrapper": "f",
        "numpy_method_wrapper": "method",
        "numpy_operator_wrapper": "op",
    }
    field = type(target).__module__ == dynamo_utils.__name__ and fields.get(type(target).__name__)
    return getattr(target, field) if field else None


def tracing_settings() -> list[Any]:
    """Of Dynamo's, the numbers and switches. The others name folders, or differ between processes."""
    dynamo, aot, shapes = (module.get_config_copy() for module in (dynamo_config, aot_config, shape_config))
    plain = [(name, value) for name, value in (dynamo | shapes).items() if isinstance(value, int | float)]
    numpy = dynamo["numpy_default_float"], dynamo["numpy_default_int"], dynamo["numpy_default_complex"]
    return [plain, numpy, aot, torch._C._get_sdp_priority_order(), torch._C._len_torch_dispatch_stack()]


@contextmanager
def tracing_once() -> Iterator[None]:
    """For a `torch.compile` that is used and thrown away. A backend's error comes out as it was raised.

    Dynamo keeps a few entries for each function and then stops compiling it, so this must neither meet that
    limit nor use it up. Entries can only be dropped a function at a time.
    """
    traced: list[CodeType] = []
    with (
        convert_frame.register_bytecode_hook(lambda code, rewritten: traced.append(code)),
        dynamo_config.patch(recompile_limit=sys.maxsize),
    ):
        try:
            yield
        except exc.BackendCompilerFailed as error:
            raise error.inner_exception from error.inner_exception.__cause__
        finally:
            for code in traced:
                torch._C._dynamo.eval_frame.reset_code(code)


def graph_breaks() -> list[Any]:
    """Dynamo's records since it was last reset. Each has a `reason` and a `user_stack`."""
    return list(dynamo_utils.graph_break_reasons)


def traced_frames() -> list[Any]:
    """Dynamo's `CompilationMetrics`, of which it keeps the latest few."""
    return dynamo_utils.get_compilation_metrics()


def tracing_seconds() -> float:
    """What Dynamo has spent on compiling in this process, outside its backends."""
    spent = dynamo_utils.cumulative_time_spent_ns
    return (spent["entire_frame_compile"] - spent["backend_compile"]) / 1e9


@contextmanager
def keeping_traced_frames() -> Iterator[None]:
    limit = dynamo_utils._compilation_metrics.maxlen or dynamo_utils.DEFAULT_COMPILATION_METRICS_LIMIT
    dynamo_utils.set_compilation_metrics_limit(sys.maxsize)
    try:
        yield
    finally:
        dynamo_utils.set_compilation_metrics_limit(limit)
