"""Views that AOTAutograd would take of the wrong elements.

When a graph updates an input, AOTAutograd takes later views from the input's new value, which may have other
strides or another offset. Returned views are taken from the input itself instead. A reader such as
`as_strided`, which cannot be mended so, is found here and refused.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch._prims_common import is_non_overlapping_and_dense_or_false as is_non_overlapping_and_dense

from stepwell.internals.operators import anchored_operands, strided_operands, updated_by
from stepwell.internals.tensors import leaves, storage_id


def are_plain(records: Sequence[Any]) -> bool:
    return all(type(each).__name__ == "PlainTensorMeta" for each in records)


def has_plain_results(metadata: Any) -> bool:
    """Tokens and the parts of subclasses would shift their positions."""
    ends = (*metadata.subclass_inp_meta, *metadata.subclass_fw_graph_out_meta)
    return not metadata.tokens and are_plain(ends)


def _new_values(graph: fx.Graph, metadata: Any) -> dict[Any, Any]:
    """For each input that is updated."""
    inputs, results = graph.find_nodes(op="placeholder"), leaves(graph.output_node().args[0])
    copies = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    returned = metadata.mutated_inp_runtime_indices if has_plain_results(metadata) else ()
    return {c.args[0]: c.args[1] for c in copies} | {inputs[n]: results[k] for k, n in enumerate(returned)}


def _history(given: fx.Node, new_value: fx.Node) -> list[fx.Node]:
    """The values that an input has had, the latest first. An update's first operand is the one before."""
    history = [new_value]
    while history[-1] is not given and history[-1].all_input_nodes:
        update = updated_by(history[-1])
        history.append(update.old if update else history[-1].all_input_nodes[0])
    return history


def strided_readers(graph: fx.Graph, metadata: Any) -> Iterator[tuple[fx.Node, fx.Node, bool]]:
    """Each updated input with each node that addresses its memory by strides, and whether what that node
    gets still lies where the input does. Only an operator that runs in ATen keeps it there."""
    readers = {node: operands for node in graph.nodes if (operands := strided_operands(node))}
    for given, value in _new_values(graph, metadata).items() if readers else ():
        history, in_place = _history(given, value), {storage_id(given.meta["val"])}
        for step in reversed(history):
            if (update := updated_by(step)) and storage_id(update.old.meta["val"]) in in_place:
                in_place.add(storage_id(step.meta["val"]))
        versions = {storage_id(step.meta.get("val")) for step in history} - {None}
        for reader, operands in readers.items():
            for storage in versions & {storage_id(operand.meta.get("val")) for operand in operands}:
                yield given, reader, storage in in_place


def misplaced_readers(graph: fx.Graph, metadata: Any) -> Iterator[fx.Node]:
    """The nodes that count on an offset or on gaps that an input's new value does not have."""
    for given, reader, is_in_place in strided_readers(graph, metadata):
        x = given.meta["val"]
        is_moved = anchored_operands(reader) and x.storage_offset() != 0
        if not is_in_place and (is_moved or not is_non_overlapping_and_dense(x)):
            yield reader
    # For an operator that mutates, torch takes a slice's offset in the storage for its offset in the base.
    for given, value in _new_values(graph, metadata).items():
        calls = (update.call for step in _history(given, value) if (update := updated_by(step)))
        sliced = [call for call in calls if any(name.endswith("_slice_start") for name in call.kwargs)]
        if sliced and given.meta["val"].storage_offset() != 0:
            yield from sliced


def forget_detached_steps(metadata: Any) -> None:
    """The recorded steps of a view begin at its last `detach`, and would be replayed from its base."""
    for position, record in enumerate(metadata.output_info):
        if record.view_meta_sequence is not None and not record.requires_grad:
            metadata.output_info[position] = replace(record, view_meta_sequence=None)


def view_the_inputs(graph: fx.Graph, metadata: Any) -> None:
    """A returned view's strides and offset are later laid over the input itself, so take it from there.

    The new nodes have no examples yet.
    """
    inputs, output = graph.find_nodes(op="placeholder"), graph.output_node()
    results, new_values = leaves(output.args[0]), _new_values(graph, metadata)
    for position, record in enumerate(metadata.output_info, metadata.num_mutated_inp_runtime_indices):
        if record.output_type.name != "alias_of_input" or inputs[record.base_idx] not in new_values:
            continue
        base, steps, node = inputs[record.base_idx], [], results[position]
        while node is not new_values[base] and node.args and isinstance(node.args[0], fx.Node):
            steps.append(node)
            node = node.args[0]
        if node is new_values[base]:
            for step in reversed(steps):
                with graph.inserting_before(output):
                    base = graph.create_node(step.op, step.target, (base, *step.args[1:]), step.kwargs)
                base.meta = {key: value for key, value in step.meta.items() if key != "val"}
            results[position] = base
    output.args = (tuple(results),)
