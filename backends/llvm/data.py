"""Data that lies beside the code."""

from llvmlite import ir

from stepwell.backends.llvm.code import I8, POINTER, Register


def constant_bytes(module: ir.Module, contents: bytes) -> Register:
    """Their address, which suits any type."""
    type = ir.ArrayType(I8, len(contents))
    data = ir.GlobalVariable(module, type, module.get_unique_name("data"))
    data.initializer, data.global_constant = type(bytearray(contents)), True
    data.linkage, data.align, data.type = "private", 16, POINTER
    return data
