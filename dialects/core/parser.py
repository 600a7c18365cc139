"""Text to IR. What is expected next always follows from the annotation of the field being read."""

import dataclasses
import json
import re
import types
import typing
from collections import ChainMap
from collections.abc import Callable
from enum import Enum
from functools import cache, partial
from typing import Any, TypeVar

from stepwell.dialects.core.collector import collecting_rarely
from stepwell.dialects.core.errors import MALFORMED, IRError, malformed
from stepwell.dialects.core.index import CALLS, Expr, Index, Symbol, lowest, terms_of
from stepwell.dialects.core.ir import OPS, Block, Declared, Op, Value, kind_of, no_such_op
from stepwell.dialects.core.masks import Bound
from stepwell.dialects.core.module import Module
from stepwell.dialects.core.syntax import FORMAT_VERSION, IDENTIFIER, braced_fields, is_optional
from stepwell.dialects.core.tokens import (
    DEEPEST_NESTING,
    END_OF_LINE,
    END_OF_TEXT,
    TOKEN,
    TOO_DEEP,
    Location,
    Tokens,
)
from stepwell.dialects.core.types import DType, Tensor, Tile, Type
from stepwell.dialects.core.verifier import verify

T = TypeVar("T")

TYPE_SYNTAX: dict[str, Callable[["Parser"], Type]] = {}
"""Readers for the types that dialects add, by the word that starts them."""

MOST_DIMENSIONS = 64
MOST_DIGITS = 40
_LONG_NUMBER = re.compile(rf"\b\d{{{MOST_DIGITS + 1}}}")
LONGEST_INDEX = 65536
"""In characters, once multiplied out."""
MOST_TERMS = 1024


@collecting_rarely()
def parse_unverified(text: str) -> Module:
    """For ops that were printed from a valid module, and may refer to others of it."""
    return Parser(text, "", has_limits=False).module()


@collecting_rarely()
def parse_module(text: str, file: str = "", has_limits: bool = False) -> Module:
    """With the name of a `file`, errors name that, and its lines are the ops' sources.

    The limits are for text from users. What the compiler printed must be read whatever its size.
    """
    parser = Parser(text, file, has_limits)
    module = parser.module()
    try:
        verify(module)
    except IRError as error:
        parser.fail(str(error), parser.location_of.get(error.culprit, (0, 0)))
    return module


@cache
def _words_of(clause: str) -> list[str]:
    return TOKEN.findall(clause)


@cache
def _hints_of(record: Any) -> dict[str, Any]:
    return typing.get_type_hints(record)


@cache
def _required_fields(kind: Any) -> list[str]:
    fields = [
        f.name for f in dataclasses.fields(kind) if f.default is f.default_factory is dataclasses.MISSING
    ]
    return [name for name in fields if name not in getattr(kind, "implied", ())]


