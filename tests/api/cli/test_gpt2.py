"""The published GPT-2 checkpoint on the CPU, with no op left to ATen. The first run downloads it."""

from stepwell.cli import demo

PROMPT = "The capital of France is Paris, and the capital of Italy is"


def test_the_demo_writes_what_generate_does(command):
    model, tokenizer = demo.load()
    assert not isinstance(tokenizer, demo.ByteTokenizer), "the checkpoint could not be fetched"
    greedy = model.eval().generate(
        **tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=8, do_sample=False
    )
    result = command("demo", "--prompt", PROMPT, "--tokens", 8, "--device", "cpu")
    assert result.exit_code == 0, result.output
    assert tokenizer.decode(greedy[0]) in result.stdout
    assert "the first 8 of 8 are eager's" in result.stdout
