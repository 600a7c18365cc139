"""Results that torch's tracing predicts wrongly still come back as eager has them."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support.backends import compiled
from support.eager import EXACT, Inputs, check, check_gradients, same


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_transposed_index_gives_a_transposed_result(on, dynamic):
    def pick(x, i):
        return x[0][i], x[i] + 1, x.t()[i], x[:, i], x[i, i]

    def make():
        return on.randn(6, 5), on.whole(3, 4, low=0, dtype=torch.int64).t()

    check(compiled, pick, make, dynamic, **EXACT)
    check_gradients(compiled, pick, make, dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_stride_that_spans_nothing_still_orders_what_follows_attention(dynamic):
    def pick(q, k, i):
        return F.scaled_dot_product_attention(q, k, k)[i]

    def make():
        return torch.randn(2, 3, 8, 1).mT, torch.randn(2, 3, 5, 8), torch.randint(2, (4, 6)).t()

    check(compiled, pick, make, dynamic)


def test_channels_last_survives_unpooling_and_shuffling(on):
    def rearrange(x):
        return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2), F.channel_shuffle(x, 3)

    check(compiled, rearrange, lambda: (channels_last(on.randn(2, 6, 4, 8)),), **EXACT)


@pytest.mark.sampled
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_a_convolution_of_one_group_at_a_time_has_eagers_layout(dtype, dynamic):
    def convolve(x, weight, image, filters):
        return F.conv1d(x, weight, padding=1, dilation=2, groups=17), F.conv2d(image, filters, groups=2)

    # Eager may round each partial sum to bfloat16, which holds these sums exactly.
    whole = partial(Inputs("cpu").whole, low=-2, high=3, dtype=dtype)

    def make():
        return whole(4, 1, 17).mT, whole(34, 1, 1), channels_last(whole(2, 4, 5, 5)), whole(6, 2, 3, 3)

    check(compiled, convolve, make, dynamic, **EXACT)
    check_gradients(compiled, convolve, make, dynamic, **EXACT)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_convolution_of_views_with_a_dimension_of_size_one_has_eagers_layout(dynamic):
    """`vmap` reshapes the weights, and tracing then takes them for channels last."""
    convolve = torch.vmap(partial(F.conv1d, stride=2, padding=1, groups=2))
    whole = partial(Inputs("cpu").whole, dtype=torch.float32)

    def make():
        return whole(3, 2, 2, 8), whole(3, 2, 3, 1).mT

    check(compiled, lambda x, weight: convolve(x, weight), make, dynamic, **EXACT)


def test_a_loss_for_each_pixel_is_contiguous(on):
    def make():
        return channels_last(on.randn(2, 5, 3, 4)), on.whole(4, 3, 2, low=0, dtype=torch.int64).permute(
            2, 1, 0
        )

    check(compiled, lambda x, labels: F.nll_loss(x, labels, reduction="none"), make, **EXACT)


def test_a_broadcast_operand_does_not_decide_the_layout(on):
    def divide(x, row):
        return x // row, torch.div(x, row, rounding_mode="floor"), x.copysign(row)

    check(compiled, divide, lambda: (on.whole(5, 7).t(), on.whole(5, low=1)), **EXACT)


def test_unique_runs_along_the_last_dimension(on):
    def runs(x):
        return torch.unique_consecutive(x, return_counts=True, dim=-1)

    x = on.tensor([[1, 1, 2, 3], [4, 4, 5, 5]])
    same(compiled(runs, fallback="allow", fullgraph=True)(x), runs(x), **EXACT)


@torch.library.custom_op("tests::double_and_nothing", mutates_args=())
def double_and_nothing(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x * 2, x.new_empty(0, dtype=torch.int64)


double_and_nothing.register_fake(lambda x: (torch.empty_like(x), x.new_empty(0)))


def test_an_empty_result_that_is_not_used_may_have_any_dtype(on):
    """As torch 2.11 traces `unique`."""
    x = on.randn(5)
    same(compiled(lambda x: double_and_nothing(x)[0] + 1, fallback="allow")(x), x * 2 + 1)


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_update_in_place_keeps_the_layout(on, dynamic):
    def update(x, position, row):
        results = [x + n for n in range(6)]
        results[0].index_copy_(0, position, row)
        results[1].index_add_(0, position, row)
        results[2].scatter_(0, position.expand_as(row), row)
        results[3].cumsum_(1)
        results[4].tril_()
        results[5].t().contiguous().t().index_copy_(0, position, row)
        (plain := x.contiguous() + 1).t().index_copy_(1, position, row.t())
        return *results, plain

    def make():
        return on.whole(5, 7).t(), on.tensor([2]), on.whole(1, 5)

    check(compiled, update, make, dynamic, **EXACT)
    check_gradients(compiled, update, make, dynamic)
    check(compiled, lambda x, position, row: x.index_copy_(0, position, row) * 2, make, dynamic, **EXACT)
    check(compiled, lambda x, at, row: row[0][(x > 2).long()].index_copy_(0, at, row), make, dynamic, **EXACT)


def appended(cache, rows):
    cache[:, : rows.size(1)] = rows
    return cache[:, 1 : rows.size(1)], cache.split(rows.size(1), 1)[1]


def merged(cache, rows):
    return cache.mul_(2).flatten(0, 1)[1 : rows.size(1)], cache.unsqueeze(0).expand(len(rows), -1, -1, -1)


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("width", [6, 9])
@pytest.mark.parametrize("update", [appended, merged])
def test_a_view_of_an_updated_input_shows_that_input(on, update, width, gradients):
    """The input starts anywhere in its storage, and may have gaps."""
    run = compiled(update, dynamic=True)
    for layer in (0, 2):
        caches, rows = on.whole(3, 4, 7, width).requires_grad_(gradients), on.whole(4, 3, 6)
        got, want = (f(caches.clone()[layer, ..., :6], rows) for f in (run, update))
        same(got, want, **EXACT)
        assert [x.storage_offset() for x in got] == [x.storage_offset() for x in want]
        if gradients:
            same(
                *(torch.autograd.grad(sum(x.sum() for x in views), caches) for views in (got, want)), **EXACT
            )


def test_one_input_is_updated_and_returned_while_another_gains_a_gradient(on):
    def update(counter, target, source):
        return counter.add_(1), target.copy_(source) * 3

    counter, target, source = on.tensor([0.0]), on.tensor([0.0]), on.tensor([5.0]).requires_grad_()
    returned, tripled = compiled(update)(counter, target, source)
    assert returned is counter
    assert [x.item() for x in (counter, target, tripled)] == [1, 5, 15]
    assert torch.autograd.grad(tripled + target, source)[0].item() == 4
