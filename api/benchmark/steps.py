"""What one step of a workload is: a forward pass, a decoded token, or a forward and a backward pass."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import transformers as hf

Step = Callable[[], list[torch.Tensor]]
Wrap = Callable[[Any], Callable[..., Any]]
"""Compiles a model, or gives it back."""


@dataclass(frozen=True)
class Workload:
    """Inference, whose result is the model's first output."""

    description: str
    model: Any
    inputs: dict[str, Any]

    def make_step(self, wrap: Wrap) -> Step:
        return self._inference(wrap(self.model), self.inputs)

    def repeatable(self) -> Self:
        """The workload without its random ops, so that results can be compared."""
        return self

    def in_float64(self) -> Self:
        inputs = {
            name: held.double() if torch.is_tensor(held) and held.is_floating_point() else held
            for name, held in self.inputs.items()
        }
        return replace(self, model=copy.deepcopy(self.model).double(), inputs=inputs)

    @staticmethod
    def _inference(forward: Callable[..., Any], inputs: dict[str, Any]) -> Step:
        @torch.no_grad()
        def step() -> list[torch.Tensor]:
            return [forward(**inputs)[0]]

        return step


@dataclass(frozen=True)
class Decoding(Workload):
    """Each step adds a token to a static KV cache of its own, which starts with the prompt."""

    prompt: torch.Tensor
    cache_length: int

    def make_step(self, wrap: Wrap) -> Step:
        cache = hf.StaticCache(config=self.model.config, max_cache_len=self.cache_length)
        with torch.no_grad():
            self.model(self.prompt, past_key_values=cache)
        return self._inference(wrap(self.model), {**self.inputs, "past_key_values": cache})


@dataclass(frozen=True)
class Training(Workload):
    """The results are the gradients."""

    autocast: bool

    def make_step(self, wrap: Wrap) -> Step:
        forward, parameters = wrap(self.model), list(self.model.parameters())
        device = self.model.device.type

        def step() -> list[torch.Tensor]:
            self.model.zero_grad()
            with torch.autocast(device, torch.float16, enabled=self.autocast):
                loss = forward(**self.inputs).loss
            loss.backward()
            return [parameter.grad for parameter in parameters if parameter.grad is not None]

        return step

    def repeatable(self) -> Self:
        return replace(self, model=copy.deepcopy(self.model).eval())

    def in_float64(self) -> Self:
        return replace(super().in_float64(), autocast=False)
