"""What a case must give, by the accuracy rule. A near miss is judged again on perturbed inputs."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx

from stepwell.accuracy import Sample, distance, judge_each, perturbed
from stepwell.debugging.cases import Case, Eager
from stepwell.frontend.values.memory import example_of

NOISY_RUNS = 3

Results = Mapping[fx.Node, Tensor]


def _map(function: Any, tree: Any, examples: Any) -> Any:
    if isinstance(tree, list | tuple):
        paired = examples if isinstance(examples, list | tuple) else [None] * len(tree)
        return [_map(function, *pair) for pair in zip(tree, paired, strict=True)]
    is_float = isinstance(tree, Tensor) and tree.is_floating_point() and isinstance(examples, Tensor)
    return function(tree, examples.dtype) if is_float and tree.layout is torch.strided else tree


def _arguments(case: Case, number: int) -> list[Any]:
    return list(perturbed(case.arguments(), number))


class _Wide(fx.Interpreter):
    """Runs in float64. With `noise`, each value then moves by about an ulp of its own dtype."""

    def __init__(self, graph: fx.GraphModule, noise: torch.Generator | None) -> None:
        super().__init__(graph)
        self.noise = noise

    def run_node(self, n: fx.Node) -> Any:
        if n.op != "call_function" or n.target is torch.ops.aten.copy_.default:
            value = super().run_node(n)
            return _map(self._widened, value, example_of(n)) if n.op == "get_attr" else value
        target: Any = n.target
        if target is not torch.ops.aten.view.dtype:
            args, kwargs = fx.node.map_aggregate(
                self.fetch_args_kwargs_from_env(n),
                lambda x: torch.float64 if isinstance(x, torch.dtype) and x.is_floating_point else x,
            )
            with suppress(RuntimeError, ValueError):  # Not every kernel takes float64, or its strides.
                return _map(self._widened, target(*args, **kwargs), example_of(n))
        args, kwargs = fx.map_arg((n.args, n.kwargs), lambda x: _map(Tensor.to, self.env[x], example_of(x)))
        return _map(self._widened, target(*args, **kwargs), example_of(n))

    def _widened(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        x = x.double()
        if self.noise is None:
            return x
        shake = (2 * torch.rand(x.shape, generator=self.noise, dtype=x.dtype) - 1).to(x.device)
        # A short number, such as a mask's 1.0, is exact in every dtype.
        return torch.where(x.bfloat16() == x, x, x * (1 + shake * torch.finfo(dtype).eps))

    def results(self, case: Case, number: int) -> dict[fx.Node, Any]:
        pairs = zip(_arguments(case, number), map(example_of, case.inputs), strict=True)
        return case.observe(lambda given: self.run(*given), [_map(self._widened, *pair) for pair in pairs])


def _comparable(x: Tensor) -> Tensor:
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x.to_dense()


class Reference:
    def __init__(self, case: Case, eager: Eager) -> None:
        self.case = case
        self.eager = {node: eager.env[node] for node in (*case.outputs, *case.updates)}
        self.exact = _Wide(case.graph, None).results(case, 0)

    def first_difference(self, run: Callable[[list[Any]], Results]) -> tuple[fx.Node, str] | None:
        """`run` gives our results for some arguments of the case."""
        results = run(self.case.arguments())
        judged = [node for node in self.eager if not self._is_near_tie(node, results[node])]

        def draw(number: int) -> dict[fx.Node, Sample]:
            runs: tuple[Results, ...] = (results, self.eager, self.exact)
            if number:
                eager = self.case.observe(lambda xs: self.case.graph(*xs), _arguments(self.case, number))
                exact = _Wide(self.case.graph, None).results(self.case, number)
                runs = (run(_arguments(self.case, number)), eager, exact)
            return {
                node: Sample(*(_comparable(each[node]).to(self.eager[node].device) for each in runs))
                for node in judged
            }

        wrong = ((node, each.problem) for node, each in judge_each(draw).items() if not each.holds)
        return next(((node, f"its result {problem}") for node, problem in wrong), None)

    @cached_property
    def _noisy(self) -> list[Results]:
        noise = torch.Generator().manual_seed(0)
        return [_Wide(self.case.graph, noise).results(self.case, 0) for _ in range(NOISY_RUNS)]

    def _is_near_tie(self, node: fx.Node, got: Tensor) -> bool:
        """Whether integers or bools, such as an argmax, differ by no more than rounding could move them."""
        got, want, exact = map(_comparable, (got, self.eager[node], self.exact[node]))
        if want.is_floating_point() or (got.dtype, got.shape) != (want.dtype, want.shape):
            return False
        if not (error := distance(got.to(want.device), want)):
            return False
        moved = (distance(_comparable(each[node]), exact) for each in (self.eager, *self._noisy))
        return error <= 2 * max(moved)
