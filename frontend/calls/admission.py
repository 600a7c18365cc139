"""The one place that checks what a compiled graph is handed, so that each kernel gets what it expects.

Dynamo guards the type, dtype, device, sizes and strides of each input. It does not see where inputs lie in
memory, and nothing guards a backward graph, whose arguments pass through autograd and the user's hooks.

| What differs from the trace | What happens |
|---|---|
| strides, dtype or device, or a tensor that is not plain memory | `Fitter` copies the tensor |
| the overlap with an updated input, or an offset that `as_strided` depends on | `admitting` traces again |
| anything else | an error names it |
"""

import logging
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import combinations
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from stepwell.backends.runtime.addresses import address_reader
from stepwell.backends.runtime.overlaps import extent, lie_apart, overlap
from stepwell.backends.runtime.picking import picker
from stepwell.dialects.core.errors import StepwellError
from stepwell.dialects.core.index import Index, Symbol, evaluate
from stepwell.frontend.calls.unwrapping import Unwrapper
from stepwell.internals.boundary import Assumptions
from stepwell.internals.guards import guard_weights_too
from stepwell.internals.subclasses import guard_wrapped_weights_cheaply
from stepwell.internals.symbols import traced_value
from stepwell.internals.tensors import (
    base_of,
    has_tangents,
    inner_tensors,
    is_batched,
    is_plain_memory,
    leaves,
    matcher,
    may_overlap,
    storage_id,
)

log = logging.getLogger("stepwell")

Call = Callable[..., Any]
Trace = Callable[[Sequence[Any]], Call]

MOST_REMEMBERED = 256
VARIANTS_WORTH_A_WARNING = 8


@dataclass(frozen=True, eq=False)
class ArgumentSpec:
    """What one argument was compiled as."""

    position: int
    dtype: torch.dtype
    device: torch.device
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    apart_from: tuple[int, ...] | None
    """If the graph updates it, the arguments that must not overlap it."""
    is_bundle: bool
    """Whether it is a bundle of saved tensors, and so must be aligned for any dtype."""
    if_missing: str
    """What to do with None: "refuse" it, "keep" it for a variant that does without, or pass "zeros"."""


class _Wanted(NamedTuple):
    """An `ArgumentSpec` at the sizes of one call."""

    spec: ArgumentSpec
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Plan(NamedTuple):
    """How to check the arguments of calls with one set of sizes."""

    misfits: dict[int, _Wanted]
    """The arguments that once needed a copy. They are checked one by one, and the rest in one native call."""
    pick_rest: Callable[[Sequence[Any]], Sequence[Any]]
    rest_match: Callable[..., bool]


class Fitter:
    """Gives a graph's arguments the layouts that it was compiled for."""

    def __init__(self, specs: Sequence[ArgumentSpec], symbols: Sequence[Symbol], is_guarded: bool) -> None:
        self._specs, self._symbols, self._is_guarded = specs, symbols, is_guarded
        self._updated = [spec for spec in specs if spec.apart_from and not is_guarded]
        self._bundles = [spec.position for spec in specs if spec.is_bundle]
        self._plans: dict[tuple[int, ...], _Plan] = {}
        self.is_needed = True
        """Under Dynamo's guards, every call fits if the first does."""

    def fit(self, sizes: tuple[int, ...], arguments: list[Any]) -> None:
        plan = self._plans.get(sizes)
        if plan and plan.rest_match(*plan.pick_rest(arguments)):
            for position, wanted in plan.misfits.items():
                arguments[position] = _fitted(arguments[position], wanted)
        else:
            self._fit_all(sizes, arguments, plan.misfits if plan else ())
        for position in self._bundles:
            if arguments[position].data_ptr() % 16:
                arguments[position] = arguments[position].clone()
        for spec in self._updated:
            if any(overlap(arguments[spec.position], arguments[n]) for n in spec.apart_from or ()):
                raise StepwellError(
                    "the backward pass updates a tensor that shares memory with another of its inputs, "
                    "which it did not when it was compiled; pass a clone of one of them"
                )

    def _fit_all(self, sizes: tuple[int, ...], arguments: list[Any], earlier: Collection[int]) -> None:
        value_of = cache(partial(evaluate, values=dict(zip(self._symbols, sizes, strict=True))))
        misfits: dict[int, _Wanted] = {}
        rest: dict[int, int] = {}
        for spec in self._specs:
            wanted = _Wanted(spec, tuple(map(value_of, spec.shape)), tuple(map(value_of, spec.strides)))
            position, given = spec.position, arguments[spec.position]
            arguments[position] = _fitted(given, wanted)
            if arguments[position] is not given or given is None or id(given) in rest or position in earlier:
                misfits[position] = wanted
            else:
                rest[id(given)] = position
        if len(self._plans) >= MOST_REMEMBERED:
            self._plans = {}
        pick = picker(list(rest.values()))
        self._plans[sizes] = _Plan(misfits, pick, matcher(pick(arguments)))
        self.is_needed = bool(misfits) or not self._is_guarded


