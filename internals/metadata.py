"""Reading a `Boundary` from AOTAutograd's records."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_symbols

from stepwell.internals.boundary import Assumptions, Boundary, OutputView, Saving
from stepwell.internals.operators import anchored_operands
from stepwell.internals.symbols import SymbolicNumber, expression_of
from stepwell.internals.tensors import inner_tensors, storage_id
from stepwell.internals.views import are_plain, has_plain_results, strided_readers

_FRESH = ("non_alias", "unsafe_view_alias", "custom_function_view")

_OF_INPUTS = ("alias_of_input", "is_input")

_OF_RESULTS = (
    *("alias_of_intermediate", "alias_of_intermediate_save_as_output"),
    "alias_of_intermediate_base_is_user_output",
)

_UNDERSTOOD = frozenset(
    """
    input_info output_info num_intermediate_bases keep_input_mutations is_train grad_enabled_mutation
    deterministic traced_tangents traced_tangents_descs traced_tangent_metas subclass_inp_meta
    subclass_fw_graph_out_meta subclass_tangent_meta num_symints_saved_for_bw saved_tensor_is_graph_input
    static_input_indices compile_id_str tangent_source_stack_traces

    is_leaf mutates_data mutations_hidden_from_autograd mutations_under_no_grad_or_inference_mode
    mutation_inductor_storage_resize requires_grad

    output_type raw_type base_idx dynamic_dims requires_grad_for_backward view_meta_sequence
    """.split()  # noqa: SIM905
)
"""The fields, of the metadata and its records of inputs and outputs, that a `Boundary` carries or that do not
matter at run time. Where any other is set, such as a new release's, only torch's wrappers run the graphs."""


def _is_set(value: Any) -> bool:
    return any(item is not None for item in value) if isinstance(value, list) else bool(value)


def _is_understood(metadata: Any) -> bool:
    kinds = {output.output_type.name for output in metadata.output_info}
    records = metadata, *metadata.input_info, *metadata.output_info
    others = (getattr(r, field.name) for r in records for field in fields(r) if field.name not in _UNDERSTOOD)
    return (
        kinds <= {*_FRESH, *_OF_INPUTS, *_OF_RESULTS}
        and not metadata.is_rng_op_functionalized
        and not any(map(_is_set, others))
    )


def misplaces_an_input(metadata: Any) -> bool:
    """A returned input that the graph updates overwrites an earlier result, if torch has others to update."""
    returned = {each.base_idx for each in metadata.output_info if each.output_type.name == "is_input"}
    return bool(metadata.mutated_inp_runtime_indices and returned & {*metadata.mutated_graph_handled_indices})


def _ends(graph: fx.GraphModule) -> tuple[list[Any], list[Any]]:
    """Examples of what the graph takes and returns."""
    ends = graph.graph.find_nodes(op="placeholder"), graph.graph.output_node().args[0]
    taken, returned = ([n.meta.get("val", n) if isinstance(n, fx.Node) else n for n in end] for end in ends)  # type: ignore[union-attr]
    return taken, returned


def _views(metadata: Any) -> tuple[OutputView, ...]:
    first, views = metadata.num_mutated_inp_runtime_indices, []
    for position, output in enumerate(metadata.output_info, first):
        if (kind := output.output_type.name) not in _FRESH:
            base = output.base_idx
            if kind not in _OF_INPUTS:
                base += first + (0 if kind.endswith("base_is_user_output") else metadata.num_outputs)
            steps = output.view_meta_sequence and output.view_meta_sequence.sequence
            if steps and any(step.has_symbolic_inputs for step in steps):
                steps = None
            views.append(
                OutputView(
                    position, kind in _OF_INPUTS, base, kind == "is_input", output.requires_grad, steps
                )
            )
    return tuple(views)


def _sizes_are_saved(saved: Sequence[Any], tangents: Sequence[Any]) -> bool:
    known = {expression_of(size) for x in saved for size in (x.shape if isinstance(x, Tensor) else [x])}
    return set(free_symbols(tangents)) <= known


def _saving(metadata: Any, views: Sequence[OutputView], graphs: dict[str, fx.GraphModule]) -> Saving | None:
    (inputs, returned), (taken, gradients) = _ends(graphs["forward"]), _ends(graphs["backward"])
    count = metadata.num_forward_returns
    results, saved = returned[:count], [each for each in returned[count:] if isinstance(each, Tensor)]
    records = [metadata.input_info[n] for n in metadata.mutated_inp_runtime_indices] + metadata.output_info
    hidden = {view.position for view in views}
    tensors = [n for n, result in enumerate(results) if isinstance(result, Tensor) and n not in hidden]
    constant = [n for n in tensors if n < len(records) and not records[n].requires_grad]
    unused = [
        n for n, record in enumerate(records) if not getattr(record, "requires_grad_for_backward", True)
    ]
    positions = [n for n in tensors if n not in constant and n not in unused]
    numbers = returned[count + len(saved) :]
    if (
        not all(isinstance(number, SymbolicNumber) for number in numbers)
        or not len(positions) == len(metadata.subclass_tangent_meta) == len(taken) - len(saved) - len(numbers)
        or len(gradients) != len(inputs)
    ):
        return None
    themselves, memory = set(map(id, saved)), set(map(storage_id, saved)) - {None}
    watched_inputs, watched_results = (
        tuple(n for n, x in enumerate(group) if id(x) not in themselves and storage_id(x) in memory)
        for group in (inputs, [result if n in tensors else None for n, result in enumerate(results)])
    )
    pairs = enumerate(zip(metadata.input_info, gradients, strict=True))
    unreached = [n for n, (x, gradient) in pairs if x.requires_grad and not x.is_leaf and gradient is None]
    owners = set(map(storage_id, results))
    viewing = [n for n, x in enumerate(saved) if storage_id(x) in owners and all(x is not y for y in results)]
    return Saving(
        count,
        len(saved),
        watched_inputs,
        watched_results,
        tuple(constant),
        tuple(unreached),
        tuple(viewing),
        tuple(positions),
        _sizes_are_saved(taken[: len(saved) + len(numbers)], taken[len(saved) + len(numbers) :]),
        bool(metadata.deterministic),
    )


def boundary_of(metadata: Any, inputs: Sequence[Any], graphs: dict[str, fx.GraphModule]) -> Boundary | None:
    taken, returned = _ends(graphs.get("forward") or graphs["inference"])
    if (
        not _is_understood(metadata)
        or not (has_plain_results(metadata) and are_plain(metadata.subclass_tangent_meta))
        or not len(inputs) == len(taken) == len(metadata.input_info)
    ):
        return None
    sharers, assigned = Counter(map(storage_id, inputs)), tuple(metadata.mutated_inp_runtime_indices)
    for position, (given, record) in enumerate(zip(inputs, metadata.input_info, strict=True)):
        if record.mutates_data and sharers[storage_id(given)] > 1:
            return None
        if position in assigned and (not record.mutates_data or (record.is_leaf and record.requires_grad)):
            return None
    views = _views(metadata)
    saving = _saving(metadata, views, graphs) if "backward" in graphs else None
    if not saving and ("backward" in graphs or len(returned) != metadata.num_forward_returns):
        return None
    return Boundary(
        metadata.num_outputs,
        tuple(metadata.mutated_graph_handled_indices_seen_by_autograd),
        assigned,
        views,
        {
            position: each.dynamic_dims
            for position, each in enumerate(metadata.output_info)
            if each.dynamic_dims
        },
        metadata.grad_enabled_mutation,
        saving,
    )


def assumptions_of(metadata: Any, inputs: Sequence[Any], graphs: dict[str, fx.GraphModule]) -> Assumptions:
    first = graphs.get("forward") or graphs["inference"]
    taken, _ = _ends(first)
    nodes = (node for graph in graphs.values() for node in graph.graph.nodes)
    anchors = {storage_id(x.meta.get("val")) for node in nodes for x in anchored_operands(node)} - {None}
    readers = strided_readers(first.graph, metadata)
    anchors |= {storage_id(given.meta["val"]) for given, reader, _ in readers if anchored_operands(reader)}
    anchored = tuple(n for n, example in enumerate(taken) if storage_id(example) in anchors)
    updated = tuple(n for n, record in enumerate(metadata.input_info) if record.mutates_data)
    tensors = inner_tensors(inputs)
    is_flat = list(map(id, tensors)) == [id(given) for given in inputs if storage_id(given) is not None]
    if is_flat and len(inputs) == len(taken) == len(metadata.input_info):
        return Assumptions(updated, anchored)
    # The graph's inputs are not the caller's, so what holds for one is assumed of all.
    every = tuple(range(len(tensors)))
    return Assumptions(every if updated else (), every if anchored else (), is_flat=False)
