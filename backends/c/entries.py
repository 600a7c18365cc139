"""The functions that the header declares. They check a call, and pass it to the program that serves it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from stepwell.backends.c import layout as fields
from stepwell.backends.c.layout import Layout
from stepwell.backends.c.machines import Machine
from stepwell.backends.c.program import Emitter
from stepwell.backends.c.status import Status, fail_if
from stepwell.backends.cuda.launcher import record, return_on_error
from stepwell.backends.exported.interface import Signature, parse_index
from stepwell.backends.llvm.code import I32, I64, POINTER, Code, Register
from stepwell.backends.llvm.indices import Indices
from stepwell.dialects.core.index import LARGEST_SIZE, Index, Symbol
from stepwell.dialects.core.types import Tensor
from stepwell.dialects.host.memory_planning import plan_workspace
from stepwell.dialects.host.ops import Program, is_fresh, storage_of

_OPEN = int.from_bytes(b"stepwell")
_WIDE = ir.IntType(128)

Dimensions = dict[tuple[int, int | None], Register]
"""The value of each dimension of each input. An int has only the dimension None."""


@dataclass(frozen=True)
class Compiled:
    signature: Signature
    program: Program
    """It returns a buffer for each output that is a tensor."""
    ints: list[Index]
    """The other outputs."""


class _WideIndices(Indices):
    """A call's sizes have not been checked yet, so what follows from them may not fit 64 bits."""

    def type_for(self, *indices: Index) -> Any:
        return _WIDE


def _word(code: Code, words: Register, n: int | Register) -> Register:
    return code.load(code.element_at(words, n, I64), typ=I64)


def _require(code: Code, comparison: str, left: Register, right: Register, status: Status) -> None:
    fail_if(code, code.not_(code.icmp_signed(comparison, left, right)), status)


def _require_pointers(code: Code, *pointers: Register) -> None:
    for pointer in pointers:
        _require(code, "!=", code.ptrtoint(pointer, I64), I64(0), Status.NULL_POINTER)


def _shapes(signature: Signature, symbols: Sequence[Symbol]) -> dict[tuple[int, int | None], Index]:
    return {
        (n, None if operand.is_int else dim): parse_index(text, symbols)
        for n, operand in enumerate(signature.inputs)
        for dim, text in enumerate(operand.shape)
    }


def _bind_sizes(
    indices: Indices, signature: Signature, symbols: Sequence[Symbol], given: Dimensions, are_checked: bool
) -> None:
    code = indices.code
    for size, symbol in zip(signature.sizes, symbols, strict=False):
        steps = code.sub(given[size.input, size.dim], I64(size.offset))
        indices.bind(symbol, value := code.sdiv(steps, I64(size.factor)))
        if are_checked:
            _require(code, "==", code.srem(steps, I64(size.factor)), I64(0), Status.BAD_SIZES)
            _require(code, ">=", value, I64(size.low), Status.BAD_SIZES)
            _require(code, "<=", value, I64(size.high), Status.BAD_SIZES)
    for text, symbol in zip(signature.derived, symbols[len(signature.sizes) :], strict=True):
        indices.bind(symbol, indices.value(parse_index(text, symbols), indices.type_for(symbol)))


