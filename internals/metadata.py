"""Reading a `Boundary` from AOTAutograd's records."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx

from stepwell.internals.boundary import Boundary, Saving, Tangent, View
from stepwell.internals.symbols import SymbolicNumber
from stepwell.internals.tensors import storage_of

_FRESH = ("non_alias", "unsafe_view_alias", "custom_function_view")

_OF_INPUTS = ("alias_of_input", "is_input")

_UNUSUAL = (
    *("num_backward_tokens", "num_graphsafe_rng_states", "is_rng_op_functionalized"),
    *("num_tensors_saved_with_no_vc_check", "num_opaque_objects_saved_for_bw", "act_input_indices"),
    "indices_of_inputs_that_requires_grad_with_mutations_in_bw",
)
"""Where AOTAutograd's metadata has any of these, only its own wrappers can run the graphs."""


def _are_plain(records: Sequence[Any]) -> bool:
    return all(type(each).__name__ == "PlainTensorMeta" for each in records)


def has_plain_results(metadata: Any) -> bool:
    """Tokens and the parts of subclasses would shift their places."""
    ends = (*metadata.subclass_inp_meta, *metadata.subclass_fw_graph_out_meta)
    return not metadata.tokens and _are_plain(ends)


def misplaces_an_input(metadata: Any) -> bool:
    """A returned input that the graph updates overwrites an earlier result, if torch has others to update."""
    returned = {each.base_idx for each in metadata.output_info if each.output_type.name == "is_input"}
    return bool(metadata.mutated_inp_runtime_indices and returned & {*metadata.mutated_graph_handled_indices})


def _ends(graph: fx.GraphModule) -> tuple[list[Any], list[Any]]:
    """Examples of what the graph takes and returns."""
    ends = graph.graph.find_nodes(op="placeholder"), graph.graph.output_node().args[0]
    taken, returned = ([n.meta.get("val", n) if isinstance(n, fx.Node) else n for n in end] for end in ends)  # type: ignore[union-attr]
    return taken, returned


def _views(metadata: Any) -> tuple[View, ...]:
    first, views = metadata.num_mutated_inp_runtime_indices, []
    for place, output in enumerate(metadata.output_info, first):
        if (kind := output.output_type.name) not in _FRESH:
            base = output.base_idx
            if kind not in _OF_INPUTS:
                base += first + (0 if kind.endswith("base_is_user_output") else metadata.num_outputs)
            steps = output.view_meta_sequence and output.view_meta_sequence.sequence
            if steps and any(step.has_symbolic_inputs for step in steps):
                steps = None
            views.append(
                View(place, kind in _OF_INPUTS, base, kind == "is_input", output.requires_grad, steps)
            )
    return tuple(views)


def _saving(metadata: Any, views: Sequence[View], graphs: dict[str, fx.GraphModule]) -> Saving | None:
    (inputs, returned), (taken, gradients) = _ends(graphs["forward"]), _ends(graphs["backward"])
    count = metadata.num_forward_returns
    results, saved = returned[:count], [each for each in returned[count:] if isinstance(each, Tensor)]
    records = [metadata.input_info[n] for n in metadata.mutated_inp_runtime_indices] + metadata.output_info
    hidden = {view.place for view in views}
    tensors = [n for n, result in enumerate(results) if isinstance(result, Tensor) and n not in hidden]
    constant = [n for n in tensors if n < len(records) and not records[n].requires_grad]
    unused = [
        n for n, record in enumerate(records) if not getattr(record, "requires_grad_for_backward", True)
    ]
    places = [n for n in tensors if n not in constant and n not in unused]
    layouts = [tangent.memory_format for tangent in metadata.subclass_tangent_meta]
    numbers = returned[count + len(saved) :]
    if (
        not all(isinstance(number, SymbolicNumber) for number in numbers)
        or not len(places) == len(layouts) == len(taken) - len(saved) - len(numbers)
        or len(gradients) != len(inputs)
        or not all(layouts)
    ):
        return None
    themselves, memory = set(map(id, saved)), set(map(storage_of, saved)) - {None}
    watched_inputs, watched_results = (
        tuple(n for n, x in enumerate(group) if id(x) not in themselves and storage_of(x) in memory)
        for group in (inputs, [result if n in tensors else None for n, result in enumerate(results)])
    )
    pairs = enumerate(zip(metadata.input_info, gradients, strict=True))
    unreached = [n for n, (x, gradient) in pairs if x.requires_grad and not x.is_leaf and gradient is None]
    tangents = tuple(
        Tangent(place, tuple(layout.stride or ()), layout.memory_format)
        for place, layout in zip(places, layouts, strict=True)
    )
    owners = set(map(storage_of, results))
    viewing = [n for n, x in enumerate(saved) if storage_of(x) in owners and all(x is not y for y in results)]
    return Saving(
        count,
        len(saved),
        watched_inputs,
        watched_results,
        tuple(constant),
        tuple(unreached),
        tuple(viewing),
        tangents,
        bool(metadata.deterministic),
    )


def boundary_of(metadata: Any, inputs: Sequence[Any], graphs: dict[str, fx.GraphModule]) -> Boundary | None:
    taken, returned = _ends(graphs.get("forward") or graphs["inference"])
    if (
        any(getattr(metadata, name, None) for name in _UNUSUAL)
        or not (has_plain_results(metadata) and _are_plain(metadata.subclass_tangent_meta))
        or not len(inputs) == len(taken) == len(metadata.input_info)
    ):
        return None
    sharers, assigned = Counter(map(storage_of, inputs)), tuple(metadata.mutated_inp_runtime_indices)
    for place, (given, record) in enumerate(zip(inputs, metadata.input_info, strict=True)):
        if record.mutates_metadata or (record.mutates_data and sharers[storage_of(given)] > 1):
            return None
        if place in assigned and (not record.mutates_data or (record.is_leaf and record.requires_grad)):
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
        {place: each.dynamic_dims for place, each in enumerate(metadata.output_info) if each.dynamic_dims},
        metadata.grad_enabled_mutation,
        saving,
    )
