"""Control flow in a graph function.

Each op runs functions that are marked `is_region`. It makes a new buffer for each of its results, and a
region takes those buffers and then the op's `inputs`. A region gives a result by `graph.update`. In a loop
the buffers start out as `initial`, and so carry the state from turn to turn. A region knows each size by
the name that the op does.
"""

from dataclasses import field

from stepwell.dialects.core.index import Index, Symbol
from stepwell.dialects.core.ir import Effect, Op, Value, op
from stepwell.dialects.core.types import DType, Tensor, Type
from stepwell.dialects.graph.ops import Func
from stepwell.dialects.host.control import callee, require_flag, verify_call
from stepwell.dialects.host.ops import is_in_memory


@op("", effect=Effect.WRITE)
class RunsRegion(Op):
    function: str
    inputs: tuple[Value, ...]
    types: tuple[Type, ...]
    sizes: tuple[Symbol, ...] = field(default=(), kw_only=True)

    def infer(self) -> tuple[Type, ...]:
        self.require(all(isinstance(t, Tensor) and is_in_memory(t) for t in self.types), "gives buffers")
        return self.types

    def verify(self) -> None:
        verify_call(self, self.function, self.sizes, self.argument_types)

    @property
    def argument_types(self) -> list[Type]:
        return [*self.types, *(buffer.type for buffer in self.inputs)]

    def region_named(self, label: str) -> Func:
        found = callee(self, label)
        assert isinstance(found, Func)
        return found


@op("graph.invoke", "@$function", "sizes($sizes)", "($inputs)", effect=Effect.WRITE)
class Invoke(RunsRegion):
    """Runs a region once."""


@op("graph.if", "$flag @$function else @$otherwise", "sizes($sizes)", "($inputs)", effect=Effect.WRITE)
class If(RunsRegion):
    """Runs one of two regions."""

    flag: Value
    otherwise: str

    def verify(self) -> None:
        require_flag(self, self.flag)
        for label in (self.function, self.otherwise):
            verify_call(self, label, self.sizes, self.argument_types)


@op("", effect=Effect.WRITE)
class Loop(RunsRegion):
    initial: tuple[Value, ...]

    def verify(self) -> None:
        RunsRegion.verify(self)
        first, last = ([(x.dtype, x.shape) for x in each] for each in (self.initial, self.results))
        self.require(first == last, "needs an initial value with the dtype and shape of each result")


@op("graph.repeat", "$count @$function", "sizes($sizes)", "from($initial)", "($inputs)", effect=Effect.WRITE)
class Repeat(Loop):
    """Runs a region `count` times."""

    count: Index


@op(
    "graph.while", "@$test do @$function", "sizes($sizes)", "from($initial)", "($inputs)", effect=Effect.WRITE
)
class While(Loop):
    """Runs a region for as long as `test` says. That takes a flag to set, and then what the other takes."""

    test: str
    flag_on_host: bool = False

    @property
    def flag_type(self) -> Tensor:
        return Tensor(DType.BOOL, (), (), self.flag_on_host)

    def verify(self) -> None:
        Loop.verify(self)
        verify_call(self, self.test, self.sizes, [self.flag_type, *self.argument_types])
