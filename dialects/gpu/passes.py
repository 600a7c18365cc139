"""The passes of the GPU level."""

from collections.abc import Callable

from stepwell.dialects.core.module import Module
from stepwell.dialects.core.passes import Pass, PassManager
from stepwell.dialects.gpu.allocation import allocate_shared
from stepwell.dialects.gpu.barriers import place_barriers
from stepwell.dialects.gpu.clusters import form_clusters
from stepwell.dialects.gpu.dependent_launch import allow_dependent_launch, load_ahead
from stepwell.dialects.gpu.epilogue import hand_over_epilogue, separate_epilogue
from stepwell.dialects.gpu.lag import lag_products, take_turns, wait_selectively
from stepwell.dialects.gpu.latency import load_before_reducing, prefetch_steps
from stepwell.dialects.gpu.layouts import assign_layouts, share_windows, vectorise
from stepwell.dialects.gpu.masking import skip_masks
from stepwell.dialects.gpu.mma import group_products, load_during_products, select_dots
from stepwell.dialects.gpu.overlap import batch_loads, copy_asynchronously, overlap_products
from stepwell.dialects.gpu.persistent import make_persistent
from stepwell.dialects.gpu.pipeline import build_pipeline, copy_in_step
from stepwell.dialects.gpu.prologue import stage_prologue
from stepwell.dialects.gpu.registers import hand_over_registers
from stepwell.dialects.gpu.sinking import sink_epilogue
from stepwell.dialects.gpu.split_k import split_k_in_clusters
from stepwell.dialects.gpu.staging import stage_loads
from stepwell.dialects.gpu.tma import fetch_with_tma, prefetch_epilogue, store_through_shared
from stepwell.dialects.gpu.transposition import transpose_in_shared
from stepwell.dialects.tile.ops import Kernel
from stepwell.dialects.tile.passes import hoist_invariants, on_kernels, simplify, split_spread_dots


def _pass(name: str, run: Callable[[Kernel], None], *after: str, required: bool = False) -> Pass[Module]:
    return Pass(name, on_kernels(run, on_cpu=False), after, required=required)


PASSES = PassManager[Module](
    "gpu",
    [
        _pass("simplify-tiles", simplify),
        _pass("hoist-invariants", hoist_invariants, "simplify-tiles"),
        _pass("share-windows", share_windows, "simplify-tiles"),
        _pass("transpose-in-shared", transpose_in_shared, "hoist-invariants"),
        _pass("stage-prologue", stage_prologue, "hoist-invariants"),
        _pass("fetch-with-tma", fetch_with_tma, "stage-prologue"),
        _pass("select-dots", select_dots, "fetch-with-tma", required=True),
        _pass("group-products", group_products, "select-dots"),
        _pass("load-during-products", load_during_products, "group-products"),
        _pass("split-k-in-clusters", split_k_in_clusters, "load-during-products"),
        _pass("prefetch-epilogue", prefetch_epilogue, "split-k-in-clusters"),
        _pass("stage-epilogue", separate_epilogue, "prefetch-epilogue"),
        _pass("sink-epilogue", sink_epilogue, "stage-epilogue"),
        _pass("stage-stores", store_through_shared, "sink-epilogue"),
        _pass("form-clusters", form_clusters, "stage-stores", "load-during-products"),
        _pass("make-persistent", make_persistent, "form-clusters"),
        _pass("stage-loads", stage_loads, "make-persistent"),
        _pass("pipeline", build_pipeline, "stage-loads"),
        _pass("overlap-products", overlap_products, "pipeline"),
        _pass("copy-in-step", copy_in_step, "pipeline", required=True),
        _pass("lag-products", lag_products, "copy-in-step", "overlap-products"),
        _pass("wait-selectively", wait_selectively, "lag-products"),
        _pass("take-turns", take_turns, "wait-selectively"),
        _pass("hand-over-epilogue", hand_over_epilogue, "take-turns"),
        _pass("hand-over-registers", hand_over_registers, "hand-over-epilogue"),
        _pass("assign-layouts", assign_layouts, "hand-over-registers", "transpose-in-shared", required=True),
        _pass("split-spread-dots", split_spread_dots, "assign-layouts", required=True),
        _pass("vectorise", vectorise, "assign-layouts"),
        _pass("copy-asynchronously", copy_asynchronously, "vectorise", "overlap-products"),
        _pass("load-before-reducing", load_before_reducing, "vectorise"),
        _pass("prefetch-steps", prefetch_steps, "vectorise"),
        _pass("launch-early", allow_dependent_launch, "hand-over-epilogue"),
        _pass("load-ahead", load_ahead, "launch-early", "copy-asynchronously"),
        # Unrolling would hide from `load-ahead` which slot each step fills.
        _pass("batch-loads", batch_loads, "load-ahead"),
        _pass("skip-masks", skip_masks, "batch-loads"),
        _pass("place-barriers", place_barriers, "batch-loads", required=True),
        _pass("allocate-shared", allocate_shared, "split-spread-dots", "place-barriers", required=True),
    ],
)
