"""The ops of the host program. `Call` and `Alias` also stand in graph functions."""

from dataclasses import dataclass

from stepwell.dialects.core.errors import IRError
from stepwell.dialects.core.function import SIGNATURE, Function, Return
from stepwell.dialects.core.index import Index
from stepwell.dialects.core.ir import Block, Declared, Effect, Op, Value, op, substituted
from stepwell.dialects.core.parser import TYPE_SYNTAX
from stepwell.dialects.core.types import DType, Tensor, Type


@dataclass(frozen=True, slots=True)
class Opaque(Type):
    """What only ATen can compute with, such as a complex or sparse tensor. It is just passed along."""

    dtype: DType = DType.U8

    def __repr__(self) -> str:
        return "opaque"


TYPE_SYNTAX["opaque"] = lambda parser: Opaque()


def is_in_memory(type: Type) -> bool:
    return isinstance(type, Opaque) or (isinstance(type, Tensor) and type.strides is not None)


@op("", effect=Effect.WRITE)
class Entry(Function):
    """A function that Python calls, or a region that another function runs."""

    frozen: tuple[int, ...] = ()
    """The arguments, by position, that keep their values between calls."""
    donated: tuple[int, ...] = ()
    """Those that the caller lets go of, so that their memory is free after their last use."""
    is_region: bool = False
    """A region returns nothing. It writes its results into its first arguments."""

    def verify(self) -> None:
        last = self.body.last
        self.require(isinstance(last, Return), "must end with a return")
        self.require(
            not (self.is_region and last and (last.operands or last.symbols)), "a region returns nothing"
        )
        for value in (*self.body.arguments, *(last.operands if last else ())):
            self.require(
                is_in_memory(value.type), f"takes and returns buffers, and {value.type} has no strides"
            )


@op("host.program", *SIGNATURE, effect=Effect.WRITE)
class Program(Entry):
    pass


@op("host.alloc", "in $arena at $offset", effect=Effect.READ)
class Alloc(Op):
    """A new buffer, or the bytes from `offset` on in an arena or in a bundle (see `graph.pack`)."""

    type: Tensor
    arena: Value | None = None
    offset: Index = 0

    def infer(self) -> Type:
        self.require(is_in_memory(self.type), "needs strides")
        return self.type


@op("host.arena", effect=Effect.READ)
class Arena(Op):
    """Scratch bytes for the launches that follow it, up to the end of their segment."""

    type: Tensor


@op("host.release", effect=Effect.WRITE)
class Release(Op):
    """Ends a segment, so that the buffers which are dead by now are freed before later ones are allocated."""


@op("host.keep", "($buffers) from($weights)", effect=Effect.WRITE)
class Keep(Op):
    """The ops ahead of this one compute `buffers` from frozen `weights`. Later calls may start here."""

    buffers: tuple[Value, ...] = ()
    weights: tuple[Value, ...] = ()


@op("host.alias", "$buffer", "at $offset")
class Alias(Op):
    """Another view of a buffer's memory, which starts `offset` elements after the buffer does."""

    buffer: Value
    type: Tensor
    offset: Index = 0

    def infer(self) -> Type:
        self.require(is_in_memory(self.buffer.type) and is_in_memory(self.type), "both types need strides")
        self.require(self.buffer.dtype is self.type.dtype, "keeps the dtype")
        return self.type


@op("host.call", "$target($inputs)", "binds($binds)", effect=Effect.WRITE)
class Call(Op):
    """Runs a torch operator, such as `aten.sort.default`. `interpreter.py` says how.

    It `computes` unless it only moves data between devices, reads a number or checks one.
    """

    target: str
    inputs: tuple[Value, ...]
    types: tuple[Type, ...]
    arguments: str
    sizes: tuple[Index, ...] = ()
    binds: tuple[Declared, ...] = ()
    computes: bool = True
    source: str = ""

    def infer(self) -> tuple[Type, ...]:
        for type in (*self.types, *(value.type for value in self.inputs)):
            self.require(is_in_memory(type), f"{type} needs strides")
        return self.types


@op("host.launch", "@$kernel", "sizes($sizes)", "($buffers)", effect=Effect.WRITE)
class Launch(Op):
    kernel: str
    buffers: tuple[Value, ...]
    sizes: tuple[Index, ...] = ()

    def verify(self) -> None:
        *_, program = self.ancestors()
        self.require(
            len({b.tensor.on_host for b in self.buffers}) <= 1, "its buffers are on different devices"
        )
        found = [k for k in program.parent or () if isinstance(k, Function) and k.label == self.kernel]
        self.require(len(found) == 1, f"needs one kernel named {self.kernel}")
        (kernel,) = found
        self.require(len(kernel.sizes) == len(self.sizes), f"{self.kernel} takes {len(kernel.sizes)} sizes")
        sizes = dict(zip(kernel.sizes, self.sizes, strict=True))
        wanted = [substituted(argument.type, sizes) for argument in kernel.body.arguments]
        self.require(wanted == [buffer.type for buffer in self.buffers], f"{self.kernel} takes {wanted}")


def is_fresh(buffer: Value) -> bool:
    """Whether the buffer has memory of its own, which nothing else reads or has written."""
    alloc = buffer.defined_by(Alloc)
    return alloc is not None and alloc.arena is None


def storage_of(buffer: Value) -> Value:
    """The buffer whose memory this one views, or itself."""
    while alias := buffer.defined_by(Alias):
        buffer = alias.buffer
    return buffer


def owner_of(buffer: Value) -> Value:
    """As `storage_of`, but for a part of an arena or a bundle, the whole."""
    part = storage_of(buffer).defined_by(Alloc)
    return owner_of(part.arena) if part and part.arena else storage_of(buffer)


def offset_in_storage(view: Value) -> Index:
    """In elements, from the start of `storage_of(view)`."""
    alias = view.defined_by(Alias)
    return alias.offset + offset_in_storage(alias.buffer) if alias else 0


def entry_of(module: Block) -> Entry:
    """The function that Python calls."""
    entries = [op for op in module if isinstance(op, Entry) and not op.is_region]
    if len(entries) != 1:
        raise IRError(f"a module that runs needs one graph.func or host.program, and this has {len(entries)}")
    return entries[0]
