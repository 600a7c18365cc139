"""What one step of a workload is: a forward pass, a decoded token, a whole text, or training's two passes."""

import copy
import itertools
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, Self, TypeVar

import torch

from stepwell.accuracy import in_float64
from stepwell.dialects.core.errors import StepwellError
from stepwell.internals.tensors import leaves

Step = Callable[[], list[torch.Tensor]]
Wrap = Callable[[Any], Callable[..., Any]]
"""Compiles a model, or gives it back."""
T = TypeVar("T")

MOST_DECODED = 750
"""More than the steps of the longest run."""


def choose(device: str, *, gpu: T, cpu: T) -> T:
    return cpu if device == "cpu" else gpu


def cache_length_for(prompt_length: int) -> int:
    return 1 << (prompt_length + MOST_DECODED).bit_length()


def _is_quantized(weight: object) -> bool:
    return type(weight).__module__.startswith("torchao")


def _float64_copy(model: Any) -> Any:
    """Neither torchao's weights nor the grouped products of transformers' experts exist in float64."""
    model = copy.deepcopy(model)
    for module in model.modules():
        if _is_quantized(getattr(module, "weight", None)):
            module.weight = torch.nn.Parameter(module.weight.dequantize())
    if hasattr(model, "set_experts_implementation") and getattr(model.config, "num_experts", None):
        model.set_experts_implementation("eager")
    return model.double()


@dataclass(frozen=True)
class Workload:
    """Inference, whose result is the model's first output."""

    description: str
    model: Any
    inputs: dict[str, Any]
    _: KW_ONLY
    arguments: tuple[Any, ...] = ()
    """Positional inputs, which only a user's model has."""
    steps_per_round: int = 8
    most_rounds: int = 45
    repeats_shapes: bool = True
    tokens_per_step: int | None = None
    fallback: str = "error"
    checks_peers: ClassVar[bool] = True

    def make_step(self, wrap: Wrap) -> Step:
        return self._inference(wrap(self.model), self.inputs)

    def repeatable(self) -> Self:
        """The workload without its random ops, so that results can be compared."""
        return self

    def in_float64(self) -> Self:
        arguments, inputs = in_float64((self.arguments, self.inputs))
        return replace(self, model=_float64_copy(self.model), arguments=arguments, inputs=inputs)

    def floats(self) -> dict[str | int, torch.Tensor]:
        """The inputs and the weights that are floats. A model of tokens has only weights to perturb."""
        tensors: dict[str | int, Any] = dict(enumerate(leaves((self.arguments, self.inputs))))
        tensors.update(self.model.named_parameters())
        return {
            name: x
            for name, x in tensors.items()
            if torch.is_tensor(x) and x.is_floating_point() and not _is_quantized(x)
        }

    @staticmethod
    def _inference(forward: Callable[..., Any], inputs: dict[str, Any]) -> Step:
        @torch.no_grad()
        def step() -> list[torch.Tensor]:
            return [forward(**inputs)[0]]

        return step


@dataclass(frozen=True)
class UsersModel(Workload):
    """The results are all of its floating-point outputs."""

    def make_step(self, wrap: Wrap) -> Step:
        forward = wrap(self.model)

        @torch.no_grad()
        def step() -> list[torch.Tensor]:
            outputs = leaves(forward(*self.arguments, **self.inputs))
            return [each for each in outputs if torch.is_tensor(each) and each.is_floating_point()]

        return step


@dataclass(frozen=True)
class ChangingLengths(Workload):
    """Each step takes the next of the tensors that `inputs` lists."""

    def make_step(self, wrap: Wrap) -> Step:
        forward, ((name, tensors),) = wrap(self.model), self.inputs.items()
        steps = itertools.cycle([self._inference(forward, {name: tensor}) for tensor in tensors])
        return lambda: next(steps)()


@dataclass(frozen=True)
class Decoding(Workload):
    """Each step adds a token to a static KV cache of its own, which starts with the prompt."""

    prompt: torch.Tensor
    cache_length: int

    def make_step(self, wrap: Wrap) -> Step:
        from transformers import StaticCache

        cache = StaticCache(config=self.model.config, max_cache_len=self.cache_length)
        with torch.no_grad():
            self.model(self.prompt, past_key_values=cache, logits_to_keep=1)
        return self._inference(wrap(self.model), {**self.inputs, "past_key_values": cache})


@dataclass(frozen=True)
class Generation(Workload):
    """Each step is a whole `generate()`, with its growing cache, from a prompt as long as the last text.

    The tokens are dictated, so that every compiler's logits are those of the same text.
    """

    first_prompt: int
    new_tokens: int

    def make_step(self, wrap: Wrap) -> Step:
        model, text = copy.copy(self.model), self.inputs["input_ids"]
        model.forward = wrap(self.model.forward)
        lengths = itertools.cycle(range(self.first_prompt, text.shape[1] - self.new_tokens, self.new_tokens))
        dictated = (
            torch.eye(16, model.config.vocab_size, device=text.device)[:, None]
            .expand(-1, len(text), -1)
            .unbind()
        )

        def step() -> list[torch.Tensor]:
            prompt = text[:, : next(lengths)].contiguous()
            generated = model.generate(
                prompt,
                attention_mask=torch.ones_like(prompt),
                max_new_tokens=self.new_tokens,
                logits_processor=[lambda tokens, scores: dictated[tokens.shape[1] % len(dictated)]],
                pad_token_id=model.config.eos_token_id,
                output_logits=True,
                return_dict_in_generate=True,
            )
            return list(generated.logits)

        return step


@dataclass(frozen=True)
class Training(Workload):
    """The results are the gradients."""

    autocast: bool
    autocast_dtype: torch.dtype = torch.float16
    has_random_ops: bool = True
    checks_peers: ClassVar[bool] = False

    def make_step(self, wrap: Wrap) -> Step:
        forward, parameters = wrap(self.model), list(self.model.parameters())
        device = parameters[0].device.type

        def step() -> list[torch.Tensor]:
            self.model.zero_grad()
            with torch.autocast(device, self.autocast_dtype, enabled=self.autocast):
                output = forward(*self.arguments, **self.inputs)
            loss = getattr(output, "loss", output)
            if not torch.is_tensor(loss) or loss.numel() != 1:
                raise StepwellError("a model that trains must return its loss, or an object with a `loss`")
            loss.backward()
            return [parameter.grad for parameter in parameters if parameter.grad is not None]

        return step

    def repeatable(self) -> Self:
        return replace(self, model=copy.deepcopy(self.model).eval()) if self.has_random_ops else self

    def in_float64(self) -> Self:
        wide = replace(super().in_float64(), autocast=False)
        if wide.model.training and getattr(wide.model, "supports_gradient_checkpointing", False):
            wide.model.gradient_checkpointing_enable()  # All layers' attention scores would not fit.
        return wide
