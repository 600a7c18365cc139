"""Backward graphs."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support.backends import Interpreted, compiled
from support.eager import LOOSE, check_gradients, same, seeded
from torch import nn
from torch.utils.checkpoint import checkpoint

from stepwell.dialects.host.ops import Call


def train(model, loss_of, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        optimizer.zero_grad()
        loss_of(step).backward()
        optimizer.step()
    return list(model.state_dict().values())


def trains_as_eager(model, loss, batches):
    ours = copy.deepcopy(model)
    run = compiled(lambda x, y: loss(ours(x), y), fullgraph=True)
    got = train(ours, lambda step: run(*batches[step]))
    same(got, train(model, lambda step: loss(model(batches[step][0]), batches[step][1])), **LOOSE)


@pytest.mark.parametrize("loss", [F.mse_loss, F.cross_entropy])
def test_an_mlp_trains_at_changing_batch_sizes(on, loss):
    model = seeded(lambda: nn.Sequential(nn.Linear(6, 9), nn.GELU(), nn.LayerNorm(9), nn.Linear(9, 4)))

    def batch(size):
        labels = on.whole(size, low=0, high=4, dtype=torch.int64)
        return on.randn(size, 6), on.randn(size, 4) if loss is F.mse_loss else labels

    trains_as_eager(model.to(on.device), loss, [batch(size) for size in (5, 7, 11)])


def test_a_convolutional_network_trains(on):
    def build():
        return nn.Sequential(
            *(
                nn.Conv2d(2, 4, 3, stride=2, padding=1, groups=2),
                nn.BatchNorm2d(4),
                nn.ReLU(),
                nn.MaxPool2d(2),
            ),
            *(
                nn.ConvTranspose2d(4, 6, 2, stride=2),
                nn.GroupNorm(3, 6),
                nn.AdaptiveAvgPool2d(3),
                nn.Flatten(),
            ),
        )

    batches = [(on.randn(3, 2, 9, 8).double(), on.randn(3, 54).double()) for _ in range(3)]
    trains_as_eager(seeded(build).to(on.device, torch.float64), F.mse_loss, batches)


def test_weight_norm(on):
    def normalized(x, direction, gain):
        return F.conv1d(x, torch._weight_norm(direction, gain, 2), padding=2, groups=2)

    def make():
        return [on.randn(*shape, dtype=torch.float64) for shape in ((2, 4, 9), (4, 2, 4), (1, 1, 4))]

    check_gradients(compiled, normalized, make)


def augment(hidden, embedding, mask):
    hidden = hidden * 2
    hidden[mask] = embedding
    return hidden


def test_masked_assignment_needs_no_data_dependent_size():
    compile, embedding = Interpreted(), torch.ones(3, requires_grad=True)
    compile(augment)(torch.ones(2, 5, 3), embedding, torch.arange(10).view(2, 5) < 4).sum().backward()
    same(embedding.grad, torch.full((3,), 4.0))
    assert [graph.kind for graph in compile.graphs] == ["forward", "backward"]
    assert not compile.ops(Call)


def test_masked_assignment(on):
    check_gradients(compiled, augment, lambda: (on.whole(2, 5, 3), on.whole(3), on.whole(2, 5) > 0))


def test_masked_assignment_in_other_spellings(on):
    def assign(x, row, masks):
        x = x * 2
        x[:, masks[0]] = row
        x[masks, :] = row[None] * 3
        x[..., masks[0, :3]] = row[0]
        x[masks[:, 0], ...] = row * 5
        return x

    check_gradients(compiled, assign, lambda: (on.whole(2, 5, 3), on.whole(3), on.whole(2, 5) > 0))


@pytest.mark.parametrize("dynamic", [False, True])
def test_masked_assignment_of_a_row_for_each_position(on, dynamic):
    def assign(x, rows, mask):
        x = x * 2
        x[mask] = rows
        return x

    def make(positions=4):
        return on.whole(2, 5, 3), on.whole(4, 3), (torch.randperm(10) < positions).view(2, 5).to(on.device)

    check_gradients(compiled, assign, make, dynamic)
    compile = Interpreted()
    x, rows, mask = (each.cpu() for each in make(positions=5))
    with pytest.raises(RuntimeError, match="assert"):
        compile(assign)(x, rows.requires_grad_(), mask)
    assert len(compile.graphs) == 1


def test_checkpointed_dropout_repeats_its_mask(on):
    def block(x):
        return checkpoint(lambda x: F.dropout(x, 0.5) * x, x, use_reentrant=False)

    x = on.whole(64, low=1).requires_grad_()
    y = compiled(block, fullgraph=True)(x)
    y.sum().backward()
    same(x.grad, 4 * x.detach() * (y != 0))


def test_a_float32_region_keeps_float32_gradients(on):
    def function(x, w):
        with torch.autocast(on.device, enabled=False):
            return x @ w

    def under_autocast(run):
        return torch.autocast(on.device, torch.bfloat16)(run)

    def compile(_, **settings):
        return under_autocast(compiled(function, **settings))

    check_gradients(compile, under_autocast(function), lambda: (on.randn(4, 8), on.randn(8, 3)), **LOOSE)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_with_a_scaler_accumulation_and_two_forwards(on, dtype):
    """The first scale overflows float16, and so must cost the same steps as in eager."""

    def fit(wrap):
        model = seeded(lambda: nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 2)))
        run, optimizer = wrap(model.to(on.device)), torch.optim.SGD(model.parameters(), lr=0.05)
        scaler = torch.amp.GradScaler(on.device, init_scale=2.0**26, backoff_factor=2.0**-16)
        for step in range(6):
            with torch.autocast(on.device, dtype):
                loss = F.mse_loss(run(on.randn(4, 8)), run(on.randn(4, 8)))
            scaler.scale(loss).backward()
            if step % 2:
                scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        return scaler.get_scale(), list(model.parameters())

    (scale, got), (eagers_scale, want) = fit(compiled), fit(lambda model: model)
    assert scale == eagers_scale == (2.0**10 if dtype is torch.float16 else 2.0**26)
    same(got, want, rtol=0, atol=torch.finfo(dtype).eps)


def test_attentions_operands_and_result_may_be_updated_where_eager_allows_it(on):
    """It does where it writes attention out, as it must for values of another width."""

    def attend(q, k, v):
        keys = k * 2
        attended = F.scaled_dot_product_attention(q, keys, v)
        return attended.add_(v), keys.add_(1)

    check_gradients(compiled, attend, lambda: [on.randn(2, 5, width) for width in (7, 7, 5)], **LOOSE)
