"""A block as the command line names it: `loss_train`, or `layer_norm:rows=4096,width=768,dtype=f16,train`."""

from dataclasses import dataclass, replace
from typing import Self

import torch

from stepwell.cli.benchmark.blocks.block import DTYPES, Block, Factory
from stepwell.cli.benchmark.blocks.kind import Kind, Size, Values
from stepwell.cli.benchmark.blocks.kinds import KINDS
from stepwell.cli.benchmark.blocks.named import NAMED
from stepwell.dialects.core.errors import StepwellError


@dataclass(frozen=True)
class Spec:
    kind_name: str
    values: Values
    dtype: str
    train: bool = False
    dynamic: bool = False

    @property
    def kind(self) -> Kind:
        return KINDS[self.kind_name]

    def __str__(self) -> str:
        words = [f"{name}={value}" for name, value in (self.values | {"dtype": self.dtype}).items()]
        words += [flag for flag in ("train", "dynamic") if getattr(self, flag)]
        return f"{self.kind_name}:{','.join(words)}"

    @classmethod
    def parse(cls, text: str, device: str) -> Self:
        """On a CPU, the sizes that `text` leaves unsaid are made smaller."""
        name, _, settings = text.partition(":")
        kind_name, _, fixed = NAMED.get(name, name).partition(":")
        if not (kind := KINDS.get(kind_name)):
            raise StepwellError(
                f"{name!r} is not a block; choose from {', '.join(NAMED)}, or the kinds {', '.join(KINDS)}"
            )
        spec = cls(kind_name, kind.defaults(), kind.dtypes_on(device)[0])._with(fixed)
        if device == "cpu":
            spec = replace(spec, values=kind.shrunk(spec.values, kind.limit.cpu))
        return spec._with(settings)

    def _with(self, settings: str) -> Self:
        spec, kind = self, self.kind
        flags = [flag for flag, offered in (("train", kind.trains), ("dynamic", kind.dynamic)) if offered]
        for word in filter(None, map(str.strip, settings.split(","))):
            name, _, value = word.partition("=")
            if word in flags:
                spec = replace(spec, train=True) if word == "train" else replace(spec, dynamic=True)
            elif name == "dtype":
                spec = replace(spec, dtype=_one_of(name, value, tuple(DTYPES)))
            elif name in kind.parameters:
                spec = replace(spec, values=spec.values | {name: _value(kind, name, value)})
            else:
                known = [*(f"{each}=" for each in (*kind.parameters, "dtype")), *flags]
                raise StepwellError(f"{kind.name} does not take {word!r}; it takes {', '.join(known)}")
        return spec

    def build(self, device: str, seed: int = 0) -> Block:
        torch.manual_seed(seed)
        return self.kind.build(Factory(device, DTYPES[self.dtype]), **self.values)

    def grown(self) -> Self:
        """With another value of the size that dynamic shapes leave symbolic."""
        name = next(iter(self.values))
        return replace(self, values=self.values | {name: int(self.values[name]) + 1})


def _one_of(name: str, value: str, choices: tuple[object, ...]) -> str:
    if value not in choices:
        raise StepwellError(f"{name} is one of {', '.join(map(str, dict.fromkeys(choices)))}, not {value!r}")
    return value


def _value(kind: Kind, name: str, text: str) -> int | str:
    parameter = kind.parameters[name]
    if not isinstance(parameter, Size) and isinstance(parameter[0], str):
        return _one_of(name, text, parameter)
    if not (text.isdecimal() and len(text) < 19 and int(text)):
        raise StepwellError(f"{name} is a whole number from 1, not {text!r}")
    return int(text)
