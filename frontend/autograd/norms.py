"""Separating a norm's result from its statistics, so that the backward graph can compute it again.

An activation after a norm then needs nothing saved but the norm's own input.
"""

from collections.abc import Collection
from operator import getitem
from typing import Any

import torch
from torch import fx

from stepwell.frontend.values.memory import example_of
from stepwell.internals.operators import named_arguments
from stepwell.internals.symbols import are_surely_equal

aten = torch.ops.aten

_KINDS = {
    aten.native_layer_norm.default: "layer",
    aten.native_group_norm.default: "group",
    aten.native_batch_norm.default: "batch",
    aten._native_batch_norm_legit.no_stats: "batch",
    aten._native_batch_norm_legit_functional.default: "batch",
}


def open_norms(joint: fx.Graph, whole: Collection[Any]) -> None:
    for node in [node for node in joint.nodes if node.target in _KINDS and node.target not in whole]:
        given = named_arguments(node.target, node.args, node.kwargs)
        x, (result, *statistics) = given["input"], example_of(node)[:3]
        # Statistics in 16 bits, which tracing gives on a CPU, would make the result less exact.
        is_exact = all(each.dtype is torch.promote_types(result.dtype, torch.float32) for each in statistics)
        is_alike = example_of(x).dtype is result.dtype and are_surely_equal(
            example_of(x).stride(), result.stride()
        )
        if not (given.get("training", True) and is_exact and is_alike):
            continue
        for old in [user for user in node.users if user.target is getitem and user.args[1] == 0]:
            with joint.inserting_before(old):
                mean, rstd = (joint.call_function(getitem, (node, n)) for n in (1, 2))
            mean.meta, rstd.meta = ({**old.meta, "val": each} for each in statistics)
            old.target = torch.ops.stepwell.normalize.default
            old.args = (x, mean, rstd, given["weight"], given["bias"], _KINDS[node.target])
            _mask_by_input(old)


def _mask_by_input(normalized: fx.Node) -> None:
    """A ReLU's gradient asks where its result is zero. Its input tells as well, and follows from the norm's
    input, which the norm's gradient reads anyway."""
    for x in (normalized, *(user for user in normalized.users if user.target is aten._to_copy.default)):
        results = [user for user in x.users if user.target is aten.relu.default]
        for result in results:
            for user in list(result.users):
                if user.target in (aten.alias.default, aten.detach.default):
                    results.append(user)
                elif user.target is aten.le.Scalar and user.args[1] == 0:
                    user.update_arg(0, x)
