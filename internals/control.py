"""torch's control flow where it has no public name or form."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, NamedTuple

import torch._higher_order_ops as operators
from torch import fx
from torch._higher_order_ops.associative_scan import generic_associative_scan

from stepwell.internals.operators import operator_name

scan: Callable[..., Any] = operators.scan
map_rows: Callable[..., Any] = operators.map


def scan_as_eager_does(combine: Callable[..., Any], xs: Sequence[Any], more: Sequence[Any]) -> Any:
    """An associative scan along the first dimension, whose steps depend on every bit of the length."""
    return generic_associative_scan(combine, xs, additional_inputs=more)


class UpdatingCall(NamedTuple):
    """A `cond` or a `while_loop` that updates tensors from outside, and gives their new values last."""

    operator: str
    args: tuple[Any, ...]
    updated: list[int]
    """Their positions in the last of the `args`."""


_ARGUMENTS = {
    "cond": (("pred", "true_fn", "false_fn"), ("operand",)),
    "while_loop": (("cond_fn", "body_fn"), ("carried_input", "additional_input")),
}
"""The names of the single ones, and the stems of those in each list."""


def updating_call(node: fx.Node) -> UpdatingCall | None:
    """From torch's functional form of it. None too if it updates only a view, or what it carries."""
    if operator_name(node.target) != "higher_order.auto_functionalized_v2":
        return None
    operator = (operator_name(node.args[0]) or "").removeprefix("higher_order.")
    if operator not in _ARGUMENTS:
        return None
    given: dict[str, Any] = {name: x for name, x in node.kwargs.items() if not name.endswith("_alias")}
    (singles, stems), bases, _ = _ARGUMENTS[operator], given.pop("_all_bases"), given.pop("_op_schema", None)
    args, positions = [given.pop(name) for name in singles], {}
    for stem in stems:
        args.append(items := list[Any]())
        for n in count():
            if stem == stems[-1] and (base := given.pop(f"_{stem}{n}_base_index", None)) is not None:
                positions[n], given[f"{stem}{n}"] = base, bases[base]
            if f"{stem}{n}" not in given:
                break
            items.append(given.pop(f"{stem}{n}"))
    if given or sorted(positions.values()) != list(range(len(bases))):
        return None
    return UpdatingCall(f"higher_order.{operator}", tuple(args), sorted(positions, key=positions.__getitem__))
