"""Images of a few channels are stored with a window's taps as channels, for a GPU to copy whole rows."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from support.hopper import halves
from support.lowered import GPU_TARGETS, check_training

import stepwell
from stepwell.dialects.graph import unfolding

CASES = {
    "overlapping": ((2, 3, 21, 19), (16, 3, 7, 7), {"stride": 2, "padding": 3}),
    "patches": ((2, 3, 18, 21), (16, 3, 4, 4), {"stride": 4}),
    "dilated": ((2, 1, 17, 15), (24, 1, 3, 2), {"stride": (1, 3), "padding": (4, 1), "dilation": (2, 3)}),
    "sound": ((3, 2, 90), (16, 2, 5), {"stride": 3}),
    "video": ((1, 3, 4, 9, 9), (16, 3, 2, 3, 3), {"padding": (0, 1, 1)}),
}


@pytest.mark.sampled
@pytest.mark.parametrize("target", GPU_TARGETS)
@pytest.mark.parametrize(("case", "dynamic"), [*((case, False) for case in CASES), ("overlapping", True)])
def test_results_and_gradients_match_eager(case, dynamic, target, monkeypatch):
    monkeypatch.setattr(unfolding, "WORTH_UNFOLDING", 0)
    image, filters, settings = CASES[case]
    convolve = partial(getattr(F, f"conv{len(image) - 2}d"), **settings)
    image, filters = halves(image, filters)

    def function(image, filters):
        torch._dynamo.mark_static(filters)
        return convolve(image.detach(), filters) + image.mean()

    (upstream,) = halves(convolve(image.float(), filters.float()).shape)
    with patch.object(unfolding, "_unfolded", wraps=unfolding._unfolded) as unfolded:
        check_training(function, [image, filters, upstream], target, dynamic)
    assert unfolded.call_count == (1 if case in ("overlapping", "video") else 2)


@pytest.mark.parametrize(("batch", "gathers"), [(1, True), (32, False)])
def test_only_a_large_stem_is_unfolded(batch, gathers):
    image, filters = torch.empty(batch, 3, 128, 128).half(), torch.empty(64, 3, 7, 7).half()
    text = stepwell.inspect(partial(F.conv2d, stride=2, padding=3), (image, filters)).ir("gpu")
    product = next(kernel for kernel in text.split("tile.kernel") if "gpu.wgmma" in kernel)
    assert ("tile.load" in product) == gathers
