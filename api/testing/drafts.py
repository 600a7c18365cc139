"""A program while it is being drawn. Eager runs each new statement, and so decides which are valid."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from hypothesis import strategies as st

from stepwell.accuracy import magnitude, same_special_values
from stepwell.testing.programs import DTYPES, FLOATS, LAYOUTS, Input, Program, Shape

T = TypeVar("T")

SIZES = (3, 2, 5, 8, 1, 7, 16, 17, 24, 33, 64, 72, 65, 130, 136)
"""Ragged and round, on both sides of the usual vector and tile widths."""
USUAL_ELEMENTS = (300, 300, 1500, 1500, 10_000)
"""What the tensors of one program aim to stay under. Most are small, as the interpreters are slow."""
MOST_ELEMENTS = 40_000
LARGEST_FLOAT = 4096
"""Far enough from float16's limit that no rounding decides whether a value overflows."""
GRID = 2**-10
"""Sums of moderate multiples of this are exact in float32, in any order."""
KINKS = re.compile(r"\b(abs|relu_?|clamp|maximum|minimum|amax|amin)\(")
"""Ops whose gradient has a jump."""


def run_on_shapes(program: Program) -> list[torch.Tensor]:
    """Its inputs and outputs, as tensors without data."""
    with torch.device("meta"):
        arguments = [torch.empty(recipe.shape, dtype=recipe.dtype) for recipe in program.inputs]
        return [*arguments, *program.function()(*arguments)]


class Unsuitable(Exception):
    """The statement being drawn does not fit the program so far."""


@dataclass(frozen=True)
class Variable:
    name: str
    tensor: torch.Tensor
    exact: bool
    """No rounding touched it, so every correct compiler gives these very bits. Only then may it reach an op
    with a jump, such as a comparison, where noise would change the answer."""

    def __str__(self) -> str:
        return self.name

    @property
    def shape(self) -> Shape:
        return tuple(self.tensor.shape)

    @property
    def rank(self) -> int:
        return self.tensor.ndim

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor.dtype

    @property
    def is_rounded_single(self) -> bool:
        return self.dtype is torch.float32 and not self.exact and self.name.startswith("v")

    def shares_memory_with(self, other: "Variable") -> bool:
        return self.tensor.untyped_storage().data_ptr() == other.tensor.untyped_storage().data_ptr()


def _is_on_grid(tensor: torch.Tensor) -> bool:
    return not tensor.is_floating_point() or magnitude(tensor.double() % GRID) == 0


