"""What the functions for C return."""

from enum import IntEnum

from stepwell.backends.llvm.code import I32, Code, Register


class Status(IntEnum):
    """A positive status is the CUDA driver's own `CUresult`."""

    OK = 0
    MISALIGNED = -1
    TOO_LONG_FOR_TMA = -2
    BAD_SIZES = -3
    NULL_POINTER = -4
    OVERLAP = -5
    SMALL_WORKSPACE = -6
    NOT_OPEN = -7
    WRONG_MACHINE = -8
    OUT_OF_MEMORY = -9
    INDEX = -10
    DIVISION = -11
    ASSERTION = -12


MESSAGES = {
    Status.OK: "no error",
    Status.MISALIGNED: "a buffer does not start at a multiple of 16 bytes",
    Status.TOO_LONG_FOR_TMA: "a size makes a tensor too long for TMA",
    Status.BAD_SIZES: "the model was not exported for these sizes",
    Status.NULL_POINTER: "a pointer is null",
    Status.OVERLAP: "a buffer that the model writes overlaps another",
    Status.SMALL_WORKSPACE: "the workspace is too small for these sizes",
    Status.NOT_OPEN: "the code is not open",
    Status.WRONG_MACHINE: "this CPU or CUDA driver lacks something that the model was compiled for",
    Status.OUT_OF_MEMORY: "a kernel could not allocate its scratch memory",
    Status.INDEX: "an index is out of range",
    Status.DIVISION: "an integer is divided by zero",
    Status.ASSERTION: "an assertion on a tensor failed",
}


def fail_if(code: Code, condition: Register, status: Status) -> None:
    with code.when(condition, likely=False):
        code.ret(I32(status.value))
