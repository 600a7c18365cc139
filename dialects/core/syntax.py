"""What the printer and the parser agree on.

An op's text is `%results = name clauses {attributes} : types { region }`. Its `syntax` lists the
clauses, in which `$field` stands for a field and `$body` for the arguments of the region. A clause that
starts with a word is left out when its fields have their defaults, and so is any attribute.
"""

import re
from functools import cache
from typing import Any

FORMAT_VERSION = 1

FIELD = re.compile(r"\$(\w+)")
IDENTIFIER = re.compile(r"[A-Za-z_][\w.]*")


def default_of(kind: Any, field: str) -> object:
    return kind.__dataclass_fields__[field].default


@cache
def braced_fields(kind: Any) -> tuple[str, ...]:
    """The fields that no clause names, which go between braces."""
    named = {"type", "types", "body", *kind.implied, *FIELD.findall(" ".join(kind.syntax))}
    return tuple(field for field in kind.hints if field not in named)


def is_optional(clause: str) -> bool:
    return clause[:1].isalpha() and "$" in clause