def _reshaped(x: Any, wanted: _Wanted) -> Any:
    """For an argument that lacks the wanted shape, which is right in a few cases."""
    if x is None and wanted.spec.if_missing == "zeros":
        return torch.zeros(wanted.shape, dtype=wanted.spec.dtype, device=wanted.spec.device)
    # torch also passes None for the empty token that orders an op with effects.
    if x is None and (wanted.spec.if_missing == "keep" or 0 in wanted.shape):
        return x
    is_longer = isinstance(x, Tensor) and x.dim() == len(wanted.shape) == 1 and len(x) > wanted.shape[0]
    if is_longer and wanted.spec.apart_from is not None:
        return x[: wanted.shape[0]]  # Of inputs that overlap, it passes all the storage, but traces less.
    found = f"a tensor of shape {list(x.shape)}" if isinstance(x, Tensor) else repr(x)
    raise StepwellError(
        f"a compiled graph takes a tensor of shape {list(wanted.shape)}, and was given {found}. "
        "A saved-tensor hook must give back the shape that it got, and so must `.data` between the passes"
    )


def _fitted(x: Any, wanted: _Wanted) -> Any:
    spec, shape, strides = wanted
    if (x is None or x.shape != shape) and (x := _reshaped(x, wanted)) is None:
        return None
    if is_plain_memory(x):
        steps = zip(shape, x.stride(), strides, strict=True)
        has_strides = x.stride() == strides or 0 in shape or all(n == 1 or a == b for n, a, b in steps)
        if has_strides and x.dtype is spec.dtype and x.device == spec.device:
            return x
    elif is_batched(x):
        raise StepwellError(
            "compiled code cannot take batched gradients, as is_grads_batched=True and "
            "jacobian(vectorize=True) make them. Compile the whole of torch.func.jacrev(f) instead"
        )
    elif x.layout is not torch.strided:
        x = x.to_dense()
    if spec.apart_from is not None:
        raise StepwellError(
            f"a compiled graph updates a tensor with the strides {strides} in place, and was given a "
            f"{type(x).__name__} that is not laid out so"
        )
    copy = torch.empty_strided(shape, strides, dtype=spec.dtype, device=spec.device)
    if all(strides):
        return copy.copy_(x)
    one_of_each = tuple(slice(None) if stride else slice(1) for stride in strides)
    copy[one_of_each].copy_(x[one_of_each])
    return copy


def _concrete(number: Any) -> Any:
    """DDP compiles the parts of a graph on fake inputs."""
    return traced_value(number) if isinstance(number, torch.SymInt) else number


def _placement(x: Tensor) -> Hashable:
    return tuple(map(_concrete, (*x.shape, *x.stride(), x.storage_offset(), x.untyped_storage().nbytes())))


def _merged(tensors: Sequence[Tensor], updated: Collection[int]) -> Iterator[list[int]]:
    """The groups of inputs that AOTAutograd traces as views of one base."""
    sharers: dict[int | None, list[int]] = {}
    for position, tensor in enumerate(tensors):
        sharers.setdefault(storage_id(tensor), []).append(position)
    for positions in sharers.values():
        if (
            positions[1:]
            and any(n in updated for n in positions)
            and may_overlap([tensors[n] for n in positions])
        ):
            yield positions


def _refuse_overlap(cause: str) -> NoReturn:
    raise StepwellError(
        f"compiled code updates an input that shares memory with another, and {cause}. "
        "Pass a clone of the one that is only read"
    )


def _tensor_positions(inputs: Sequence[Any]) -> list[int]:
    return [n for n, each in enumerate(inputs) if storage_id(each) is not None]


class _InnerTensors:
    """`inner_tensors` without a search."""

    def __init__(self, examples: Sequence[Any]) -> None:
        self._unwrap = Unwrapper(examples)
        self._pick = picker(_tensor_positions(self._unwrap(examples)))

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Tensor]:
        return self._pick(self._unwrap(inputs))


