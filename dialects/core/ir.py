"""SSA values, ops and blocks.

An op is a dataclass. Its annotations say which fields are operands (`Value`), which are regions
(`Block`) and which are attributes, and they drive printing, parsing, cloning and comparison.
"""

from __future__ import annotations

import dataclasses
import difflib
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from functools import cache
from operator import attrgetter
from typing import Annotated, Any, ClassVar, Self, TypeAlias, TypeVar, cast, dataclass_transform

from stepwell.dialects.core.errors import IRError
from stepwell.dialects.core.index import Expr, Index, Symbol, substitute
from stepwell.dialects.core.masks import Bound, needed
from stepwell.dialects.core.origins import Origin, current
from stepwell.dialects.core.types import DType, Shape, Tensor, Tile, Type

OpT = TypeVar("OpT", bound="Op")

Declared: TypeAlias = Annotated[Symbol, "declared"]
"""A symbol that the op brings into scope: inside its region if it has one, and else after itself."""


class Effect(Enum):
    NONE = "may be removed, merged with its twin or moved"
    READ = "may be removed"
    WRITE = "stays where it is"


class Value:
    __slots__ = ("op", "type", "users")

    def __init__(self, type: Type, op: Op | None = None) -> None:
        self.type = type
        self.op = op
        self.users: dict[Op, None] = {}

    def __repr__(self) -> str:
        return f"<{self.op.name if self.op else 'argument'}: {self.type}>"

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def tensor(self) -> Tensor:
        if not isinstance(self.type, Tensor):
            raise IRError(f"expected a tensor, found {self.type}")
        return self.type

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def axes(self) -> tuple[Symbol, ...]:
        if not isinstance(self.type, Tile):
            raise IRError(f"expected a scalar or a tile, found {self.type}")
        return self.type.axes

    def defined_by(self, kind: typing.Type[OpT]) -> OpT | None:  # noqa: UP006
        return self.op if isinstance(self.op, kind) else None

    def replace_with(self, other: Value) -> None:
        for user in list(self.users):
            user.replace_operand(self, other)


class Block:
    """Arguments and a linked list of ops."""

    __slots__ = ("arguments", "first", "last", "owner")

    def __init__(self, types: Iterable[Type] = ()) -> None:
        self.arguments = [Value(type) for type in types]
        self.first: Op | None = None
        self.last: Op | None = None
        self.owner: Op | None = None

    def __iter__(self) -> Iterator[Op]:
        """The ops as they are now, so the loop's body is free to change the block."""
        ops, op = [], self.first
        while op is not None:
            ops.append(op)
            op = op.next
        return iter(ops)

    def walk(self) -> Iterator[Op]:
        for op in self:
            if op.parent is self:
                yield op
                if op.region is not None and op.parent is self:
                    yield from op.region.walk()

    def find(self, kind: type[OpT]) -> list[OpT]:
        found, op = [], self.first
        while op is not None:
            if isinstance(op, kind):
                found.append(op)
            if op.region is not None:
                found += op.region.find(kind)
            op = op.next
        return found

    def add_argument(self, type: Type) -> Value:
        self.arguments.append(Value(type))
        return self.arguments[-1]

    def insert(self, op: OpT, before: Op | None = None) -> OpT:
        """Put `op` ahead of `before`, or at the end, taking it from wherever it was."""
        before = op.next if before is op else before
        if op.parent is not None:
            op.parent._unlink(op)
        op.parent, op.next, op.previous = self, before, before.previous if before else self.last
        if op.previous is None:
            self.first = op
        else:
            op.previous.next = op
        if before is None:
            self.last = op
        else:
            before.previous = op
        return op

    def _unlink(self, op: Op) -> None:
        if op.previous is None:
            self.first = op.next
        else:
            op.previous.next = op.next
        if op.next is None:
            self.last = op.previous
        else:
            op.next.previous = op.previous
        op.parent = None


