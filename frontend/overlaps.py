"""Updates through an expanded view, in which several elements are one place in memory.

AOTAutograd adds the view's changes to its base. That counts a change once for each copy, rounds it, and
makes NaN of an infinity. Through `as_strided` it scatters the new values instead.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from stepwell.dialects.core.errors import StepwellError
from stepwell.frontend.fallback import source_of
from stepwell.internals.operators import overloads_of
from stepwell.internals.symbols import surely_holds
from stepwell.internals.tensors import base_of, example_of, leaves, share_storage, storage_of

_AUGMENTED = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"
_UPDATING_OPERATORS = {operator.setitem, *(getattr(operator, f"i{name}") for name in _AUGMENTED)}


def _is_expanded(node: fx.Node) -> bool:
    return storage_of(x := example_of(node)) is not None and any(
        surely_holds(stride == 0) and not surely_holds(size <= 1)
        for size, stride in zip(x.shape, x.stride(), strict=True)
    )


def _are_aliases(first: fx.Node, second: fx.Node) -> bool:
    return any(share_storage(a, b) for a in leaves(example_of(first)) for b in leaves(example_of(second)))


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


def _fills_its_memory(node: fx.Node) -> bool:
    return not _is_expanded(node) and all(
        surely_holds(x.numel() * x.itemsize == x.untyped_storage().nbytes())
        for x in leaves(example_of(node))
        if isinstance(x, Tensor)
    )


def as_strided_view(view: Tensor) -> Tensor:
    return base_of(view).as_strided(view.shape, view.stride(), view.storage_offset())


def rewrite_overlaps(graph: fx.Graph) -> None:
    if not any(map(_is_expanded, graph.nodes)):
        return
    expansions: dict[fx.Node, None] = {}
    for update in graph.nodes:
        for chain in (_viewed(x) for x in _written_by(update) if isinstance(x, fx.Node)):
            expanded = [view for view in chain if _is_expanded(view)]
            if expanded and not _fills_its_memory(chain[-1]):
                raise StepwellError(
                    f"{source_of(update)} updates an expanded tensor whose memory the graph does not own "
                    "as a whole. Update the tensor before it is expanded, or update a clone"
                )
            expansions |= dict.fromkeys(expanded)
    for view in expansions:
        with graph.inserting_after(view):
            strided = graph.call_function(as_strided_view, (view,))
        strided.meta = dict(view.meta)
        view.replace_all_uses_with(strided, lambda user: user.target is not as_strided_view)
