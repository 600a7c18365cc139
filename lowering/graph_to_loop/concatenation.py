"""Where the parts of a concatenation lie in its buffer, so that each can be stored there by itself.

A part that follows from a product then becomes that product's epilogue, and is never copied. Likewise a part
fuses with the values that are stored only for its sake, such as the corners of an interpolation.
On a CPU, a part that gathers is stored by itself too, as under a mask each lane would check its own position.
"""

from collections.abc import Callable, Container, Iterator
from typing import NamedTuple

from stepwell.dialects.core.index import Index, Symbol, stride_along
from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.types import Shape, Tensor, index_over
from stepwell.dialects.graph.movement import Concat, Gather, Reshape, Transpose
from stepwell.dialects.scalar.ops import Elementwise
from stepwell.lowering.graph_to_loop.storage import reused_operands


class Part(NamedTuple):
    value: Value
    place: Callable[[Shape], Shape]
    """From an index of the part to that of the whole."""
    is_epilogue: bool = False

    def within(self, x: Value, place: Callable[[Shape], Shape]) -> "Part":
        return Part(x, lambda index: self.place(place(index)))


def parts_of(op: Concat, whole: Part | None = None) -> Iterator[Part]:
    whole, dim = whole or Part(op.result, tuple), op.dim
    start: Index = 0
    for x in op.parts:

        def shifted(index: Shape, start: Index = start) -> Shape:
            return *index[:dim], start + index[dim], *index[dim + 1 :]

        yield whole.within(x, shifted)
        start += x.shape[dim]


def with_epilogues(value: Value, type: Tensor, stored: Container[Value], on_gpu: bool) -> list[Part] | None:
    """The parts of a value that is to have this type, if it has several and other nests can store some."""
    parts = _down_to_nests(Part(value, tuple), stored, on_gpu)
    is_worthwhile = len(parts) > 1 and all(_has_contiguous_rows(part, type) for part in parts)
    return parts if is_worthwhile else None


def _down_to_nests(part: Part, stored: Container[Value], on_gpu: bool) -> list[Part]:
    """It looks through permutations and concatenations only as far as that finds an epilogue."""
    op = None if part.value in stored else part.value.op
    if isinstance(op, Concat):
        inner = list(parts_of(op, part))
    elif isinstance(op, Reshape | Transpose):
        inner = [part.within(op.x, op.result_index)]
    else:
        return [part._replace(is_epilogue=_follows_a_nest(part.value, stored, on_gpu))]
    found = [leaf for each in inner for leaf in _down_to_nests(each, stored, on_gpu)]
    return found if any(leaf.is_epilogue for leaf in found) else [part]


def _follows_a_nest(value: Value, stored: Container[Value], on_gpu: bool) -> bool:
    pending, seen = [value], {value}
    for each in pending:
        if each.op is None or (each in stored and len(each.users) > 1):
            continue
        if reused_operands(each.op) or (isinstance(each.op, Gather) and not on_gpu and each not in stored):
            return True
        if isinstance(each.op, Elementwise | Reshape):
            pending += [x for x in each.op.operands if x not in seen]
            seen.update(each.op.operands)
    own = {each.op for each in seen}
    return any(x in stored and x.shape == value.shape and own.issuperset(x.users) for x in seen - {value})


def _has_contiguous_rows(part: Part, type: Tensor) -> bool:
    """Parts that interleave element by element would each write all the buffer's cache lines."""
    index = index_over(part.value.shape, "d")
    offset = type.offset(part.place(index))
    return any(isinstance(axis, Symbol) and stride_along(offset, axis) == 1 for axis in index)
