"""TMA and programmatic dependent launch with `mma.sync` are right in the emulator and on a device."""

import pytest
import torch
import torch.nn.functional as F
from support.hopper import halves
from support.lowered import (
    assert_as_accurate_as_eager,
    compile_recording,
    device_of,
    forms_of,
    lower_text,
    run_and_check,
)

import stepwell
from stepwell.backends.cuda import toolchain
from stepwell.dialects.gpu.passes import PASSES
from stepwell.dialects.targets.gpu import GPUS

each_target = pytest.mark.parametrize("target", [*forms_of("sm_100"), *forms_of("sm_120")])


def assert_mixed(ptx):
    assert all(word in ptx for word in ("cp.async.bulk.tensor", "mma.sync", "griddepcontrol.wait"))
    assert "wgmma" not in ptx and "shared::cluster" not in ptx


def layer(x, weight, bias):
    return F.gelu(F.linear(x, weight, bias))


def attend(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


@each_target
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_ragged_product_with_an_epilogue(target, dtype):
    record = run_and_check(layer, halves((150, 328), (360, 328), (360,), dtype=dtype), target)
    assert_mixed(*record.code["ptx"])


@each_target
def test_persistent_blocks_store_through_tma(target):
    record = run_and_check(torch.bmm, halves((180, 70, 136), (180, 136, 24)), target)
    assert "tile.for visit" in record.text["gpu"] and "gpu.tma_store" in record.text["gpu"]


@each_target
def test_one_operand_may_come_through_tma_and_the_other_through_registers(target):
    record = run_and_check(torch.mm, halves((150, 200), (200, 131)), target)
    assert "gpu.tma_load" in record.text["gpu"] and "gpu.write" in record.text["gpu"]


@each_target
@pytest.mark.parametrize(("batch", "height", "width"), [(8, 4, 8), (2, 7, 10)])
def test_a_padded_convolution(target, batch, height, width):
    operands = halves((batch, 120, height, width), (48, 120, 3, 3))
    operands = [x.to(memory_format=torch.channels_last) for x in operands]
    record = run_and_check(lambda x, weight: F.conv2d(x, weight, padding=1), operands, target)
    assert_mixed(record.code["ptx"][0])
    assert ("gpu.copy_async" in record.text["gpu"]) == (width == 10)


@each_target
@pytest.mark.parametrize(
    ("function", "shapes"),
    [(layer, lambda n: [(n, 136), (72, 136), (72,)]), (attend, lambda n: [(1, 2, n, 64)] * 3)],
    ids=["product", "attention"],
)
def test_dynamic_sizes(target, function, shapes):
    compiled, record = compile_recording(function, target, dynamic=None)
    for n in (300, 200, 129, 24):
        assert_as_accurate_as_eager(compiled, function, [x.to(device_of(target)) for x in halves(*shapes(n))])
    assert_mixed(record.code["ptx"][-1])


@pytest.mark.sampled
@each_target
@pytest.mark.parametrize("head", [40, 128, 256])
def test_attention_and_its_gradients(target, head):
    def with_gradients(function):
        def run(*given):
            operands = [x.detach().requires_grad_() for x in given[:3]]
            result = function(*operands)
            return result.detach(), *torch.autograd.grad(result, operands, given[3])

        return run

    compiled, record = compile_recording(attend, target)
    operands = [x.to(device_of(target)) for x in halves(*[(1, 2, 150, head)] * 4)]
    assert_as_accurate_as_eager(with_gradients(compiled), with_gradients(attend), operands)
    products = [ptx for ptx in record.code["ptx"] if "mma.sync" in ptx]
    assert len(products) >= 3
    for ptx in products:
        assert_mixed(ptx)


@pytest.mark.sampled
@pytest.mark.parametrize("target", forms_of("sm_120"))
@pytest.mark.parametrize("skipped", [name for name, each in PASSES.passes.items() if not each.required])
def test_results_do_not_depend_on_any_optional_pass(target, skipped):
    record = run_and_check(attend, halves(*[(1, 1, 200, 40)] * 3), target, skip=[skipped])
    assert "gpu.mma" in record.text["gpu"]


@pytest.mark.parametrize("target", ["sm_100", "sm_120"])
def test_the_same_ptx_assembles_for_the_target_and_for_hopper(target):
    report = stepwell.inspect(layer, halves((2048, 768), (3072, 768), (3072,)), target=target)
    (ptx,) = lower_text(report.ir("loop"), target)[1].code["ptx"]
    for capability in (GPUS[target].capability, (9, 0)):
        assert toolchain.assemble(ptx, capability).startswith(b"\x7fELF")
    assert report.kernels[0].spills == 0


def test_a_device_that_stands_in_keeps_to_the_targets_shared_memory():
    h100 = (9, 0), 132, 227 * 1024
    assert GPUS["sm_120"].on_device(*h100).shared_bytes == 99 * 1024
    assert GPUS["sm_80"].on_device(*h100).shared_bytes == 227 * 1024
