"""Running AOTAutograd."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo import compiled_autograd
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.convert_frame import compile_lock
from torch._functorch import config as aot_config
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from stepwell.internals.boundary import Assumptions, Boundary
from stepwell.internals.metadata import assumptions_of, boundary_of, misplaces_an_input
from stepwell.internals.operators import Decompositions
from stepwell.internals.subclasses import is_wrapped_weight
from stepwell.internals.tensors import dynamo_example_of, inner_tensors, leaves
from stepwell.internals.views import (
    forget_detached_steps,
    has_plain_results,
    misplaced_readers,
    view_the_inputs,
)

BoxedCall = Callable[[list[Any]], Sequence[Any]]
"""Takes its arguments as one list, and may empty it to let them be freed."""

Partition = Callable[..., tuple[fx.GraphModule, fx.GraphModule]]
"""Splits a joint graph in two: `(joint, joint_inputs, *, num_fwd_outputs, **more)`."""

stock_partition: Partition = min_cut_rematerialization_partition

_PLAIN = Tensor, torch.nn.Parameter, FakeTensor, int, float, torch.SymInt


@dataclass
class Traced:
    graphs: dict[str, fx.GraphModule] = field(default_factory=dict)
    """An "inference" graph, or a "forward" and a "backward"."""
    boundary: Boundary | None = None
    """None where it takes more than a `Boundary` can say, as for tensor subclasses."""
    inner_boundary: Boundary | None = None
    """Where only wrapped weights stand in the way, that of the inputs with those unwrapped."""
    assumptions: Assumptions = field(default_factory=Assumptions)
    misplaced: list[fx.Node] = field(default_factory=list)
    """The nodes that would address other elements than in eager."""
    calls: dict[str, BoxedCall] = field(default_factory=dict)
    """What `wrapped` runs for each graph. The caller fills it in."""
    wrapped: Callable[..., Any] = field(init=False)


def trace_to_aten(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    decompositions: Decompositions,
    partition: Partition,
    resave: Callable[[fx.GraphModule, fx.GraphModule, int], None],
) -> Traced:
    """`resave` gets the forward and backward graphs and the number of results, and may change what is saved.
    It is called only where there is a `Boundary`, since torch's wrappers count on what they partitioned."""
    traced, metadata = Traced(), list[Any]()
    calls = traced.calls

    def compiler(kind: str) -> Callable[[fx.GraphModule, Sequence[Any]], BoxedCall]:
        def defer(aten: fx.GraphModule, inputs: Sequence[Any]) -> BoxedCall:
            def call(arguments: list[Any]) -> Sequence[Any]:
                return calls[kind](arguments)

            if kind != "backward":
                graphs[kind] = aten
                metadata.append(getattr(TracingContext.try_get(), "fw_metadata", None))
                if metadata[-1]:
                    forget_detached_steps(metadata[-1])
            call._boxed_call = True  # type: ignore[attr-defined]
            return call

        return defer

    def split(*args: Any, **kwargs: Any) -> tuple[fx.GraphModule, fx.GraphModule]:
        graphs["forward"], graphs["backward"] = partition(*args, **kwargs)
        return graphs["forward"], graphs["backward"]

    graphs: dict[str, fx.GraphModule] = {}
    for updates_in_graph in (True, False):
        # Autocast is meant to end before `.backward()`. Left on, it narrows float32 regions' gradients.
        # We never overwrite a saved tensor, so `retain_graph` need not be refused in order to donate one.
        with (
            _tracing_context() as is_static,
            aot_config.patch(backward_pass_autocast="off", donated_buffer=False),
        ):
            traced.wrapped = aot_autograd(
                inference_compiler=compiler("inference"),
                fw_compiler=compiler("forward"),
                bw_compiler=compiler("backward"),
                partition_fn=split,
                decompositions=decompositions,
                keep_inference_input_mutations=updates_in_graph,
                ignore_shape_env=is_static,
            )(graph, example_inputs)
        if not (found := metadata.pop()) or not misplaces_an_input(found):
            break
    traced.graphs = dict(graphs)
    graphs.clear()  # The wrappers keep our compilers, and should not keep the graphs through them.
    first = traced.graphs.get("inference") or traced.graphs["forward"]
    if found and has_plain_results(found) and any(each.mutates_data for each in found.input_info):
        view_the_inputs(first.graph, found)
        fill_in_examples(first.graph)
        first.recompile()
    if found:
        traced.misplaced = list(misplaced_readers(first.graph, found))
        traced.assumptions = assumptions_of(found, example_inputs, traced.graphs)
    if found and is_plain_call(graph, example_inputs):
        traced.boundary = boundary_of(found, example_inputs, traced.graphs)
    elif found and "inference" in traced.graphs:
        traced.inner_boundary = _inner_boundary(found, graph, example_inputs, traced.graphs)
    if traced.boundary and traced.boundary.saving:
        resave(traced.graphs["forward"], traced.graphs["backward"], traced.boundary.saving.results)
        traced.boundary = boundary_of(found, example_inputs, traced.graphs)
        assert traced.boundary is not None
    return traced


