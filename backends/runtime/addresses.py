"""The addresses of many tensors in one native call. In Python they would be most of what a segment costs.

Each tensor must be plain memory, as torch's error could not be caught.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import ir

from stepwell.backends.llvm.builtins import Builtin, Builtins, tuple_item
from stepwell.backends.llvm.code import I32, I64, POINTER, VOID, Register
from stepwell.internals.tensors import DATA_POINTER_FUNCTION

_READ, _RUN = "stepwell.addresses", "stepwell.run_on_cpu"


def _write_words(code: Builtin, convert: str, items: Register, words: Register) -> None:
    def write(n: Register, _: Any) -> list[Register]:
        item = code.load(tuple_item(code, items, n), typ=POINTER)
        code.store(code.external(convert, I64, item), code.element_at(words, n, I64))
        return []

    code.repeat(code.external("PyTuple_Size", I64, items), [], write)


def _emit_reader(code: Builtin) -> None:
    count = code.external("PyTuple_Size", I64, code.argument(0))
    result = code.external("PyBytes_FromStringAndSize", POINTER, POINTER(None), code.mul(count, I64(8)))
    with code.when(code.icmp_unsigned("!=", result, POINTER(None))):
        words = code.external("PyBytes_AsString", POINTER, result)
        _write_words(code, "data_pointer", code.argument(0), words)
    code.ret(result)


def _emit_runner(code: Builtin) -> None:
    address, threads = (code.external("PyLong_AsLongLong", I64, code.argument(n)) for n in range(2))
    sizes, tensors = code.argument(2), code.argument(3)
    counts = [code.external("PyTuple_Size", I64, items) for items in (sizes, tensors)]
    frame = code.alloca(I64, code.add(code.add(*counts), I64(1)))
    frame.type = POINTER
    _write_words(code, "PyLong_AsLongLong", sizes, frame)
    with code.when(code.icmp_unsigned("!=", code.external("PyErr_Occurred", POINTER), POINTER(None))):
        code.ret(POINTER(None))
    _write_words(code, "data_pointer", tensors, code.element_at(frame, counts[0], I64))
    segment = code.inttoptr(address, ir.PointerType(ir.FunctionType(I32, [POINTER, I32])))
    thread = code.external("PyEval_SaveThread", POINTER)
    status = code.call(segment, [frame, code.trunc(threads, I32)])
    code.external("PyEval_RestoreThread", VOID, thread)
    code.ret(code.external("PyLong_FromLongLong", POINTER, code.sext(status, I64)))


@cache
def _builtins() -> Builtins:
    module = ir.Module()
    _emit_reader(Builtin(module, _READ))
    _emit_runner(Builtin(module, _RUN))
    return Builtins(module, {"data_pointer": DATA_POINTER_FUNCTION})


def address_reader() -> Callable[[tuple[Any, ...]], bytes]:
    """Gives a 64-bit word for each tensor."""
    return _builtins().function(_READ)


def segment_runner() -> Callable[[int, int, tuple[int, ...], tuple[Any, ...]], int]:
    """Takes the address of a CPU's segment, the number of threads, and the sizes and tensors of its frame.
    It gives the segment's status, and lets other Python threads run meanwhile."""
    return _builtins().function(_RUN)
