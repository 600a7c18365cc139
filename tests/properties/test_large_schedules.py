"""Random layers under the schedules of large ones: persistent, in clusters, lagging, with staged loads.

They are scheduled for a GPU of a few multiprocessors, which sizes that the emulator can run then fill.
"""

import os
from dataclasses import replace
from functools import partial
from itertools import islice
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from support.hopper import halves
from support.lowered import GPU_TARGETS, check_training, run_and_check

from stepwell.dialects.graph import unfolding
from stepwell.dialects.loop.fusion import crossed
from stepwell.lowering.schedules import choose
from stepwell.lowering.schedules.gpu.scheduler import gpu_candidates

EXAMPLES = max(int(os.environ.get("STEPWELL_TEST_EXAMPLES", "0")) // 5, 2)
SEED = os.environ.get("STEPWELL_TEST_SEED", "0")

EPILOGUES = {
    "scaled rows": lambda y, other: y * other[:, :1],
    "residual": lambda y, other: other + y,
    "gated": lambda y, other: F.silu(other) * y,
    "gelu": lambda y, other: F.gelu(y) * other[0],
}


def sizes(low, high):
    return st.integers(low, high) | st.integers(-(-low // 8), high // 8).map(lambda n: 8 * n)


@st.composite
def products(draw, ranges=((130, 700), (64, 520), (16, 300))):
    (m, n, k), name = (draw(sizes(*each)) for each in ranges), draw(st.sampled_from([*EPILOGUES]))

    def layer(x, weight, bias, other):
        return EPILOGUES[name](F.linear(x, weight, bias), other)

    return name, layer, [(m, k), (n, k), (n,), (m, n)]


def deep_products():
    """With few rows and a long K, the tile's rows lie along N, and clusters divide K."""
    return products(((2, 70), (16, 130), (600, 2600)))


@st.composite
def attentions(draw):
    rows, keys, width = draw(sizes(130, 330)), draw(sizes(130, 600)), draw(st.sampled_from([32, 64, 80, 128]))
    hidden = draw(st.sampled_from(["nothing", "later keys", "some keys", "some pairs"]))

    def attend(q, k, v):
        mask = {"some keys": k[..., :1].mT, "some pairs": k[..., :1].mT + q[..., :1].sign()}.get(hidden)
        mask = None if mask is None else (mask.detach() > 0) | (torch.arange(keys, device=q.device) < 2)
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=hidden == "later keys")

    return f"hiding {hidden}", attend, [(2, 1, rows, width), (2, 1, keys, width), (2, 1, keys, width)]


@st.composite
def convolutions(draw):
    batch, channels = draw(st.sampled_from([(3, 3), (8, 1), (32, 64), (64, 72), (5, 128)]))
    side, taps, stride = draw(st.integers(8, 11)), draw(st.sampled_from([1, 2, 3])), draw(st.integers(1, 2))

    def convolve(image, filters):
        return F.conv2d(image.permute(0, 3, 1, 2), filters.permute(0, 3, 1, 2), None, stride, taps // 2)

    return (
        f"stride {stride}",
        convolve,
        [(batch, 32 if batch == 32 else 4, side, channels), (64, taps, taps, channels)],
    )


def candidate(shape, gpu, multiprocessors, rank):
    *_, chosen = islice(gpu_candidates(shape, replace(gpu, multiprocessors=multiprocessors)), rank + 1)
    yield chosen


@pytest.mark.parametrize("target", GPU_TARGETS[:2])
@pytest.mark.parametrize("layers", [products, deep_products, attentions, convolutions])
def test_a_layer_agrees_with_eager(layers, target, monkeypatch):
    monkeypatch.setattr(crossed, "FEWEST_TERMS", 64)
    is_deep = layers is deep_products
    monkeypatch.setattr(unfolding, "WORTH_UNFOLDING", 0)

    @seed(SEED)
    @settings(
        max_examples=EXAMPLES,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(
        layers(),
        st.sampled_from([32, 8] if is_deep else [2, 1, 4]),
        st.integers(0, 2),
        st.booleans(),
        st.booleans(),
    )
    def agrees(layer, multiprocessors, rank, trains, is_half):
        _, function, shapes = layer
        operands = halves(*shapes, dtype=torch.float16 if is_half else torch.bfloat16)
        with patch.object(
            choose, "gpu_candidates", partial(candidate, multiprocessors=multiprocessors, rank=rank)
        ):
            if trains:
                upstream = torch.randn(function(*(x.float() for x in operands)).shape)
                check_training(function, [*operands, upstream.to(operands[0])], target)
            else:
                run_and_check(function, operands, target, ["split-products"] * is_deep)

    agrees()