class Op:
    """The base of all ops. `syntax` is described in `syntax.py`."""

    __slots__ = ("next", "origin", "parent", "previous", "results")
    opcode: ClassVar[str]
    syntax: ClassVar[tuple[str, ...]]
    effect: ClassVar[Effect]
    hints: ClassVar[dict[str, Any]]
    operand_fields: ClassVar[tuple[str, ...]]
    attribute_fields: ClassVar[tuple[str, ...]]
    declaring_fields: ClassVar[tuple[str, ...]]
    has_region: ClassVar[bool]
    region: ClassVar[Block | None]
    operands: ClassVar[list[Value]]
    declared: ClassVar[list[Symbol]]
    """`region`, `operands` and `declared` are read constantly, so `op` builds fast ones for each class."""
    indexing_fields: ClassVar[tuple[str, ...]]
    """The attributes that can hold symbols."""
    implied: ClassVar[tuple[str, ...]] = ()
    """Fields that the op's name already tells, and that text leaves out."""

    def __post_init__(self) -> None:
        self.parent: Block | None = None
        self.previous: Op | None = None
        self.next: Op | None = None
        self.origin: Origin | None = current.get()
        self.results: tuple[Value, ...] = tuple([Value(type, self) for type in self.result_types()])
        for operand in self.operands:
            operand.users[self] = None
        if self.region is not None:
            self.region.owner = self

    def infer(self) -> Type | Sequence[Type]:
        """Check the op's own rules and give its result types. By default, its `type` or `types` field."""
        types: Type | Sequence[Type] = getattr(self, "type", None) or getattr(self, "types", ())
        return types

    def verify(self) -> None:
        """Check the rules that involve the op's region or its surroundings."""

    def result_types(self) -> tuple[Type, ...]:
        types = self.infer()
        return (types,) if isinstance(types, Type) else tuple(types)

    def require(self, condition: object, message: str) -> None:
        if not condition:
            raise IRError(f"{self.name}: {message}", self)

    @property
    def name(self) -> str:
        return self.opcode

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result

    @property
    def attributes(self) -> tuple[object, ...]:
        return tuple([getattr(self, field) for field in self.attribute_fields])

    @property
    def symbols(self) -> set[Symbol]:
        """The symbols that the op's attributes mention."""
        found: list[Symbol] = []
        for field in self.indexing_fields:
            _gather_symbols(getattr(self, field), found)
        for symbol in self.declared:
            _gather_symbols(symbol.limit, found)
        return set(found)

    def ancestors(self) -> Iterator[Op]:
        """The ops whose regions hold this one, innermost first."""
        op = self
        while op.parent is not None and op.parent.owner is not None:
            op = op.parent.owner
            yield op

    def update(self, **fields: object) -> None:
        """Change fields in place, keeping use lists right."""
        for operand in self.operands:
            operand.users.pop(self, None)
        for field, held in fields.items():
            setattr(self, field, held)
        for operand in self.operands:
            operand.users[self] = None

    def replace_operand(self, old: Value, new: Value) -> None:
        self.update(**{field: _remapped(getattr(self, field), {old: new}) for field in self.operand_fields})

    def erase(self) -> None:
        for op in (self, *(self.region.walk() if self.region else ())):
            for operand in op.operands:
                operand.users.pop(op, None)
        if self.parent is not None:
            self.parent._unlink(self)

    def replace_with(self, *values: Value) -> None:
        for result, value in zip(self.results, values, strict=True):
            result.replace_with(value)
            if value.op is not None and value.op.origin is None and value.op.operand_fields:
                value.op.origin = self.origin
        self.erase()

    def clone(self, values: dict[Value, Value], symbols: Mapping[Symbol, Index] | None = None) -> Self:
        """A copy with operands and symbols replaced. The copy's results are added to `values`."""
        fields = {field: _remapped(getattr(self, field), values) for field in self.operand_fields}
        for field in self.attribute_fields:
            fields[field] = getattr(self, field)
        for field in self.indexing_fields if symbols else ():
            fields[field] = substituted(fields[field], symbols or {})
        if self.region is not None:
            body = fields["body"] = Block(substituted(a.type, symbols or {}) for a in self.region.arguments)
            values.update(zip(self.region.arguments, body.arguments, strict=True))
            for op in self.region:
                body.insert(op.clone(values, symbols))
        copy = type(self)(**fields)
        copy.origin = self.origin or copy.origin
        values.update(zip(self.results, copy.results, strict=True))
        return copy


def _remapped(held: Any, values: Mapping[Value, Value]) -> Any:
    return tuple(map(values.get, held, held)) if isinstance(held, tuple) else values.get(held, held)


def _record_fields(record: Any) -> Iterable[str]:
    return getattr(record, "__dataclass_fields__", ())


def substituted(attribute: Any, symbols: Mapping[Symbol, Index]) -> Any:
    """`attribute` with the symbols replaced in every index inside it. Bounds that now hold are dropped."""
    if isinstance(attribute, Expr):
        return substitute(attribute, symbols)
    if isinstance(attribute, tuple):
        items: Any = tuple([item if type(item) is int else substituted(item, symbols) for item in attribute])
        return needed(items) if items and isinstance(items[0], Bound) else items
    if fields := _record_fields(attribute):
        if isinstance(attribute, Type) and symbols.keys().isdisjoint(symbols_in(attribute)):
            return attribute
        return type(attribute)(**{field: substituted(getattr(attribute, field), symbols) for field in fields})
    return attribute


def symbols_in(attribute: Any) -> list[Symbol]:
    _gather_symbols(attribute, found := list[Symbol]())
    return found


def _gather_symbols(attribute: Any, found: list[Symbol]) -> None:
    if isinstance(attribute, Expr):
        found += attribute.symbols
    elif isinstance(attribute, tuple):
        for item in attribute:
            if type(item) is not int:
                _gather_symbols(item, found)
    else:
        for field in _indexing_fields(attribute.__class__):
            _gather_symbols(getattr(attribute, field), found)


