"""Kinds of program on which a long sweep found a fault."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import find
from support.backends import compiled, on_each_device
from support.lowered import (
    GPU_TARGETS,
    TARGETS,
    assert_as_accurate_as_eager,
    compile_recording,
    device_of,
    run_and_check,
)

import stepwell
from stepwell.backends.compile.driver import interpret_module
from stepwell.testing.drafts import Draft
from stepwell.testing.levels import check_levels
from stepwell.testing.programs import Input, Program
from stepwell.testing.strategies import _is_small, _torch_can_trace


@pytest.mark.parametrize(
    "total",
    [
        "zeros.sum(1)",
        "zeros.mean(1)",
        "zeros[0, 0, 0].sum()",
        "zeros.cumsum(1)",
        "zeros.cumsum(2)",
        "F.avg_pool1d(zeros, 1)",
        "zeros.mT @ ones",
        "F.conv1d(zeros, ones[..., :1])",
        "F.conv_transpose1d(zeros, ones[:1], stride=3)",
    ],
)
def test_a_sum_of_one_negative_zero_is_positive(total):
    statements = "zeros = x0.abs() * -0.0", "ones = x0.abs() + 1", f"v0 = torch.signbit({total})"
    program = Program((Input((2, 1, 3), torch.float16),), statements, ("v0",))
    assert not program.run()["v0"].any()
    check_levels(program)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("update", ["index_copy_(2, x1, v0[..., :1] * 2)", "cumsum_(2)", "tril_()"])
def test_an_update_keeps_the_stride_of_a_lone_channel(update, dynamic):
    """It addresses nothing, but a convolution takes its result's layout from it."""
    inputs = (
        Input((5, 3, 1), torch.float32),
        Input((1,), torch.int64, below=3),
        Input((4, 1, 2), torch.float32),
    )
    statements = "v0 = x0.clone().mT", f"v0.{update}", "v1 = F.conv1d(v0.detach(), x2)"
    owned = "v0 = x0.new_empty_strided((5, 1, 3), (3, 1, 1)).copy_(x0.mT)", *statements[1:]
    for each in statements, owned:
        check_levels(Program(inputs, each, ("v1",), dynamic), targets=())


def test_a_resized_program_is_measured_without_running_it():
    """The input stays small, and the result would take 1.4 TB."""
    statements = "v0 = x0[:, None] * x0", "v1 = v0[..., None] * x0"
    program = Program((Input((3,), torch.float32),), statements, ("v1",))
    assert _is_small(program.resized(3, 17))
    assert not _is_small(program.resized(3, 7000))


@pytest.mark.sampled
@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize(
    "use",
    [
        "torch.minimum(x0, torch.minimum(row, x1))",
        "row + x0",
        "x0 * row.exp()",
        "torch.where(row > 0, x0, row)",
        "row.expand_as(x0) + 1",
        "x0.clone().copy_(row)",
        "row[:, :, None] @ x0[:, None]",
        "torch.cat([row, x0]) - row",
        "row.squeeze(0) + x0",
        "(row + x0).flatten() * row.flatten().sum()",
    ],
)
def test_a_symbolic_size_that_is_one_broadcasts(use, gradients):
    """Torch guards on the expression, and goes on using it in shapes."""
    inputs = Input((3, 5), torch.float32), Input((1, 5), torch.float32)
    statements = "row = x0.cumsum(0)[::2][:-1].mul_(2)", f"v0 = {use}"
    program = Program(inputs, statements, ("row", "v0"), True, (3, 4), (0,) * gradients)
    check_levels(program, targets=())


