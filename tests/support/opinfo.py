"""Compares operators with eager on the samples of PyTorch's own OpInfo suite."""

import random
import warnings
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch.utils._pytree import tree_leaves, tree_map

from stepwell.accuracy import Sample, in_float64, judge, perturbed
from stepwell.frontend.backend import compile_imported, make_backend
from stepwell.frontend.options import Options

UNDEFINED_VALUES = {
    *("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"),
    *("resize_", "resize_as_"),
}
"""Operators that leave memory uninitialised, so that only shapes and dtypes can be compared."""

UNDEFINED_TIES = {"argsort", "kthvalue", "median", "sort", "topk"}
"""Operators that may give the position of any one among equal elements."""


@dataclass
class Outcome:
    verdict: str
    """One of "compiled", "fallback", "untraceable" and "wrong"."""
    detail: str = ""


@cache
def entries(dtype, device):
    # Importing the suite freezes torch's backend flags and reseeds it, so only those who ask for it pay.
    from torch.testing._internal import common_methods_invocations as suite

    torch.backends.m.__allow_nonbracketed_mutation_flag = True  # `m` is the module that torch wraps.
    # Dynamo cannot trace the wrapper that seeds random operators, and `_outputs` seeds them anyway.
    suite.wrapper_set_seed = lambda operator, *args, **kwargs: operator(*args, **kwargs)
    return {entry.full_name: entry for entry in suite.op_db if entry.supports_dtype(dtype, device)}


def _outputs(function, operands, gradients):
    """The results for fresh copies of the operands, followed by the gradients of their sum of squares."""
    operands = tree_map(_copy, operands)
    torch.manual_seed(0)
    results = tree_leaves(function(*operands))
    leaves = [x for x in tree_leaves(operands) if isinstance(x, torch.Tensor) and x.requires_grad]
    roots = [x for x in results if isinstance(x, torch.Tensor) and x.requires_grad]
    if gradients and roots and leaves:
        weights = [torch.linspace(0.5, 1.5, root.numel()).view(root.shape).to(root) for root in roots]
        found = torch.autograd.grad(roots, leaves, weights, allow_unused=True)
        results += [torch.zeros_like(x) if g is None else g for x, g in zip(leaves, found, strict=True)]
    return results


def _copy(x):
    if not isinstance(x, torch.Tensor) or x.layout is not torch.strided:
        return x
    copy = x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())
    return copy.detach().requires_grad_(x.requires_grad)


def _in_float64(x):
    if isinstance(x, torch.Tensor):
        return in_float64(x)
    return torch.float64 if isinstance(x, torch.dtype) and x.is_floating_point else x


def _compare(got, want, draw):
    """Close to eager by torch's own measure, or else within the accuracy rule."""
    try:
        torch.testing.assert_close(got, want, equal_nan=True)
    except AssertionError:
        if not (isinstance(want, torch.Tensor) and want.is_floating_point() and want.layout is torch.strided):
            raise
        accuracy = judge(draw)
        assert accuracy.holds, f"a result {accuracy.problem}"


def _is_dense(x):
    return isinstance(x, torch.Tensor) and x.layout is torch.strided


def _under_vmap(operator, first):
    """The first operand is mapped over two versions of itself."""

    def function(first, args, kwargs):
        def inner(first):
            return [x for x in tree_leaves(operator(first, *args, **kwargs)) if isinstance(x, torch.Tensor)]

        return torch.vmap(inner, randomness="different")(first)

    return function, tree_map(lambda x: torch.stack([x, perturbed(x, 1)]) if _is_dense(x) else x, first)


def _under_grad(operator, first):
    def function(first, args, kwargs):
        def loss(first):
            results = tree_leaves(operator(first, *args, **kwargs))
            return sum(
                (x * x).sum() for x in results if isinstance(x, torch.Tensor) and x.is_floating_point()
            )

        return torch.func.grad(loss)(first)

    return function, first


def _plain(operator, first):
    return lambda first, args, kwargs: operator(first, *args, **kwargs), first


TRANSFORMS = {"none": _plain, "vmap": _under_vmap, "grad": _under_grad}


def try_sample(entry, sample, compile_graph, gradients=False, dynamic=False, transform="none"):
    function, first = TRANSFORMS[transform](entry.op, sample.input)
    operands, graphs = (first, sample.args, sample.kwargs), []

    def observe(imported, settings):
        graphs.append(imported)
        return compile_graph(imported, settings)

    def run(backend):
        torch.compiler.reset()
        compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)
        return compiled, _outputs(compiled, operands, gradients)

    def compare(compiled, got, values):
        def draw(position, number):
            if not number:
                return Sample(got[position], want[position], exact(operands)[position])
            given = tree_map(lambda x: perturbed(x, number) if isinstance(x, torch.Tensor) else x, operands)
            ours, eagers = (_outputs(each, given, gradients) for each in (compiled, function))
            return Sample(ours[position], eagers[position], exact(given)[position])

        def exact(given):
            return _outputs(function, tree_map(_in_float64, given), gradients)

        assert len(got) == len(want), f"{len(got)} results, and eager has {len(want)}"
        for position, (g, w) in enumerate(zip(got, want, strict=True)):
            is_position = entry.name == "argsort" or (position == 1 and entry.name in UNDEFINED_TIES)
            is_open = is_position and sample.input.unique().numel() < sample.input.numel()
            if values and not is_open and not isinstance(w, str | None):
                _compare(g, w, partial(draw, position))
            elif isinstance(w, torch.Tensor):
                assert (g.dtype, g.shape) == (w.dtype, w.shape)

    state = torch.get_rng_state()
    try:
        want = _outputs(function, operands, gradients)
    except Exception as error:
        return Outcome("untraceable", f"eager fails: {error}")
    finally:
        torch.set_rng_state(state)
    try:
        compiled, got = run(make_backend(Options(), observe))
        is_random = any("aten.randint.default" in str(graph.module) for graph in graphs)
        compare(compiled, got, values=not is_random and entry.name not in UNDEFINED_VALUES)
    except Exception as error:
        try:
            compare(*run("aot_eager"), values=entry.name not in UNDEFINED_VALUES)
        except Exception as torch_error:
            return Outcome("untraceable", f"torch's own aot_eager fails too: {torch_error}")
        return Outcome("wrong", f"{sample.summary()}\n{type(error).__name__}: {error}")
    fallbacks = sorted({fallback.op for graph in graphs for fallback in graph.fallbacks})
    return Outcome("fallback", " ".join(fallbacks)) if fallbacks else Outcome("compiled")


def try_entry(entry, dtype, device, samples, compile_graph=compile_imported, gradients=False, **more):
    """The worst outcome on the entry's first sample and a seeded choice of its others."""
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        listed = list(entry.sample_inputs(device, dtype, requires_grad=gradients and entry.supports_autograd))
        chosen = listed[:1] + random.Random(0).sample(listed[1:], min(samples - 1, len(listed[1:])))
        outcomes = [try_sample(entry, sample, compile_graph, gradients, **more) for sample in chosen]
    order = ["wrong", "fallback", "compiled", "untraceable"]
    return min(outcomes, key=lambda o: order.index(o.verdict), default=Outcome("untraceable", "no samples"))
