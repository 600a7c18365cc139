"""A small layer over llvmlite's builder: types, calls, and structured control flow."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from llvmlite import ir

from stepwell.dialects.core.types import DType

Register: TypeAlias = Any
"""An llvmlite value: a scalar, or on the CPU a vector."""

VOID, POINTER = ir.VoidType(), ir.PointerType()
I1, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()

_FLOATS = {DType.F16: ir.HalfType(), DType.F32: F32, DType.F64: F64}


def memory_type(dtype: DType) -> Any:
    """A bfloat16 or an 8-bit float is handled as its bits."""
    return _FLOATS.get(dtype) or ir.IntType(8 * dtype.bytes)


def register_type(dtype: DType) -> Any:
    return I1 if dtype is DType.BOOL else memory_type(dtype)


def element_type(x: Register) -> Any:
    return x.type.element if isinstance(x.type, ir.VectorType) else x.type


def shaped_like(x: Register, element: Any) -> Any:
    return ir.VectorType(element, x.type.count) if isinstance(x.type, ir.VectorType) else element


def number_like(x: Register, number: int | float) -> Register:
    scalar = ir.Constant(element_type(x), number)
    return ir.Constant(x.type, [scalar] * x.type.count) if isinstance(x.type, ir.VectorType) else scalar


def _suffix(type: Any) -> str:
    return (
        f"v{type.count}{type.element.intrinsic_name}"
        if isinstance(type, ir.VectorType)
        else type.intrinsic_name
    )


class Code(ir.IRBuilder):  # type: ignore[misc]
    """Builds one function."""

    def __init__(self, module: ir.Module, name: str, result: Any, parameters: Sequence[Any]) -> None:
        super().__init__(ir.Function(module, ir.FunctionType(result, parameters), name).append_basic_block())
        self.available: ChainMap[object, Register] = ChainMap()
        """Values that dominate the current block, by what they stand for."""

    def external(self, name: str, result: Any, *arguments: Register) -> Register:
        callee = self.module.globals.get(name) or ir.Function(
            self.module, ir.FunctionType(result, [argument.type for argument in arguments]), name
        )
        return self.call(callee, arguments)

    def intrinsic(self, name: str, *arguments: Register) -> Register:
        """An LLVM intrinsic whose result has the type of its first operand."""
        return self.external(f"llvm.{name}.{_suffix(arguments[0].type)}", arguments[0].type, *arguments)

    def stack(self, type: Any, count: int = 1) -> Register:
        with self.goto_block(self.function.entry_basic_block):
            self.position_at_start(self.block)
            slot = self.alloca(type, count)
        slot.type = POINTER
        return slot

    def element_at(self, pointer: Register, offset: Register | int, type: Any) -> Register:
        return self.gep(pointer, [I64(offset) if isinstance(offset, int) else offset], source_etype=type)

    def splat(self, x: Register, lanes: int) -> Register:
        if lanes == 1 or isinstance(x.type, ir.VectorType):
            return x
        vector = ir.VectorType(x.type, lanes)
        if isinstance(x, ir.Constant):
            return ir.Constant(vector, [x] * lanes)
        first = self.insert_element(vector(ir.Undefined), x, I32(0))
        return self.shuffle_vector(first, first, ir.VectorType(I32, lanes)(None))

    def matched(self, *values: Register) -> list[Register]:
        """The values, with scalars spread over the lanes of any vector among them."""
        lanes = max(getattr(x.type, "count", 1) for x in values)
        return [self.splat(x, lanes) for x in values]

    def lanes_of(self, x: Register) -> list[Register]:
        if not isinstance(x.type, ir.VectorType):
            return [x]
        return [self.extract_element(x, I32(lane)) for lane in range(x.type.count)]

    def from_lanes(self, lanes: Sequence[Register]) -> Register:
        if len(lanes) == 1:
            return lanes[0]
        vector = ir.VectorType(lanes[0].type, len(lanes))(ir.Undefined)
        for lane, x in enumerate(lanes):
            vector = self.insert_element(vector, x, I32(lane))
        return vector

    def picked(self, x: Register, lanes: Sequence[int]) -> Register:
        """Those lanes of a vector. The one past its last is zero."""
        return self.shuffle_vector(x, x.type(None), ir.VectorType(I32, len(lanes))(list(lanes)))

    def split_vector(self, x: Register, lanes: int) -> list[Register]:
        return [self.picked(x, range(start, start + lanes)) for start in range(0, x.type.count, lanes)]

    def joined(self, vectors: Sequence[Register]) -> Register:
        """One vector of a power of two of them."""
        if len(vectors) == 1:
            return vectors[0]
        low, high = self.joined(vectors[: len(vectors) // 2]), self.joined(vectors[len(vectors) // 2 :])
        return self.shuffle_vector(
            low, high, ir.VectorType(I32, 2 * low.type.count)([*range(2 * low.type.count)])
        )

    def transposed(self, rows: list[Register]) -> list[Register]:
        """A square of vectors. Each round swaps one bit of the row's number with that bit of the lane's."""
        count, rows = len(rows), list(rows)
        for bit in (1 << n for n in range(count.bit_length() - 1)):
            low = [count + lane - bit if lane & bit else lane for lane in range(count)]
            picks = [ir.VectorType(I32, count)([pick + shift for pick in low]) for shift in (0, bit)]
            for n in (n for n in range(count) if not n & bit):
                rows[n], rows[n + bit] = (self.shuffle_vector(rows[n], rows[n + bit], pick) for pick in picks)
        return rows

    def all_of(self, conditions: Sequence[Register | None]) -> Register | None:
        """None stands for true."""
        result = None
        for condition in conditions:
            if condition is not None:
                result = condition if result is None else self.and_(*self.matched(result, condition))
        return result

    def in_all_lanes(self, condition: Register) -> Register:
        if not isinstance(condition.type, ir.VectorType):
            return condition
        bits = ir.IntType(condition.type.count)
        return self.icmp_signed("==", self.bitcast(condition, bits), bits(-1))

    def once(self, key: object, build: Callable[[], Register]) -> Register:
        if key not in self.available:
            self.available[key] = build()
        return self.available[key]

    @contextmanager
    def scope(self) -> Iterator[None]:
        self.available = self.available.new_child()
        yield
        self.available = self.available.parents

    @contextmanager
    def when(self, condition: Register | None, likely: bool | None = None) -> Iterator[None]:
        if condition is None:
            yield
        else:
            with self.if_then(condition, likely), self.scope():
                yield

    def either(
        self,
        condition: Register,
        usual: Callable[[], Sequence[Register]],
        rare: Callable[[], Sequence[Register]],
    ) -> list[Register]:
        *arms, end = (self.append_basic_block() for _ in range(3))
        self.cbranch(condition, *arms).set_weights([99, 1])
        incoming = []
        for arm, build in zip(arms, (usual, rare), strict=True):
            self.position_at_end(arm)
            with self.scope():
                incoming.append((build(), self.block))
            self.branch(end)
        self.position_at_end(end)
        return self._phis(incoming)

    def repeat(
        self,
        count: Register,
        carried: Sequence[Register],
        step: Callable[[Register, list[Register]], Sequence[Register]],
    ) -> list[Register]:
        """A loop from 0 below `count`, which gives what its last step gave."""
        before, body, end = self.block, self.append_basic_block(), self.append_basic_block()
        self.cbranch(self.icmp_signed(">", count, count.type(0)), body, end)
        self.position_at_end(body)
        counter, *held = phis = self._phis([([count.type(0), *carried], before)])
        with self.scope():
            following = list(step(counter, held))
        successor = self.add(counter, count.type(1), flags=["nsw"])
        for phi, x in zip(phis, [successor, *following], strict=True):
            phi.add_incoming(x, self.block)
        last = self.block
        self.cbranch(self.icmp_signed("<", successor, count), body, end)
        self.position_at_end(end)
        return self._phis([(carried, before), (following, last)])

    def _phis(self, incoming: Sequence[tuple[Sequence[Register], Any]]) -> list[Register]:
        phis = [self.phi(x.type) for x in incoming[0][0]]
        for values, block in incoming:
            for phi, x in zip(phis, values, strict=True):
                phi.add_incoming(x, block)
        return phis
