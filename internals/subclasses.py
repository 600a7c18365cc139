"""Weights that are tensor subclasses, as quantised ones are, and which must cost a call little.

Dynamo guards each by calling its `__tensor_flatten__` twice, which can take longer than the layer's kernels.
The answer follows from the weight's attributes, so our guard asks again only once those have changed.
"""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any

import torch
from torch._C._dynamo.guards import dict_version
from torch._dynamo.guards import GuardBuilder, get_verbose_code_parts
from torch._dynamo.source import AttrSource, SubclassAttrListSource
from torch._guards import Guard, Source
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from stepwell.internals.dynamo import traced_frame
from stepwell.internals.tensors import inner_tensors

MOST_REMEMBERED = 1024
"""One guard meets the weights of every layer if a model is compiled a layer at a time."""

_SCALARS = type(None), int, float, str, bytes, Enum, torch.dtype, torch.device


def is_wrapped_weight(given: Any, example: Any) -> bool:
    """Whether it is such a weight, and its example, a fake tensor, has fixed sizes."""
    return (
        isinstance(given, torch.nn.Parameter)
        and is_traceable_wrapper_subclass(given)
        and example is not None
        and not has_free_symbols([example, *inner_tensors(example)])
    )


def _is_immutable(value: Any) -> bool:
    if is_dataclass(value) and not isinstance(value, type):
        frozen = value.__dataclass_params__.frozen  # type: ignore[attr-defined]
        return frozen and all(_is_immutable(getattr(value, field.name)) for field in fields(value))
    return isinstance(value, _SCALARS) or (isinstance(value, tuple) and all(map(_is_immutable, value)))


def _changeable_parts(weight: torch.Tensor, wrapped: list[str]) -> list[Any] | None:
    """The lists among its attributes, or None if anything else could change while its `__dict__` does not."""
    parts = [value for name, value in vars(weight).items() if not (name in wrapped or _is_immutable(value))]
    are_lists = all(type(part) is list and _is_immutable(tuple(part)) for part in parts)
    has_slots = any(vars(kind).get("__slots__") for kind in type(weight).__mro__)
    return parts if are_lists and not has_slots else None


def _flattens_alike(builder: Any, guard: Guard) -> None:
    traced = deepcopy(builder.get(guard).__tensor_flatten__())
    # By the version of a weight's `__dict__`, which no two share: its lists, and copies of them.
    passed: dict[int, tuple[list[Any], list[Any]] | None] = {}

    def check(weight: Any) -> bool:
        version = dict_version(weight.__dict__)
        if (lists := passed.get(version)) and lists[0] == lists[1]:
            return True
        if weight.__tensor_flatten__() != traced:
            return False
        if version not in passed:
            if len(passed) >= MOST_REMEMBERED:
                passed.clear()
            parts = _changeable_parts(weight, traced[0])
            passed[version] = None if parts is None else (parts, deepcopy(parts))
        return True

    reason = get_verbose_code_parts(f"{guard.name}.__tensor_flatten__() == {traced}", guard)
    builder.get_guard_manager(guard).add_lambda_guard(check, reason, guard.user_stack)


def _wrappers(source: Source, x: Any) -> Iterator[tuple[Source, Any]]:
    if is_traceable_wrapper_subclass(x):
        yield source, x
        for name in x.__tensor_flatten__()[0]:
            yield from _wrappers(AttrSource(source, name), getattr(x, name))


def guard_wrapped_weights_cheaply() -> None:
    """For the frame that is being compiled, if there is one."""
    if (frame := traced_frame()) is None:
        return
    weights = [each for each in frame.graphargs if is_wrapped_weight(each.example, each.fake_tensor)]
    sources = {
        source
        for weight in weights
        for source, x in _wrappers(weight.source, weight.example)
        if not hasattr(x, "__metadata_guard__")
    }
    name_lists = set(map(SubclassAttrListSource, sources))
    for guard in list(frame.guards):
        source = guard.originating_source
        if source in name_lists:
            frame.guards.inner.remove(guard)
        elif source in sources and guard.create_fn is GuardBuilder.TENSOR_SUBCLASS_METADATA_MATCH:
            frame.guards.inner.remove(guard)
            frame.guards.add(Guard(source, _flattens_alike, user_stack=guard.user_stack))
