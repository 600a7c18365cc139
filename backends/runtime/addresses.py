"""The addresses of many tensors in one native call. In Python they would be most of what a segment costs."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import ir

from stepwell.backends.llvm import machine
from stepwell.backends.llvm.code import I64, POINTER, Code
from stepwell.internals.tensors import DATA_POINTER_FUNCTION

_SYMBOL = "stepwell.addresses"
_PYTHONS = ("PyTuple_Size", "PyTuple_GetItem", "PyBytes_FromStringAndSize", "PyBytes_AsString")


def _emit() -> ir.Module:
    module = ir.Module()
    code = Code(module, _SYMBOL, POINTER, [POINTER])
    (tensors,) = code.function.args
    count = code.external("PyTuple_Size", I64, tensors)
    result = code.external("PyBytes_FromStringAndSize", POINTER, POINTER(None), code.mul(count, I64(8)))
    with code.when(code.icmp_unsigned("!=", result, POINTER(None))):
        words = code.external("PyBytes_AsString", POINTER, result)

        def write(n: Any, _: Any) -> list[Any]:
            tensor = code.external("PyTuple_GetItem", POINTER, tensors, n)
            code.store(code.external("data_pointer", I64, tensor), code.element_at(words, n, I64))
            return []

        code.repeat(count, [], write)
    code.ret(result)
    return module


@cache
def address_reader() -> Callable[[tuple[Any, ...]], bytes]:
    """Gives a 64-bit word for each tensor. Each must be plain memory: torch's error could not be caught."""
    imports = {name: machine.address_of(getattr(ctypes.pythonapi, name)) for name in _PYTHONS}
    imports["data_pointer"] = DATA_POINTER_FUNCTION
    library = machine.Library([machine.compile_glue(_emit())], imports, [_SYMBOL])
    return library.python_function(_SYMBOL)
