"""The inference workloads at full size. Sanitizers miss a race under programmatic dependent launch."""

import pytest
import torch
from support.backends import compiled, on_each_device

from stepwell.cli.benchmark.choosing import Choice

WORKLOADS = ["unet", "wav2vec2_bert", "t5", "t5_fp32", "wav2vec2", "gpt2_prefill", "gpt2_decode"]
REPLAYS = {"cuda": 1000, "cpu": 3}


def from_the_same_cache(model):
    """A static cache's length is set back after each call."""
    forward = compiled(model)

    def run(**inputs):
        layers = inputs["past_key_values"].layers if "past_key_values" in inputs else []
        outputs = forward(**inputs)
        for layer in layers:
            layer.cumulative_length.sub_(1)
        return outputs

    return run


@pytest.mark.parametrize("name", WORKLOADS)
@on_each_device
def test_replays_give_identical_bits(name, device):
    step = Choice.parse(name).build(device).make_step(from_the_same_cache)
    (first,) = step()
    differing = sum((step()[0] != first).any() for _ in range(REPLAYS[device]))
    assert torch.isfinite(first).all() and differing == 0
