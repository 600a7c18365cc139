"""`stepwell.diagnose`."""

import copy
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from operator import getitem
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, fx

from stepwell.accuracy import distance, magnitude, same_special_values
from stepwell.arguments import check_call
from stepwell.debugging.cases import Case, Eager, duplicate, is_random
from stepwell.debugging.shrinking import shrink
from stepwell.debugging.trials import Trial, compiled
from stepwell.dialects.core.errors import StepwellError
from stepwell.dialects.core.printer import print_ops
from stepwell.frontend.backend import aten_backend
from stepwell.frontend.diagnostics.scripts import script_of
from stepwell.frontend.importer.walk import import_graph
from stepwell.frontend.locations import source_of
from stepwell.frontend.options import Options
from stepwell.frontend.values.memory import example_of, main_device
from stepwell.internals.dynamo import tracing_once
from stepwell.internals.modes import outside_tracing
from stepwell.internals.tensors import leaves
from stepwell.lowering.pipeline import check_skippable

TRACING = "tracing"


@dataclass(frozen=True)
class Diagnosis:
    step: str
    """The first that goes wrong, such as "loop/fuse-producers"."""
    op: str
    """The ATen op whose result is wrong, or the last of those that it takes to crash."""
    source: str
    problem: str
    ops: tuple[str, ...]
    """What is left of the program."""
    reproducer: Path
    """A script, with its inputs and its IR beside it."""

    def __str__(self) -> str:
        where = f" ({self.source})" if self.source else ""
        return (
            f"{self.step} goes wrong at {self.op}{where}: {self.problem}\n"
            f"It takes {len(self.ops)} op(s): {', '.join(self.ops)}\nReproducer: {self.reproducer}"
        )


class _Finder:
    """Gives eager's results for every graph, so that each is checked on the inputs that it should get."""

    def __init__(self, options: Options, given: Mapping[str, Any], folder: Path | None) -> None:
        self.options, self.given, self.folder = options, given, folder
        self.diagnosis: Diagnosis | None = None
        self.graphs = 0
        self.latest: Eager | None = None

    def backend(self, graph: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        original = fx.GraphModule(graph, copy.deepcopy(graph.graph))
        traced = aten_backend(self.options, lambda aten, kind: partial(self._run, aten, kind, []))(
            graph, examples
        )

        def run(*inputs: Any) -> Any:
            copies, results = list(map(duplicate, inputs)), traced(*inputs)
            if not self.diagnosis and self.latest:
                self._check_tracing(original, copies, results, self.latest)
            self.latest = None
            return results

        return cast(Callable[..., Any], torch.compiler.disable(run))

    def _run(
        self, graph: fx.GraphModule, kind: str, checked: list[bool], arguments: list[Any]
    ) -> Sequence[Any]:
        def run_ours(case: Case) -> Sequence[Any]:
            return compiled(case, Options(), kind)(case.arguments())

        with outside_tracing(), torch.no_grad():
            eager = Eager(graph, run_ours)
            results: Sequence[Any] = eager.run(*arguments)
            if not (self.diagnosis or checked):
                checked.append(True)
                self.graphs, self.latest = self.graphs + 1, eager
                for each in eager.with_regions():
                    if not self.diagnosis:
                        self._examine(each, kind if each is eager else "inference")
            eager.update_inputs()
        return results

    def _examine(self, eager: Eager, kind: str) -> None:
        if (device := main_device(eager.graph.nodes)).type != "cpu":
            self.options.settings(device)  # A target that does not fit is the user's mistake, and no fault.
        if not eager.ops or not (whole := Trial(eager, eager.ops, self.options, kind).fault()):
            return

        def fails(ops: Sequence[fx.Node]) -> bool:
            fault = Trial(eager, ops, self.options, kind).fault()
            return fault is not None and fault.kind == whole.kind

        trial = Trial(eager, shrink(eager.ops, fails), self.options, kind)
        fault = trial.fault() or whole
        node = fault.node or trial.case.ops[-1]
        self._conclude(trial.first_wrong_step(), node, fault.problem, trial.case, kind)

    def _check_tracing(self, graph: fx.GraphModule, inputs: list[Any], results: Any, eager: Eager) -> None:
        """A wrong decomposition spoils the ATen graph itself. Only a gross error shows here."""
        if not eager.ops or any(map(is_random, eager.graph.nodes)):
            return
        for got, want in zip(leaves(results), leaves(graph(*inputs)), strict=True):
            if isinstance(want, Tensor) and want.is_floating_point() and want.layout is torch.strided:
                dtypes = {
                    x.dtype for node in eager.ops for x in leaves(example_of(node)) if isinstance(x, Tensor)
                }
                epsilon = max(
                    torch.finfo(dtype).eps for dtype in (*dtypes, want.dtype) if dtype.is_floating_point
                )
                error = distance(got.detach(), want.detach())
                if error > epsilon**0.25 * magnitude(want.detach()) or not same_special_values(got, want):
                    problem = (
                        f"the ATen graph is off by {error:.3g} in eager too, so a decomposition is wrong"
                    )
                    return self._conclude(
                        TRACING, eager.ops[-1], problem, Case(eager, eager.ops), "inference"
                    )
        return None

    def _conclude(self, step: str, node: fx.Node, problem: str, case: Case, kind: str) -> None:
        node = node.all_input_nodes[0] if node.target is getitem else node
        ops = tuple(str(op.target) for op in case.ops)
        reproducer = self._write(case, kind, f"{step}: {problem}")
        self.diagnosis = Diagnosis(step, str(node.target), source_of(node), problem, ops, reproducer)

    def _write(self, case: Case, kind: str, heading: str) -> Path:
        folder = self.folder or Path(tempfile.mkdtemp(prefix="stepwell-"))
        dynamic = [
            f"torch._dynamo.maybe_mark_dynamic(inputs[{n}], {dim})"
            for n, example in enumerate(map(example_of, case.inputs))
            for dim, size in enumerate(example.shape if isinstance(example, Tensor) else ())
            if isinstance(size, torch.SymInt)
        ]
        ending = [
            *dynamic,
            f"raise SystemExit(stepwell.diagnose(program, inputs, options={dict(self.given)!r}))",
        ]
        comment = "".join(f"# {line}\n" for line in heading.splitlines())
        script = comment + "import stepwell\n" + script_of(case.graph, "inputs.pt", "\n".join(ending))
        torch.save(list(map(duplicate, case.arguments())), folder / "inputs.pt")
        (folder / "reproducer.py").write_text(script, encoding="utf-8")
        with suppress(Exception):  # The import may be what crashes.
            text = print_ops(import_graph(case.graph, kind).module, with_sources=True)
            (folder / "graph.sw").write_text(text, encoding="utf-8")
        return folder / "reproducer.py"


def diagnose_call(
    fn: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any],
    options: Mapping[str, Any] | None,
    folder: str | os.PathLike[str] | None,
) -> Diagnosis | None:
    check_call(fn, args)
    parsed, destination = Options.parse(None, options), None if folder is None else Path(folder).expanduser()
    check_skippable(parsed.skip_passes)
    try:
        if destination:
            destination.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StepwellError(f"the reproducer's folder cannot be made: {error}") from None
    finder = _Finder(parsed, options or {}, destination)
    with tracing_once():
        torch.compile(fn, backend=finder.backend, dynamic=False)(*args, **kwargs)
    if not finder.graphs:
        raise StepwellError("Dynamo found no ops on tensors in this call, so nothing was checked")
    return finder.diagnosis
