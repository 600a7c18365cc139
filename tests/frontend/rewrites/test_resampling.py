"""`interpolate` and its gradient."""

from functools import partial

import pytest
import torch
from support.lowered import TARGETS, assert_as_accurate_as_eager, check_training, with_gradients
from torch.nn import functional as F

from stepwell.dialects.core.errors import StepwellError

CASES = [
    ((2, 4, 5, 6), {"mode": "bilinear", "scale_factor": 2}),
    ((2, 3, 9, 4), {"mode": "bilinear", "size": (4, 13), "align_corners": True}),
    ((1, 4, 5, 6), {"mode": "nearest", "scale_factor": (3, 1.5)}),
    ((1, 2, 1, 11), {"mode": "bilinear", "size": (7, 1), "align_corners": True}),
    ((2, 4, 5, 6), {"mode": "nearest-exact", "scale_factor": (2, 0.7)}),
    ((2, 4, 7, 6), {"mode": "bicubic", "scale_factor": (2.3, 0.6)}),
    ((2, 3, 17), {"mode": "linear", "size": 50}),
    ((1, 4, 3, 4, 5), {"mode": "trilinear", "scale_factor": 1.5}),
    ((1, 4, 3, 4, 5), {"mode": "nearest", "size": (7, 8, 3)}),
]


def image(shape):
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
    return torch.randn(shape).contiguous(memory_format=layouts.get(len(shape), torch.contiguous_format))


@pytest.mark.sampled
@pytest.mark.parametrize(("shape", "settings"), CASES)
@pytest.mark.parametrize("target", TARGETS)
def test_the_gradient_needs_no_scatter(target, shape, settings):
    function, x = partial(F.interpolate, **settings), image(shape)
    record = check_training(lambda x: function(x), [x, torch.randn_like(function(x))], target)
    assert "graph.scatter" not in record.text["graph"]


def test_one_graph_serves_all_sizes(on):
    def function(x, like):
        return F.interpolate(x, like.shape[2:], mode="bilinear") + like

    compiled = torch.compile(function, backend="stepwell", dynamic=True, options={"fallback": "error"})
    with torch._dynamo.config.patch(error_on_recompile=True):
        for small, large in (((5, 6), (11, 19)), ((14, 9), (4, 31))):
            given = [torch.randn(2, 3, *sides, device=on.device) for sides in (small, large, large)]
            assert_as_accurate_as_eager(with_gradients(compiled), with_gradients(function), given)


@pytest.mark.parametrize(("mode", "factor"), [("bilinear", 1.05), ("nearest", 1.09), ("nearest", 2.09)])
def test_a_factor_that_eager_may_ignore_is_left_to_it(on, mode, factor):
    def function(x):
        return F.interpolate(x, scale_factor=factor, mode=mode)

    x = torch.randn(1, 2, 10, 20, device=on.device)
    arguments = x, torch.randn_like(function(x))
    compiled = torch.compile(function, backend="stepwell")
    torch.testing.assert_close(with_gradients(compiled)(*arguments), with_gradients(function)(*arguments))
    with pytest.raises(Exception, match="upsample_") as raised:
        torch.compile(function, backend="stepwell", options={"fallback": "error"})(x)
    assert isinstance(raised.value.inner_exception, StepwellError)


def test_autocast_gives_eagers_dtype(on):
    def function(x):
        with torch.autocast(on.device, torch.bfloat16):
            return F.interpolate(x, scale_factor=2), F.interpolate(x, scale_factor=2, mode="bilinear")

    x = torch.randn(1, 2, 4, 4, device=on.device).bfloat16()
    assert_as_accurate_as_eager(torch.compile(function, backend="stepwell"), function, [x])
