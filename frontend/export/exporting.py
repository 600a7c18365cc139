"""`stepwell.export`. The model's graph takes the same way down as one from `torch.compile`."""

import copy
import inspect
import os
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from stepwell.backends.compile.warmup import warming_up
from stepwell.backends.exported import file
from stepwell.backends.exported.code import build
from stepwell.backends.exported.interface import Interface, Signature, Tree
from stepwell.dialects.core.errors import StepwellError
from stepwell.dialects.core.module import Module
from stepwell.dialects.core.printer import print_ops
from stepwell.dialects.graph.ops import Func
from stepwell.dialects.targets.gpu import GPUS
from stepwell.frontend.backend import trace
from stepwell.frontend.cache.variants import Variant, tf32_flags
from stepwell.frontend.environment import with_environment
from stepwell.frontend.export.describing import WeightTable, parameters_of, signature_of
from stepwell.frontend.export.forks import find_forks, trace_forks
from stepwell.frontend.export.inputs import LiftedProgram
from stepwell.frontend.importer import fallback
from stepwell.frontend.importer.imported import Imported
from stepwell.frontend.importer.walk import import_graph
from stepwell.frontend.options import Options
from stepwell.internals.exporting import Call, export_program
from stepwell.internals.modes import outside_tracing
from stepwell.lowering.settings import Settings

_TARGETS = ("auto", "cpu", *GPUS)


def _as_module(model: Callable[..., Any]) -> torch.nn.Module:
    """A module's method keeps the names of the module's weights."""
    model = getattr(model, "_orig_mod", model)
    if isinstance(model, torch.nn.Module):
        return model
    wrapper, owner = torch.nn.Module(), getattr(model, "__self__", None)
    if isinstance(owner, torch.nn.Module):
        wrapper = copy.copy(owner)
        model = types.MethodType(model.__func__, wrapper)  # type: ignore[union-attr]
    wrapper.forward = model
    return wrapper


def _positional_names(module: torch.nn.Module) -> list[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _call_of(model: Any, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None) -> Call:
    if not callable(model):
        raise StepwellError(
            f"model must be a module, a function or an ExportedProgram, not a {type(model).__name__}"
        )
    if not isinstance(args, tuple | list):
        raise StepwellError(f"args must be a tuple of arguments, such as (x,), not a {type(args).__name__}")
    return Call(_as_module(model), tuple(args), dict(kwargs or {}))


def _options(target: str, options: Mapping[str, Any] | None) -> Options:
    parsed = with_environment(None, options)
    if target != "auto" and (options or {}).get("target", target) != target:
        raise StepwellError(f"the options ask for the target {parsed.target!r}, and target is {target!r}")
    if (target := parsed.target if target == "auto" else target) not in _TARGETS:
        raise StepwellError(
            f"{target!r} is not a target to export for; choose from {', '.join(map(repr, _TARGETS))}"
        )
    return replace(parsed, target=target)


def _settings(options: Options, imported: Imported) -> Settings:
    """A graph that was traced on the CPU can be compiled for any GPU."""
    if imported.device.type != "cpu" or options.target not in GPUS:
        return options.settings(imported.device)
    if options.autotune:
        raise StepwellError("autotune times kernels on a GPU, so move the model and its inputs there")
    for each in imported.fallbacks:
        if "_for_cpu" in each.op:
            raise StepwellError(f"{each} runs only on a CPU; export with the model and its inputs on a GPU")
    return options.settings_for(options.target)


class _Export:
    """The programs of one model, as they are traced."""

    def __init__(self, options: Options, parameters: Mapping[str, Tree]) -> None:
        self.options, self.parameters, self.table = options, parameters, WeightTable()
        self.signatures: list[Signature] = []
        self.modules: list[Module] = []

    def add(self, lifted: LiftedProgram, ones: Sequence[int] = ()) -> Imported:
        with lifted.retracing.active():
            traced = trace(lifted.graph, lifted.examples, self.options)
        if traced.boundary is None or traced.boundary.assigned or "inference" not in traced.graphs:
            raise StepwellError(
                "the model cannot be exported, as it changes the shape or the storage of an input, or turns "
                "gradients on"
            )
        with outside_tracing():
            imported = import_graph(traced.graphs["inference"], "inference")
        (fallback.refuse if self.options.fallback == "error" else fallback.log_once)(imported.fallbacks)
        signature = signature_of(lifted, traced, imported, ones, self.parameters, self.table)
        on_gpu = _settings(self.options, imported).target != "cpu"
        as_run = replace(imported, device=torch.device("cuda")) if on_gpu else imported
        weights = [n for n, place in enumerate(signature.arguments) if place >= len(signature.inputs)]
        variant = Variant(tf32_flags(), tuple(weights) if self.options.freeze else ())
        self.signatures.append(signature)
        self.modules.append(variant.applied_to(as_run).module)
        return imported

    def thaw_updated(self) -> None:
        """One program may update a weight that another only reads."""
        for signature, module in zip(self.signatures, self.modules, strict=True):
            operands = [*signature.inputs, *self.table.operands]
            for func in module.find(Func):
                func.frozen = tuple(n for n in func.frozen if not operands[signature.arguments[n]].is_updated)


def export_model(
    model: Any,
    args: Sequence[Any] | None,
    path: str | os.PathLike[str],
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    target: str,
    options: Mapping[str, Any] | None,
) -> None:
    parsed = _options(target, options)
    file.require_writable(path)
    if isinstance(model, ExportedProgram):
        if dynamic_shapes is not None:
            raise StepwellError(
                "an ExportedProgram has its dynamic shapes already; give them to torch.export"
            )
        call, lifted = None, LiftedProgram(model, least_size=1)
    else:
        call = _call_of(model, args, kwargs)
        lifted = LiftedProgram(*export_program(call, dynamic_shapes))
    parameters, positional = parameters_of(lifted, _positional_names(call.module) if call else ())
    export = _Export(parsed, parameters)
    on_gpu = parsed.target in GPUS or any(getattr(x, "is_cuda", False) for x in lifted.examples)
    with warming_up(len(lifted.graph.graph.nodes), on_gpu):
        imported = export.add(lifted)
        forks = find_forks(call, dynamic_shapes, lifted) if call else []
        for ones, fork in trace_forks(call, lifted, forks) if call else ():
            export.add(fork, ones)
        export.table.require_apart()
        export.thaw_updated()
        graphs = [print_ops(module, with_sources=True) for module in export.modules]
        code = build(export.modules, _settings(parsed, imported))
    table, places = export.table, [[root.input, root.dim or 0] for root in forks]
    interface = Interface(parameters, positional, table.operands, table.state_dict, places, export.signatures)
    description = file.Description(graphs, interface, str(imported.device), sorted(parsed.skip_passes))
    file.write(Path(path), description, code, table.values)
