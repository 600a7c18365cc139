"""How native code works with Python's objects.

A function keeps them in a *frame* on its stack. It owns those from slot 0 up, and borrows its constants,
which lie below. Each step is one call of a routine, which every program shares, with a table of slots. Once
a step has raised an exception, the later ones do nothing, so errors need no branches.
"""

import itertools
import struct
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any

from llvmlite import ir

from stepwell.backends.llvm import machine
from stepwell.backends.llvm.builtins import Builtin, Builtins, tuple_item
from stepwell.backends.llvm.code import I32, I64, POINTER, VOID, Code, Register
from stepwell.backends.llvm.data import constant_bytes

Slot = int

_ENTRY, _ENTER = "stepwell.program", "stepwell.host_program"
_FAILED, _RESULT, _FIRST_ARGUMENT = range(3)
"""The first slot is no object. It is null until a step fails."""
_MOST_ARGUMENTS = 8
_NULL = POINTER(None)


class _Routine(Code):
    """Takes a frame and a table, which is `[slot, count, *slots]`."""

    def __init__(self, module: ir.Module, name: str, *more: Any, result: Any = VOID) -> None:
        super().__init__(module, f"stepwell.{name}", result, [POINTER, POINTER, *more])
        self.frame, self.table = self.function.args[:2]
        self.result = result
        with self.when(self.icmp_unsigned("!=", self.load(self.frame, typ=POINTER), _NULL), likely=False):
            self.leave()
        self.slot, self.count = self.entry(I64(0)), self.entry(I64(1))

    def entry(self, n: Register) -> Register:
        return self.sext(self.load(self.element_at(self.table, n, I32), typ=I32), I64)

    def listed(self, n: Register) -> Register:
        return self.entry(self.add(n, I64(2)))

    def held(self, slot: Register) -> Register:
        return self.load(self.element_at(self.frame, slot, POINTER), typ=POINTER)

    def each(self, step: Callable[[Register], object]) -> None:
        def run(n: Register, _: Any) -> list[Register]:
            step(n)
            return []

        self.repeat(self.count, [], run)

    def owned(self, x: Register) -> Register:
        self.external("Py_IncRef", VOID, x)
        return x

    def put(self, slot: Register, x: Register) -> None:
        old = self.held(slot)
        self.store(x, self.element_at(self.frame, slot, POINTER))
        with self.when(self.icmp_unsigned("!=", old, _NULL)):
            self.external("Py_DecRef", VOID, old)

    def fail(self) -> None:
        self.store(self.frame, self.frame)
        self.leave()

    def fail_if(self, condition: Register) -> None:
        with self.when(condition, likely=False):
            self.fail()

    def checked(self, name: str, *arguments: Register) -> Register:
        """Calls a function of Python's that gives a new object."""
        x = self.external(name, POINTER, *arguments)
        self.fail_if(self.icmp_unsigned("==", x, _NULL))
        return x

    def leave(self, x: Register | None = None) -> None:
        if self.result is VOID:
            self.ret_void()
        else:
            self.ret(self.result(0) if x is None else x)


def _emit_routines() -> ir.Module:
    module = ir.Module()

    r = _Routine(module, "gather")
    r.put(r.slot, items := r.checked("PyTuple_New", r.count))
    r.each(lambda n: r.store(r.owned(r.held(r.listed(n))), tuple_item(r, items, n)))
    r.leave()

    r = _Routine(module, "spread")
    r.put(r.slot, items := r.checked("PySequence_Tuple", r.held(r.slot)))
    with r.when(r.icmp_signed("!=", r.external("PyTuple_Size", I64, items), r.count), likely=False):
        r.external("PyErr_BadArgument", I32)
        r.fail()
    r.each(lambda n: r.put(r.listed(n), r.owned(r.load(tuple_item(r, items, n), typ=POINTER))))
    r.put(r.slot, _NULL)
    r.leave()

    r = _Routine(module, "apply")
    stack = r.stack(POINTER, 1 + _MOST_ARGUMENTS)
    r.each(lambda n: r.store(r.held(r.listed(n)), r.element_at(stack, n, POINTER)))
    arguments = r.element_at(stack, 1, POINTER), r.sub(r.count, I64(1)), _NULL
    r.put(r.slot, r.checked("PyObject_Vectorcall", r.load(stack, typ=POINTER), *arguments))
    r.leave()

    r = _Routine(module, "listify")
    r.put(r.slot, r.checked("PySequence_List", r.held(r.slot)))
    r.leave()

    r = _Routine(module, "drop")
    r.each(lambda n: r.put(r.listed(n), _NULL))
    r.leave()

    r = _Routine(module, "box", I64)
    r.put(r.slot, r.checked("PyLong_FromLongLong", r.function.args[2]))
    r.leave()

    r = _Routine(module, "unbox", result=I64)
    word = r.external("PyLong_AsLongLong", I64, r.held(r.slot))
    with r.when(r.icmp_signed("==", word, I64(-1)), likely=False):
        r.fail_if(r.icmp_unsigned("!=", r.external("PyErr_Occurred", POINTER), _NULL))
    r.leave(word)

    r = _Routine(module, "truth", result=I32)
    truth = r.external("PyObject_IsTrue", I32, r.held(r.slot))
    r.fail_if(r.icmp_signed("<", truth, I32(0)))
    r.leave(truth)

    _emit_entry(module)
    return module