def _inner_boundary(
    metadata: Any, graph: fx.GraphModule, inputs: Sequence[Any], graphs: dict[str, fx.GraphModule]
) -> Boundary | None:
    """AOTAutograd describes a graph of subclasses by their inner tensors. That is all there is to know if the
    subclasses are weights, which the graph only reads, and none comes out."""
    examples = map(dynamo_example_of, graph.graph.find_nodes(op="placeholder"))
    unwrapped, inner = list[Any](), set[int]()
    for given, example in zip(inputs, examples, strict=False):
        parts = inner_tensors(given) if is_wrapped_weight(given, example) else [given]
        inner |= {len(unwrapped) + n for n, part in enumerate(parts) if part is not given}
        unwrapped += parts
    results = map(dynamo_example_of, graph.graph.output_node().all_input_nodes)
    if not (inner and is_plain_call(graph, unwrapped) and all(type(x) in _PLAIN for x in results)):
        return None
    if (boundary := boundary_of(metadata, unwrapped, graphs)) is None:
        return None
    changed = {n for n, record in enumerate(metadata.input_info) if record.mutates_data}
    return None if inner & (changed | {view.base for view in boundary.views if view.of_input}) else boundary


@contextmanager
def _tracing_context() -> Iterator[bool]:
    """Dynamo's, or else one in which all sizes and ints are constants. It gives whether it is the latter."""
    if TracingContext.try_get():
        yield False
        return
    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True)
    with compile_lock, tracing(TracingContext(mode)):
        yield True


def trace_alone(operator: Any, arguments: Sequence[Any]) -> fx.GraphModule:
    """A graph that takes the tensors among the arguments, and returns the operator's results in a list."""

    def call(*tensors: Tensor) -> list[Any]:
        given = iter(tensors)
        return leaves(operator(*(next(given) if isinstance(x, Tensor) else x for x in arguments)))

    with compile_lock:
        return make_fx(call, tracing_mode="fake")(*(x.detach() for x in arguments if isinstance(x, Tensor)))


def trace_decomposed(node: fx.Node, decompositions: Decompositions, function: Any = None) -> fx.GraphModule:
    """What the decompositions make of one node of an ATen graph, or of a `function` of its arguments.

    The graph takes the node's input nodes.
    """
    held = (
        dict(node.graph.owning_module.named_modules(remove_duplicate=False))
        if node.graph.owning_module
        else {}
    )
    graphs = {x: held[x.target] for x in node.all_input_nodes if x.op == "get_attr" and x.target in held}

    def call(*operands: Any) -> Any:
        given = dict(zip(node.all_input_nodes, operands, strict=True)) | graphs
        args, kwargs = fx.map_arg((node.args, node.kwargs), given.__getitem__)
        return (function or node.target)(*args, **kwargs)  # type: ignore[operator]

    examples = [None if source in graphs else source.meta["val"] for source in node.all_input_nodes]
    with detect_fake_mode(examples) or nullcontext(), torch.no_grad(), torch._C._DisableAutocast():
        traced = make_fx(call, decompositions)(*examples)
    traced.graph.eliminate_dead_code()
    for part in traced.graph.nodes:
        part.meta["stack_trace"] = node.meta.get("stack_trace")
    return traced


def is_plain_call(graph: fx.GraphModule, inputs: Sequence[Any]) -> bool:
    """Whether the graph gets plain tensors and numbers, holds no weights, and is run by plain autograd."""
    return not (
        any(type(given) not in _PLAIN for given in inputs)
        or [*graph.parameters(), *graph.buffers()]
        or hasattr(graph, "saved_tensors_hooks_pack_0")
        or torch._C._are_functorch_transforms_active()
        or torch._dynamo.config.compiled_autograd
        or compiled_autograd.compiled_autograd_enabled
    )


def fill_in_examples(graph: fx.Graph) -> None:
    """The partitioner adds some nodes without saying what they give. Run those on fake tensors."""
    for node in graph.nodes:
        if node.op == "call_function" and node.users and "val" not in node.meta:
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
            with detect_fake_mode(leaves((args, kwargs))) or nullcontext():
                node.meta["val"] = node.target(*args, **kwargs)
