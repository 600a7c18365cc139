"""The Hopper path comes out of general lowerings, and is right in the emulator and on a device."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support.hopper import assembler_log, halves, pinned
from support.lowered import (
    GPU_TARGETS,
    TARGETS,
    assert_as_accurate_as_eager,
    compile_recording,
    device_of,
    lower_text,
    lowered_kernels,
    run_and_check,
)

import stepwell
from stepwell.backends.compile.driver import compile_module
from stepwell.backends.cuda import toolchain
from stepwell.dialects.gpu.ops import TmaStore
from stepwell.dialects.gpu.passes import PASSES
from stepwell.dialects.tile.ops import Store
from stepwell.lowering.settings import Settings

CHAINED = (Path(__file__).parents[2] / "lowering/chained_products.sw").read_text()


def block(x, gain, shift, weight, bias):
    hidden = F.gelu(F.linear(F.layer_norm(x, x.shape[-1:], gain, shift), weight, bias))
    q, k, v = hidden.unflatten(-1, (3, 3, 40)).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def block_inputs(dtype=torch.float16):
    return halves((2, 150, 104), (104,), (104,), (360, 104), (360,), dtype=dtype)


@pytest.mark.sampled
@pytest.mark.parametrize("target", [*TARGETS, "emulator_sm_80"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_ragged_block_is_three_kernels(target, dtype):
    assert run_and_check(block, block_inputs(dtype), target).launches == 3


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_block_uses_wgmma_and_tma_and_assembles(dynamic):
    arguments = block_inputs()
    if dynamic:
        torch._dynamo.mark_dynamic(arguments[0], 1)
    norm, linear, attention = run_and_check(block, arguments, "emulator", dynamic=None).code["ptx"]
    for ptx in (linear, attention):
        assert "wgmma.mma_async" in ptx
        assert "cp.async.bulk.tensor" in ptx
    assert "ld.global.v" in norm
    for ptx in (norm, linear, attention):
        assert toolchain.assemble(ptx, (9, 0)).startswith(b"\x7fELF")
        log = assembler_log(ptx)
        assert "Potential Performance Loss" not in log
        assert " 0 bytes spill stores" in log


@pytest.mark.sampled
@pytest.mark.parametrize("target", GPU_TARGETS[:2])
@pytest.mark.parametrize(
    "skipped", [name for name, each in PASSES.passes.items() if not each.required] + ["rescale-sums"]
)
def test_results_do_not_depend_on_any_optional_pass(target, skipped):
    record = run_and_check(block, block_inputs(), target, skip=[skipped])
    assert ("gpu.role" in record.text["gpu"]) == (skipped != "pipeline")


def test_loop_text_alone_reproduces_the_ptx():
    report = stepwell.inspect(block, block_inputs())
    _, again = lower_text(report.ir("loop"))
    assert len(again.code["ptx"]) == 3
    assert all(ptx in report.ir("ptx") for ptx in again.code["ptx"])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "geometry", [{"padding": 2}, {"padding": 3, "stride": 2, "dilation": 2, "groups": 2}]
)
def test_a_padded_conv1d_is_one_wgmma_kernel(target, geometry):
    arguments = halves((2, 48, 101), (40, 48 // geometry.get("groups", 1), 5), (40,))
    record = run_and_check(lambda x, w, b: F.conv1d(x, w, b, **geometry).relu(), arguments, target)
    assert record.launches == (
        2 if target == "cpu" else 1
    )  # A CPU copies the filters, to read them in vectors.
    if target in ("emulator", "sm_90"):
        assert "wgmma.mma_async" in record.code["ptx"][0]


@pytest.mark.parametrize("target", GPU_TARGETS[:2])
@pytest.mark.parametrize(("batch", "height", "width"), [(2, 12, 32), (8, 4, 8), (2, 7, 10)])
def test_tma_fetches_pixels_if_a_tile_is_whole_lines_of_them(target, batch, height, width):
    x, weight = (
        t.to(memory_format=torch.channels_last) for t in halves((batch, 120, height, width), (48, 120, 3, 3))
    )
    record = run_and_check(lambda x, weight: F.conv2d(x, weight, padding=1), [x, weight], target)
    assert ("gpu.copy_async" in record.text["gpu"]) == (width == 10)


def test_a_tile_of_a_channels_first_result_lies_in_one_image():
    x, weight = halves((32, 64, 28, 28), (64, 64, 3, 3))
    kernels = lowered_kernels(lambda x, weight: F.conv2d(x, weight, padding=1), x, weight)
    (kernel,) = (kernel for kernel in kernels if kernel.label.startswith("convolution"))
    assert kernel.body.find(TmaStore) or {store.run for store in kernel.body.find(Store)} == {8}


@pytest.mark.parametrize("target", TARGETS)
def test_chained_products_written_by_hand_are_one_wgmma_kernel(target):
    run = compile_module(stepwell.parse(CHAINED), Settings(target, device_of(target)))
    for rows in (150, 1):
        arguments = [x.to(device_of(target)) for x in halves((rows, 72), (72, 200), (200, 40))]
        assert_as_accurate_as_eager(
            lambda *xs: run([len(xs[0])], xs)[0], lambda a, b, c: (a @ b).relu() @ c, arguments
        )
    module, record = lower_text(CHAINED)
    assert str(module).count("gpu.wgmma %") == 2
    assert len(record.code["ptx"]) == 1


@pytest.mark.parametrize("target", [*GPU_TARGETS, "emulator_sm_80"])
def test_what_tma_cannot_address_still_feeds_the_tensor_cores(target):
    record = run_and_check(torch.mm, halves((150, 203), (203, 131)), target)
    assert "gpu.tma" not in record.text["gpu"]
    assert ("gpu.mma" if target.endswith("sm_80") else "gpu.wgmma") in record.text["gpu"]


MERGED_ROWS = """stepwell 1
host.program @f sizes(a >= 2, b >= 2) (%x: {x}, %w: f16[16, 16]{{16, 1}}) {{size_hints = {{a: 21, b: 3}}}} {{
  %y = host.alloc : f16[a*b*{heads}, 16]{{16, 1}}
  loop.nest {{
    %sum = loop.stage parallel(i < a*b*{heads}, j < 16) reduce(k < 16) with add : f32<i, j> {{
      %0 = loop.load %x[i // ({heads}*b), (i % ({heads}*b)) // {heads}, i % {heads}, k] : f16
      %1 = loop.load %w[j, k] : f16
      %2 = cast %0 to f32
      %3 = cast %1 to f32
      %4 = mul %2, %3
      yield %4
    }}
    loop.stage parallel(i < a*b*{heads}, j < 16) {{
      %5 = loop.read %sum
      %6 = cast %5 to f16
      loop.store %y[i, j], %6
    }}
  }}
  return %y
}}"""


@pytest.mark.parametrize("target", GPU_TARGETS[:2])
@pytest.mark.parametrize(("heads", "room"), [(2, 2), (2, 3), (8, 8)])
def test_a_last_tile_that_ends_within_merged_rows(target, heads, room):
    x, w = (each.to(device_of(target)) for each in halves((21, 3, room, 16), (16, 16)))
    type = f"f16[a, b, {heads}, 16]{{{16 * room}*b, {16 * room}, 16, 1}}"
    module = stepwell.parse(MERGED_ROWS.format(x=type, heads=heads))
    run = compile_module(module, Settings(target, device_of(target)))
    assert_as_accurate_as_eager(
        lambda *xs: run([21, 3], xs)[0], lambda x, w: F.linear(x.flatten(0, 2), w), (x[:, :, :heads], w)
    )


@pytest.mark.parametrize("target", GPU_TARGETS[:2])
def test_a_tile_of_pixels_stops_at_the_last_image(target):
    image, weight = (
        x.contiguous(memory_format=torch.channels_last) for x in halves((3, 48, 4, 8), (8, 48, 2, 2))
    )
    record = run_and_check(lambda x, w: F.conv2d(x, w, padding=(0, 1), dilation=2), (image, weight), target)
    assert "sizes = [48, 8, 4, 3]" in record.text["gpu"]


@pytest.mark.parametrize("target", GPU_TARGETS)
def test_blocks_that_stay_resident_cover_the_whole_grid(target):
    record = run_and_check(torch.bmm, halves((140, 70, 136), (140, 136, 24)), target)
    assert "tile.for visit" in record.text["gpu"]


def test_nothing_below_the_graph_dialect_is_named_for_a_graph_op():
    root = Path(__file__).parents[3]
    below = [
        "dialects/loop",
        "dialects/tile",
        "dialects/cpu",
        "dialects/gpu",
        "lowering/loop_to_tile",
        "lowering/schedules",
        "backends",
    ]
    sources = [path for folder in below for path in (root / folder).rglob("*.py")]
    assert len(sources) > 40
    assert [
        path
        for path in sources
        if re.search("matmul|gemm|convolution|conv[123]d|attention", path.read_text(), re.I)
    ] == []


def written_out_gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3)))


@pytest.mark.parametrize("activation", [written_out_gelu, F.gelu, F.silu, torch.tanh])
def test_an_activation_leaves_room_for_the_widest_accumulator(activation):
    def layer(x, weight, bias):
        return activation(F.linear(x, weight, bias))

    operands = halves((256, 128), (512, 128), (512,))
    (kernel,) = stepwell.inspect(layer, operands).kernels
    widest = {kernel.name: {"tile": {"i0": 128, "i1": 256}, "warps": 8}}
    (kernel,) = stepwell.inspect(layer, operands, options={"schedules": widest}).kernels
    assert kernel.spills == 0


@pytest.mark.parametrize("target", GPU_TARGETS[:2])
@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_that_feeds_itself_is_right_at_any_length(target, is_causal):
    """The shortest has fewer steps than slots."""

    def attend(*operands):
        return F.scaled_dot_product_attention(*operands, is_causal=is_causal)

    def operands(length):
        return [x.to(device_of(target)) for x in halves(*[(1, 2, length, 64)] * 3)]

    compiled, record = compile_recording(attend, target, dynamic=None)
    with pinned(m=128, k=128, stages=3, occupancy=2, self_fed=True, resident_blocks=None):
        for length in (700, 520, 130, 24):
            assert_as_accurate_as_eager(compiled, attend, operands(length))
    assert "gpu.first_warp" in record.text["gpu"] and "gpu.role" not in record.text["gpu"]


def test_long_attention_fits_two_blocks_of_wide_steps_on_a_multiprocessor():
    report = stepwell.inspect(F.scaled_dot_product_attention, halves(*[(4, 12, 1024, 64)] * 3))
    _, record = lower_text(report.ir("loop"))
    log = assembler_log(*record.code["ptx"])
    assert "self_fed" in report.ir("loop") and ".minnctapersm 2" in record.code["ptx"][0]
    assert " 0 bytes spill stores" in log and "Potential Performance Loss" not in log
