"""A model that has been loaded from a `.stepwell` file."""

import logging
import os
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from stepwell.backends.compile.driver import Executable, targets_for
from stepwell.backends.exported import file
from stepwell.backends.exported.code import Code, build, load_code
from stepwell.backends.exported.file import Description, File
from stepwell.backends.exported.inputs import InputChecker
from stepwell.backends.exported.interface import Interface, Operand, Signature
from stepwell.backends.exported.trees import builder, flattened
from stepwell.backends.runtime.picking import picker
from stepwell.dialects.core.errors import StepwellError
from stepwell.dialects.core.parser import parse_module
from stepwell.dialects.host.ops import Call, Program
from stepwell.internals.modes import without_autocast
from stepwell.lowering.pipeline import skippable_passes
from stepwell.lowering.settings import Settings

log = logging.getLogger("stepwell")

Weights = str | os.PathLike[str] | Mapping[str, Tensor]
"""A safetensors file or a `state_dict`."""

_MOST_LISTED = 5


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED} more" if names[_MOST_LISTED:] else ""
    return ", ".join(names[:_MOST_LISTED]) + more


def _replacements(interface: Interface, source: Weights, strict: bool) -> dict[int, Tensor]:
    """The new value of each weight that has one, by position. All are checked before any is used."""
    if isinstance(source, str | os.PathLike):
        opened = file.open_safetensors(source, "a safetensors file")
        source = {name: opened.get_tensor(name) for name in opened.offset_keys()}
    if not isinstance(source, Mapping):
        raise StepwellError(
            f"weights must be a safetensors file or a state_dict, not a {type(source).__name__}"
        )
    known = {operand.name: n for n, operand in enumerate(interface.weights)} | interface.state_dict
    found: dict[int, Tensor] = {}
    for name, tensor in source.items():
        if (position := known.get(name)) is None:
            continue
        operand = interface.weights[position]
        if not isinstance(tensor, Tensor) or tensor.is_meta:
            raise StepwellError(f"the new {name} is no tensor with values")
        if list(map(str, tensor.shape)) != operand.shape:
            wanted = f"[{', '.join(operand.shape)}]"
            raise StepwellError(f"the new {name} has the shape {list(tensor.shape)}, and must have {wanted}")
        if tensor.dtype is not operand.torch_dtype:
            raise StepwellError(
                f"the new {name} has the dtype {tensor.dtype}, and must have {operand.torch_dtype}"
            )
        if (twin := found.setdefault(position, tensor)).data_ptr() != tensor.data_ptr() and not twin.equal(
            tensor
        ):
            raise StepwellError(f"{name} is tied to another weight in the model, and their new values differ")
    missing = [name for name, n in interface.state_dict.items() if n is not None and n not in found]
    unknown = [str(name) for name in source if name not in known]
    if strict and (missing or unknown):
        problems = [f"lack {_listed(missing)}"] if missing else []
        problems += [f"have {_listed(unknown)}, which the model has not"] if unknown else []
        raise StepwellError(
            f"the new weights {', and '.join(problems)}; load_weights(..., strict=False) allows that"
        )
    return found


def allocated(operand: Operand, device: torch.device) -> Tensor:
    shape, strides = ([int(n) for n in group] for group in (operand.shape, operand.strides))
    with torch.inference_mode(False):  # An inference tensor has no version, which `freeze` relies on.
        where = "cpu" if operand.on_host else device
        return torch.empty_strided(shape, strides, dtype=operand.torch_dtype, device=where)