class Entries:
    def __init__(self, layout: Layout, machine: Machine) -> None:
        self.layout, self.machine, self.module = layout, machine, ir.Module()
        self.programs: list[Compiled] = []

    def _function(self, name: str, *parameters: Any) -> Code:
        return Code(self.module, f"{self.layout.prefix}_{name}", I32, parameters)

    def _dimensions(self, code: Code, sizes: Register) -> Dimensions:
        """`NAME_sizes` has those that give the first program's sizes. The rest follow, even for a 1."""
        first, indices = self.programs[0], Indices(code)
        symbols = [Symbol(symbol.name, low=-LARGEST_SIZE) for symbol in first.program.sizes]
        given = {
            (size.input, size.dim): _word(code, sizes, n) for n, size in enumerate(first.signature.sizes)
        }
        with code.scope():
            _bind_sizes(indices, first.signature, symbols, given, are_checked=False)
            return {place: indices.value(n) for place, n in _shapes(first.signature, symbols).items()} | given

    def add(self, compiled: Compiled) -> None:
        """The machine must have its kernels."""
        self.programs.append(compiled)
        signature, program, number = compiled.signature, compiled.program, len(self.programs) - 1
        offsets, workspace_bytes = plan_workspace(program)
        self._plan(self._function(f"plan.{number}", POINTER, POINTER), compiled, workspace_bytes)
        code = self._function(f"run.{number}", POINTER, POINTER, POINTER, self.machine.context)
        _, sizes, buffers, _ = code.function.args
        _bind_sizes(indices := Indices(code), signature, program.sizes, self._dimensions(code, sizes), False)
        given = (_word(code, buffers, fields.FIRST_TENSOR + n) for n in range(len(self.layout.tensors)))
        operands = [None if operand.is_int else next(given) for operand in signature.inputs]
        weights = _word(code, buffers, fields.WEIGHTS)
        operands += [code.add(weights, I64(offset)) for offset in self.layout.weight_offsets]
        addresses = dict(
            zip(program.body.arguments, map(operands.__getitem__, signature.arguments), strict=True)
        )
        assert program.body.last is not None
        # A result may be a view of the whole of a buffer, which then lies in the caller's memory.
        results = dict.fromkeys(map(storage_of, program.body.last.operands))
        program.require(all(map(is_fresh, results)), "must return buffers of its own")
        addresses |= zip(results, given, strict=True)
        workspace = _word(code, buffers, fields.WORKSPACE), offsets
        Emitter(program, indices, self.machine, addresses, workspace).emit()

    def _plan(self, code: Code, compiled: Compiled, workspace_bytes: Index) -> None:
        (sizes, plan), signature, symbols = code.function.args, compiled.signature, compiled.program.sizes
        given, indices = self._dimensions(code, sizes), _WideIndices(code)
        _bind_sizes(indices, signature, symbols, given, are_checked=True)
        for place, n in _shapes(signature, symbols).items():
            _require(code, "==", indices.value(n, _WIDE), code.sext(given[place], _WIDE), Status.BAD_SIZES)
        for guard in signature.guards:
            margin = indices.value(parse_index(guard.margin, symbols), _WIDE)
            _require(code, ">", margin, _WIDE(0), Status.BAD_SIZES)
        assert compiled.program.body.last is not None
        types = [operand.type(symbols) for operand in signature.inputs if not operand.is_int]
        types += [buffer.tensor for buffer in compiled.program.body.last.operands]
        for n, index in enumerate([workspace_bytes, *(n for t in types for n in _extent(t)), *compiled.ints]):
            word = code.trunc(wide := indices.value(index, _WIDE), I64)
            _require(code, "==", code.sext(word, _WIDE), wide, Status.BAD_SIZES)
            code.store(word, code.element_at(plan, n, I64))
        code.ret(I32(0))

    def _dispatch(self, code: Code, sizes: Register, call: Callable[[int], Register]) -> None:
        """To the program for just those forks that are 1."""
        given = self._dimensions(code, sizes)
        forks = [given[input, dim] for input, dim in self.layout.interface.forks]
        for number, compiled in enumerate(self.programs[1:], 1):
            ones = compiled.signature.ones
            serves = [code.icmp_signed("==" if n in ones else "!=", x, I64(1)) for n, x in enumerate(forks)]
            with code.when(code.all_of(serves)):
                code.ret(call(number))
        code.ret(call(0))

    def _call(self, code: Code, name: str, *arguments: Register) -> Register:
        return code.external(f"{self.layout.prefix}_{name}", I32, *arguments)

    def finish(self) -> list[str]:
        """Gives the names of the functions for C."""
        self._opening_and_closing()
        code = self._function("plan_for", POINTER, POINTER)
        _require_pointers(code, *code.function.args)
        self._dispatch(
            code, code.function.args[0], lambda n: self._call(code, f"plan.{n}", *code.function.args)
        )

        code = self._function("run", POINTER, POINTER, POINTER, self.machine.context)
        opened, sizes, buffers, _ = code.function.args
        _require_pointers(code, opened, buffers)
        _require(code, "==", _word(code, opened, 0), I64(_OPEN), Status.NOT_OPEN)
        plan = code.stack(I64, self.layout.plan_offsets[-1] + len(self.layout.ints))
        return_on_error(code, self._call(code, "plan_for", sizes, plan))
        self._check_buffers(code, buffers, plan)
        self._dispatch(code, sizes, lambda n: self._call(code, f"run.{n}", *code.function.args))
        return [f"{self.layout.prefix}_{name}" for name in ("open", "close", "plan_for", "run")]

    def _opening_and_closing(self) -> None:
        def clear(code: Code, opened: Register) -> None:
            code.external("memset", POINTER, opened, I32(0), I64(8 * self.machine.code_words))

        code = self._function("load", POINTER)
        self.machine.open(code, *code.function.args)
        code.ret(I32(0))

        code = self._function("close", POINTER)
        _require_pointers(code, *code.function.args)
        self.machine.close(code, *code.function.args)
        clear(code, *code.function.args)
        code.ret(I32(0))

        code = self._function("open", POINTER)
        _require_pointers(code, opened := code.function.args[0])
        clear(code, opened)
        status = self._call(code, "load", opened)
        with code.when(code.icmp_signed("!=", status, I32(0))):
            self._call(code, "close", opened)
            code.ret(status)
        code.store(I64(_OPEN), opened)
        code.ret(I32(0))

    def _check_buffers(self, code: Code, buffers: Register, plan: Register) -> None:
        layout = self.layout
        needed = _word(code, plan, 0)
        _require(code, ">=", _word(code, buffers, fields.WORKSPACE_BYTES), needed, Status.SMALL_WORKSPACE)
        places = (
            fields.WEIGHTS,
            fields.WORKSPACE,
            *range(fields.FIRST_TENSOR, fields.FIRST_TENSOR + len(layout.tensors)),
        )
        starts = record(code, *(_word(code, buffers, n) for n in places))
        planned = (_word(code, plan, n) for n in layout.plan_offsets[:-1])
        lengths = record(code, I64(layout.weight_offsets[-1]), needed, *planned)
        updates_weights = any(weight.is_updated for weight in layout.interface.weights)
        flags = updates_weights, True, *(field.is_written for field in layout.tensors)
        written = record(code, *(I64(int(flag)) for flag in flags))

        def check(n: Register, _: Any) -> list[Register]:
            start, length = _word(code, starts, n), _word(code, lengths, n)

            def apart(other: Register, _: Any) -> list[Register]:
                other_start = _word(code, starts, other)
                end = code.intrinsic(
                    "umin", code.add(start, length), code.add(other_start, _word(code, lengths, other))
                )
                meet = code.icmp_unsigned("<", code.intrinsic("umax", start, other_start), end)
                either = code.icmp_signed(
                    "!=", code.or_(_word(code, written, n), _word(code, written, other)), I64(0)
                )
                fail_if(code, code.and_(meet, either), Status.OVERLAP)
                return []

            with code.when(code.icmp_signed(">", length, I64(0))):
                _require(code, "!=", start, I64(0), Status.NULL_POINTER)
                _require(code, "==", code.and_(start, I64(15)), I64(0), Status.MISALIGNED)
                code.repeat(n, [], apart)
            return []

        code.repeat(I64(len(places)), [], check)


def _extent(type: Tensor) -> list[Index]:
    """Its bytes and its shape. Inputs and outputs are dense."""
    return [type.numel * type.dtype.bytes, *type.shape]
