"""The passes of the loop level."""

from collections.abc import Callable
from functools import partial

from stepwell.dialects.core.module import Module
from stepwell.dialects.core.passes import Pass, PassManager, on_each
from stepwell.dialects.host.ops import Program
from stepwell.dialects.loop.costs import Timing
from stepwell.dialects.loop.dead_code import remove_dead_stores
from stepwell.dialects.loop.fusion.columns import sum_columns_in_epilogues
from stepwell.dialects.loop.fusion.crossed import fuse_crossed_chains
from stepwell.dialects.loop.fusion.driver import (
    fuse_chains,
    fuse_producers,
    fuse_products,
    fuse_projections,
    fuse_prologues,
    fuse_readers,
    fuse_reductions,
    fuse_siblings,
    fuse_totals,
    fuse_unequal_siblings,
)
from stepwell.dialects.loop.fusion.gated import fuse_gates
from stepwell.dialects.loop.ops import Stage
from stepwell.dialects.loop.transforms.axes import (
    merge_axes,
    merge_product_axes,
    merge_short_axes,
    merge_summed_axes,
    order_images,
    order_sums,
    order_taps,
    split_pairs,
)
from stepwell.dialects.loop.transforms.bf16x3 import multiply_as_bf16x3
from stepwell.dialects.loop.transforms.directions import alternate_directions
from stepwell.dialects.loop.transforms.freezing import hoist_frozen
from stepwell.dialects.loop.transforms.online_softmax import rescale_sums
from stepwell.dialects.loop.transforms.outline import outline_kernels
from stepwell.dialects.loop.transforms.recomputing import recompute_in_readers
from stepwell.dialects.loop.transforms.split_k import split_products
from stepwell.dialects.loop.transforms.split_reductions import split_reductions, sum_columns_beside_rows
from stepwell.dialects.loop.transforms.statistics import spread_statistics
from stepwell.dialects.loop.transforms.strides import (
    align_scatters,
    choose_strides,
    repack_factors,
    stagger_rows,
)
from stepwell.dialects.loop.transforms.windows import repack_filters, split_windows
from stepwell.dialects.scalar.activations import relax
from stepwell.dialects.scalar.passes import clean_up
from stepwell.dialects.targets.gpu import WGMMA, Feature, Gpu

PASSES = PassManager[Module](
    "loop",
    [
        Pass("fuse-producers", on_each(Program, fuse_producers)),
        Pass("remove-dead-stores", on_each(Program, remove_dead_stores), after=("fuse-producers",)),
        Pass("repack-factors", on_each(Program, repack_factors), after=("remove-dead-stores",)),
        Pass("choose-strides", on_each(Program, choose_strides), after=("repack-factors",)),
        Pass("order-taps", on_each(Program, order_taps), after=("choose-strides",)),
        Pass("merge-axes", on_each(Program, merge_axes), after=("order-taps",)),
        Pass("hoist-frozen", on_each(Program, hoist_frozen), after=("merge-axes",)),
        Pass("fuse-reductions", on_each(Program, fuse_reductions), after=("hoist-frozen",)),
        Pass("fuse-siblings", on_each(Program, fuse_siblings), after=("hoist-frozen", "fuse-reductions")),
        Pass("rescale-sums", rescale_sums, after=("fuse-siblings",)),
        Pass("split-reductions", on_each(Program, split_reductions), after=("rescale-sums",)),
        Pass("fuse-readers", on_each(Program, fuse_readers), after=("split-reductions",)),
        Pass("outline-kernels", outline_kernels, after=("fuse-siblings", "fuse-readers"), required=True),
        Pass("relax-functions", on_each(Stage, lambda stage: relax(stage.body)), after=("outline-kernels",)),
        Pass(
            "simplify-bodies", on_each(Stage, lambda stage: clean_up(stage.body)), after=("relax-functions",)
        ),
    ],
)

