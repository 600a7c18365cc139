"""IR to text. Values are numbered afresh in each top-level op, so equal IR has equal text."""

import json
from collections.abc import Iterable
from enum import Enum
from functools import cache
from typing import Any, NamedTuple

from stepwell.dialects.core.index import Expr, Symbol
from stepwell.dialects.core.ir import Block, Op, Value
from stepwell.dialects.core.masks import Bound
from stepwell.dialects.core.origins import Origin, sources
from stepwell.dialects.core.syntax import (
    FIELD,
    FORMAT_VERSION,
    IDENTIFIER,
    braced_fields,
    default_of,
    is_optional,
)
from stepwell.dialects.core.types import Type

Line = tuple[str, Op | None]
"""A line of text, and the op that it states. A closing brace states none."""


def print_ops(ops: Iterable[Op], with_sources: bool = False) -> str:
    """The text of a file that holds these top-level ops."""
    return as_file(print_op(op, with_sources) for op in ops)


def as_file(texts: Iterable[str]) -> str:
    return "\n\n".join([f"stepwell {FORMAT_VERSION}", *texts]) + "\n"


def print_op(op: Op, with_sources: bool = False) -> str:
    return "\n".join(
        text + source_comment(each.origin) if with_sources and each else text for text, each in lines_of(op)
    )


def lines_of(op: Op) -> list[Line]:
    printer = _Printer()
    printer.op(op, "")
    return printer.lines


def names_in(op: Op) -> dict[Value, str]:
    """What a top-level op's text calls each value."""
    printer = _Printer()
    printer.op(op, "")
    return printer.names


def source_comment(origin: Origin | None) -> str:
    """Names an op's first source, in a form from which the parser restores it."""
    source = next((source for source in sources(origin) if source.file), None)
    if source is None:
        return ""
    return f"  # from {json.dumps(source.file)}:{source.line} {source.operator}".rstrip()


def print_attribute(attribute: object) -> str:
    return _Printer().item(attribute)


def _declaration(symbol: Symbol) -> str:
    if symbol.limit is not None:
        return f"{symbol} < {symbol.limit}"
    return f"{symbol} >= {symbol.low}" if symbol.low else symbol.name


class _Clause(NamedTuple):
    template: str
    fields: list[str]
    is_optional: bool


@cache
def _layout(kind: Any) -> tuple[list[_Clause], tuple[str, ...]]:
    clauses = [
        _Clause(FIELD.sub("%s", clause.replace("%", "%%")), FIELD.findall(clause), is_optional(clause))
        for clause in kind.syntax
    ]
    return clauses, braced_fields(kind)


class _Printer:
    def __init__(self) -> None:
        self.lines: list[Line] = []
        self.names: dict[Value, str] = {}

    def op(self, op: Op, indent: str) -> None:
        kind: Any = type(op)
        clauses, braced = _layout(kind)
        parts = [f"{self.listed(op.results)} =", op.name] if op.results else [op.name]
        for template, fields, optional in clauses:
            if not (optional and all(_is_default(op, field) for field in fields)):
                parts.append((template % tuple([self.field(op, field) for field in fields])).strip(", "))
        if braced:
            parts.append(self.record(op, braced))
        if op.results:
            parts.append(f": {', '.join([repr(result.type) for result in op.results])}")
        if op.has_region:
            parts.append("{")
        self.lines.append((indent + " ".join(filter(None, parts)), op))
        if op.region is not None:
            for inner in op.region:
                self.op(inner, indent + "  ")
            self.lines.append((indent + "}", None))

    def field(self, op: Op, field: str) -> str:
        held = getattr(op, field)
        if isinstance(held, Block):
            return ", ".join(f"{self.item(argument)}: {argument.type}" for argument in held.arguments)
        items = held if isinstance(held, tuple) else (held,)
        return ", ".join(map(_declaration, items)) if field in op.declaring_fields else self.listed(items)

    def record(self, record: Any, fields: Iterable[str]) -> str:
        entries = [f"{f} = {self.item(getattr(record, f))}" for f in fields if not _is_default(record, f)]
        return f"{{{', '.join(entries)}}}" if entries else ""

    def listed(self, items: Iterable[object]) -> str:
        return ", ".join(map(self.item, items))

    def item(self, item: Any) -> str:
        match item:
            case Value():
                return self.names.get(item) or self.names.setdefault(item, f"%{len(self.names)}")
            case Expr() | Type() | Bound():
                return repr(item)
            case None | bool():
                return str(item).lower()
            case Enum():
                return str(item.value)
            case str():
                return item if IDENTIFIER.fullmatch(item) and item != "none" else json.dumps(item)
            case tuple() if hasattr(item, "_fields"):
                return f"({self.listed(item)})"
            case tuple():
                return f"[{self.listed(item)}]"
            case dict():
                return f"{{{', '.join(f'{key}: {self.item(held)}' for key, held in item.items())}}}"
        if hasattr(item, "__dataclass_fields__"):
            return self.record(item, item.__dataclass_fields__) or "{}"
        return repr(item)


def _is_default(record: Any, field: str) -> bool:
    held = getattr(record, field)
    if isinstance(held, Block):
        return not held.arguments
    return held == {} or (type(default := default_of(record, field)) is type(held) and default == held)
