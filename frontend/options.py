"""What a user may ask for through `torch.compile`."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

import torch
from torch import fx

from stepwell.backends.compile.driver import targets_for
from stepwell.dialects.core.errors import StepwellError
from stepwell.dialects.targets.gpu import GPUS
from stepwell.frontend.rewrites.overrides import PRODUCTS, operators_named
from stepwell.internals.operators import is_composite, overridden_operators
from stepwell.internals.tensors import dynamo_example_of, leaves
from stepwell.lowering.schedules.overrides import check_pins
from stepwell.lowering.settings import TARGETS, Settings, gpu_of

TUNING_MODES = ("max-autotune", "max-autotune-no-cudagraphs")
MODES = ("default", "lite", "reduce-overhead", *TUNING_MODES)
"""Inductor's modes, so that a script changes only its backend. They differ only in `autotune`."""


def _require_one_of(what: str, given: object, valid: Collection[object]) -> None:
    if not any(type(given) is type(choice) and given == choice for choice in valid):
        raise StepwellError(f"{given!r} is not {what}; choose from {', '.join(map(repr, valid))}")


@dataclass(frozen=True)
class Options:
    fallback: str = "allow"
    """Whether an op without a lowering runs through ATen ("allow") or stops the compilation ("error")."""
    target: str = "auto"
    freeze: bool = False
    """A promise that the weights will not change."""
    skip_passes: frozenset[str] = frozenset()
    autotune: bool = False
    fallback_ops: frozenset[str] = frozenset()
    """Operators to leave to ATen, such as "aten.gelu" or "aten.add.Tensor"."""
    schedules: Mapping[str, Mapping[str, object]] = field(default_factory=dict, hash=False)
    line_info: bool = False

    def __post_init__(self) -> None:
        _require_one_of("a value of the option 'fallback'", self.fallback, ("allow", "error"))
        _require_one_of("a value of the option 'target'", self.target, ("auto", *TARGETS))
        for name in ("freeze", "autotune", "line_info"):
            _require_one_of(f"a value of the option {name!r}", getattr(self, name), (False, True))
        for name, what in (("skip_passes", "pass"), ("fallback_ops", "operator")):
            names = getattr(self, name)
            if not isinstance(names, list | tuple | set | frozenset) or not all(
                type(n) is str for n in names
            ):
                raise StepwellError(f"the option {name!r} takes a list of {what} names, not {names!r}")
            object.__setattr__(self, name, frozenset(names))
        for name in self.fallback_ops:
            operators_named(name)
        check_pins(self.schedules)

    @classmethod
    def parse(cls, mode: str | None = None, options: Mapping[str, Any] | None = None) -> Self:
        """From the arguments of `torch.compile`."""
        _require_one_of("a mode of Stepwell", "default" if mode is None else mode, MODES)
        if not isinstance(options, Mapping | None):
            raise StepwellError(f"options must be a dict, such as {{'fallback': 'error'}}, not {options!r}")
        for name in options or ():
            _require_one_of("an option of Stepwell", name, [each.name for each in fields(cls)])
        return cls(**{"autotune": mode in TUNING_MODES, **(options or {})})

    def settings(self, device: torch.device) -> Settings:
        """How to compile a graph whose tensors are on `device`."""
        fitting = targets_for(device)
        # A model on a GPU may have small graphs on the CPU, such as those that draw masks.
        is_aside = device.type == "cpu" and self.target in GPUS and torch.cuda.is_initialized()
        target = fitting[0] if self.target == "auto" or is_aside else self.target
        if target not in fitting:
            raise StepwellError(
                f"the target {target!r} cannot run on {device}, where the tensors are; "
                f"move them, or choose from {', '.join(map(repr, ('auto', *fitting)))}"
            )
        return self.settings_for(target, str(device))

    def declined(self, graph: fx.GraphModule) -> dict[str, str]:
        """The operators that ATen is to compute in one of Dynamo's graphs, each with the reason."""
        examples = (leaf for node in graph.graph.nodes for leaf in leaves(dynamo_example_of(node)))
        devices = (x.device for x in examples if isinstance(x, torch.Tensor) and x.is_cuda)
        target = next((self.settings(device).target for device in devices), self.target)
        products = {}
        if (gpu := gpu_of(target)) and not gpu.matrix_instructions:
            products = dict.fromkeys(PRODUCTS, f"Stepwell does not use the tensor cores of {gpu.name}")
        overridden = {
            str(operator): "its kernel has been overridden"
            for operator in overridden_operators()
            if not is_composite(operator)
        }
        return products | overridden | dict.fromkeys(self.fallback_ops, "the option fallback_ops names it")

    def settings_for(self, target: str, device: str = "cpu") -> Settings:
        return Settings(target, device, self.skip_passes, self.autotune, self.schedules, self.line_info)
