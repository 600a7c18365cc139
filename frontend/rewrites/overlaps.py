"""Updates through an expanded view, in which several elements share one address.

AOTAutograd adds the view's changes to its base. That counts a change once for each copy, rounds it, and
makes NaN of an infinity. Through `as_strided` it scatters the new values instead. So the update goes to a
strided view of a copy of the memory, and the base takes its new values from there.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from stepwell.dialects.core.errors import StepwellError
from stepwell.frontend.locations import source_of
from stepwell.internals.operators import overloads_of
from stepwell.internals.symbols import surely_holds
from stepwell.internals.tensors import dynamo_example_of, leaves, share_storage, storage_id

_AUGMENTED = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"
_UPDATING_OPERATORS = {operator.setitem, *(getattr(operator, f"i{name}") for name in _AUGMENTED)}


def _is_expanded(node: fx.Node) -> bool:
    return storage_id(x := dynamo_example_of(node)) is not None and any(
        surely_holds(stride == 0) and not surely_holds(size <= 1)
        for size, stride in zip(x.shape, x.stride(), strict=True)
    )


def _are_aliases(first: fx.Node, second: fx.Node) -> bool:
    return any(
        share_storage(a, b)
        for a in leaves(dynamo_example_of(first))
        for b in leaves(dynamo_example_of(second))
    )


def _names_an_update(target: Any) -> bool:
    """As `add_` does. `operator.and_` does not, and `unsqueeze_` changes no element."""
    name = getattr(target, "__name__", str(target)).split(".")[0]
    if not name.endswith("_") or name.endswith("__") or name == "requires_grad_":
        return False
    return any(
        torch.Tag.inplace_view not in op.tags for op in overloads_of(getattr(torch.ops.aten, name, None))
    )


def _written_by(node: fx.Node) -> list[Any]:
    is_update = (
        _names_an_update(node.target) or node.target in _UPDATING_OPERATORS or node.kwargs.get("inplace")
    )
    return leaves([node.args[:1] if is_update else (), node.kwargs.get("out")])


def _viewed(node: fx.Node) -> list[fx.Node]:
    """The node, what it is a view of, and so on up to the owner of the memory."""
    chain = [node]
    while sources := [source for source in chain[-1].all_input_nodes if _are_aliases(source, chain[-1])]:
        chain.append(sources[0])
    return chain


def _laid_out(owner: Tensor) -> Tensor:
    """A vector that holds the owner's elements where its memory does."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(owner.shape, owner.stride(), strict=True))
    memory = owner.new_zeros(span)
    memory.as_strided(owner.shape, owner.stride()).copy_(owner)
    return memory


def _view_in(memory: Tensor, view: Tensor, owner: Tensor) -> Tensor:
    return memory.as_strided(view.shape, view.stride(), view.storage_offset() - owner.storage_offset())


def _write_back(memory: Tensor, owner: Tensor) -> None:
    owner.copy_(memory.as_strided(owner.shape, owner.stride()))


def _redirect(update: fx.Node, view: fx.Node, owner: fx.Node) -> None:
    graph = update.graph
    with graph.inserting_before(update):
        memory = graph.call_function(_laid_out, (owner,))
        stand_in = graph.call_function(_view_in, (memory, view, owner))
    with graph.inserting_after(update):
        written = graph.call_function(_write_back, (memory, owner))
    for node in (memory, stand_in, written):
        node.meta["stack_trace"] = update.meta.get("stack_trace")
    if isinstance(dynamo_example_of(update), Tensor) and _are_aliases(update, view):
        update.replace_all_uses_with(view)
    update.replace_input_with(view, stand_in)


def rewrite_overlaps(graph: fx.Graph) -> None:
    if not any(map(_is_expanded, graph.nodes)):
        return
    for update in list(graph.nodes):
        for chain in [_viewed(x) for x in _written_by(update) if isinstance(x, fx.Node)]:
            if _is_expanded(chain[-1]):
                raise StepwellError(
                    f"{source_of(update)} updates a tensor that was expanded before compiled code got it. "
                    "Expand it inside the compiled function, or update a clone"
                )
            if any(map(_is_expanded, chain)) and not surely_holds(dynamo_example_of(chain[-1]).numel() == 0):
                _redirect(update, chain[0], chain[-1])
