"""A workload as the command line names it: `t5`, `t5:batch=4,length=300,dynamic` or `model.py:build`."""

import re
import runpy
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from stepwell.cli.benchmark.blocks.kinds import KINDS
from stepwell.cli.benchmark.blocks.named import NAMED
from stepwell.cli.benchmark.steps import Training, UsersModel, Workload
from stepwell.dialects.core.errors import StepwellError

_USERS = re.compile(r"(?P<file>.+\.py)(:(?P<name>\w*)(:(?P<settings>.*))?)?", re.DOTALL)
_SIZE = re.compile(r"(batch|length)=([1-9][0-9]*)")
_HOW_TO_BUILD = "a function that takes the device and returns (model, inputs)"


def _built_in() -> dict[str, Any]:
    """A user's own model needs no transformers."""
    from stepwell.cli.benchmark.workloads import WORKLOADS

    return WORKLOADS


@dataclass(frozen=True)
class Choice:
    text: str
    name: str
    file: Path | None
    sizes: tuple[tuple[str, int], ...]
    dynamic: bool
    trains: bool

    @classmethod
    def parse(cls, text: str) -> Self:
        if users := _USERS.fullmatch(text):
            file, name, settings = Path(users["file"]), users["name"], users["settings"] or ""
            if not file.is_file():
                raise StepwellError(f"there is no file {file}")
            if not name:
                raise StepwellError(f"write {file}:FUNCTION, to name {_HOW_TO_BUILD}")
        else:
            file, (name, _, settings) = None, text.partition(":")
            if name not in _built_in():
                if name in NAMED or name in KINDS:
                    raise StepwellError(f"{name!r} is a block, so add --blocks")
                raise StepwellError(f"{name!r} is not a workload; choose from {', '.join(_built_in())}")
        words, sizes = [word.strip() for word in settings.split(",") if word.strip()], {}
        flags = ["dynamic", "train"] if file else ["dynamic"]
        for word in words:
            if size := _SIZE.fullmatch(word):
                sizes[size[1]] = int(size[2])
            elif word not in flags:
                *others, last = "batch=N", "length=N", *flags
                raise StepwellError(
                    f"{word!r} in {text!r} is none of {', '.join(others)} and {last}, with N from 1"
                )
        return cls(text, name, file, tuple(sizes.items()), "dynamic" in words, "train" in words)

    def build(self, device: str) -> Workload:
        torch.manual_seed(0)
        if self.file:
            return self._users(self.file, device)
        with torch.device(device):  # Random weights are far quicker to draw on a GPU.
            workload: Workload = _built_in()[self.name](device, **dict(self.sizes))
        return workload

    def _users(self, file: Path, device: str) -> Workload:
        sys.path.insert(0, str(file.resolve().parent))
        if not callable(build := runpy.run_path(str(file)).get(self.name)):
            raise StepwellError(f"{file} does not define {self.name}, which should be {_HOW_TO_BUILD}")
        match build(device, **dict(self.sizes)):
            case torch.nn.Module() as model, dict() | tuple() | list() | torch.Tensor() as given:
                named = given if isinstance(given, dict) else {}
                arguments = (
                    () if isinstance(given, dict) else (given,) if torch.is_tensor(given) else tuple(given)
                )
                return self._workload(model, arguments, named, device)
        raise StepwellError(f"{self.name} must return a torch.nn.Module, and its inputs as a tuple or a dict")

    def _workload(
        self, model: torch.nn.Module, arguments: tuple[Any, ...], named: dict[str, Any], device: str
    ) -> Workload:
        name = type(model).__name__
        if not self.trains:
            return UsersModel(name, model.eval(), named, arguments=arguments, fallback="allow")
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise StepwellError(f"the model of {self.name} has no parameter to train")
        return Training(
            f"{name}, forward and backward",
            model.train(),
            named,
            autocast=device != "cpu",
            autocast_dtype=torch.bfloat16,
            arguments=arguments,
            fallback="allow",
        )