def _can_hold_symbols(hint: Any) -> bool:
    if arguments := typing.get_args(hint):
        return any(map(_can_hold_symbols, arguments))
    return isinstance(hint, type) and (
        issubclass(hint, Expr | Type | tuple) or bool(_indexing_fields(cast(Any, hint)))
    )


@cache
def _indexing_fields(kind: Any) -> tuple[str, ...]:
    hints = typing.get_type_hints(kind) if _record_fields(kind) else {}
    return tuple(field for field in _record_fields(kind) if _can_hold_symbols(hints[field]))


def _flattener(fields: tuple[str, ...], hints: Mapping[str, Any]) -> Any:
    """A property that lists what the fields hold. The usual shapes of op need no loop."""
    kinds = [typing.get_origin(hints[field]) for field in fields]
    if not fields:
        return property(lambda op: [])
    read = attrgetter(*fields)
    if kinds == [tuple] or (fields[1:] and not any(kinds)):
        return property(lambda op: [*read(op)])
    if not any(kinds):
        return property(lambda op: [read(op)])

    def flattened(op: Op) -> list[Any]:
        items: list[Any] = []
        for held in read(op) if fields[1:] else (read(op),):
            if isinstance(held, tuple):
                items += held
            elif held is not None:
                items.append(held)
        return items

    return property(flattened)


OPS: dict[str, Callable[..., Op]] = {}
"""The constructor for each op name in text."""


def no_such_op(name: str) -> str:
    """The message for an unknown name. Most often its dialect is missing, or is ATen's."""
    bare = name.rpartition(".")[2]
    close = [op for op in OPS if op.rpartition(".")[2] == bare] or difflib.get_close_matches(name, OPS, 1)
    return f"`{name}` is not an op" + (f"; did you mean `{'` or `'.join(close)}`?" if close else "")


def kind_of(name: str) -> Any:
    """The class behind an op's name. Several names may share one."""
    return getattr(OPS[name], "func", OPS[name])


def _mentions(hint: Any, wanted: object) -> bool:
    return hint == wanted or any(_mentions(argument, wanted) for argument in typing.get_args(hint))


@dataclass_transform(eq_default=False, field_specifiers=(dataclasses.field,))
def op(opcode: str, *syntax: str, effect: Effect = Effect.NONE) -> Callable[[type[OpT]], type[OpT]]:
    """Declare an op."""

    def declare(plain: type[OpT]) -> type[OpT]:
        kind = dataclasses.dataclass(eq=False, repr=False, slots=True)(plain)
        annotations = typing.get_type_hints(kind, include_extras=True)
        kind.hints = hints = {field: annotations[field] for field in _record_fields(kind)}
        kind.operand_fields = tuple(field for field in hints if _mentions(hints[field], Value))
        kind.declaring_fields = tuple(field for field in hints if _mentions(hints[field], Declared))
        kind.attribute_fields = tuple(f for f in hints if f not in kind.operand_fields and f != "body")
        kind.has_region = "body" in hints
        kind.region = getattr(kind, "body", None)
        kind.operands = _flattener(kind.operand_fields, hints)
        kind.declared = _flattener(kind.declaring_fields, hints)
        kind.indexing_fields = tuple(f for f in kind.attribute_fields if _can_hold_symbols(hints[f]))
        kind.opcode, kind.effect = opcode, effect
        kind.syntax = syntax or (", ".join(f"${field}" for field in kind.operand_fields),)
        if opcode:
            OPS[opcode] = kind
        return kind

    return declare


@op("yield", effect=Effect.WRITE)
class Yield(Op):
    """Ends a region and gives its values to the op that owns it."""

    values: tuple[Value, ...] = ()

    def verify(self) -> None:
        self.require(self.next is None, "must end its region")


def yielded(block: Block) -> tuple[Value, ...]:
    return block.last.values if isinstance(block.last, Yield) else ()


class Builder:
    """Inserts ops at the end of a block, or beside one of its ops, whose origin new ops then take."""

    origin: Origin | None = None

    def __init__(self, block: Block, before: Op | None = None) -> None:
        self.block, self.before = block, before

    @classmethod
    def ahead_of(cls, op: Op) -> Self:
        assert op.parent is not None
        builder = cls(op.parent, op)
        builder.origin = op.origin
        return builder

    @classmethod
    def after(cls, op: Op) -> Self:
        builder = cls.ahead_of(op)
        builder.before = op.next
        return builder

    def insert(self, op: OpT) -> OpT:
        if op.origin is None:
            op.origin = self.origin
        return self.block.insert(op, self.before)

    def emit(self, op: Op) -> Value:
        return self.insert(op).result

    def create(self, name: str, *fields: object, **named: object) -> Value:
        """The result of any new op, given its name in text and its fields."""
        if name not in OPS:
            raise IRError(no_such_op(name))
        return self.emit(OPS[name](*fields, **named))
