"""`stepwell demo`: GPT-2 writes a text in eager and compiled, and the two are compared."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers as hf
from huggingface_hub import snapshot_download

from stepwell.accuracy import Accuracy, Sample, judge
from stepwell.cli.counting import CountingCompiler
from stepwell.cli.terminal import console, describe_device, progress
from stepwell.dialects.core.errors import StepwellError

CHECKPOINT = "openai-community/gpt2"
CHECKPOINT_FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
WARM_UP_TOKENS = 6
"""Enough to compile both graphs, and for the second to settle into a CUDA graph."""


class ByteTokenizer:
    """Without the checkpoint there is no vocabulary, so tokens are bytes going in and numbers coming out."""

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, tokens: list[int]) -> str:
        return "".join(f" <{token}>" for token in tokens)


def load() -> tuple[Any, Any]:
    """The model and its tokenizer."""
    hf.logging.set_verbosity_error()
    try:
        folder = snapshot_download(CHECKPOINT, allow_patterns=CHECKPOINT_FILES)
        return hf.GPT2LMHeadModel.from_pretrained(folder), hf.AutoTokenizer.from_pretrained(folder)
    except Exception as error:  # The hub, its HTTP client and safetensors each raise their own types.
        console().print(
            f"Could not fetch {CHECKPOINT} ({type(error).__name__}). "
            "Using the same architecture with seeded weights, whose text means nothing."
        )
        torch.manual_seed(0)
        return hf.GPT2LMHeadModel(hf.GPT2Config()), ByteTokenizer()


@dataclass(frozen=True)
class Generation:
    tokens: list[int]
    logits: torch.Tensor
    """One row for each token."""
    seconds: float


def generate(forward: Callable[..., Any], cache: Any, prompt: torch.Tensor, count: int) -> Generation:
    """Greedy decoding. The prompt fills the cache, and each later call takes one token."""
    cache.reset()
    start = time.perf_counter()
    ids, positions, rows = prompt, torch.arange(prompt.shape[1], device=prompt.device)[None], []
    for _ in range(count):
        rows.append(forward(ids, position_ids=positions, past_key_values=cache, logits_to_keep=1).logits[0])
        ids, positions = rows[-1].argmax(-1, keepdim=True), positions[:, -1:] + 1
    logits = torch.cat(rows)
    tokens = logits.argmax(-1).tolist()  # This waits for the GPU.
    return Generation(tokens, logits, time.perf_counter() - start)


def _accuracy(
    model: Any, prompt: torch.Tensor, first: Generation, write: Callable[[torch.Tensor], Generation]
) -> Accuracy:
    """Eager reads our tokens, since after one near tie two correct runs would write different texts."""
    wide = copy.deepcopy(model).double()

    def draw(number: int) -> Sample:
        given = prompt.clone()
        if number:  # Another first token changes every value after it.
            given[0, 0] = (given[0, 0] + number) % model.config.vocab_size
        ours = write(given) if number else first
        ids = torch.cat([given, given.new_tensor([ours.tokens[:-1]])], dim=1)
        eager, exact = (
            each(ids, use_cache=False, logits_to_keep=len(ours.tokens)).logits[0] for each in (model, wide)
        )
        return Sample(ours.logits, eager, exact)

    return judge(draw)


def _encode(tokenizer: Any, text: str, count: int, context: int) -> list[int]:
    tokens: list[int] = tokenizer.encode(text)
    if len(tokens) + count > context:
        raise StepwellError(
            f"GPT-2 holds {context} tokens, and the prompt's {len(tokens)} with {count} new ones are more; "
            "shorten --prompt or lower --tokens"
        )
    return tokens


@torch.no_grad()
def run(text: str, count: int, device: str) -> bool:
    """Whether the compiled model agreed with eager."""
    out = console()
    out.print(f"Loading {CHECKPOINT}")
    model, tokenizer = load()
    prompt = torch.tensor([_encode(tokenizer, text, count, model.config.n_positions)], device=device)
    model = model.to(device, torch.float32 if device == "cpu" else torch.float16).eval()
    cache = hf.StaticCache(config=model.config, max_cache_len=prompt.shape[1] + count)
    compiler = CountingCompiler()
    compiled, warm_up = compiler(model), min(count, WARM_UP_TOKENS)
    with progress("GPT-2") as announce:
        announce("generating in eager")
        generate(model, cache, prompt, warm_up)
        eager = generate(model, cache, prompt, count)
        announce("compiling")
        compile_seconds = generate(compiled, cache, prompt, warm_up).seconds
        prompt_kernels = compiler.launches_of(lambda: generate(compiled, cache, prompt, 1))
        token_kernels = compiler.launches_of(lambda: generate(compiled, cache, prompt, 2)) - prompt_kernels
        announce("generating with Stepwell")
        ours = generate(compiled, cache, prompt, count)
        announce("checking against eager")
        accuracy = _accuracy(model, prompt, ours, lambda given: generate(compiled, cache, given, count))
    same = next((n for n in range(count) if ours.tokens[n] != eager.tokens[n]), count)
    out.print(f"\n{text}{tokenizer.decode(ours.tokens)}\n")
    out.print(f"device    {describe_device(device)}, {str(model.dtype).removeprefix('torch.')}")
    out.print(f"eager     {count / eager.seconds:.1f} tokens a second")
    out.print(
        f"stepwell  {count / ours.seconds:.1f} tokens a second, after {compile_seconds:.0f} s of compiling"
    )
    out.print(f"kernels   {prompt_kernels} for the prompt and {token_kernels} for each token, none from ATen")
    out.print(f"tokens    the first {same} of {count} are eager's")
    out.print(f"logits    {accuracy} against float64")
    return accuracy.holds
