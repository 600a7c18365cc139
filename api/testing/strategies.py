"""The hypothesis strategies for whole programs, and for how they are called."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import permutations
from typing import Any, TypeVar

import torch
from hypothesis import assume
from hypothesis import strategies as st

from stepwell.accuracy import magnitude, same_special_values
from stepwell.internals.modes import OperatorMode
from stepwell.internals.operators import is_functional
from stepwell.internals.tensors import leaves, map_tensors, share_storage, with_memory
from stepwell.testing.drafts import LARGEST_FLOAT, MOST_ELEMENTS, SIZES, Draft, run_on_shapes
from stepwell.testing.expectations import Expectation
from stepwell.testing.operations import FAMILIES
from stepwell.testing.programs import LAYOUTS, Program
from stepwell.testing.usages import HOOKS, UPSTREAMS, Call, Usage

T = TypeVar("T")

MIX = (
    ("pointwise",) * 5
    + ("movement",) * 3
    + ("reduction", "matmul", *(name for name in FAMILIES if name != "control"))
)
"""Mostly the ops that fuse into others, as that is where a compiler has the most to get wrong. Control flow
is slow to trace, and comes only when it is asked for."""


def _is_tame(program: Program, device: str = "cpu", floats: torch.dtype | None = None) -> bool:
    """Whether eager accepts it, and every tensor that it shows is finite and of moderate size."""
    try:
        values = program.run(0, device, floats).values()
    except (RuntimeError, IndexError):
        return False
    return all(v.numel() <= MOST_ELEMENTS and (v.double().abs() <= LARGEST_FLOAT).all() for v in values)


def _is_small(program: Program) -> bool:
    """Found from the shapes alone. Eager would take gigabytes for some resized programs."""
    try:
        return all(value.numel() <= MOST_ELEMENTS for value in run_on_shapes(program))
    except (RuntimeError, IndexError):
        return False


def _resize(draft: Draft, program: Program) -> tuple[int, int] | None:
    """A change of one size, under which the program stays tame."""
    sizes = sorted({size for recipe in program.inputs for size in recipe.shape if size > 1})
    if not sizes:
        return None
    change = draft.choose(sizes), draft.choose([size for size in SIZES if size > 1])
    every_value = replace(program, outputs=tuple(draft.variables), by=()).resized(*change)
    if not _is_small(every_value):
        return None
    # An index may be out of range for some of the inputs only, so the highest ones are tried too.
    highest = tuple(replace(each, values="highest") if each.below else each for each in every_value.inputs)
    stays_tame = all(
        map(_is_tame, (program.resized(*change), every_value, replace(every_value, inputs=highest)))
    )
    return change if stays_tame else None


def _differentiated(draft: Draft, program: Program, device: str) -> Program:
    """By most of the inputs that allow it. One that is updated in place does not."""
    for n, recipe in enumerate(program.inputs):
        wider = replace(program, by=(*program.by, n))
        if recipe.dtype.is_floating_point and not draft.one_in(5) and _is_tame(wider):
            program = wider
    # What eager saves, and so what may be updated, depends on the device and on the dtype.
    assume(program.by and all(_is_tame(program, device, d) for d in (None, torch.float32, torch.float64)))
    return program


def _torch_can_trace(program: Program) -> bool:
    """Its control flow saves operands that eager may update, and refuses some strides."""
    torch.compiler.reset()
    traced = torch.compile(program.function(), backend="aot_eager", dynamic=program.dynamic, fullgraph=True)
    try:
        program.observe(traced, program.arguments())
    except RuntimeError:
        return False
    return True


@st.composite
def programs(
    draw: st.DrawFn, featuring: str = "pointwise", gradients: bool = False, device: str = "cpu"
) -> Program:
    """Programs with an op of the family `featuring`, and any others before and after it."""
    draft = Draft(draw, differentiable=gradients)

    def extend(family: str) -> bool:
        return draft.extend(draft.choose(FAMILIES[family]))

    for _ in range(draft.choose(range(4))):
        extend(draft.choose(MIX))
    assume(extend(featuring) or extend(featuring))
    for _ in range(draft.choose(range(6))):
        extend(draft.choose(MIX))
    # A result that is both used and returned must be stored, however its users are fused.
    also = [
        name for name in draft.variables if name[0] == "v" and name not in draft.unused and draft.one_in(5)
    ]
    program = replace(draft.program, outputs=(*also, *draft.unused))
    if gradients:
        program = _differentiated(draft, program, device)
    if draft.one_in(4):
        program = replace(program, dynamic=True, resize=_resize(draft, program))
    assume(featuring != "control" or _torch_can_trace(program))
    return program


_RETURNED_AS = ("{}", "{}.detach()", "{0}.view({0}.shape)", "{}.unsqueeze(0)", "{}.unsqueeze(-1).mT.detach()")
_RETURNED_IN_PART = ("{}[..., ::2]", "{}[-1]", "{}[1:].detach()")


class _NoRacingUpdates(OperatorMode):
    """What eager gives is undefined when an update reads other memory that it also writes."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_functional(func) and any(share_storage(args[0], x) for x in leaves(args[1:])):
            raise RuntimeError("an update reads what it writes")
        return func(*map_tensors(with_memory, args), **kwargs or {})


