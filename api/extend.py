"""Adding to the compiler without a fork: rewrites, passes, lowerings and decompositions.

An extension holds for what is compiled after it was registered. `torch.compiler.reset()` forgets the rest.
"""

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

from stepwell.dialects.core.errors import IRError, StepwellError
from stepwell.dialects.core.ir import OPS, Op, Value, kind_of, no_such_op
from stepwell.dialects.core.module import Module
from stepwell.dialects.core.passes import Pass
from stepwell.dialects.core.rewriter import Rules, remove_dead_code
from stepwell.dialects.core.types import DType, Tensor
from stepwell.dialects.graph.builder import GraphBuilder
from stepwell.dialects.scalar.functions import Combiner
from stepwell.dialects.scalar.ops import ScalarBuilder
from stepwell.lowering import extensions
from stepwell.lowering.pipeline import passes_of
from stepwell.lowering.settings import LEVELS
from stepwell.mistakes import UsersFunction
from stepwell.text import reading  # noqa: F401  (it declares every op)

__all__ = ["Combiner", "DType", "Extension", "compiler_pass", "decomposition", "lowering", "rewrite"]

_MOST_REWRITES = 100
"""For each op of a module."""

_Decorator = Callable[[Callable[..., Any]], "Extension"]


class Extension:
    """What the decorators give. It holds until `remove`, or the end of a `with`."""

    def __init__(self, function: Callable[..., Any], table: list[Any], entries: Sequence[object]) -> None:
        self.function, self._table, self._entries = function, table, entries
        table += entries
        extensions.REGISTERED.append(self)

    def remove(self) -> None:
        self._table[:] = [entry for entry in self._table if not any(entry is own for own in self._entries)]
        if self in extensions.REGISTERED:
            extensions.REGISTERED.remove(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def _names(names: str | Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _require_level(level: object) -> None:
    if level not in LEVELS:
        raise StepwellError(
            f"{level!r} is not a level with passes; choose from {', '.join(map(repr, LEVELS))}"
        )


def _add_pass(level: str, function: Callable[..., Any], declared: Pass[Module]) -> Extension:
    if not re.fullmatch(r"\w[\w-]*", declared.name):
        raise StepwellError(f"{declared.name!r} cannot name a pass; pass name='my-pass'")
    # A notebook's cell may run again, and then replaces its pass.
    earlier = [
        e for e in extensions.REGISTERED if isinstance(e, Extension) and e._table is extensions.PASSES[level]
    ]
    for extension in earlier:
        if any(getattr(entry, "name", None) == declared.name for entry in extension._entries):
            extension.remove()
    if declared.name in (*passes_of(level).passes, "import", "lower"):
        raise StepwellError(f"the {level} level already has a step named {declared.name}")
    extension = Extension(function, extensions.PASSES[level], [declared])
    try:
        passes_of(level).dag()
    except StepwellError:
        extension.remove()
        raise
    return extension


def compiler_pass(
    level: str, *, name: str | None = None, after: str | Iterable[str] = (), before: str | Iterable[str] = ()
) -> _Decorator:
    """Decorates `function(module)`, which changes the module in place. It runs as early as `after` allows."""
    _require_level(level)

    def register(function: Callable[..., Any]) -> Extension:
        run = UsersFunction("pass", function)
        declared = Pass(name or function.__name__.replace("_", "-"), run, _names(after), _names(before))
        return _add_pass(level, function, declared)

    return register


def _values(users: UsersFunction, returned: object, declining: str) -> list[Value]:
    listed: list[Any] = list(returned) if isinstance(returned, list | tuple) else [returned]
    for wrong in (each for each in listed if not isinstance(each, Value)):
        kind = "None" if wrong is None else f"a {type(wrong).__name__}"
        raise users.mistake(f"it returned {kind}; return what the builder made, or {declining} to decline")
    return listed


def rewrite(
    level: str,
    *ops: str,
    name: str | None = None,
    after: str | Iterable[str] = (),
    before: str | Iterable[str] = (),
) -> _Decorator:
    """Decorates `rule(op, builder)`, which gives the value that replaces one of the named ops, or None."""
    _require_level(level)
    if not ops:
        raise StepwellError("a rewrite names the ops that it looks at, as in rewrite('graph', 'mul')")
    for unknown in (op for op in ops if op not in OPS):
        raise StepwellError(f"a rewrite names its ops as in text, and {no_such_op(str(unknown))}")

    def register(rule: Callable[..., Any]) -> Extension:
        users = UsersFunction("rewrite", rule)

        def run(module: Module) -> None:
            rules = Rules(GraphBuilder if level == "graph" else ScalarBuilder)
            kinds = {kind_of(op) for op in ops}
            budget = _MOST_REWRITES * sum(1 for _ in module.walk())

            @rules.rule(*kinds)
            def apply(op: Op, b: Any) -> Any:
                nonlocal budget
                replacement = users(op, b) if op.name in ops else None
                if replacement is None or replacement is NotImplemented:
                    return None
                wanted = [result.type for result in op.results]
                given = [x.type for x in _values(users, replacement, "None")]
                if len(given) != len(wanted):
                    raise users.mistake(f"it returned {given} in place of {wanted}")
                budget -= 1
                if budget < 0:
                    raise StepwellError(
                        f"the rewrite {declared.name} never ends, as it matches what it builds"
                    )
                return replacement

            rules(module)
            remove_dead_code(module)

        declared = Pass(name or rule.__name__.replace("_", "-"), run, _names(after), _names(before))
        return _add_pass(level, rule, declared)

    return register


def _overloads(operator: object) -> list[Any]:
    from stepwell.frontend.rewrites.overrides import operators_named
    from stepwell.internals.operators import is_functional

    if not (overloads := list(filter(is_functional, operators_named(operator)))):
        raise StepwellError(
            f"{operator} changes its arguments, and only an operator that does not can be compiled"
        )
    return overloads


def lowering(operator: object) -> _Decorator:
    """Decorates `lower(builder, *arguments)`, which builds an operator's results from graph ops.

    It may return `NotImplemented`, and the op is then treated as it would be without this lowering.
    """
    from stepwell.frontend.aten.table import USERS_LOWERINGS, Lowering

    overloads = _overloads(operator)

    def register(lower: Callable[..., Any]) -> Extension:
        users = UsersFunction("lowering", lower)

        @functools.wraps(lower)
        def checked(b: Any, **arguments: Any) -> Any:
            returned = users(b, **arguments)
            return returned if returned is NotImplemented else _conformed(users, returned, b)

        if not inspect.signature(lower).parameters:
            raise users.mistake("it must take a builder, and then the operator's arguments")
        return Extension(lower, USERS_LOWERINGS, [(each, Lowering(checked)) for each in overloads])

    return register


def _conformed(users: UsersFunction, returned: Any, b: Any) -> Any:
    """A lowering's results, with the types that were traced. Those that are not used may be left out."""
    has_several = isinstance(b.node.meta["val"], list | tuple)
    if has_several != isinstance(returned, list | tuple):
        wanted = f"a list of its {len(b.types)} results" if has_several else "its one result, and no list"
        _values(users, returned, "NotImplemented")
        raise users.mistake(f"{b.node.target} needs {wanted}")
    results = list(returned) if has_several else [returned]
    for position, (result, type) in enumerate(zip(results, b.types, strict=False)):
        if isinstance(type, Tensor) and not (has_several and result is None):
            (x,) = _values(users, [result], "NotImplemented")
            try:
                results[position] = b.conform(x, type)
            except (IRError, AssertionError):
                raise users.mistake(f"it returned {x.type}, and {b.node.target} gives {type}") from None
    return results if has_several else results[0]


def decomposition(operator: object) -> _Decorator:
    """Decorates a function that computes an operator with other torch ops, which are traced in its place."""
    from stepwell.frontend.rewrites.overrides import USERS_DECOMPOSITIONS

    overloads = _overloads(operator)
    return lambda rule: Extension(
        rule, USERS_DECOMPOSITIONS, [(each, UsersFunction("decomposition", rule)) for each in overloads]
    )