CPU_ONLY: list[Pass[Module]] = [
    Pass("repack-factors", on_each(Program, partial(repack_factors, on_cpu=True)), ("remove-dead-stores",)),
    Pass("order-taps", on_each(Program, partial(order_taps, of_small_groups=True)), ("choose-strides",)),
    Pass("align-scatters", on_each(Program, align_scatters), ("choose-strides",), ("merge-axes",)),
    Pass("stagger-rows", on_each(Program, stagger_rows), ("align-scatters",), ("merge-axes",)),
    Pass("merge-product-axes", on_each(Program, merge_product_axes), ("merge-axes",), ("hoist-frozen",)),
    Pass("merge-summed-axes", on_each(Program, merge_summed_axes), ("rescale-sums",), ("split-reductions",)),
    Pass(
        "fuse-columns",
        on_each(Program, sum_columns_beside_rows),
        ("merge-summed-axes",),
        ("split-reductions",),
    ),
    Pass("spread-statistics", on_each(Program, spread_statistics), ("split-reductions",), ("fuse-readers",)),
    Pass("split-pairs", on_each(Program, split_pairs), ("fuse-readers",), ("outline-kernels",)),
    Pass("order-sums", on_each(Program, order_sums), ("merge-product-axes",), ("outline-kernels",)),
]


def gpu_only(gpu: Gpu, timing: Timing) -> list[Pass[Module]]:
    """A CPU needs none of these: it lacks the registers to fuse products, and its few cores are soon busy.

    One that is named as a pass above takes that one's place.
    """

    def between(earlier: str, name: str, run: Callable[[Program], None], later: str) -> Pass[Module]:
        return Pass(name, on_each(Program, run), (earlier,), (later,))

    split_taps = partial(split_windows, multiprocessors=gpu.multiprocessors)
    align = partial(align_scatters, may_transpose=True)
    split = partial(split_products, gpu=gpu)
    columns = partial(sum_columns_beside_rows, blocks=4 * gpu.multiprocessors)
    # bf16x3 does six products for one, so it pays only where tensor cores are over six times as fast.
    bf16x3 = Pass[Module](
        "multiply-in-pieces", on_each(Program, multiply_as_bf16x3), before=("fuse-producers",)
    )
    alternate = partial(alternate_directions, cache_bytes=gpu.cache_bytes)
    recompute = partial(recompute_in_readers, timing=timing)
    in_epilogues = partial(sum_columns_in_epilogues, gpu=gpu, timing=timing)
    for_wgmma = [bf16x3, between("fuse-columns", "fuse-epilogue-sums", in_epilogues, "split-reductions")]
    for_wgmma.append(between("split-products", "fuse-crossed-chains", fuse_crossed_chains, "fuse-prologues"))
    return [
        between("fuse-producers", "fuse-products", fuse_products, "remove-dead-stores"),
        between("fuse-products", "fuse-chains", fuse_chains, "remove-dead-stores"),
        between("remove-dead-stores", "fuse-gates", fuse_gates, "repack-factors"),
        between("fuse-gates", "fuse-projections", fuse_projections, "repack-factors"),
        between("choose-strides", "align-scatters", align, "merge-axes"),
        between("choose-strides", "repack-filters", repack_filters, "merge-axes"),
        between("rescale-sums", "split-windows", split_taps, "split-reductions"),
        between("merge-axes", "merge-short-axes", merge_short_axes, "hoist-frozen"),
        between("fuse-reductions", "recompute", recompute, "fuse-siblings"),
        between("rescale-sums", "fuse-columns", columns, "split-reductions"),
        between(
            "rescale-sums", "split-reductions", partial(split_reductions, timing=timing), "split-products"
        ),
        between("split-reductions", "split-products", split, "outline-kernels"),
        between("split-products", "fuse-prologues", fuse_prologues, "outline-kernels"),
        between("fuse-prologues", "fuse-totals", fuse_totals, "outline-kernels"),
        between("fuse-totals", "fuse-unequal-siblings", fuse_unequal_siblings, "outline-kernels"),
        *(
            [between("merge-axes", "order-images", order_images, "merge-short-axes")]
            if gpu.has(Feature.TMA)
            else []
        ),
        Pass("alternate-directions", alternate, after=("outline-kernels",)),
        *(for_wgmma if WGMMA in gpu.matrix_instructions else []),
    ]
