"""Layouts and swizzles, by enumeration. The emulator works on whole tiles and cannot see them."""

import itertools
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support.lowered import lower_text

import stepwell
from stepwell.dialects.core.index import Symbol
from stepwell.dialects.core.types import DType, Tile
from stepwell.dialects.gpu import ops as gpu
from stepwell.dialects.gpu import swizzle
from stepwell.dialects.tile.layout import register_positions, thread_bits, thread_position
from stepwell.dialects.tile.ops import Kernel, Shared


def held_by(thread, layouts):
    return itertools.product(
        *([thread_position(a, thread) + p for p in register_positions(a)] for a in layouts)
    )


def test_the_accumulator_lies_as_the_ptx_manual_says():
    kernel = lower_text((Path(__file__).parents[2] / "lowering/chained_products.sw").read_text())[0].first
    rows, columns, _ = kernel.body.find(gpu.Wgmma)[0].axes
    for thread in range(128):
        warp, lane = divmod(thread, 32)
        manual = {
            (16 * warp + lane // 4 + 8 * (r // 2 % 2), 8 * (r // 4) + 2 * (lane % 4) + r % 2)
            for r in range(32)
        }
        assert set(held_by(thread, [kernel.layouts[rows], kernel.layouts[columns]])) == manual


def test_one_thread_stores_each_element_of_every_tile():
    def program(x, y, w, q, k):
        attended = F.scaled_dot_product_attention(q, k, k)
        return x.t() + y, F.layer_norm(x, (96,)), x.sum(0), x[:1] @ w, x @ w, x.cumsum(1), attended

    arguments = [
        torch.randn(shape) for shape in ((200, 96), (96, 200), (96, 80), (1, 2, 1, 64), (1, 2, 300, 64))
    ]
    kernels = stepwell.parse(stepwell.inspect(program, arguments).ir("gpu")).find(Kernel)
    assert len(kernels) >= 6
    for kernel in kernels:
        tiles = {
            (r.axes, gpu.warps_running(op))
            for op in kernel.body.walk()
            for r in op.results
            if type(r.type) is Tile
        }
        for axes, warps in tiles:
            layouts = [kernel.layouts[axis] for axis in axes]
            first_holders = [thread for thread in range(32 * warps) if not thread & ~thread_bits(layouts)]
            held = sorted(point for thread in first_holders for point in held_by(thread, layouts))
            assert held == list(itertools.product(*(range(axis.limit) for axis in axes)))


@pytest.mark.parametrize(
    ("dtype", "columns"), [(DType.F16, n) for n in (16, 32, 48, 64, 96, 192)] + [(DType.F32, 32)]
)
def test_a_swizzle_is_a_permutation_that_spreads_columns_over_banks(dtype, columns):
    matrix = Shared(dtype, Symbol("row", 16), Symbol("column", columns))

    def address(row, column):
        plain = swizzle.plain_offset(matrix, row, column)
        return plain ^ (plain >> 3 & swizzle.chunk_mask(matrix))

    everywhere = sorted(itertools.starmap(address, itertools.product(range(16), range(columns))))
    assert everywhere == list(range(0, swizzle.matrix_bytes(matrix), dtype.bytes))
    for column in range(columns):
        assert len({address(row, column) % 128 // 16 for row in range(8)}) == 8
