"""Operators whose treatment the user has changed: with the option `fallback_ops`, or a decomposition."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from stepwell.dialects.core.errors import StepwellError
from stepwell.frontend.aten.table import DECLINED, DECOMPOSED, USERS_LOWERINGS, lowering_of
from stepwell.frontend.rewrites.decompositions import ATTENTION_KERNELS
from stepwell.frontend.rewrites.regions import graphs_in
from stepwell.internals.operators import (
    Decompositions,
    anchored_operands,
    is_composite,
    is_functional,
    overloads_of,
)
from stepwell.internals.tracing import trace_decomposed

PRODUCTS = (
    *(
        f"aten.{name}"
        for name in ("mm", "bmm", "addmm", "baddbmm", "addbmm", "convolution", "convolution_backward")
    ),
    *(f"aten._scaled_dot_product_{kernel}{way}" for kernel in ATTENTION_KERNELS for way in ("", "_backward")),
)
"""The operators that need tensor cores to be fast."""

USERS_DECOMPOSITIONS: list[tuple[Any, Callable[..., Any]]] = []


def operators_named(operator: Any) -> list[Any]:
    """The overloads that `torch.ops.aten.add`, "aten.add.Tensor" or a `torch.library.custom_op` stand for."""
    found = operator
    if isinstance(operator, str):
        found = torch.ops
        for part in operator.replace("::", ".").split("."):
            found = getattr(found, part, None)
    if not (overloads := overloads_of(found)):
        raise StepwellError(f"{operator!r} is not an operator, such as 'aten.gelu' or 'aten.add.Tensor'")
    functional = list(filter(is_functional, overloads))
    if functional and all(map(is_composite, functional)):
        raise StepwellError(
            f"torch splits {operator} into other operators before Stepwell sees it. Name those: "
            "report.ir('graph', sources=True) shows them"
        )
    return overloads


def _reasons(declined: Mapping[str, str]) -> dict[Any, str]:
    return {overload: reason for name, reason in declined.items() for overload in operators_named(name)}


def kept_whole(declined: Mapping[str, str]) -> set[Any]:
    """An operator must stay whole to reach ATen, or the user's lowering."""
    return {*_reasons(declined), *dict(USERS_LOWERINGS)}


def overridden(decompositions: Decompositions, declined: Mapping[str, str]) -> Decompositions:
    if not (declined or USERS_LOWERINGS or USERS_DECOMPOSITIONS):
        return decompositions
    whole = kept_whole(declined)
    table = decompositions | dict(USERS_DECOMPOSITIONS)
    return {operator: rule for operator, rule in table.items() if operator not in whole}


def declines_attention(declined: Mapping[str, str]) -> bool:
    return any("_scaled_dot_product_" in name for name in declined)


def decline(graph: fx.GraphModule, declined: Mapping[str, str]) -> None:
    """Mark the nodes that ATen is to compute."""
    if reasons := _reasons(declined):
        for node in (node for each in graphs_in(graph) for node in each.graph.nodes):
            if node.op == "call_function" and node.target in reasons:
                node.meta[DECLINED] = reasons[node.target]


def prepare_for_declining(graph: fx.GraphModule, ours: Decompositions, declined: Mapping[str, str]) -> None:
    """Traces the decompositions that users' lowerings displace. At import, guards would come too late."""
    displaced, lowered = ours | dict(USERS_DECOMPOSITIONS), dict(USERS_LOWERINGS)
    for node in (node for each in graphs_in(graph) for node in each.graph.nodes) if lowered else ():
        if node.target in lowered and node.target in displaced and lowering_of(node.target) is None:
            traced = trace_decomposed(
                node, overridden(ours, declined) | {node.target: displaced[node.target]}
            )
            parts = list(traced.graph.nodes)
            # The importer gives this graph values only: no storage to address, and no constants.
            if not any(p.op == "get_attr" or p.target is node.target or anchored_operands(p) for p in parts):
                decline(traced, declined)
                prepare_for_declining(traced, ours, declined)
                node.meta[DECOMPOSED] = traced