def _emit_entry(module: ir.Module) -> None:
    """What Python calls. `self` is the tuple `(header, *constants)`. The header's bytes are the address
    of the function's body, the size of its frame and the number of its arguments."""
    code = Builtin(module, _ENTER)
    constants, count = code.bound, code.count
    items = tuple_item(code, constants, 0)
    header = code.external("PyBytes_AsString", POINTER, code.load(items, typ=POINTER))
    body, slots, wanted = (code.load(code.element_at(header, n, I64), typ=I64) for n in range(3))
    with code.when(code.icmp_signed("!=", count, wanted), likely=False):
        code.external("PyErr_BadArgument", I32)
        code.ret(_NULL)
    below = code.external("PyTuple_Size", I64, constants)
    memory = code.alloca(POINTER, code.add(below, slots))
    memory.type = POINTER
    frame = code.element_at(memory, below, POINTER)
    code.external("memcpy", POINTER, memory, items, code.mul(below, I64(8)))
    code.external("memset", POINTER, frame, I32(0), code.mul(slots, I64(8)))

    def slot(n: Register, first: int) -> Register:
        return code.element_at(frame, code.add(n, I64(first)), POINTER)

    def take(n: Register, _: Any) -> list[Register]:
        argument = code.argument(n)
        code.external("Py_IncRef", VOID, argument)
        code.store(argument, slot(n, _FIRST_ARGUMENT))
        return []

    def release(n: Register, _: Any) -> list[Register]:
        code.external("Py_DecRef", VOID, code.load(slot(n, _FIRST_ARGUMENT), typ=POINTER))
        return []

    code.repeat(count, [], take)
    code.call(code.inttoptr(body, ir.PointerType(ir.FunctionType(VOID, [POINTER]))), [frame])
    code.repeat(code.sub(slots, I64(_FIRST_ARGUMENT)), [], release)
    code.ret(code.load(code.element_at(frame, _RESULT, POINTER), typ=POINTER))


@cache
def _routines() -> Builtins:
    return Builtins(_emit_routines(), {})


class PythonFunction:
    """Builds a native function that Python calls as it would a builtin. Operands and results are slots."""

    def __init__(self, parameters: int) -> None:
        self.code = Code(ir.Module(), _ENTRY, VOID, [POINTER])
        self._slots = itertools.count(_FIRST_ARGUMENT)
        self.arguments = [self.new_slot() for _ in range(parameters)]
        self._constants: list[object] = []
        self._known: dict[Hashable, Slot] = {}
        self._tables: dict[tuple[int, ...], Register] = {}

    def new_slot(self) -> Slot:
        return next(self._slots)

    def constant(self, x: object) -> Slot:
        """Equal ints, and equal tuples of them, share a slot."""
        key = x if isinstance(x, int | tuple) else ("object", id(x))
        if key not in self._known:
            self._constants.append(x)
            self._known[key] = -len(self._constants)
        return self._known[key]

    def _step(
        self, name: str, slot: Slot, slots: Sequence[Slot] = (), *more: Register, result: Any = VOID
    ) -> Register:
        entries = slot, len(slots), *slots
        if entries not in self._tables:
            self._tables[entries] = constant_bytes(
                self.code.module, struct.pack(f"{len(entries)}i", *entries)
            )
        return self.code.external(
            f"stepwell.{name}", result, *self.code.function.args, self._tables[entries], *more
        )

    def gather(self, slots: Sequence[Slot], into: Slot | None = None) -> Slot:
        """A tuple."""
        self._step("gather", into := self.new_slot() if into is None else into, slots)
        return into

    def gather_list(self, slots: Sequence[Slot]) -> Slot:
        self._step("listify", gathered := self.gather(slots))
        return gathered

    def spread(self, sequence: Slot, slots: Sequence[Slot]) -> None:
        """Unpacks a sequence, and drops it."""
        self._step("spread", sequence, slots)

    def apply(self, function: object, *arguments: Slot, into: Slot | None = None) -> Slot:
        assert len(arguments) <= _MOST_ARGUMENTS
        into = self.new_slot() if into is None else into
        self._step("apply", into, [self.constant(function), *arguments])
        return into

    def drop(self, slots: Sequence[Slot]) -> None:
        if slots:
            self._step("drop", 0, slots)

    def box(self, word: Register) -> Slot:
        self._step("box", slot := self.new_slot(), (), word)
        return slot

    def unbox(self, slot: Slot) -> Register:
        """After a failure there is no number, so the function returns before it can divide by one."""
        code, word = self.code, self._step("unbox", slot, result=I64)
        with code.when(code.icmp_unsigned("!=", code.load(*code.function.args, typ=POINTER), _NULL)):
            code.ret_void()
        return word

    def truth(self, slot: Slot) -> Register:
        """False once a step has failed, so that loops end."""
        return self.code.icmp_signed("!=", self._step("truth", slot, result=I32), I32(0))

    def give(self, slots: Sequence[Slot]) -> None:
        """Returns them as a tuple."""
        self.gather(slots, _RESULT)

    def loaded(self) -> Callable[..., Any]:
        self.code.ret_void()
        library = machine.Library([machine.compile_glue(self.code.module)], _routines().addresses, [_ENTRY])
        header = struct.pack("3q", library.address(_ENTRY), self.new_slot(), len(self.arguments))
        return _routines().function(_ENTER, (header, library, *reversed(self._constants)))
