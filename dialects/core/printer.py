"""IR to text. Values are numbered afresh in each top-level op, so equal IR has equal text."""

import json
from collections.abc import Iterable
from enum import Enum
from typing import Any

from stepwell.dialects.core.index import Bound, Symbol
from stepwell.dialects.core.ir import Block, Op, Value
from stepwell.dialects.core.text import (
    FIELD,
    FORMAT_VERSION,
    IDENTIFIER,
    braced_fields,
    default_of,
    is_optional,
)
from stepwell.dialects.core.types import Type


def print_ops(ops: Iterable[Op]) -> str:
    """The text of a file that holds these top-level ops."""
    return "\n\n".join([f"stepwell {FORMAT_VERSION}", *map(print_op, ops)]) + "\n"


def print_op(op: Op) -> str:
    printer = _Printer()
    printer.op(op, "")
    return "\n".join(printer.lines)


def _declaration(symbol: Symbol) -> str:
    if symbol.limit is not None:
        return f"{symbol} < {symbol.limit}"
    return f"{symbol} >= {symbol.low}" if symbol.low else symbol.name


class _Printer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[Value, str] = {}

    def op(self, op: Op, indent: str) -> None:
        parts = [f"{self.listed(op.results)} =", op.name] if op.results else [op.name]
        for clause in op.syntax:
            if not (is_optional(clause) and all(_is_default(op, field) for field in FIELD.findall(clause))):
                parts.append(FIELD.sub(lambda match: self.field(op, match[1]), clause).strip(", "))
        parts.append(self.record(op, braced_fields(type(op))))
        if op.results:
            parts.append(f": {self.listed(result.type for result in op.results)}")
        self.lines.append(indent + " ".join(filter(None, parts)) + " {" * op.has_region)
        if op.region is not None:
            for inner in op.region:
                self.op(inner, indent + "  ")
            self.lines.append(indent + "}")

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
                return self.names.setdefault(item, f"%{len(self.names)}")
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
            case Type() | Bound():
                return repr(item)
        if hasattr(item, "__dataclass_fields__"):
            return self.record(item, item.__dataclass_fields__) or "{}"
        return repr(item)


def _is_default(record: Any, field: str) -> bool:
    held = getattr(record, field)
    if isinstance(held, Block):
        return not held.arguments
    return held == {} or (type(default := default_of(record, field)) is type(held) and default == held)
