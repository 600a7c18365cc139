"""Builds docs/dialects.md from the declarations of the ops."""

import dataclasses
import inspect
import types
import typing
from collections import defaultdict
from enum import Enum

import stepwell.text.reading  # noqa: F401
from stepwell.dialects.core.index import Expr, Symbol
from stepwell.dialects.core.ir import OPS, Block, Declared, Effect, Value, kind_of
from stepwell.dialects.core.masks import Bound
from stepwell.dialects.core.printer import print_attribute
from stepwell.dialects.core.syntax import FIELD, braced_fields, is_optional
from stepwell.dialects.core.types import DType, Type
from stepwell.dialects.scalar.functions import FUNCTIONS

INTRODUCTION = """# Dialect reference

Generated from the declarations of the ops, by `STEPWELL_TEST_UPDATE=1 pytest tests/api/test_docs.py`.
[The IR as text](ir.md) has the syntax of types and indices.

In an op's form, `<x>` stands for its field `x`, and what is in `⟦ ⟧` may be left out. A pass reads the same
fields as attributes of the op, and `builder.create` takes them in the order listed.
"""
DIALECTS = ("core", "scalar", "graph", "host", "loop", "tile", "gpu")
WORDS = {Value: "value", Declared: "new symbol", Symbol: "symbol", Bound: "bound", Block: "region"}


def described(hint, records):
    """A field's type in words. The enums and records that it mentions are added to `records`."""
    arguments = typing.get_args(hint)
    if hint in WORDS:
        return WORDS[hint]
    if typing.get_origin(hint) in (types.UnionType, typing.Union):
        return "index" if Expr in arguments else " or ".join(described(each, records) for each in arguments)
    if typing.get_origin(hint) is tuple:
        return f"list of {described(arguments[0], records)}"
    if typing.get_origin(hint) is dict:
        return f"{described(arguments[1], records)} by name"
    if issubclass(hint, Type):
        return "type"
    if hint.__module__.startswith("stepwell"):
        records.setdefault(hint)
    return "none" if hint is types.NoneType else hint.__name__


def fields_of(kind, hints, records):
    defaults = {f.name: f.default for f in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else {}
    for name, hint in hints.items():
        default = defaults.get(name, dataclasses.MISSING)
        usual = "" if default in (dataclasses.MISSING, None, ()) else f" = `{print_attribute(default)}`"
        yield f"`{name}`: {described(hint, records)}{usual}"


def documentation(kind):
    """Its own docstring. A dataclass without one gets its signature instead."""
    text = vars(kind).get("__doc__") or ""
    return "" if text.startswith(f"{kind.__name__}(") else inspect.cleandoc(text)


def form(name, kind):
    clauses = [(FIELD.sub(r"<\1>", clause), is_optional(clause)) for clause in kind.syntax]
    parts = [name, *(f"⟦{text}⟧" if optional else text for text, optional in clauses)]
    if braced := braced_fields(kind):
        parts.append("{" + ", ".join(f"{field} = …" for field in braced) + "}")
    parts += [f": <{field}>" for field in ("type", "types") if field in kind.hints]
    return " ".join(filter(None, [*parts, "{ … }" if kind.has_region else ""]))


def op_section(name, records):
    kind = kind_of(name)
    effect = "" if kind.effect is Effect.NONE else f"It {kind.effect.value}."
    listed = "; ".join(fields_of(kind, kind.hints, records))
    paragraphs = [f"### `{name}`", f"```\n{form(name, kind)}\n```", documentation(kind)]
    return "\n\n".join(filter(None, [*paragraphs, f"{listed and f'Fields: {listed}.'} {effect}".strip()]))


def functions_section():
    groups = defaultdict(list)
    for name, signature in FUNCTIONS.items():
        dtypes = ", ".join(str(dtype) for dtype in DType if dtype in signature.dtypes)
        groups[signature.arity, dtypes, "bool" if signature.compares else "the same"].append(f"`{name}`")
    rows = [f"| {', '.join(names)} | {' | '.join(map(str, key))} |" for key, names in groups.items()]
    head = ["| Functions | Operands | Of dtype | Result's dtype |", "|---|---|---|---|"]
    text = "Each is an op by its own name, such as `%2 = add %0, %1`. Its field is `inputs`."
    return "\n".join(["### Functions", "", text, "", *head, *rows])


def record_section(record, records):
    if issubclass(record, Enum):
        members = "One of " + ", ".join(f"`{member.value}`" for member in record)
    else:
        members = "Fields: " + "; ".join(fields_of(record, typing.get_type_hints(record), records))
    return "\n\n".join(filter(None, [f"### {record.__name__}", documentation(record), f"{members}."]))


def page():
    names, records, parts = defaultdict(list), {}, [INTRODUCTION.rstrip()]
    for name in sorted(OPS.keys() - FUNCTIONS.keys()):
        names[kind_of(name).__module__.split(".")[2]].append(name)
    assert names.keys() == set(DIALECTS)
    for dialect in DIALECTS:
        parts += [f"## {dialect}", *(op_section(name, records) for name in names[dialect])]
        if dialect == "scalar":
            parts.append(functions_section())
    parts.append("## Records and choices")
    done = set()
    while record := next((record for record in records if record not in done), None):
        done.add(record)
        parts.append(record_section(record, records))
    return "\n\n".join(parts) + "\n"
