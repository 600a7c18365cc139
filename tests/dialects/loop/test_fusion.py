"""What shares a kernel, and what memory a program needs."""

import logging
import re
from functools import reduce

import pytest
import torch
import torch.nn.functional as F
from support.backends import Interpreted
from support.lowered import GPU_TARGETS, TARGETS, compile_recording, device_of, run_and_check

import stepwell
from stepwell.dialects.host.ops import Alloc, Arena


def rms_norm(x, gain):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * gain


def heads_then_projection(q, k, weight):
    return F.scaled_dot_product_attention(q, k, k).transpose(1, 2).flatten(2) @ weight


PROGRAMS = {
    "pointwise diamond": (lambda x: (y := x.exp()) * y.sin() + y.cos(), [(33, 70)], 1),
    "residual and norm": (lambda x, y: F.layer_norm(x + y, (70,)), [(3, 11, 70)] * 2, 1),
    "norm written out": (rms_norm, [(33, 70), (70,)], 1),
    "epilogue across a reshape": (lambda x, w, r: F.silu(x @ w) + r, [(3, 11, 70), (70, 40), (3, 11, 40)], 1),
    "epilogue with a transposition": (lambda x, w: (x @ w).t().contiguous(), [(33, 70), (70, 40)], 1),
    "attention stores its heads side by side": (heads_then_projection, [(2, 3, 20, 16)] * 2 + [(48, 24)], 2),
    "a norm after a product stays apart": (lambda x, w: F.layer_norm(x @ w, (40,)), [(33, 70), (70, 40)], 2),
    "one long sum is split": (lambda x: x.sum(), [(300, 301)], 2),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_kernel_count(name, target):
    function, shapes, launches = PROGRAMS[name]
    torch.manual_seed(0)
    assert run_and_check(function, [torch.rand(shape) for shape in shapes], target).launches == launches


def test_a_refusal_has_a_reason(caplog):
    function, shapes, _ = PROGRAMS["a norm after a product stays apart"]
    with caplog.at_level(logging.DEBUG, "stepwell.fusion"):
        stepwell.inspect(function, [torch.rand(shape) for shape in shapes])
    assert "does not hold whole rows" in caplog.text


def test_equal_layers_share_a_kernel_and_two_buffers():
    def layers(x, weights):
        for weight in weights:
            x = (x @ weight).tanh()
        return x

    report = stepwell.inspect(layers, [torch.rand(32, 64), [torch.rand(64, 64) for _ in range(8)]])
    *kernels, program = stepwell.parse(report.ir("loop"))
    assert len(kernels) == 1
    assert [arena.type.shape for arena in program.body.find(Arena)] == [(2 * 32 * 64 * 4,)]


@pytest.mark.parametrize("target", TARGETS)
def test_a_static_cache_is_updated_in_place(target):
    def step(cache, position, key, query):
        cache.index_copy_(2, position, key)
        position += 1
        return F.scaled_dot_product_attention(query, cache, cache)

    def arguments():
        torch.manual_seed(0)
        made = (
            torch.randn(1, 2, 512, 16),
            torch.tensor([7]),
            torch.randn(1, 2, 1, 16),
            torch.randn(1, 2, 1, 16),
        )
        return [x.to(device_of(target)) for x in made]

    compiled, record = compile_recording(step, target)
    ours, eagers = arguments(), arguments()
    for _ in range(4):
        torch.testing.assert_close([compiled(*ours), *ours], [step(*eagers), *eagers])
    assert max(alloc.type.numel for alloc in stepwell.parse(record.text["loop"]).find(Alloc)) <= 32


@pytest.mark.sampled
@pytest.mark.parametrize("target", GPU_TARGETS)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("dtype", "height"), [(torch.float16, 37), (torch.float32, 7)])
def test_a_weight_gradient_over_short_axes_is_split(target, dynamic, dtype, height):
    def gradient(x, outer):
        return torch.nn.grad.conv2d_weight(x, (24, 8, 3, 3), outer, padding=1)

    operands = [torch.randn(16, channels, height, 20, dtype=dtype) for channels in (8, 24)]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # so float32 stays on the CUDA cores
        record = run_and_check(gradient, operands, target, dynamic=dynamic)
    shapes = [alloc.type.shape for alloc in stepwell.parse(record.text["loop"]).find(Alloc)]
    (parts,) = [shape[0] for shape in shapes if shape[-1] == 8 * 3 * 3]
    assert parts >= 8


