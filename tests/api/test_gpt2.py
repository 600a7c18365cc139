"""The published GPT-2 checkpoint on the CPU, with no op left to ATen. The first run downloads it."""

import copy

import pytest
import torch
from support.backends import compiled

from stepwell import demo
from stepwell.accuracy import Accuracy

PROMPT = "The capital of France is Paris, and the capital of Italy is"


@pytest.fixture(scope="module")
def checkpoint():
    model, tokenizer = demo.load()
    assert not isinstance(tokenizer, demo.ByteTokenizer), "the checkpoint could not be fetched"
    return model.eval(), tokenizer


@torch.no_grad()
def test_one_graph_gives_eagers_logits_for_several_lengths(checkpoint):
    model, tokenizer = checkpoint
    ids, wide = torch.tensor([tokenizer.encode(PROMPT * 6)]), copy.deepcopy(model).double()
    forward = compiled(model, fullgraph=True, dynamic=True)
    for length, stance in [(13, "default"), (2, "fail_on_recompile"), (70, "fail_on_recompile")]:
        prompt = ids[:, :length].clone()
        with torch.compiler.set_stance(stance):
            logits = [run(prompt, use_cache=False).logits for run in (forward, model, wide)]
        assert Accuracy.of(*logits).holds
        assert torch.equal(logits[0].argmax(-1), logits[1].argmax(-1))


def test_the_demo_writes_what_generate_does(checkpoint, command):
    model, tokenizer = checkpoint
    greedy = model.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=8, do_sample=False)
    result = command("demo", "--prompt", PROMPT, "--tokens", 8, "--device", "cpu")
    assert result.exit_code == 0, result.output
    assert tokenizer.decode(greedy[0]) in result.stdout
    assert "the first 8 of 8 are eager's" in result.stdout
