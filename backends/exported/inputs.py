"""Checking a call of an exported model. No guard of Dynamo's stands between its caller and its kernels."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepwell.backends.exported.interface import Operand, Signature, Size, parse_index
from stepwell.backends.runtime.addresses import address_reader
from stepwell.backends.runtime.overlaps import extent, overlap
from stepwell.dialects.core.errors import StepwellError
from stepwell.dialects.core.index import LARGEST_SIZE, Symbol, evaluate
from stepwell.internals.tensors import has_tangents, is_plain_memory, matcher

MOST_REMEMBERED = 256


class _Plan(NamedTuple):
    """For the calls with one set of sizes."""

    sizes: tuple[int, ...]
    fits: Callable[..., bool]
    """Whether tensors can be used as they are."""


def span_text(size: Size) -> str:
    low, high = (size.factor * n + size.offset for n in (size.low, size.high))
    steps = f" in steps of {size.factor}" if size.factor > 1 else ""
    return f"{low} or more{steps}" if size.high == LARGEST_SIZE else f"{low} to {high}{steps}"


def _distinct(given: list[Any]) -> list[Any]:
    """The native check refuses a tensor that comes twice, or that requires a gradient."""
    last = {id(x): n for n, x in enumerate(given)}
    return [
        x.detach() if isinstance(x, Tensor) and (x.requires_grad or last[id(x)] != n) else x
        for n, x in enumerate(given)
    ]


class InputChecker:
    def __init__(
        self,
        signature: Signature,
        symbols: Sequence[Symbol],
        device: torch.device,
        weights: Sequence[tuple[Tensor, Operand]],
    ) -> None:
        self._signature, self._symbols, self._device = signature, symbols, device
        inputs = signature.inputs
        self._tensors = [n for n, operand in enumerate(inputs) if not operand.is_int]
        self._ints = [n for n, operand in enumerate(inputs) if operand.is_int]
        self._sources = [(size.input, size.dim) for size in signature.sizes if size.dim is not None]
        self._anchored = [n for n, operand in enumerate(inputs) if operand.is_anchored]
        self._updates = any(operand.is_updated for operand in (*inputs, *(each for _, each in weights)))
        self._layouts = [
            [[parse_index(text, symbols) for text in texts] for texts in (operand.shape, operand.strides)]
            for operand in inputs
        ]
        self._derived = [parse_index(text, symbols) for text in signature.derived]
        self._margins = [parse_index(guard.margin, symbols) for guard in signature.guards]
        self._plans: dict[object, _Plan] = {}
        self._apart: set[object] = set()
        self._addresses = address_reader()
        self._weight_extents = [(*extent(x), x, operand) for x, operand in weights]

    def admit(self, given: list[Any]) -> tuple[tuple[int, ...], list[Any]]:
        """The sizes, and the inputs as the kernels need them. An input that lies otherwise is copied."""
        if has_tangents(given):
            raise StepwellError("a dual tensor was passed to an exported model, which would drop its tangent")
        try:
            key = (
                *[given[n].shape[d] for n, d in self._sources],
                *[(type(given[n]), given[n]) for n in self._ints],
            )
            plan = self._plans.get(key)
        except (AttributeError, IndexError, TypeError, RuntimeError):  # The full check names the cause.
            key, plan = (), None
        if plan and (self._fits(plan, inputs := given) or self._fits(plan, inputs := _distinct(given))):
            if (
                self._updates
                and (place := (key, self._addresses(self._only_tensors(given)))) not in self._apart
            ):
                self._require_apart(given)
                self._apart = {place, *(self._apart if len(self._apart) < MOST_REMEMBERED else ())}
            return plan.sizes, inputs
        sizes, layouts = self._checked(given)
        self._require_apart(given)
        inputs = list(map(self._fitted, given, self._signature.inputs, layouts))
        if len(self._plans) >= MOST_REMEMBERED:
            self._plans = {}
        self._plans[key] = _Plan(sizes, matcher([inputs[n] for n in self._tensors]))
        return sizes, inputs

    def _only_tensors(self, inputs: list[Any]) -> tuple[Any, ...]:
        return tuple([inputs[n] for n in self._tensors] if self._ints else inputs)

    def _fits(self, plan: _Plan, inputs: list[Any]) -> bool:
        return plan.fits(*self._only_tensors(inputs)) and not any(
            inputs[n].storage_offset() for n in self._anchored
        )

    def _checked(self, given: list[Any]) -> tuple[tuple[int, ...], list[Any]]:
        signature = self._signature
        for x, operand in zip(given, signature.inputs, strict=True):
            self._require_kind(x, operand)
        sizes = tuple(self._size(size, given[size.input]) for size in signature.sizes)
        values = dict(zip(self._symbols, sizes, strict=False))
        derived = tuple(evaluate(index, values) for index in self._derived)
        values = dict(zip(self._symbols, sizes + derived, strict=True))
        layouts = [[tuple(evaluate(n, values) for n in group) for group in each] for each in self._layouts]
        for x, operand, (shape, _) in zip(given, signature.inputs, layouts, strict=True):
            if operand.is_int and (x,) != shape:
                raise StepwellError(f"{operand.name} is {x}, and must be {shape[0]}{self._where(sizes)}")
            if not operand.is_int and x.shape != shape:
                raise StepwellError(
                    f"{operand.name} has the shape {list(x.shape)}, "
                    f"and must have {list(shape)}{self._where(sizes)}"
                )
        for guard, margin in zip(signature.guards, self._margins, strict=True):
            if evaluate(margin, values) <= 0:
                raise StepwellError(f"the model needs {guard.text}, which is false{self._where(sizes)}")
        return sizes + derived, layouts

    def _where(self, sizes: Sequence[int]) -> str:
        if not sizes:
            return "; the model was exported without dynamic_shapes"
        pairs = zip(self._signature.sizes, sizes, strict=True)
        label = self._signature.label
        return " where " + " and ".join(f"{label(s)} is {s.factor * n + s.offset}" for s, n in pairs)

    def _require_kind(self, x: Any, operand: Operand) -> None:
        name, device = operand.name, torch.device("cpu") if operand.on_host else self._device
        if operand.is_int:
            if type(x) is not int:
                raise StepwellError(f"{name} is a {type(x).__name__}, and the model was exported for an int")
        elif not isinstance(x, Tensor):
            raise StepwellError(f"{name} is a {type(x).__name__}, and the model was exported for a tensor")
        elif x.layout is not torch.strided or x.is_nested:
            raise StepwellError(f"{name} is a sparse or nested tensor, and the model takes a dense one")
        elif x.dtype is not operand.torch_dtype:
            raise StepwellError(f"{name} has the dtype {x.dtype}, and must have {operand.torch_dtype}")
        elif x.device != device:
            raise StepwellError(f"{name} is on {x.device}, and must be on {device}")
        elif x.dim() != (rank := len(operand.shape)):
            raise StepwellError(f"{name} has the shape {list(x.shape)}, and must have {rank} dimensions")

    def _size(self, size: Size, source: Any) -> int:
        found = source if size.dim is None else source.shape[size.dim]
        value, rest = divmod(found - size.offset, size.factor)
        if rest or not size.low <= value <= size.high:
            label = self._signature.label(size)
            raise StepwellError(f"{label} is {found}, and the model was exported for {span_text(size)}")
        return int(value)

    def _require_apart(self, given: list[Any]) -> None:
        if not self._updates:
            return
        pairs = [(given[n], self._signature.inputs[n]) for n in self._tensors]
        for x, operand in pairs:
            if operand.is_updated and any(
                n > 1 and not step for n, step in zip(x.shape, x.stride(), strict=True)
            ):
                raise StepwellError(f"the model updates {operand.name}, which is expanded; pass a clone")
        extents = [
            *((*extent(x), x, operand) for x, operand in pairs if is_plain_memory(x)),
            *self._weight_extents,
        ]
        unfinished: list[tuple[int, Tensor, Operand]] = []
        for start, end, x, operand in sorted(extents, key=itemgetter(0)):
            unfinished = [each for each in unfinished if each[0] > start]
            for _, y, other in unfinished:
                if (operand.is_updated or other.is_updated) and overlap(x, y):
                    updated, other = (other, operand) if other.is_updated else (operand, other)
                    raise StepwellError(
                        f"the model updates {updated.name}, which shares memory with {other.name}; "
                        "pass a clone of one of them"
                    )
            unfinished.append((end, x, operand))

    def _fitted(self, x: Any, operand: Operand, layout: Sequence[tuple[int, ...]]) -> Any:
        if operand.is_int:
            return x
        shape, strides = layout
        has_strides = all(n == 1 or a == b for n, a, b in zip(shape, x.stride(), strides, strict=True))
        if has_strides and is_plain_memory(x) and not (operand.is_anchored and x.storage_offset()):
            return x.detach() if x.requires_grad else x
        return torch.empty_strided(shape, strides, dtype=x.dtype, device=x.device).copy_(x.detach())