def test_a_size_that_is_mistaken_for_another_is_an_error(monkeypatch):
    monkeypatch.setattr("stepwell.frontend.values.sizes.surely_holds", lambda condition: False)
    statements = "row = x0.cumsum(0)[::2][:-1].mul_(2)", "v0 = x0 * row.exp()"
    program = Program((Input((3, 5), torch.float32),), statements, ("v0",), True, (3, 4), ())
    with pytest.raises(Exception, match="does not broadcast to"):
        check_levels(program, targets=())


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_sum_beside_a_running_maximum_gets_partial_sums(dynamic):
    inputs = (
        Input((2, 5, 8, 65), torch.int64),
        Input((2, 3), torch.int64, layout="offset", below=2),
        Input((7, 136), torch.float32, layout="transposed"),
    )
    check_levels(Program(inputs, ("v0 = x2.softmax(1)",), ("v0",), dynamic), targets=("cpu",))
    q, k, v = torch.randn(1, 1, 32, 32), torch.randn(1, 1, 20000, 32), torch.randn(1, 1, 20000, 32) + 1
    run_and_check(F.scaled_dot_product_attention, (q, k, v), "cpu", dynamic=dynamic)


def test_partial_sums_survive_parts_that_are_masked_or_far_below_the_maximum():
    x = torch.randn(200, 8)
    x[:50, 0], x[150:, 1], x[:, 2], x[120, 3], x[3, 4] = -torch.inf, -torch.inf, -torch.inf, 1e4, 1e4
    x[70, 5], x[70, 6] = torch.inf, torch.nan
    got = torch.compile(lambda x: (x.softmax(0), x.logsumexp(0)), backend="stepwell")(x)
    torch.testing.assert_close(got, (x.softmax(0), x.logsumexp(0)), equal_nan=True)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dim", [0, 1])
def test_a_long_product_of_factors_near_one_does_not_drift(target, dim):
    factors = 1 + (torch.randn(30000, 8) + 1) / 30000
    run_and_check(lambda x: x.prod(dim), [factors.movedim(0, dim).contiguous()], target)


def test_a_lone_query_sums_its_scores_in_short_runs():
    inputs = (
        Input((2, 1, 72), torch.float32),
        Input((2, 3, 72), torch.float32, layout="transposed", values="fine"),
        Input((2, 3, 72), torch.float32, values="fine"),
        Input((2, 72, 3), torch.float32, values="fine"),
    )
    statements = (
        "v0 = F.scaled_dot_product_attention(x0, x1, x2)",
        "v1 = v0 @ x3",
        "v2 = v0.sum([1, 2], True)",
    )
    check_levels(Program(inputs, statements, ("v1", "v2"), by=(0, 1, 2, 3)), targets=())


def test_on_a_cpu_attention_does_not_round_its_weights():
    """The two weights differ by less than bfloat16 can tell, and the values cancel all but that."""
    query, key, value = (
        torch.tensor([[x]], dtype=torch.bfloat16) for x in ([[1]], [[0], [2**-12]], [[-1], [1]])
    )
    got = torch.compile(F.scaled_dot_product_attention, backend="stepwell")(query, key, value)
    assert got.item() == 2**-13


@pytest.mark.parametrize("target", GPU_TARGETS)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "shapes", [[(2, 40, 10, 10), (8, 40, 5, 5)], [(8, 2, 26, 35), (3, 2, 24, 33)]], ids=["channels", "window"]
)
def test_a_thin_product_on_a_gpu_gets_partial_sums(shapes, dynamic, target):
    """In the emulator, a single float32 sum errs by 2.9e-7 and 3.8e-7."""
    torch.manual_seed(0)
    operands = [torch.randn(shape).to(device_of(target)) for shape in shapes]
    exact = F.conv2d(*(x.double() for x in operands))
    with torch.backends.cudnn.flags(allow_tf32=False):
        got = compile_recording(lambda *xs: F.conv2d(*xs), target, dynamic=dynamic)[0](*operands)
    assert (got - exact).norm() < 2.5e-7 * exact.norm()


