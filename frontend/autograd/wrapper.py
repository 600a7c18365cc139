"""The function that Dynamo calls: compiled graphs, joined to autograd as their `Boundary` says.

AOTAutograd's own wrappers handle every case, and cost a model with graph breaks more than its kernels do.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stepwell.dialects.core.errors import StepwellError
from stepwell.frontend.autograd.double_backward import undifferentiable
from stepwell.internals.autograd import direct_apply, mark_constant, release_saved_tensors, view_again
from stepwell.internals.boundary import Boundary, OutputView, Saving
from stepwell.internals.dynamo import mark_likely_dynamic, never_traced
from stepwell.internals.modes import set_grad_enabled
from stepwell.internals.tracing import BoxedCall

Call = Callable[..., Sequence[Any]]


def _inference(forward: BoxedCall) -> Call:
    def run(*inputs: Any) -> Sequence[Any]:
        if not torch.is_grad_enabled():
            return forward([*inputs])
        try:
            set_grad_enabled(False)
            return forward([*inputs])
        finally:
            set_grad_enabled(True)

    return run


def _autograd_function(
    saving: Saving, views: Sequence[OutputView], forward: BoxedCall, backward: BoxedCall
) -> Call:
    """With graph breaks, a step comes through here dozens of times, so all that is rare is skipped."""
    results, count, end = saving.results, saving.tensors, saving.results + saving.tensors
    watched_inputs, watched_results, tangents = saving.watched_inputs, saving.watched_results, saving.tangents

    class Stepwell(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> tuple[Any, ...]:
            given = [*forward([*inputs])]
            saved, ctx.numbers = given[results:end], given[end:]
            for position in saving.views_of_results:
                saved[position] = saved[position].detach()
            if watched_inputs or watched_results:
                saved += [*map(inputs.__getitem__, watched_inputs), *map(given.__getitem__, watched_results)]
            ctx.save_for_backward(*saved)
            if saving.takes_missing_tangents:
                ctx.set_materialize_grads(False)
            for view in views:
                given[view.position] = [given[view.position]]  # hidden from autograd
            if saving.constant_results:
                mark_constant(ctx, [given[position] for position in saving.constant_results])
            return tuple(given[:results])

        @staticmethod
        @never_traced
        def backward(ctx: Any, *gradients: Tensor) -> tuple[Any, ...]:
            if torch.is_grad_enabled():
                with torch.no_grad():
                    found = Stepwell.backward(ctx, *gradients)
                return undifferentiable(found, ctx.next_functions, gradients)
            if torch.are_deterministic_algorithms_enabled() and not saving.deterministic:
                raise RuntimeError(
                    "torch.use_deterministic_algorithms(True) must come before the forward pass"
                )
            arguments = [*ctx.numbers, *ctx.saved_tensors[:count], *map(gradients.__getitem__, tangents)]
            release_saved_tensors(ctx)
            return tuple(backward(arguments))

    return direct_apply(Stepwell)


def _training(saving: Saving, views: Sequence[OutputView], forward: BoxedCall, backward: BoxedCall) -> Call:
    apply, unreached = _autograd_function(saving, views, forward, backward), saving.unreached_inputs

    def run(*inputs: Any) -> Sequence[Any]:
        if not torch.is_grad_enabled():  # The graph itself turns gradients on.
            with torch.enable_grad():
                return run(*inputs)
        if not (unreached or views):
            return apply(*inputs)
        results = [*apply(*(x.detach() if position in unreached else x for position, x in enumerate(inputs)))]
        for view in views:
            (results[view.position],) = results[view.position]
        return results

    return run


def _is_expanded(x: Tensor) -> bool:
    return any(size > 1 and not stride for size, stride in zip(x.shape, x.stride(), strict=True))


def _viewed(base: Tensor, like: Tensor, view: OutputView) -> Tensor:
    if view.requires_grad and view.steps is None and base.is_leaf and _is_expanded(base):
        # Strides alone do not say which of the copies an element came from, so each would get a share.
        raise StepwellError(
            "with dynamic shapes, torch cannot differentiate a returned view of an expanded leaf tensor. "
            "Expand it in the compiled function, or pass a contiguous tensor"
        )
    return view_again(base, like, view)


def callable_of(boundary: Boundary, calls: Mapping[str, BoxedCall]) -> Call:
    if boundary.saving:
        call = _training(boundary.saving, boundary.views, calls["forward"], calls["backward"])
    else:
        call = _inference(calls["inference"])
    updated, assigned, views = boundary.updated, boundary.assigned, boundary.views
    if not (
        updated or assigned or views or boundary.dynamic_dims or boundary.leaves_grad_enabled is not None
    ):
        return call

    def run(*inputs: Any) -> Sequence[Any]:
        if updated:
            torch.autograd.graph.increment_version([inputs[position] for position in updated])
        results = [*call(*inputs)]
        for position, value in zip(assigned, results, strict=False):
            inputs[position].copy_(value)
        for view in views:
            base = (inputs if view.of_input else results)[view.base]
            results[view.position] = base if view.is_base else _viewed(base, results[view.position], view)
        outputs = results[len(assigned) : len(assigned) + boundary.outputs]
        for position, dims in boundary.dynamic_dims.items():
            mark_likely_dynamic(outputs[position], dims)
        if boundary.leaves_grad_enabled is not None:
            torch.set_grad_enabled(boundary.leaves_grad_enabled)
        return outputs

    return run