def _is_defined(call: Call, device: str) -> bool:
    """Whether eager runs it, in each precision that the check needs."""
    try:
        with _NoRacingUpdates() if call.overlap else nullcontext():  # type: ignore[no-untyped-call]
            results = call.run(0, device)
        exact = Expectation(call, device).exact
    except (RuntimeError, IndexError, ValueError, TypeError):
        return False
    is_small = all(x.numel() <= 4 * MOST_ELEMENTS for x in results.values())
    floats = [name for name, x in results.items() if x.is_floating_point()]
    is_moderate = all(magnitude(results[name]) <= LARGEST_FLOAT for name in floats)
    return is_small and is_moderate and all(same_special_values(results[n], exact[n]) for n in floats)


class _Varying:
    """Makes one change at a time to a call, and keeps it if eager accepts that."""

    def __init__(self, draw: st.DrawFn, call: Call, device: str) -> None:
        self.draw, self.call, self.device = draw, call, device

    def choose(self, choices: Sequence[T]) -> T:
        return self.draw(st.sampled_from(choices))

    def attempt(self, **changes: Any) -> None:
        if _is_defined(changed := replace(self.call, **changes), self.device):
            self.call = changed

    def return_again(self) -> None:
        call = self.call
        source = self.choose([*call.outputs, *call.outputs, *(f"x{n}" for n in range(len(call.inputs)))])
        name, value = f"o{len(call.outputs)}", self.choose(_RETURNED_AS + _RETURNED_IN_PART).format(source)
        outputs = list(call.outputs)
        outputs.insert(self.choose(range(len(outputs) + 1)), name)
        self.attempt(statements=(*call.statements, f"{name} = {value}"), outputs=tuple(outputs))

    def transform(self) -> None:
        call, count = self.call, self.choose((2, 3))
        if call.by and self.choose(range(2)) == 1:
            return self.attempt(inner_by=call.by, by=())
        batched = tuple(n for n in range(len(call.inputs)) if not n or self.choose(range(3)) < 2)
        inputs = (
            replace(x, shape=(count, *x.shape)) if n in batched else x for n, x in enumerate(call.inputs)
        )
        return self.attempt(inputs=tuple(inputs), batched=batched)

    def differentiate(self) -> None:
        self.attempt(upstream=tuple(self.choose(list(UPSTREAMS)) for _ in self.call.outputs))
        self.call = replace(self.call, hooks=self.choose(list(HOOKS)))

    def move(self) -> None:
        """Dynamo traces again for other strides. It does not for another offset, or for overlap."""
        inputs, position = list(self.call.inputs), self.choose(range(len(self.call.inputs)))
        layout = "shifted" if inputs[position].layout == "contiguous" else "contiguous"
        inputs[position] = replace(
            inputs[position], layout=self.choose((layout, layout, self.choose(LAYOUTS)))
        )
        self.attempt(inputs=tuple(inputs), overlap=None)

    def overlap(self) -> None:
        call = self.call
        free = [(n, x) for n, x in enumerate(call.inputs) if n not in call.by and x.layout != "expanded"]
        pairs = [
            (first, second)
            for (first, x), (second, y) in permutations(free, 2)
            if (x.dtype, x.values, x.below) == (y.dtype, y.values, y.below)
        ]
        if pairs:
            self.attempt(overlap=(*self.choose(pairs), self.choose((0, 1, 4, 16))))


@st.composite
def usages(
    draw: st.DrawFn, featuring: str = "pointwise", gradients: bool = False, device: str = "cpu"
) -> Usage:
    """A program of `programs`, which may return more views and lie under `vmap` or `grad`, and its calls."""
    program = draw(programs(featuring, gradients, device))
    varying = _Varying(draw, replace(Call(**vars(program)), resize=None), device)
    assume(_is_defined(varying.call, device))
    for _ in range(varying.choose(range(4))):
        varying.return_again()
    if varying.choose((False, False, True)):
        varying.transform()
    calls: list[Call] = []
    for _ in range(varying.choose((2, 3))):
        if calls:
            varying.move()
        if varying.choose((bool(calls), True, False)):
            varying.overlap()
        if varying.call.by:
            varying.differentiate()
        calls.append(varying.call)
    return Usage(tuple(calls))