def test_a_long_reduction_that_only_feeds_a_check_is_split_too():
    def checked(x):
        torch._assert_async((x > 0).all(), "an assertion")
        return x[0] + 1

    compiled, x = compile_recording(checked, "cpu")[0], torch.ones(100_000)
    assert compiled(x) == 2
    x[77_777] = 0
    with pytest.raises(RuntimeError, match="assertion"):
        compiled(x)


@pytest.mark.parametrize("target", ["cpu", "emulator"])
@pytest.mark.parametrize(
    "source", [torch.ones(1, 5).expand(7, 5), torch.ones(1, 5)], ids=["expanded", "one row"]
)
def test_an_index_is_checked_even_where_no_address_needs_it(source, target):
    compiled, _ = compile_recording(lambda x, index: (x / 4).index_select(0, index), target)
    assert torch.equal(compiled(source, torch.tensor([0, 0])), torch.full((2, 5), 0.25))
    with pytest.raises(IndexError):
        compiled(source, torch.tensor([0, 7]))


@pytest.mark.parametrize("target", TARGETS)
def test_the_norm_of_a_constant_row_is_zero(target):
    """As in eager. Its mean must be exact, since the difference is divided by the root of epsilon."""
    x = torch.linspace(0.1, 90, 50)[:, None].repeat(1, 77).to(device_of(target))
    function, record = compile_recording(lambda x: F.layer_norm(x, (77,)), target)
    assert not function(x).any() and record.launches == 1


def test_the_reference_norm_of_a_constant_row_is_zero_in_float64():
    x = torch.linspace(0.1, 90, 50, dtype=torch.float64)[:, None].repeat(1, 130)
    assert not Interpreted()(lambda x: F.layer_norm(x, (130,)))(x).any()


@pytest.mark.parametrize("target", TARGETS)
def test_the_variance_of_a_constant_row_is_zero_and_one_that_overflows_is_infinite(target):
    x = torch.linspace(0.1, 90, 50)[:, None].repeat(1, 77)
    x[0] = torch.linspace(-1e31, 3e31, 77)
    function, _ = compile_recording(lambda x: x.var(1), target)
    assert function(x.to(device_of(target))).tolist() == [torch.inf] + [0.0] * 49


def test_a_float32_weight_is_cut_into_pieces_only_when_it_is_needed():
    def scratch_bytes(layers):
        matrices = tuple(torch.eye(1024) for _ in range(layers + 1))
        text = stepwell.inspect(lambda *xs: reduce(F.linear, xs), matrices, target="sm_90").ir("loop")
        assert "bf16" in text
        return int(re.search(r"host.arena : u8\[(\d+)", text)[1])

    assert scratch_bytes(6) == scratch_bytes(3)


@pytest.mark.parametrize("target", TARGETS)
def test_addresses_stay_short_through_a_run_of_reshapes(target):
    """Each step doubles an address, so all of them in one would take two megabytes."""

    def shuffled(x):
        return reduce(lambda x, _: -x.T.reshape(x.shape), range(16), x)

    x = torch.randn(7, 11)
    assert len(stepwell.inspect(shuffled, (x,)).ir("loop")) < 50_000
    run_and_check(shuffled, (x,), target)


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    "function",
    [
        lambda x, shuffled: x.T @ shuffled(x),
        lambda x, shuffled: torch.where(shuffled(torch.arange(77).view(7, 11)) < 30, x, -x),
    ],
    ids=["factor", "mask"],
)
def test_graph_passes_stop_following_a_run_of_reshapes(function):
    def shuffled(x):
        return reduce(lambda x, _: x.T.reshape(x.shape), range(40), x)

    torch.manual_seed(0)
    run_and_check(lambda x: function(x, shuffled), (torch.randn(7, 11),), "cpu")
