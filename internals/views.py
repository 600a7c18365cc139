"""Returned views of an input that the graph updates.

AOTAutograd takes them from the input's new value, and later lays their strides and offset over the input
itself. Where the two lie differently in memory, the caller would see other elements.
"""

from typing import Any

import torch
from torch import fx

from stepwell.internals.tensors import leaves


def view_the_inputs(graph: fx.Graph, metadata: Any) -> None:
    """The new nodes have no examples yet."""
    inputs, output = graph.find_nodes(op="placeholder"), graph.output_node()
    results = leaves(output.args[0])
    copies = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    new_values: dict[Any, Any] = {copy.args[0]: copy.args[1] for copy in copies}
    new_values |= {inputs[n]: results[place] for place, n in enumerate(metadata.mutated_inp_runtime_indices)}
    for place, record in enumerate(metadata.output_info, metadata.num_mutated_inp_runtime_indices):
        if record.output_type.name != "alias_of_input" or inputs[record.base_idx] not in new_values:
            continue
        base, steps, node = inputs[record.base_idx], [], results[place]
        while node is not new_values[base] and node.args and isinstance(node.args[0], fx.Node):
            steps.append(node)
            node = node.args[0]
        if node is new_values[base]:
            for step in reversed(steps):
                with graph.inserting_before(output):
                    base = graph.create_node(step.op, step.target, (base, *step.args[1:]), step.kwargs)
                base.meta = {key: value for key, value in step.meta.items() if key != "val"}
            results[place] = base
    output.args = (tuple(results),)
