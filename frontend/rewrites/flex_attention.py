"""`flex_attention` and its backward pass, as our attention operators between ordinary ATen ops.

The user's functions of one score are mapped over all of them, as eager does. Fusion then puts what comes of
that back into attention's kernels. Also as in eager, a `BlockMask` counts only for its `mask_mod`.
"""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx

from stepwell.frontend.aten.table import DECLINED, INLINED
from stepwell.frontend.rewrites.regions import graphs_in
from stepwell.frontend.values.memory import example_of
from stepwell.internals.operators import Decompositions, operator_name
from stepwell.internals.tracing import trace_decomposed

_LN_2 = math.log(2)
_SCORE, _FIRST_BUFFER = 0, 5
"""Among the operands of a `score_mod`, and so among their gradients."""


def _mapped(
    function: Callable[..., Any], scores: Tensor, dims: Sequence[int | str | None], results: Any = 0
) -> Callable[..., Any]:
    """`dims` has 0 for an operand like the scores and None for a whole one. "positions" stands for four."""
    at = dims.index("positions")
    for dim in reversed(range(4)):
        in_dims = (*dims[:at], *(0 if n == dim else None for n in range(4)), *dims[at + 1 :])
        function = torch.vmap(function, in_dims, results)
    positions = [torch.arange(size, device=scores.device) for size in scores.shape]
    return lambda *operands: function(*operands[:at], *positions, *operands[at:])


def _only(joint: fx.GraphModule, position: int) -> fx.GraphModule:
    """The graph for one of its results."""
    graph = copy.deepcopy(joint.graph)
    output = graph.output_node()
    output.args = (output.args[0][position],)  # type: ignore[index]
    graph.eliminate_dead_code()
    return fx.GraphModule(joint, graph)


def _scored(
    query: Tensor,
    key: Tensor,
    score_mod: fx.GraphModule,
    block_mask: Sequence[Any],
    scale: float,
    score_buffers: Sequence[Any],
    mask_buffers: Sequence[Any],
) -> tuple[Tensor, Tensor | None, Tensor]:
    """The scores, what `score_mod` makes of them unless that is the same, and the mask."""
    scores = torch.ops.stepwell.similarities(query, key) * scale
    mask = _mapped(block_mask[-1], scores, ["positions", *[None] * len(mask_buffers)])(*mask_buffers)
    result = score_mod.graph.output_node().all_input_nodes[0]
    if result is next(iter(score_mod.graph.nodes)):
        return scores, None, mask
    modify = _mapped(score_mod, scores, [0, "positions", *[None] * len(score_buffers)])
    return scores, modify(scores, *score_buffers).to(scores.dtype), mask


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: fx.GraphModule,
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: Any,
    score_buffers: Sequence[Any] = (),
    mask_buffers: Sequence[Any] = (),
) -> tuple[Tensor, ...]:
    """The statistics of the rows are in base 2."""
    _, modified, mask = _scored(query, key, score_mod, block_mask, scale, score_buffers, mask_buffers)
    attend = torch.ops.stepwell.modified_attention
    output, log_mass, peak = attend(query, key, value, modified, mask, scale)
    return output, (log_mass + peak) / _LN_2, peak / _LN_2


def _backward(
    learnt: set[int],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_mass: Tensor,
    grad: Tensor | None,
    grad_log_mass: Tensor | None,
    score_mod: fx.GraphModule,
    joint: fx.GraphModule,
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: Any,
    score_buffers: Sequence[Any] = (),
    mask_buffers: Sequence[Any] = (),
) -> tuple[Any, ...]:
    """`learnt` has the positions of those buffers whose gradients are needed."""
    scores, modified, mask = _scored(query, key, score_mod, block_mask, scale, score_buffers, mask_buffers)

    def gradient(position: int, of_modified: Tensor) -> Tensor:
        dims = [0, "positions", 0, *[None] * len(score_buffers)]
        differentiate = _mapped(_only(joint, position), scores, dims, 0 if position == _SCORE else None)
        found: Tensor = differentiate(scores, of_modified, *score_buffers)
        return found

    slope = None
    if modified is not None:
        ignores_score = joint.graph.output_node().args[0][_SCORE] is None  # type: ignore[index]
        slope = (
            torch.zeros_like(scores) if ignores_score else gradient(_SCORE, torch.ones_like(scores)) * scale
        )
    *of_operands, of_modified = torch.ops.stepwell.modified_attention_backward(
        *(query, key, value, modified, mask, scale, slope, output, log_mass * _LN_2),
        torch.zeros_like(output) if grad is None else grad,
        None if grad_log_mass is None else grad_log_mass / _LN_2,
    )
    of_buffers = [
        gradient(_FIRST_BUFFER + n, of_modified).to(buffer.dtype) if n in learnt else None
        for n, buffer in enumerate(score_buffers)
    ]
    return *of_operands, of_buffers


def _zeros_and_scatter(shape: Sequence[int], indices: Sequence[Tensor], terms: Tensor) -> Tensor:
    return terms.new_zeros(shape).index_put(tuple(indices), terms, accumulate=True)


def _learnt_buffers(node: fx.Node) -> set[Any]:
    lists = (user for user in node.users if user.target is getitem and user.args[1] == 3)
    return {each.args[1] for gradients in lists for each in gradients.users if each.users}


def expand_flex_attention(graph: fx.GraphModule, decompositions: Decompositions) -> None:
    """The graph keeps torch's operator, so that torch can still run it."""
    for node in (node for each in graphs_in(graph) for node in each.graph.nodes):
        expansion: Callable[..., Any]
        match operator_name(node.target):
            case "higher_order.flex_attention":
                expansion = _forward
            case "higher_order.flex_attention_backward":
                expansion = partial(_backward, _learnt_buffers(node))
            case _:
                continue
        if example_of(node.args[0]).dtype is torch.float64:
            node.meta[DECLINED] = "torch traces its float64 statistics as float32"
            continue
        table = decompositions | {torch.ops.flex_lib.zeros_and_scatter.default: _zeros_and_scatter}
        try:
            node.meta[INLINED] = trace_decomposed(node, table, expansion)
        except Exception as error:  # A backward pass that torch cannot map is an error only if it is run.
            node.meta[DECLINED] = f"its functions cannot be mapped over the scores: {error}"
