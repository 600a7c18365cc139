"""Native functions that Python calls as it does its own builtins, which is ten times as fast as ctypes."""

import ctypes
from collections.abc import Callable, Mapping
from typing import Any

from llvmlite import ir

from stepwell.backends.llvm import machine
from stepwell.backends.llvm.code import I8, I64, POINTER, Code, Register

_METH_FASTCALL = 0x80
_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


def tuple_item(code: Code, items: Register, n: Register | int) -> Register:
    """The address of an item, which every release of Python keeps right after the tuple's header."""
    return code.element_at(code.element_at(items, tuple.__basicsize__, I8), n, POINTER)


class Builtin(Code):
    """Builds `PyObject *f(PyObject *self, PyObject **arguments, Py_ssize_t count)`."""

    def __init__(self, module: ir.Module, name: str) -> None:
        super().__init__(module, name, POINTER, [POINTER, POINTER, I64])
        self.bound, self.arguments, self.count = self.function.args

    def argument(self, n: Register | int) -> Register:
        return self.load(self.element_at(self.arguments, n, POINTER), typ=POINTER)


class Builtins:
    """A module that may call Python's C interface. Functions point into it, so it is never freed."""

    def __init__(self, module: ir.Module, imports: Mapping[str, int]) -> None:
        own = [function.name for function in module.functions if not function.is_declaration]
        pythons = [function.name for function in module.functions if function.name.startswith("Py")]
        imports = {**imports, **{n: machine.address_of(getattr(ctypes.pythonapi, n)) for n in pythons}}
        self._library = machine.Library([machine.compile_kernel(str(module))], imports, own)
        self.addresses = {name: self._library.address(name) for name in own}
        self._names = {name: ctypes.create_string_buffer(name.encode()) for name in own}
        self._definitions = {
            name: (ctypes.c_uint64 * 4)(ctypes.addressof(text), self.addresses[name], _METH_FASTCALL, 0)
            for name, text in self._names.items()
        }
        """Each is a `PyMethodDef`."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def function(self, name: str, bound: object = None) -> Callable[..., Any]:
        """One that `Builtin` has built. `bound` is its `self`."""
        function: Callable[..., Any] = _new_function(self._definitions[name], bound, None)
        return function