@pytest.mark.parametrize("target", GPU_TARGETS)
def test_a_deep_product_on_a_gpu_gets_partial_sums(target):
    """Equal terms all round the same way, so a long run drifts: by 3e-6 in the emulator."""
    x = torch.full((64, 24576), 1 / 3, device=device_of(target))
    got = compile_recording(lambda x, y: x @ y.mT, target)[0](x, x.clone())
    torch.testing.assert_close(got, (x.double() @ x.double().mT).float(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("target", GPU_TARGETS)
@pytest.mark.parametrize(
    ("product", "shapes"),
    [(torch.mm, [(72, 500), (500, 125)]), (F.conv_transpose2d, [(1, 33, 8, 8), (33, 72, 5, 3)])],
    ids=["mm", "conv_transpose2d"],
)
def test_a_small_product_on_a_gpu_gets_partial_sums(product, shapes, target):
    """Where TF32 is allowed, it stays exact but is not split. One run errs by 1.9e-7 in the emulator."""
    torch.manual_seed(0)
    operands = [torch.randn(shape).to(device_of(target)) for shape in shapes]
    exact = product(*(x.double() for x in operands))
    got = compile_recording(lambda *xs: product(*xs), target, skip=["split-products"])[0](*operands)
    assert (got - exact).norm() < 1.6e-7 * exact.norm()


@on_each_device
def test_a_strided_transposed_convolution_of_equal_rows(device):
    inputs = (
        Input((1, 33, 24, 5), torch.float32, values="fine"),
        Input((33, 1, 5), torch.float32, "stepped", "fine"),
        Input((33, 72, 5, 3), torch.float32, values="fine"),
        Input((72,), torch.float32, "expanded", "fine"),
    )
    statements = "v0 = F.conv_transpose2d(x0.copy_(x1), x2, x3, stride=2, padding=2)", "v1 = v0.sin()"
    check_levels(Program(inputs, statements, ("v0", "v1")), (), device)


@on_each_device
def test_a_shallow_convolution_that_fills_the_machine(device):
    """On an H100, one run over its 288 terms errs over twice as much as eager."""

    def convolve(x, w):
        return F.conv2d(x, w, padding=1)

    torch.manual_seed(0)
    x, w = torch.randn(8, 32, 56, 56, device=device), torch.randn(128, 32, 3, 3, device=device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_as_accurate_as_eager(compiled(convolve), convolve, (x, w))


@on_each_device
@pytest.mark.parametrize("sizes", [(64, 512, 34000), (128, 384, 6144), (128, 768, 3072), (128, 3072, 768)])
def test_a_float32_product_that_fills_the_machine(sizes, device):
    """On an H100, one serial sum over the first product's K errs up to 2.4 times as much as eager."""
    multiply = compiled(lambda x, y: x @ y)
    for seed in range(5):
        torch.manual_seed(seed)
        x, y = torch.randn(sizes[:2], device=device), torch.randn(sizes[1:], device=device)
        assert_as_accurate_as_eager(multiply, torch.mm, (x, y))


def test_a_thin_and_shallow_product_on_a_cpu_sums_in_short_runs():
    """Runs of 64 terms err by 1.4e-7."""
    torch.manual_seed(0)
    x, weight = torch.randn(400, 65), torch.randn(5, 65)
    exact = F.linear(x.double(), weight.double())
    assert (torch.compile(F.linear, backend="stepwell")(x, weight) - exact).norm() < 1.1e-7 * exact.norm()


@on_each_device
def test_the_weight_gradient_of_a_convolution_with_few_channels(device):
    inputs = Input((2, 8, 17, 72), torch.float32, "offset", "fine"), Input((8, 1, 2, 5), torch.float32)
    statements = ("v0 = F.conv_transpose2d(x0, x1, stride=2, groups=2)",)
    check_levels(Program(inputs, statements, ("v0",), by=(1,)), (), device)


@on_each_device
@pytest.mark.parametrize("shape", [(3, 2, 7, 0), (0, 2, 4, 8)])
def test_attention_with_an_empty_result(shape, device):
    statements = ("v0 = F.scaled_dot_product_attention(x0, x1, x2, is_causal=True)",)
    check_levels(Program((Input(shape, torch.bfloat16),) * 3, statements, ("v0",)), (), device)


@pytest.mark.parametrize("step", ["graph", "loop"])
def test_the_interpreters_round_a_long_float64_sum_once(step):
    terms = torch.tensor([1.0] + [2.0**-54] * 1024, dtype=torch.float64).repeat(2, 1).mT.contiguous()
    module = stepwell.parse(stepwell.inspect(lambda x: x.sum(0), (terms,), target="cpu").ir(step))
    (total,), _ = interpret_module(module)([], [terms])
    assert total.tolist() == [1 + 2.0**-44] * 2


@pytest.mark.slow
@on_each_device
def test_an_index_of_ten_thousand_characters(device):
    """The gradient is read through a reshape, in sizes that are polynomials of five symbols."""
    inputs = Input((2, 3, 4, 7), torch.float32), Input((3, 3, 5, 5), torch.float32)
    statements = ("v0 = F.conv_transpose2d(x0, x1, padding=1, groups=3).reshape(-1, 18)",)
    check_levels(Program(inputs, statements, ("v0",), dynamic=True, by=(0,)), (), device)


def test_what_torch_cannot_trace_is_not_drawn():
    def convolve(draft):
        x, weight = draft.input((0, 4, 0), torch.float16), draft.input((4, 3, 2), torch.float16)
        draft.assign(f"F.conv_transpose1d({x.name}, {weight.name}, stride=2)")

    assert not Draft(lambda strategy: find(strategy, lambda _: True)).extend(convolve)


def test_the_interpreters_round_a_function_as_well_as_eager_does():
    """The gradient is 1 - tanh**2 near 1, which magnifies the rounding error of tanh."""
    statements = ("v0 = -F.gelu(x0, approximate='tanh').flip(0).exp().tanh()",)
    check_levels(Program((Input((65,), torch.float32),), statements, ("v0",), by=(0,)), ("cpu",))


@pytest.mark.sampled
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("keys", "arguments"),
    [(7, "is_causal=True"), (1, "dropout_p=0.1"), (40, "attn_mask=bias"), (40, "attn_mask=bias.isfinite()")],
)
def test_the_score_of_the_only_key_in_sight_has_no_gradient(keys, arguments, dtype, target):
    """Its two terms cancel, and each kernel sums them in an order of its own."""
    torch.manual_seed(0)
    like = {"dtype": dtype, "device": device_of(target)}
    q, v = torch.randn(2, 3, 2, 40, **like), torch.randn(2, 3, keys, 40, **like)
    k = torch.randn(2, 3, 40, keys, **like).mT
    bias = torch.randn(2, keys, **like).where(torch.eye(2, keys, **like).bool(), -torch.inf)
    source = f"lambda q, k, v, bias: F.scaled_dot_product_attention(q, k, v, {arguments})[:, :, 0]"
    leaves = [x.requires_grad_() for x in (q, k, v, bias)]
    output = compile_recording(eval(source), target)[0](*leaves)
    *of_scores, of_value = torch.autograd.grad(
        output, (q, k, bias, v), torch.randn_like(output), materialize_grads=True
    )
    assert of_value.any()
    assert not any(gradient.any() for gradient in of_scores)


@on_each_device
def test_a_key_with_next_to_no_weight_keeps_its_gradient(device):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 2, 5, 16, device=device)
    bias = torch.tensor([[0.0, -30, -30, -30, -30]], device=device)

    def of_keys(attend, dtype):
        key = k.to(dtype).requires_grad_()
        return torch.autograd.grad(attend(q.to(dtype), key, v.to(dtype), bias.to(dtype)).sum(), key)[0]

    compiled = torch.compile(lambda *xs: F.scaled_dot_product_attention(*xs), backend="stepwell")
    got, exact = of_keys(compiled, torch.float32), of_keys(F.scaled_dot_product_attention, torch.float64)
    torch.testing.assert_close(got[:, :, 1:], exact[:, :, 1:].float(), rtol=1e-4, atol=1e-18)


@on_each_device
def test_causal_attention_whose_later_rows_are_overwritten(device):
    q, k, v = (Input((1, 3, n, 8), torch.float64, "transposed", "fine") for n in (2, 7, 7))
    statements = "v0 = F.scaled_dot_product_attention(x0, x1, x2, is_causal=True) * 2", "v0[:, :, 1:] = 1"
    check_levels(Program((q, k, v), statements, ("v0",), by=(0, 1, 2)), (), device)


@pytest.mark.parametrize("shape", [(), (40,)])
@pytest.mark.parametrize(
    "signed",
    [
        lambda x: x.half().erf(),
        lambda x: x.float().sum().half().erf(),
        lambda x: x.abs().half().copysign(x.half()),
    ],
    ids=["erf", "sum", "copysign"],
)
def test_a_float16_result_takes_its_sign_from_float64(signed, shape):
    """LLVM then rounds the float64 in one step, by a call to its runtime library."""
    torch.manual_seed(0)
    x = torch.randn(shape, dtype=torch.float64) / 9 - 0.02
    torch.testing.assert_close(compile_recording(signed, "cpu")[0](x), signed(x))


def test_a_bias_that_shifts_whole_rows_gets_no_gradient_from_the_rounded_result():
    """Eager writes this attention out in float32."""
    inputs = [Input(shape, torch.bfloat16, values="fine") for shape in [(1, 2, 40, 8)] * 3 + [(40, 1)]]
    statements = ("v0 = F.scaled_dot_product_attention(x0, x1, x2 + 2, x3)",)
    check_levels(Program(tuple(inputs), statements, ("v0",), by=(0, 1, 2, 3)), ())


@pytest.mark.parametrize("updates", [False, True])
def test_control_flow_that_torch_cannot_trace_is_not_drawn(updates):
    """`cond` saves all its operands, and eager saves none of these."""
    inputs = Input((3,), torch.float32), Input((3,), torch.float32), Input((), torch.bool)
    statements = "v0 = cond(x2, lambda: x0 - x1, lambda: x0 + x1)", "x1.mul_(2)" if updates else "pass"
    assert _torch_can_trace(Program(inputs, statements, ("v0",), by=(0,))) != updates


def test_a_variance_is_rounded_once_on_a_cpu():
    x = 30 * torch.randn(500, 7)
    compiled, _ = compile_recording(lambda x: torch.var_mean(x, 1), "cpu")
    for got, exact in zip(compiled(x), (x.double().var(1), x.double().sum(1) / 7), strict=True):
        assert torch.equal(got, exact.float())


def test_an_epilogue_that_scatters_by_a_later_position_is_not_prefetched():
    inputs = (
        Input((3, 16, 33), torch.bfloat16),
        Input((3, 33, 17), torch.bfloat16),
        Input((3,), torch.int64, below=3),
    )
    check_levels(Program(inputs, ("v0 = x0 @ x1[x2]",), ("v0",), by=(0, 1)), ())


def test_the_interpreter_sums_a_tall_tile_as_accurately_as_a_machine():
    shapes = (130, 16), (16,), (16,), (2,), (2,)
    inputs = tuple(Input(shape, torch.float32, values="fine") for shape in shapes)
    statements = (
        "v0 = torch.view_as_real(torch.complex(x0, x0.flip(0)) * torch.complex(x1, x2).conj()) * 1",
        "v1 = torch.view_as_real(torch.complex(v0, v0.flip(0)) * torch.complex(x3, x4)) * 1",
    )
    check_levels(Program(inputs, statements, ("v1",), by=(0, 1, 2, 4)), ("emulator",))