class Parser(Tokens):
    def __init__(self, text: str, file: str = "", has_limits: bool = True) -> None:
        super().__init__(text, file, has_limits)
        self.scope: ChainMap[str, Any] = ChainMap()
        self.location_of: dict[object, Location] = {}
        self.readers: dict[object, Callable[[], object]] = {
            Declared: self.declaration,
            Value: partial(self.lookup, Value),
            Symbol: partial(self.lookup, Symbol),
            Bound: self.bound,
            bool: partial(self.choice, {"false": False, "true": True}),
            int: self.integer,
            float: self.number,
            str: self.string,
        }

    def module(self) -> Module:
        if not self.accept("stepwell"):
            self.unexpected(f"the format version, `stepwell {FORMAT_VERSION}`")
        if not 1 <= (version := self.integer()) <= FORMAT_VERSION:
            self.fail(
                f"this is format version {version}, and this Stepwell reads up to {FORMAT_VERSION}",
                (self.line, 1),
            )
        self.expect(END_OF_LINE)
        module = Module()
        while self.peek() != END_OF_TEXT:
            module.insert(self.op())
        return module

    def op(self) -> Op:
        names = self.items(self.value_name, "=") if self.peek().startswith("%") else ()
        location, name = self.location, self.peek()
        if name not in OPS:
            if not IDENTIFIER.fullmatch(name := name[:80]):
                self.unexpected("an op")
            self.fail(no_such_op(name))
        construct, kind = OPS[name], kind_of(self.take())
        outer = self.scope
        if kind.has_region:
            self.scope = outer.new_child()
        fields: dict[str, Any] = {"body": Block()} if kind.has_region else {}
        for clause in kind.syntax:
            self.clause(kind, clause, fields)
        if self.peek() == "{" and self.peek(1) != END_OF_LINE:
            fields |= self.entries({field: kind.hints[field] for field in braced_fields(kind)})
        stated = self.items(self.type) if self.accept(":") else None
        if "types" in kind.hints:
            fields["types"] = stated or ()
        elif "type" in kind.hints and stated:
            fields["type"] = stated[0]
        if kind.has_region:
            with self.nested():
                self.region(fields["body"])
        self.scope = outer
        op: Op = self.build(construct, name, fields, location)
        op.origin, self.location_of[op] = self.source(location[0]), location
        found = tuple(result.type for result in op.results)
        if len(names) != len(found) or stated not in (None, found):
            self.fail(f"the results of this {name} are ({', '.join(map(str, found))})", location)
        self.scope.update(zip(names, op.results, strict=True))
        self.expect(END_OF_LINE)
        return op

    def region(self, block: Block) -> None:
        self.expect("{")
        self.expect(END_OF_LINE)
        while not self.accept("}"):
            if self.peek() == END_OF_TEXT:
                self.unexpected("`}`")
            block.insert(self.op())

    def build(self, construct: Any, name: str, fields: dict[str, Any], location: Location) -> Any:
        for field in _required_fields(getattr(construct, "func", construct)):
            if field not in fields:
                self.fail(f"{name} needs its `{field}`", location)
        try:
            return construct(**fields)
        except IRError as error:
            self.fail(str(error), location)
        except MALFORMED as error:
            self.fail(malformed(name, error), location)

    def clause(self, kind: Any, clause: str, fields: dict[str, Any]) -> None:
        words = _words_of(clause)
        if is_optional(clause) and self.peek() != words[0]:
            return
        for word in words:
            field = word.removeprefix("$")
            if field == word:
                self.expect(word)
            elif field == "body":
                self.items(partial(self.argument, fields["body"]))
            elif kind.hints[field] == tuple[Value, ...] and self.peek() == "{":
                fields[field] = ()
            elif typing.get_origin(hint := kind.hints[field]) is tuple:
                fields[field] = self.items(partial(self.attribute, typing.get_args(hint)[0]))
            else:
                fields[field] = self.attribute(hint)

    def argument(self, block: Block) -> None:
        name = self.value_name()
        self.expect(":")
        self.scope[name] = block.add_argument(self.type())

    def entries(self, hints: dict[str, Any]) -> dict[str, Any]:
        def entry() -> tuple[str, Any]:
            if self.peek() not in hints:
                self.unexpected(f"one of {', '.join(hints)}" if hints else "no attribute")
            field = self.take()
            self.expect("=")
            return field, self.attribute(hints[field])

        self.expect("{")
        return dict(self.items(entry, "}"))

    def attribute(self, hint: Any) -> Any:
        if hint in self.readers:
            return self.readers[hint]()
        origin, arguments = typing.get_origin(hint), typing.get_args(hint)
        if origin in (types.UnionType, typing.Union):
            if types.NoneType in arguments and self.accept("none"):
                return None
            return (
                self.index()
                if Expr in arguments
                else self.attribute(float if float in arguments else arguments[0])
            )
        if origin is tuple:
            self.expect("[")
            return self.items(partial(self.attribute, arguments[0]), "]")
        if origin is dict:
            self.expect("{")
            return dict(self.items(partial(self.keyed, arguments[1]), "}"))
        if issubclass(hint, Enum):
            return self.choice({member.value: member for member in hint})
        if issubclass(hint, Type):
            return self.type()
        hints, location = _hints_of(hint), self.location
        if not issubclass(hint, tuple):
            return self.build(hint, hint.__name__, self.entries(hints), location)
        fields: list[Any] = []
        for field in hints.values():
            self.expect("," if fields else "(")
            fields.append(self.attribute(field))
        self.expect(")")
        return hint(*fields)

    def keyed(self, hint: Any) -> tuple[str, Any]:
        key = self.string()
        self.expect(":")
        return key, self.attribute(hint)

    def choice(self, choices: dict[str, T]) -> T:
        if self.peek() not in choices:
            self.unexpected(f"one of {', '.join(choices)}")
        return choices[self.take()]

    def value_name(self) -> str:
        if not self.peek().startswith("%"):
            self.unexpected("a value such as `%x`")
        return self.take()

    def lookup(self, kind: type[T]) -> T:
        found = self.scope.get(self.peek())
        if not isinstance(found, kind):
            self.unexpected(f"a {kind.__name__.lower()} that is in scope")
        self.take()
        return found

    def string(self) -> str:
        if not re.fullmatch(r'".*"|[A-Za-z_][\w.]*', self.peek()):
            self.unexpected("a name or a string")
        word = self.take()
        try:
            return str(json.loads(word)) if word.startswith('"') else word
        except ValueError as error:
            self.fail(f"this is not a valid string: {error}", (self.line, self.position - 1))

    def number(self) -> int | float:
        sign = -1 if self.accept("-") else 1
        if self.peek() in ("true", "false"):
            return self.take() == "true"
        if not re.match(r"\d|(inf|nan)$", self.peek()):
            self.unexpected("a number")
        if len(self.peek()) > MOST_DIGITS:
            self.past_limit(f"this number is past the limit of {MOST_DIGITS} digits")
        word = self.take()
        return sign * (int(word) if word.isdecimal() else float(word))

    def integer(self) -> int:
        if not self.peek(1 if self.peek() == "-" else 0).isdecimal():
            self.unexpected("a whole number")
        return int(self.number())

    def declaration(self) -> Symbol:
        name = self.string()
        limit = self.index() if self.accept("<") else None
        symbol = self.scope[name] = Symbol(name, limit, self.integer() if self.accept(">=") else 0)
        return symbol

    def bound(self) -> Bound:
        if two_sided := self.peek(1) == "<=":
            self.expect("0")
            self.take()
        index = self.index()
        if lowest(index) < 0 and not two_sided:
            self.fail(f"{index} may be negative, so write `0 <= {index} < ...`")
        self.expect("<")
        return Bound(index, self.index())

    def index(self) -> Index:
        index = self.term()
        while self.peek() in ("+", "-"):
            index = self.bounded(index + self.term() if self.take() == "+" else index - self.term())
        return index

    def term(self) -> Index:
        term, factors = self.factor(), 1
        while self.peek() in ("*", "//", "%"):
            if (factors := factors + 1) > DEEPEST_NESTING:
                self.past_limit(TOO_DEEP)
            function, right = self.take(), self.factor()
            if function != "*" and right == 0:
                self.fail("division by zero", (self.line, self.position - 1))
            if len(terms_of(term)) * len(terms_of(right)) > MOST_TERMS:
                self.past_limit(f"this product has more terms than the limit of {MOST_TERMS}")
            term = self.bounded(term * right if function == "*" else CALLS[function](term, right))
        return term

    def bounded(self, index: Index) -> Index:
        if not self.has_limits:
            return index
        if len(text := str(index)) > LONGEST_INDEX or _LONG_NUMBER.search(text):
            self.fail(f"this index is past the limit of {MOST_DIGITS} digits or {LONGEST_INDEX} characters")
        if len(terms_of(index)) > MOST_TERMS:
            self.fail(f"this index has more terms than the limit of {MOST_TERMS}")
        return index

    def factor(self) -> Index:
        if self.peek().isdecimal():
            return self.integer()
        if self.peek() not in ("-", "(", "min", "max"):
            return self.lookup(Symbol)
        with self.nested():
            if self.accept("-"):
                return -self.factor()
            function = None if self.peek() == "(" else self.take()
            self.expect("(")
            index = self.index()
            if function:
                self.expect(",")
                index = self.bounded(CALLS[function](index, self.index()))
            self.expect(")")
            return index

    def type(self) -> Type:
        if self.peek() in TYPE_SYNTAX:
            return TYPE_SYNTAX[self.take()](self)
        dtype: DType = self.attribute(DType)
        if not self.accept("["):
            return Tile(dtype, self.items(partial(self.lookup, Symbol), ">") if self.accept("<") else ())
        shape = self.items(self.index, "]")
        if len(shape) > MOST_DIMENSIONS:
            self.past_limit(f"this tensor has more dimensions than the limit of {MOST_DIMENSIONS}")
        strides = self.items(self.index, "}") if self.peek(1) != END_OF_LINE and self.accept("{") else None
        if strides is not None and len(strides) != len(shape):
            self.fail(f"a tensor with {len(shape)} dimensions needs {len(shape)} strides")
        return Tensor(dtype, shape, strides, self.accept("host"))
