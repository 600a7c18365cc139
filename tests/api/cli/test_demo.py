"""`stepwell demo`, without the checkpoint and on a narrow GPT-2. `test_gpt2.py` runs the real one."""

import re
from functools import partial
from types import SimpleNamespace

import pytest
import transformers as hf
from huggingface_hub import constants

from stepwell.cli import demo


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    narrow = partial(hf.GPT2Config, n_layer=1, n_embd=32, n_head=2, n_positions=64)
    names = {name: getattr(hf, name) for name in ("GPT2LMHeadModel", "StaticCache", "logging")}
    monkeypatch.setattr(demo, "hf", SimpleNamespace(GPT2Config=narrow, **names))


def test_seeded_weights_stand_in_and_the_prompt_is_not_markup(command):
    result = command("demo", "--prompt", "[/b] :smile:", "--tokens", 4)
    assert result.exit_code == 0, result.output
    assert "Could not fetch openai-community/gpt2" in result.stdout
    assert re.search(r"^\[/b\] :smile:( <\d+>){4}$", result.stdout, re.MULTILINE)
    assert len(re.findall(r"[\d.]+ tokens a second", result.stdout)) == 2
    assert re.search(r"kernels +[1-9]\d* for the prompt and [1-9]\d* for each token", result.stdout)
    assert re.search(r"logits +ok", result.stdout)
    assert "compiling" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--prompt", ""), "it is empty"),
        (("--prompt", "\udcff"), "not valid UTF-8"),
        (("--tokens", 0), "--tokens"),
        (("--prompt", "x" * 60, "--tokens", 5), "GPT-2 holds 64 tokens, and the prompt's 60 with 5 new ones"),
    ],
)
def test_bad_values_are_named(command, arguments, message):
    result = command("demo", *arguments)
    assert result.exit_code != 0 and message in result.stderr
