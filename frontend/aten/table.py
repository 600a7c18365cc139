"""Declaring a lowering, and finding it.

A lowering takes an `OpBuilder` and the operator's arguments. Its positional parameters get the first
arguments of the schema, and its keyword-only parameters those with the same name, so it ignores what it
does not mention. It returns a value or several, which the importer then casts and broadcasts to the traced
types: a lowering computes wide, and is rounded once.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from torch import fx

from stepwell.frontend.aten.builder import OpBuilder, Unsupported
from stepwell.internals.operators import is_functional, named_arguments

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

DECLINED = "stepwell_declined"
"""The key, in a node's metadata, of a reason to leave it to ATen."""
DECOMPOSED = "stepwell_decomposed"
"""The key of the graph that stands in for a node, if a user's lowering kept it whole and then declines."""
INLINED = "stepwell_inlined"
"""The key of the graph that stands in for an operator which holds graphs."""


class Lowering:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        _, *parameters = inspect.signature(function).parameters.values()
        self._positional = [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY]
        self._keywords = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]

    def __call__(self, b: OpBuilder, node: fx.Node) -> Any:
        given = named_arguments(node.target, node.args, node.kwargs)
        for name in ("generator", "pin_memory"):
            if given.get(name):
                raise Unsupported(f"it is given `{name}`")
        chosen = dict(zip(self._positional, given.values(), strict=False))
        chosen |= {name: given[name] for name in self._keywords if name in given}
        return self.function(b, **{name: b.argument(argument) for name, argument in chosen.items()})


LOWERINGS: dict[str, Lowering] = {}
USERS_LOWERINGS: list[tuple[object, Lowering]] = []
"""Overloads with their lowerings."""


def lowers(*operators: str) -> Callable[[FunctionT], FunctionT]:
    """Name one overload, as in "max.dim", or all that have no entry of their own, as in "add".

    An operator outside ATen starts with its namespace and a colon.
    """

    def declare(function: FunctionT) -> FunctionT:
        for operator in operators:
            name = operator.replace(":", ".") if ":" in operator else f"aten.{operator}"
            assert name not in LOWERINGS, f"{name} has two lowerings"
            LOWERINGS[name] = Lowering(function)
        return function

    return declare


def lowering_of(operator: Any) -> Lowering | None:
    """Our own."""
    if not is_functional(operator):
        return None
    overload = str(operator)
    return LOWERINGS.get(overload) or LOWERINGS.get(overload.rpartition(".")[0])


def lowerings_of(operator: Any) -> list[Lowering]:
    """In the order to try them. A user's may return `NotImplemented`, which passes the op to the next."""
    users = [lowering for overload, lowering in reversed(USERS_LOWERINGS) if overload == operator]
    return [*users, *filter(None, [lowering_of(operator)])]