class _Program:
    def __init__(
        self,
        signature: Signature,
        program: Program,
        executable: Executable,
        interface: Interface,
        weights: list[Tensor],
        device: torch.device,
    ) -> None:
        self._executable, self._weights = executable, weights
        has_fallbacks = any(call.computes for call in program.body.find(Call))
        self._context: Any = without_autocast if has_fallbacks else nullcontext
        described = list(zip(weights, interface.weights, strict=True))
        self._checker = InputChecker(signature, program.sizes, device, described)
        self._updated = [n for n, operand in enumerate(signature.inputs) if operand.is_updated]
        self._pick_arguments, self._build = picker(signature.arguments), builder(signature.results)

    def run(self, given: list[Any]) -> Any:
        sizes, inputs = self._checker.admit(given)
        with self._context():
            buffers, ints = self._executable(sizes, self._pick_arguments(inputs + self._weights))
        if self._updated:
            torch.autograd.graph.increment_version([given[n] for n in self._updated])
            for n in self._updated if inputs is not given else ():
                if inputs[n] is not given[n]:
                    given[n].detach().copy_(inputs[n])
        return self._build(buffers + ints)


class LoadedModel:
    """Call it as the model was called when it was exported. Several threads may do so at once, unless the
    model updates its own buffers."""

    def __init__(
        self, description: Description, code: Code, weights: list[Tensor], device: torch.device
    ) -> None:
        self._description, self._code, self._weights = description, code, weights
        self._interface = interface = description.interface
        self.device = device
        self.weights: Mapping[str, Tensor] = MappingProxyType(
            {operand.name: x.detach() for operand, x in zip(interface.weights, weights, strict=True)}
        )
        """The parameters, buffers and constants that the program uses. They may be changed in place."""
        self._programs = {
            tuple(signature.ones): _Program(
                signature, *load_code(code, n, description.traced_on, device), interface, weights, device
            )
            for n, signature in enumerate(interface.signatures)
        }

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given, program = flattened(self._interface, args, kwargs), self._programs[()]
        if forks := self._interface.forks:
            shapes = [getattr(given[input], "shape", ())[dim : dim + 1] for input, dim in forks]
            program = self._programs.get(
                tuple([n for n, shape in enumerate(shapes) if shape == (1,)]), program
            )
        return program.run(given)

    def load_weights(self, weights: Weights, strict: bool = True) -> None:
        """Takes new weights from a safetensors file or a `state_dict`, with no compiling.

        As with `load_state_dict`, `strict` asks for all of the model's keys and no others.
        """
        for position, tensor in _replacements(self._interface, weights, strict).items():
            self._weights[position].copy_(tensor.detach())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model again, with the weights that it has now and the code for this machine."""
        file.write(Path(path), self._description, self._code, self._weights)


def _device_for(opened: File, wanted: str | int | torch.device | None) -> torch.device:
    target = opened.requirements.target
    try:
        device = torch.device(("cpu" if target == "cpu" else "cuda") if wanted is None else wanted)
    except (RuntimeError, TypeError):
        raise StepwellError(f"{wanted!r} is not a device, such as 'cpu' or 'cuda:0'") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise StepwellError(f"Stepwell runs on CPUs and NVIDIA GPUs, and not on {device}")
    if (device.index or 0) >= torch.cuda.device_count():
        advice = f" {opened.name} was exported for {target}; device='cpu' compiles it for the CPU"
        raise StepwellError(f"torch finds no GPU {device}.{advice if wanted is None else ''}")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def load_model(
    path: str | os.PathLike[str],
    device: str | int | torch.device | None,
    weights: Weights | None,
    recompile: bool,
) -> LoadedModel:
    opened = File(path)
    description, where = opened.description, _device_for(opened, device)
    new = {} if weights is None else _replacements(description.interface, weights, strict=True)
    if (problem := opened.requirements.unmet_on(where)) is None:
        code = opened.code()
    elif recompile:
        log.warning("%s %s, so Stepwell compiles it again. save() keeps the result.", opened.name, problem)
        skipped = frozenset(description.skip_passes) & skippable_passes()
        code = build(
            list(map(parse_module, description.graphs)), Settings(targets_for(where)[0], str(where), skipped)
        )
    else:
        raise StepwellError(f"{opened.name} {problem}; load it with recompile=True, or export it again")
    tensors = [
        allocated(operand, where).copy_(new[n].detach() if n in new else opened.tensor(operand.name))
        for n, operand in enumerate(description.interface.weights)
    ]
    return LoadedModel(description, code, tensors, where)
