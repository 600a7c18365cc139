"""Calling the function behind an extension, so that an error in it points at the user's own line."""

import linecache
import sys
import traceback
from collections.abc import Callable
from typing import Any

from stepwell.dialects.core.errors import explained
from stepwell.lowering.extensions import ExtensionFailed

_LIBRARIES = {"stepwell", "torch", "numpy", "sympy", *sys.stdlib_module_names}


def _package(module: str) -> str:
    return module.partition(".")[0]


def _steers_the_compiler(error: Exception) -> bool:
    """torch breaks the graph on errors of its own, and the importer falls back on `Unsupported`."""
    module = type(error).__module__
    return _package(module) == "torch" or module.startswith("stepwell.frontend.aten")


class UsersFunction:
    def __init__(self, kind: str, function: Callable[..., Any]) -> None:
        self.kind, self.function = kind, function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.function(*args, **kwargs)
        except Exception as error:
            if _steers_the_compiler(error):
                raise
            own = [
                (frame.f_code.co_filename, line)
                for frame, line in traceback.walk_tb(error.__traceback__)
                if _package(frame.f_globals.get("__name__", "")) not in _LIBRARIES
            ]
            raise self.mistake(explained(error), own[-1] if own else None) from error

    def mistake(self, cause: str, place: tuple[str, int] | None = None) -> ExtensionFailed:
        """Without a file and a line, it points at the start of the function."""
        if place is None and (code := getattr(self.function, "__code__", None)):
            place = code.co_filename, code.co_firstlineno
        name = getattr(self.function, "__name__", repr(self.function))
        where = (
            f" at {place[0]}:{place[1]}\n    {linecache.getline(*place).strip()}".rstrip() if place else ""
        )
        return ExtensionFailed(f"your {self.kind} {name} failed{where}\n{cause}")
