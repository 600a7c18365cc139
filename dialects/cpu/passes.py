"""The passes of the CPU level."""

from stepwell.dialects.core.module import Module
from stepwell.dialects.core.passes import Pass, PassManager
from stepwell.dialects.cpu.cache_blocking import block_k
from stepwell.dialects.cpu.matrix_instructions import use_matrix_instruction
from stepwell.dialects.cpu.pack_operands import pack_operands
from stepwell.dialects.cpu.prefetch import prefetch_epilogue, prefetch_panels
from stepwell.dialects.cpu.split_ranges import split_ranges
from stepwell.dialects.cpu.strip_mine import strip_mine
from stepwell.dialects.cpu.tabulate import tabulate_nibbles
from stepwell.dialects.cpu.unroll import unroll_products
from stepwell.dialects.cpu.vectorise import assign_lanes, clamp_edges
from stepwell.dialects.tile.passes import hoist_invariants, on_kernels, simplify, split_spread_dots

PASSES = PassManager[Module](
    "cpu",
    [
        Pass("simplify-tiles", on_kernels(simplify, on_cpu=True)),
        Pass(
            "tabulate-nibbles",
            on_kernels(tabulate_nibbles, on_cpu=True),
            after=("simplify-tiles", "assign-lanes"),
        ),
        Pass("hoist-invariants", on_kernels(hoist_invariants, on_cpu=True), after=("tabulate-nibbles",)),
        Pass("assign-lanes", on_kernels(assign_lanes, on_cpu=True), required=True),
        Pass(
            "split-spread-dots",
            on_kernels(split_spread_dots, on_cpu=True),
            after=("assign-lanes",),
            required=True,
        ),
        Pass(
            "use-matrix-instruction",
            on_kernels(use_matrix_instruction, on_cpu=True),
            after=("hoist-invariants", "split-spread-dots"),
        ),
        Pass(
            "roll-tiles",
            on_kernels(strip_mine, on_cpu=True),
            after=("hoist-invariants", "split-spread-dots", "use-matrix-instruction"),
        ),
        Pass("block-depth", on_kernels(block_k, on_cpu=True), after=("roll-tiles",)),
        Pass("pack-operands", on_kernels(pack_operands, on_cpu=True), after=("block-depth",)),
        Pass("clamp-edges", on_kernels(clamp_edges, on_cpu=True), after=("pack-operands",)),
        Pass("split-ranges", on_kernels(split_ranges, on_cpu=True), after=("clamp-edges",)),
        Pass("unroll-products", on_kernels(unroll_products, on_cpu=True), after=("split-ranges",)),
        Pass("prefetch-panels", on_kernels(prefetch_panels, on_cpu=True), after=("unroll-products",)),
        Pass("prefetch-epilogue", on_kernels(prefetch_epilogue, on_cpu=True), after=("prefetch-panels",)),
    ],
)
