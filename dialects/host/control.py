"""Control flow in a host program.

A region has no arguments and no results. It uses the buffers around it, and carries its state in them.
Until `outline-kernels`, its work stands in a function of its own, which `host.invoke` runs. So the passes
before that one see only straight-line code, and a function that is run many times is fused once.
"""

from collections.abc import Sequence

from stepwell.dialects.core.index import Index, Symbol
from stepwell.dialects.core.ir import Block, Effect, Op, Value, Yield, op
from stepwell.dialects.core.types import DType, Tensor, Type
from stepwell.dialects.host.ops import Entry, is_in_memory


def callee(caller: Op, label: str) -> Entry:
    """It stands ahead of the caller's function, so no function can reach itself."""
    *_, function = caller.ancestors()
    found = function.previous
    while found is not None and not (isinstance(found, Entry) and found.label == label and found.is_region):
        found = found.previous
    caller.require(
        type(found) is type(function), f"needs a {function.name} named {label} ahead of it, with is_region"
    )
    assert isinstance(found, Entry)
    return found


def verify_call(caller: Op, label: str, sizes: Sequence[Symbol], types: Sequence[Type]) -> None:
    function = callee(caller, label)
    caller.require(set(function.sizes) <= set(sizes), f"{label} takes the sizes {list(function.sizes)}")
    wanted = [argument.type for argument in function.body.arguments]
    caller.require(wanted == list(types), f"{label} takes {wanted}")


def require_flag(op: Op, flag: Value) -> None:
    is_flag = isinstance(flag.type, Tensor) and flag.dtype is DType.BOOL and not flag.rank
    op.require(is_flag and is_in_memory(flag.type), "its flag is a buffer of one bool, bool[]{}")


@op("host.invoke", "@$function", "sizes($sizes)", "($buffers)", effect=Effect.WRITE)
class Invoke(Op):
    """Runs a program that `is_region`. That knows each size by the same name as its caller does."""

    function: str
    buffers: tuple[Value, ...]
    sizes: tuple[Symbol, ...] = ()

    def verify(self) -> None:
        verify_call(self, self.function, self.sizes, [buffer.type for buffer in self.buffers])


@op("", effect=Effect.WRITE)
class Control(Op):
    body: Block

    def verify(self) -> None:
        last = self.body.last
        self.require(isinstance(last, Yield) and not last.values, "must end with a yield of nothing")
        for flag in self.operands:
            require_flag(self, flag)


@op("host.if", effect=Effect.WRITE)
class If(Control):
    """Runs its region if the flag is set."""

    flag: Value


@op("host.else", effect=Effect.WRITE)
class Else(Control):
    """Runs its region if the `host.if` just ahead of it did not run its own."""

    def verify(self) -> None:
        Control.verify(self)
        self.require(isinstance(self.previous, If), "must follow a host.if")


@op("host.while", effect=Effect.WRITE)
class While(Control):
    """Runs its region for as long as the flag is set, which it reads ahead of each turn."""

    flag: Value


@op("host.repeat", "$count", effect=Effect.WRITE)
class Repeat(Control):
    """Runs its region `count` times."""

    count: Index


def captured_by(control: Control) -> list[Value]:
    """The buffers that it uses, and that are defined outside it."""
    ops = [control, *control.body.walk()]
    inside = {result for each in ops for result in each.results}
    return list(dict.fromkeys(value for each in ops for value in each.operands if value not in inside))