class Draft:
    def __init__(self, draw: st.DrawFn, differentiable: bool = False) -> None:
        self.draw, self.differentiable = draw, differentiable
        self.elements = self.choose(USUAL_ELEMENTS)
        self.program = Program((), (), ())
        self.variables: dict[str, Variable] = {}
        self.unused: tuple[str, ...] = ()
        self._operands: list[Variable] = []

    def choose(self, choices: Sequence[T]) -> T:
        if not choices:
            raise Unsuitable
        return self.draw(st.sampled_from(choices))

    def one_in(self, times: int) -> bool:
        return self.choose(range(times)) == times - 1

    def size(self, beside: int = 1) -> int:
        """A size for a tensor whose other dimensions hold `beside` elements."""
        fitting = [size for size in SIZES if size * beside <= self.elements or size <= 3]
        return 0 if self.one_in(40) else self.choose(fitting)

    def shape(self, rank: int) -> Shape:
        shape: Shape = ()
        for _ in range(rank):
            shape = (self.size(beside=math.prod(shape)), *shape)
        return shape

    def input(
        self,
        shape: Shape,
        dtype: torch.dtype,
        *,
        below: int | None = None,
        finite: bool = False,
        exact: bool = False,
    ) -> Variable:
        """A new input, as an operand of the statement being drawn."""
        kinds = (
            ["coarse"] * 3
            + ["fine"] * (0 if exact else 3)
            + ["special"] * (0 if finite or self.differentiable else 1)
        )
        values = self.choose(kinds) if dtype in FLOATS else "coarse"
        recipe = Input(shape, dtype, self.choose(("contiguous",) * 3 + LAYOUTS), values, below)
        name = f"x{len(self.program.inputs)}"
        self.program = replace(self.program, inputs=(*self.program.inputs, recipe))
        self.variables[name] = Variable(name, self.program.arguments()[-1], values != "fine")
        return self._use(self.variables[name])

    def existing(self, suits: Callable[[Variable], bool]) -> Variable | None:
        """Most often the newest that suits, which makes chains, and else any, which makes DAGs."""
        suitable = [variable for variable in reversed(self.variables.values()) if suits(variable)]
        if not suitable:
            return None
        return self._use(self.choose(suitable) if self.one_in(4) else suitable[0])

    def operand(
        self,
        dtypes: Sequence[torch.dtype] = DTYPES,
        ranks: Sequence[int] = (2, 3, 1, 4, 0),
        *,
        exact: bool = False,
        finite: bool = False,
    ) -> Variable:
        """A variable that fits the description, or else a new input that does."""

        def suits(variable: Variable) -> bool:
            fits = variable.dtype in dtypes and variable.rank in ranks and (variable.exact or not exact)
            return fits and (not finite or bool(variable.tensor.isfinite().all()))

        likely = [*dtypes, *(dtype for dtype in dtypes if dtype in FLOATS[:3] for _ in range(2))]
        return self.existing(suits) or self.input(
            self.shape(self.choose(ranks)), self.choose(likely), exact=exact, finite=finite
        )

    def extend(self, operation: "Callable[[Draft], None]") -> bool:
        """Add the statement that `operation` draws, or change nothing if it is unsuitable."""
        before = self.program, dict(self.variables)
        self._operands = []
        try:
            operation(self)
        except Unsuitable:
            self.program, self.variables = before
            return False
        return True

    def assign(self, expression: str, *, rounds: bool = False) -> None:
        """`rounds` marks an op that correct code may round even where eager happens to be exact."""
        if self.differentiable and KINKS.search(expression) and not all(v.exact for v in self._operands):
            raise Unsuitable
        name = f"v{len(self.program.statements)}"
        program = replace(self.program, statements=(*self.program.statements, f"{name} = {expression}"))
        everything = replace(program, outputs=(*self.variables, name))
        try:
            eager, wide = everything.run(), everything.run(floats=torch.float64)
            if not all(v.tensor.numel() for v in self._operands):
                run_on_shapes(everything)  # torch cannot trace all that eager does with empty tensors.
        except (RuntimeError, IndexError) as error:
            raise Unsuitable from error
        tensor = eager[name]
        too_large = tensor.is_floating_point() and magnitude(tensor) > LARGEST_FLOAT
        if too_large or tensor.numel() > MOST_ELEMENTS or not same_special_values(tensor, wide[name]):
            raise Unsuitable
        if self.differentiable and not tensor.isfinite().all():
            raise Unsuitable
        if tensor.dtype is torch.float64 and any(v.is_rounded_single for v in self._operands):
            raise Unsuitable  # Its float32 rounding error would be measured in ulps of float64.
        unrounded = torch.equal(tensor.double().nan_to_num(), wide[name].double().nan_to_num())
        exact = not rounds and unrounded and _is_on_grid(tensor) and all(v.exact for v in self._operands)
        if not (exact or tensor.is_floating_point()):
            raise Unsuitable
        result = Variable(name, tensor, exact)
        for old in list(self.variables.values()):
            # An update in place spoils every view of what it wrote.
            new = replace(old, tensor=eager[old.name])
            self.variables[old.name] = replace(
                new, exact=old.exact and (exact or not new.shares_memory_with(result))
            )
        used = [variable.name for variable in self._operands]
        self.unused = (*(other for other in self.unused if other not in used), name)
        self.program, self.variables[name] = program, result

    def _use(self, variable: Variable) -> Variable:
        self._operands.append(variable)
        return variable
