"""Running an op through ATen, and telling the user so."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from stepwell.dialects.core.errors import StepwellError
from stepwell.dialects.core.index import Expr, Index
from stepwell.dialects.core.ir import Value
from stepwell.internals.operators import operator_name

_LOGGER = logging.getLogger("stepwell")

_logged: set[str] = set()


@dataclass(frozen=True)
class Fallback:
    """One use of an op that ATen computes."""

    op: str
    source: str
    """The user's file and line, such as "model.py:12", or nothing if torch did not record it."""
    reason: str

    def __str__(self) -> str:
        return f"{self.op}{f' at {self.source}' if self.source else ''} ({self.reason})"


def refuse(fallbacks: Sequence[Fallback]) -> None:
    if fallbacks:
        listed = "".join(f"\n  {fallback}" for fallback in dict.fromkeys(fallbacks))
        raise StepwellError(
            f"fallback='error' is set, and Stepwell cannot compile these ops:{listed}\n"
            "Rewrite those lines with other ops, or pass options={'fallback': 'allow'} to let ATen run them."
        )


def log_once(fallbacks: Sequence[Fallback]) -> None:
    for fallback in fallbacks:
        if fallback.op not in _logged:
            _logged.add(fallback.op)
            _LOGGER.warning("Stepwell leaves an op to ATen: %s", fallback)


class CallArguments:
    """Spells an argument list as `host.call` wants it, and collects the operands that the text refers to."""

    def __init__(self, resolve: Callable[[fx.Node], Any], pass_object: Callable[[Any], Value]) -> None:
        self.inputs: list[Value] = []
        self.sizes: list[Index] = []
        self._resolve, self._pass_object = resolve, pass_object

    def spell(self, node: fx.Node, more: Mapping[str, Any]) -> str:
        keywords = [f"{name}={self._text(argument)}" for name, argument in {**node.kwargs, **more}.items()]
        return ", ".join([*map(self._text, node.args), *keywords])

    def _text(self, argument: Any) -> str:
        match argument:
            case fx.Node():
                return self._text(self._resolve(argument))
            case Value():
                self.inputs.append(argument)
                return f"input[{len(self.inputs) - 1}]"
            case Expr():
                self.sizes.append(argument)
                return f"size[{len(self.sizes) - 1}]"
            case list():
                return f"[{', '.join(map(self._text, argument))}]"
            case tuple():
                return f"({''.join(f'{self._text(item)}, ' for item in argument).rstrip()})"
            case float() if math.isnan(argument):
                return "nan"
            case None | int() | float() | str() | torch.dtype() | torch.layout() | torch.memory_format():
                return repr(argument)
            case complex():
                return f"complex({self._text(argument.real)}, {self._text(argument.imag)})"
            case torch.device():
                return f"device({str(argument)!r})"
        if name := operator_name(argument):
            return f"operator({name!r})"
        return self._text(self._pass_object(argument))
