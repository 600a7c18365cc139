"""Text to IR. What is expected next always follows from the annotation of the field being read."""

import dataclasses
import difflib
import json
import re
import types
import typing
from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeVar

from stepwell.dialects.core.errors import IRError
from stepwell.dialects.core.index import CALLS, Bound, Expr, Index, Symbol, lowest
from stepwell.dialects.core.ir import OPS, Block, Declared, Op, Value
from stepwell.dialects.core.text import FORMAT_VERSION, Module, braced_fields, is_optional
from stepwell.dialects.core.types import DType, Tensor, Tile, Type
from stepwell.dialects.core.verifier import verify

T = TypeVar("T")

TYPE_SYNTAX: dict[str, Callable[["Parser"], Type]] = {}
"""Readers for the types that dialects add, by the word that starts them."""

_TOKEN = re.compile(
    r"""\s* (?: \#.* | (
        "(?:[^"\\]|\\.)*" | (?<![\w)])%\w+ | \$?[A-Za-z_][\w.]* | \d+(?:\.\d*)?(?:[eE][-+]?\d+)?
        | // | <= | >= | -> | \S ))""",
    re.VERBOSE,
)
_END_OF_LINE, _END_OF_TEXT = "the end of the line", "the end of the text"


class Token(NamedTuple):
    text: str
    line: int


def parse_module(text: str) -> Module:
    parser = Parser(text)
    module = parser.module()
    try:
        verify(module)
    except IRError as error:
        if error.culprit in parser.line_of:
            raise IRError(f"line {parser.line_of[error.culprit]}: {error}") from None
        raise
    return module


