"""A `nested_compile_region` is traced wherever it is called, so that its ops get kernels like any others."""

from typing import Any

from torch import fx

from stepwell.internals.operators import operator_name


def _inlined(region: fx.GraphModule, name: str | None, *operands: Any) -> Any:
    """The interpreter keeps each op's source line."""
    return fx.Interpreter(region).run(*operands)


def inline_regions(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if operator_name(node.target) == "higher_order.invoke_subgraph":
            node.target = _inlined
