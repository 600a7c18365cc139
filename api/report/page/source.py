"""The Source pane: the functions that were compiled or that called them, under the names of their classes."""

import ast
import bisect
import linecache
import os
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from pygments.lexers.python import PythonLexer
from pygments.token import Comment, Keyword, Name, Number, String, is_token_subtype

from stepwell.report.page.pane import Pane, Tokens

CONTEXT = 2
LONGEST_FUNCTION = 150
_STYLES = {
    Comment: "comment",
    Keyword: "word",
    Name.Function: "op",
    Name.Class: "label",
    Number: "number",
    String: "string",
}


class _Part(NamedTuple):
    """A class, a function, or a statement that holds no other."""

    lines: range
    node: ast.stmt
    scope: str

    @property
    def has_name(self) -> bool:
        return isinstance(self.node, ast.ClassDef | ast.FunctionDef)


def _parts_in(node: ast.AST, scope: str = "") -> Iterator[_Part]:
    """Each comes ahead of those inside it."""
    for child in ast.iter_child_nodes(node):
        inner = scope
        if isinstance(child, ast.ClassDef | ast.FunctionDef):
            inner = f"{scope}.{child.name}".removeprefix(".")
        if isinstance(child, ast.stmt) and (inner != scope or not hasattr(child, "body")):
            yield _Part(range(child.lineno, (child.end_lineno or 0) + 1), child, inner)
        if not isinstance(child, ast.expr):
            yield from _parts_in(child, inner)


def _parts_around(lines: list[str], used: Collection[int]) -> list[_Part]:
    try:
        parts = _parts_in(ast.parse("\n".join(lines)))
    except (SyntaxError, ValueError):
        return []  # The file has changed since, or is a notebook's cell with magics.
    return [part for part in parts if any(line in part.lines for line in used)]


def _shown(parts: list[_Part], used: Collection[int], length: int) -> list[int]:
    """The lines that were used, with the functions around them. A class or a long function shows its head."""
    shown = {*used, *(part.lines[0] for part in parts if part.has_name)}
    for line in used:
        functions = [p.lines for p in parts if line in p.lines and isinstance(p.node, ast.FunctionDef)]
        if functions and len(functions[-1]) <= LONGEST_FUNCTION:
            shown.update(functions[-1])
        else:
            shown.update(range(max(line - CONTEXT, 1), min(line + CONTEXT, length) + 1))
    return sorted(shown.union(*(part.lines for part in parts if not part.has_name)))


def _highlighted(lines: list[str]) -> list[Tokens]:
    rows: list[Tokens] = [[]]
    for kind, text in PythonLexer(stripnl=False).get_tokens("\n".join(lines)):
        style = next((style for parent, style in _STYLES.items() if is_token_subtype(kind, parent)), "")
        first, *others = text.split("\n")
        rows[-1].append((style, first))
        rows += ([(style, part)] for part in others)
    return rows


def _add_file(pane: Pane, file: str, used: Collection[int]) -> dict[int, int]:
    """Gives the pane's line for each number that it shows."""

    def add(text: str, number: int = 0, tokens: Tokens | None = None, scope: str = "") -> int:
        pane.numbers.append(number)
        pane.tokens.append(tokens)
        pane.scopes.append(scope)
        return pane.add(text)

    lines, is_python = [line.rstrip("\r\n") for line in linecache.getlines(file)], not file.endswith(".sw")
    parts, tokens = (_parts_around(lines, used), _highlighted(lines)) if is_python else ([], [])
    pane.begin(file)
    add(os.path.basename(file), 0, [("heading", os.path.basename(file))])
    shown, line_of = _shown(parts, used, len(lines)), dict[int, int]()
    for number in shown:
        if line_of and number - 1 not in line_of:
            add("")
        scope = next((part.scope for part in reversed(parts) if number in part.lines), "")
        if 1 <= number <= len(lines):
            line_of[number] = add(lines[number - 1], number, tokens[number - 1] if tokens else None, scope)
        else:
            line_of[number] = add("# This line is not at hand.", number)
    for part in parts:
        span = line_of[part.lines[0]], line_of[shown[bisect.bisect(shown, part.lines[-1]) - 1]] + 1
        clickable = part.lines[:1] if part.has_name else [line for line in part.lines if line not in used]
        pane.spans |= {line_of[number]: span for number in clickable}
    return line_of


def source_pane(used: Mapping[str, Collection[int]]) -> tuple[Pane, dict[str, int]]:
    """From the lines that were used in each file. It also gives the pane's line for each "file:number"."""
    pane = Pane("Source", "ir", 0)
    files = {file: _add_file(pane, file, numbers) for file, numbers in used.items()}
    return pane, {f"{file}:{number}": line for file, lines in files.items() for number, line in lines.items()}
