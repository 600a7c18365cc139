"""What the top-level ops of every dialect have in common."""

from collections.abc import Mapping
from dataclasses import field

from stepwell.dialects.core.index import Index, Symbol, evaluate, symbols_of
from stepwell.dialects.core.ir import Block, Declared, Effect, Op, Value, op

TYPICAL_SIZE = 512
"""What a size without a hint is expected to be."""


def hinted(index: Index, hints: Mapping[str, int]) -> int:
    expected: Mapping[Symbol, int] = {s: hints.get(s.name, TYPICAL_SIZE) for s in symbols_of(index)}
    return int(evaluate(index, expected))


@op("", effect=Effect.WRITE)
class Function(Op):
    """Takes an int for each of its `sizes` and a buffer for each argument of its body.

    `size_hints` are what the sizes were when traced. They steer fusion and schedules, never precision.
    """

    label: str
    body: Block
    sizes: tuple[Declared, ...] = ()
    size_hints: dict[str, int] = field(default_factory=dict)

    def infer(self) -> tuple[()]:
        self.require(
            self.label.isascii() and self.label.isidentifier(), "its name may hold only letters, digits and _"
        )
        return ()

    def hint(self, index: Index) -> int:
        """The value that `index` is expected to have."""
        return hinted(index, self.size_hints)


SIGNATURE = ("@$label", "sizes($sizes)", "($body)")


@op("return", effect=Effect.WRITE)
class Return(Op):
    """Ends a function, and gives the caller buffers and ints."""

    values: tuple[Value, ...] = ()
    sizes: tuple[Index, ...] = ()

    def verify(self) -> None:
        self.require(self.next is None, "must end its function")
