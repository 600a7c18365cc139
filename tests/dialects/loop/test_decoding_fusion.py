"""The few kernels of a decoder's step: projections with their rotations and appends, and unequal siblings."""

import pytest
import torch
import torch.nn.functional as F
from support.lowered import GPU_TARGETS, compile_recording, device_of, run_and_check

pytestmark = pytest.mark.parametrize("target", GPU_TARGETS[:2])
WIDTH, HEAD = 96, 16


def by_halves(x):
    return torch.cat([-x[..., HEAD // 2 :], x[..., : HEAD // 2]], -1)


def by_pairs(x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


def rms_norm(x):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)


def operands(rows, *widths):
    torch.manual_seed(0)
    return [torch.randn(rows, WIDTH), torch.randn(HEAD), *(torch.randn(n, WIDTH) for n in widths)]


@pytest.mark.parametrize(("rotate", "heads"), [(by_halves, (6, 2)), (by_pairs, (3, 2)), (by_halves, (2, 2))])
def test_one_token_is_normed_projected_and_rotated_in_one_kernel(rotate, heads, target):
    def project(x, angles, *weights):
        x = rms_norm(x)
        q, k, v = (F.linear(x, weight).view(-1, HEAD) for weight in weights)
        return *(each * angles + rotate(each) * (1 - angles) for each in (q, k)), v

    widths = (HEAD * count for count in (*heads, heads[1]))
    assert run_and_check(project, operands(1, *widths), target).launches == 1


def test_a_slice_of_a_projection_goes_straight_to_its_cache(target):
    def project(x, _, weight, position, *caches):
        q, *rest = F.linear(x, weight).view(3, 2, 1, HEAD)
        for cache, new in zip(caches, rest, strict=True):
            cache.index_copy_(1, position, new)
        return q, *caches

    arguments = [*operands(1, 6 * HEAD), torch.tensor([3]), torch.zeros(2, 5, HEAD), torch.zeros(2, 5, HEAD)]
    arguments = [x.to(device_of(target)) for x in arguments]
    assert run_and_check(project, arguments, target).launches == 1
    assert arguments[-1].abs().sum((0, 2)).nonzero().tolist() == [[3]]


def test_a_counter_does_not_move_while_other_blocks_read_it(target):
    def step(table, position):
        row = table.index_select(0, position)
        position += 1
        return row

    (compiled, record), table = compile_recording(step, target), torch.randn(2, 999, device=device_of(target))
    assert torch.equal(compiled(table, table.new_zeros(1).long()), table[:1])
    assert record.launches == 2


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda a, b, c: (a.sin(), b.t() + 1, c.exp()), [(5, 70), (9, 7), ()]),
        (lambda a, b: (rms_norm(a), b.softmax(-1)), [(3, 2, 40), (3, 8, 40)]),
        (lambda a, b: (a.gather(0, (a > 0).long()), b + 1), [(2, 5), (9, 33)]),
    ],
)
def test_small_nests_of_unequal_sizes_share_a_launch(function, shapes, target):
    assert run_and_check(function, list(map(torch.randn, shapes)), target).launches == 1