class _Variants:
    """One graph of Dynamo's, compiled for each way in which its inputs have lain in memory."""

    def __init__(self, examples: Sequence[Any], assumptions: Assumptions) -> None:
        positions = _tensor_positions(examples)
        self._tensors: Callable[[Any], Sequence[Tensor]] = inner_tensors
        self._numbers = picker([n for n, example in enumerate(examples) if isinstance(example, torch.SymInt)])
        self._updated, self._anchored = set(assumptions.updated), assumptions.anchored
        if assumptions.is_flat:
            self._tensors = picker(positions)
            self._updated = set(map(positions.index, assumptions.updated))
            self._anchored = tuple(map(positions.index, assumptions.anchored))
        elif not any(isinstance(example, list | tuple | dict) for example in examples):
            self._tensors = _InnerTensors(examples)
        self._addresses: Callable[[tuple[Tensor, ...]], Hashable] = self._first_addresses
        self._others: dict[Hashable, Call] = {}
        self._separate: set[Hashable] = set()
        """The addresses and sizes with which no inputs were merged. A loop meets the same ones again."""
        tensors = self._tensors(examples)
        self._traced = self._offsets(tensors), self._sharing(examples, tensors)

    def choose(self, inputs: Sequence[Any], first: Call, trace: Trace) -> Call:
        tensors, sharing = self._tensors(inputs), None
        if self._updated:
            addresses = self._addresses(tuple(tensors)), *self._numbers(inputs)
            if addresses not in self._separate:
                if not lie_apart(tensors):
                    self._require_traceable(tensors)
                    sharing = self._sharing(inputs, tensors)
                if sharing is None:
                    if len(self._separate) >= MOST_REMEMBERED:
                        self._separate = set()
                    self._separate.add(addresses)
        arrangement = self._offsets(tensors), sharing
        return first if arrangement == self._traced else self._other(arrangement, inputs, trace)

    def _first_addresses(self, tensors: tuple[Tensor, ...]) -> Hashable:
        """Dynamo's guards keep the inputs of later calls as plain as these."""
        if all(map(is_plain_memory, tensors)):
            self._addresses = address_reader()
        return tuple(map(Tensor.data_ptr, tensors))

    def _offsets(self, tensors: Sequence[Tensor]) -> Hashable:
        return self._anchored and tuple(_concrete(tensors[n].storage_offset()) for n in self._anchored)

    def _sharing(self, inputs: Sequence[Any], tensors: Sequence[Tensor]) -> Hashable:
        """All that a graph with merged inputs has as constants, or None if none are merged."""

        def described(position: int) -> Hashable:
            x = tensors[position]
            return position, _placement(x), _placement(base_of(x)), base_of(x) is x

        groups = tuple(tuple(map(described, group)) for group in _merged(tensors, self._updated))
        return (groups, tuple(map(_concrete, self._numbers(inputs)))) if groups else None

    def _require_traceable(self, tensors: Sequence[Tensor]) -> None:
        merged = {pair for group in _merged(tensors, self._updated) for pair in combinations(group, 2)}
        extents = list(map(extent, tensors))
        for position in self._updated:
            start, end = extents[position]
            for other in (n for n, (low, high) in enumerate(extents) if low < end and start < high):
                pair = min(position, other), max(position, other)
                if other != position and pair not in merged and overlap(tensors[position], tensors[other]):
                    _refuse_overlap("torch does not know them as views of one tensor")

    def _other(self, arrangement: Hashable, inputs: Sequence[Any], trace: Trace) -> Call:
        """These are compiled for fixed sizes, as no guards could tell which others they serve."""
        shapes = [(x.shape, x.stride()) for x in self._tensors(inputs)]
        key = arrangement, *shapes, *(x for x in leaves(inputs) if isinstance(x, int | float))
        if key not in self._others:
            try:
                self._others[key] = trace(inputs)
            except AssertionError as error:
                if "aot_autograd() does not yet handle" not in str(error):
                    raise
                _refuse_overlap(f"torch cannot trace that ({error})")
            if len(self._others) == VARIANTS_WORTH_A_WARNING:
                log.warning(
                    "Stepwell keeps compiling a graph again, as its inputs overlap in new ways or as_strided "
                    "is given an offset into an input that moves. Passing clones avoids that."
                )
        return self._others[key]


class Admission:
    """The checks ahead of one graph of Dynamo's. It can be pickled until it has seen a call."""

    def __init__(self, examples: Sequence[Any], assumptions: Assumptions) -> None:
        is_assuming = assumptions.updated or assumptions.anchored
        self._variants = _Variants(examples, assumptions) if is_assuming else None

    def ahead_of(self, first: Call, trace: Trace) -> Call:
        """`first` is compiled for the examples, and `trace` compiles for other inputs."""
        choose = self._variants.choose if self._variants else None

        def run(*inputs: Any) -> Any:
            if has_tangents(inputs):
                raise StepwellError(
                    "a dual tensor was passed to compiled code, which would drop its tangent. "
                    "Call torch.func.jvp inside the compiled function instead"
                )
            return (choose(inputs, first, trace) if choose else first)(*inputs)

        return run


def admitting(first: Call, examples: Sequence[Any], assumptions: Assumptions, trace: Trace) -> Call:
    """What Dynamo calls."""
    guard_weights_too()
    guard_wrapped_weights_cheaply()
    return Admission(examples, assumptions).ahead_of(first, trace)