class Parser:
    def __init__(self, text: str) -> None:
        self.tokens: list[Token] = []
        lines = text.removeprefix("\ufeff").splitlines()
        for number, line in enumerate(lines, 1):
            if words := list(filter(None, _TOKEN.findall(line))):
                self.tokens += [Token(word, number) for word in (*words, _END_OF_LINE)]
        self.tokens += [Token(_END_OF_TEXT, max(len(lines), 1))] * 3
        self.position = 0
        self.scope: dict[str, Any] = {}
        self.line_of: dict[object, int] = {}

    def peek(self, ahead: int = 0) -> str:
        return self.tokens[self.position + ahead].text

    def take(self) -> str:
        if self.peek() == _END_OF_TEXT:
            self.fail("the text ends too early")
        self.position += 1
        return self.peek(-1)

    def accept(self, text: str) -> bool:
        return self.peek() == text and bool(self.take())

    def expect(self, text: str) -> None:
        if not self.accept(text):
            self.unexpected(text if text == _END_OF_LINE else f"`{text}`")

    def unexpected(self, wanted: str) -> NoReturn:
        found = self.peek()
        self.fail(f"expected {wanted}, found {found if found.startswith('the ') else f'`{found}`'}")

    def fail(self, message: str) -> NoReturn:
        raise IRError(f"line {self.tokens[self.position].line}: {message}")

    def items(self, read: Callable[[], T], closer: str | None = None) -> tuple[T, ...]:
        """A list with commas between its items, up to and including `closer`."""
        items: list[T] = []
        if self.peek() not in ("]", ")", "}", ">", _END_OF_LINE):
            items.append(read())
            while self.accept(","):
                items.append(read())
        if closer:
            self.expect(closer)
        return tuple(items)

    def module(self) -> Module:
        if not self.accept("stepwell"):
            self.unexpected(f"the format version, `stepwell {FORMAT_VERSION}`")
        if not 1 <= (version := self.integer()) <= FORMAT_VERSION:
            self.fail(f"this is format version {version}, and this Stepwell reads up to {FORMAT_VERSION}")
        self.expect(_END_OF_LINE)
        module = Module()
        while self.peek() != _END_OF_TEXT:
            module.insert(self.op())
        return module

    def op(self) -> Op:
        names = self.items(self.value_name, "=") if self.peek().startswith("%") else ()
        if (name := self.peek()) not in OPS:
            close = "".join(f"; did you mean `{match}`?" for match in difflib.get_close_matches(name, OPS, 1))
            self.fail(f"`{name}` is not an op{close}")
        construct = OPS[self.take()]
        kind: Any = getattr(construct, "func", construct)
        outer = self.scope
        if kind.has_region:
            self.scope = dict(outer)
        fields: dict[str, Any] = {"body": Block()} if kind.has_region else {}
        for clause in kind.syntax:
            self.clause(kind, clause, fields)
        if self.peek() == "{" and self.peek(1) != _END_OF_LINE:
            fields |= self.entries({field: kind.hints[field] for field in braced_fields(kind)})
        stated = self.items(self.type) if self.accept(":") else None
        if "types" in kind.hints:
            fields["types"] = stated or ()
        elif "type" in kind.hints and stated:
            fields["type"] = stated[0]
        line = self.position
        if kind.has_region:
            self.region(fields["body"])
        self.scope, end = outer, self.position
        self.position = line
        op: Op = self.build(construct, name, fields)
        self.line_of[op] = self.tokens[line].line
        found = tuple(result.type for result in op.results)
        if len(names) != len(found) or stated not in (None, found):
            self.fail(f"the results of this {name} are ({', '.join(map(str, found))})")
        self.scope.update(zip(names, op.results, strict=True))
        self.position = end
        self.expect(_END_OF_LINE)
        return op

    def region(self, block: Block) -> None:
        self.expect("{")
        self.expect(_END_OF_LINE)
        while not self.accept("}"):
            if self.peek() == _END_OF_TEXT:
                self.unexpected("`}`")
            block.insert(self.op())

    def build(self, construct: Any, name: str, fields: dict[str, Any]) -> Any:
        for field in dataclasses.fields(kind := getattr(construct, "func", construct)):
            required = field.default is field.default_factory is dataclasses.MISSING
            if required and field.name not in (*fields, *getattr(kind, "implied", ())):
                self.fail(f"{name} needs its `{field.name}`")
        try:
            return construct(**fields)
        except IRError as error:
            self.fail(str(error))

    def clause(self, kind: Any, clause: str, fields: dict[str, Any]) -> None:
        words = _TOKEN.findall(clause)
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
        origin, arguments = typing.get_origin(hint), typing.get_args(hint)
        readers: dict[object, Callable[[], object]] = {
            Declared: self.declaration,
            Value: partial(self.lookup, Value),
            Symbol: partial(self.lookup, Symbol),
            Bound: self.bound,
            bool: partial(self.choice, {"false": False, "true": True}),
            int: self.integer,
            float: self.number,
            str: self.string,
        }
        if hint in readers:
            return readers[hint]()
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
        hints = typing.get_type_hints(hint)
        if not issubclass(hint, tuple):
            return self.build(hint, hint.__name__, self.entries(hints))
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
            self.fail(f"{word} is not a valid string: {error}")

    def number(self) -> int | float:
        sign = -1 if self.accept("-") else 1
        if self.peek() in ("true", "false"):
            return self.take() == "true"
        if not re.match(r"\d|(inf|nan)$", self.peek()):
            self.unexpected("a number")
        word = self.take()
        return sign * (int(word) if word.isdigit() else float(word))

    def integer(self) -> int:
        if not self.peek(self.peek() == "-").isdigit():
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
            index = index + self.term() if self.take() == "+" else index - self.term()
        return index

    def term(self) -> Index:
        term = self.factor()
        while self.peek() in ("*", "//", "%"):
            function, right = self.take(), self.factor()
            term = (
                term * right
                if function == "*"
                else CALLS[function](term, right)
                if right != 0
                else self.fail("division by zero")
            )
        return term

    def factor(self) -> Index:
        if self.accept("-"):
            return -self.factor()
        if self.peek().isdigit():
            return self.integer()
        function = self.take() if self.peek() in ("min", "max") else None
        if not self.accept("("):
            return self.lookup(Symbol)
        index = self.index()
        if function:
            self.expect(",")
            index = CALLS[function](index, self.index())
        self.expect(")")
        return index

    def type(self) -> Type:
        if self.peek() in TYPE_SYNTAX:
            return TYPE_SYNTAX[self.take()](self)
        dtype: DType = self.attribute(DType)
        if not self.accept("["):
            return Tile(dtype, self.items(partial(self.lookup, Symbol), ">") if self.accept("<") else ())
        shape = self.items(self.index, "]")
        strides = self.items(self.index, "}") if self.peek(1) != _END_OF_LINE and self.accept("{") else None
        if strides is not None and len(strides) != len(shape):
            self.fail(f"a tensor with {len(shape)} dimensions needs {len(shape)} strides")
        return Tensor(dtype, shape, strides, self.accept("host"))
