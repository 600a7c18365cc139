"""Taking a call's arguments apart, and putting its results together, with none of the model's classes."""

from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, cast

from stepwell.backends.exported.interface import Interface, Tree, leaves_of, part_name
from stepwell.dialects.core.errors import StepwellError


class Record(dict[str, Any]):
    """Stands in for a result of the model's own class. Its fields go by attribute, by key and by position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the result has no field {name!r}; it has {', '.join(self)}")
        return self[name]

    def __getitem__(self, key: str | int | slice) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]


def builder(tree: Tree) -> Callable[[Sequence[Any]], Any]:
    """From the leaves to the whole."""
    if isinstance(tree, int):
        return itemgetter(tree)
    if "constant" in tree:
        return lambda leaves: tree["constant"]
    parts, names, kind = list(map(builder, tree["items"])), tree.get("names"), tree["kind"]
    if kind in ("dict", "record"):
        mapping: Any = dict if kind == "dict" else Record
        return lambda leaves: mapping(zip(names, [part(leaves) for part in parts], strict=True))
    join: Any = list if kind == "list" else tuple
    if names:
        join = cast(Any, namedtuple("Result", names))._make
    return lambda leaves: join([part(leaves) for part in parts])


def _items(given: Any, tree: Tree, name: str) -> Sequence[Any]:
    names, count = tree.get("names"), len(tree["items"])
    if isinstance(given, tuple | list) and tree["kind"] != "dict":
        if len(given) != count:
            raise StepwellError(f"{name} has {len(given)} items, and the model was exported with {count}")
        return given
    if names is not None and isinstance(given, Mapping):
        if given.keys() != set(names):
            raise StepwellError(f"{name} has the keys {list(given)}, and the model was exported with {names}")
        return [given[key] for key in names]
    if names and tree["kind"] != "dict" and all(hasattr(given, key) for key in names):
        return [getattr(given, key) for key in names]
    raise StepwellError(
        f"{name} is a {type(given).__name__}, and the model was exported with a {tree['kind']}"
    )


def _gather(given: Any, tree: Tree, name: str, leaves: list[Any]) -> None:
    if isinstance(tree, int):
        leaves.append(given)
    elif "constant" not in tree:
        for position, (item, part) in enumerate(zip(_items(given, tree, name), tree["items"], strict=True)):
            if isinstance(part, int):  # Most are, and need no name.
                leaves.append(item)
            else:
                _gather(item, part, part_name(name, tree, position), leaves)
    elif type(given) is not type(constant := tree["constant"]) or repr(given) != repr(constant):
        found = repr(given) if isinstance(given, int | float | str | None) else f"a {type(given).__name__}"
        raise StepwellError(f"{name} is {found}, and the model was exported for the constant {constant!r}")


def flattened(interface: Interface, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The inputs of one call. An argument that holds only constants may be left out."""
    parameters, positional = interface.parameters, interface.positional
    if len(args) > len(positional):
        raise StepwellError(
            f"{len(args)} arguments were given by position, and the model takes {len(positional)} that way; "
            f"it was exported with {', '.join(parameters) or 'none'}"
        )
    given = dict(zip(positional, args, strict=False), **kwargs)
    if len(given) < len(args) + len(kwargs):
        raise StepwellError(f"{next(n for n in positional if n in kwargs)} was given by position and by name")
    leaves: list[Any] = []
    for name, tree in parameters.items():
        if name in given:
            _gather(given.pop(name), tree, name, leaves)
        elif any(isinstance(leaf, int) for leaf, _ in leaves_of(tree, name)):
            raise StepwellError(f"{name} is missing; the model was exported with {', '.join(parameters)}")
    if given:
        raise StepwellError(
            f"the model was exported without {', '.join(given)}; "
            f"it takes {', '.join(parameters) or 'nothing'}"
        )
    return leaves
