"""Real checkpoints on the CPU. The first run downloads them."""

import torch
import transformers as hf
from support.backends import compiled
from support.models import assert_as_accurate_as_eager

STRICT = {"backend": "stepwell", "options": {"fallback": "error"}}


def test_t5_translates():
    name = "google-t5/t5-small"
    tokenizer, model = hf.AutoTokenizer.from_pretrained(name), hf.AutoModelForSeq2SeqLM.from_pretrained(name)
    prompt = tokenizer("translate English to German: The house is wonderful.", return_tensors="pt")
    want = model.generate(**prompt, max_new_tokens=12)
    model.compile(**STRICT)
    model.encoder.compile(**STRICT)
    got = model.generate(**prompt, max_new_tokens=12)
    assert torch.equal(got, want)
    assert tokenizer.decode(got[0], skip_special_tokens=True) == "Das Haus ist wunderbar."


@torch.no_grad()
def test_wav2vec2_hears_what_eager_hears():
    """The sound is a buzz whose pitch and loudness wander, as a voice's do."""
    model = hf.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    time = torch.arange(32_000) / 16_000
    audio = ((120 * time + 3 * (5 * time).sin()).frac() - 0.5)[None] * (9 * time).sin() * 5
    run = compiled(model)
    assert_as_accurate_as_eager(run, model, {"input_values": audio})
    assert torch.equal(run(input_values=audio).logits.argmax(-1), model(audio).logits.argmax(-1))


def test_gpt2_generates_through_a_compile_config():
    name = "openai-community/gpt2"
    tokenizer, model = hf.AutoTokenizer.from_pretrained(name), hf.AutoModelForCausalLM.from_pretrained(name)
    settings = {"max_new_tokens": 12, "cache_implementation": "static"}
    prompt = tokenizer("A stepwell is a well that", return_tensors="pt")
    configuration = hf.CompileConfig(backend="stepwell", mode=None, options={"fallback": "error"})
    configuration._compile_all_devices = True
    got = model.generate(**prompt, **settings, compile_config=configuration)
    assert hasattr(model, "_compiled_call")
    assert torch.equal(got, model.generate(**prompt, **settings, disable_compile=True))


@torch.no_grad()
def test_one_gpt2_graph_gives_eagers_logits_for_several_lengths():
    name, text = "openai-community/gpt2", "The capital of France is Paris, and the capital of Italy is"
    tokenizer, model = hf.AutoTokenizer.from_pretrained(name), hf.AutoModelForCausalLM.from_pretrained(name)
    ids = torch.tensor([tokenizer.encode(text * 6)])
    forward = compiled(model, fullgraph=True, dynamic=True)
    for length, stance in [(13, "default"), (2, "fail_on_recompile"), (70, "fail_on_recompile")]:
        prompt = ids[:, :length].clone()
        with torch.compiler.set_stance(stance):
            logits = [run(input_ids=prompt, use_cache=False).logits for run in (forward, model)]
            assert_as_accurate_as_eager(forward, model, {"input_ids": prompt, "use_cache": False})
        assert torch.equal(logits[0].argmax(-1), logits[1].argmax(-1))
