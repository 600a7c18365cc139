"""The passes of the graph level, and their order."""

from collections.abc import Callable
from functools import partial

from stepwell.dialects.core.ir import Block
from stepwell.dialects.core.module import Module
from stepwell.dialects.core.passes import Pass, PassManager, on_each
from stepwell.dialects.core.rewriter import merge_common_subexpressions, remove_dead_code
from stepwell.dialects.graph.attention import find_masks, recognize_attention
from stepwell.dialects.graph.canonicalize import canonicalize
from stepwell.dialects.graph.counted_loops import count_loops
from stepwell.dialects.graph.crowded_sums import spread_crowded_sums
from stepwell.dialects.graph.key_parts import cut_keys
from stepwell.dialects.graph.lookups import multiply_tables
from stepwell.dialects.graph.masked_tiles import skip_masked_tiles
from stepwell.dialects.graph.narrowing import narrow_attention
from stepwell.dialects.graph.one_hot import compare_positions
from stepwell.dialects.graph.ops import Func
from stepwell.dialects.graph.positions import fold_positions, follow_axes
from stepwell.dialects.graph.scans import split_scans
from stepwell.dialects.graph.shared_heads import stack_shared_heads
from stepwell.dialects.graph.sharing import share_buffers
from stepwell.dialects.graph.similarities import relax_similarities
from stepwell.dialects.graph.sorting.expand import expand_sorts
from stepwell.dialects.graph.sparse_sums import sum_sparse_rows
from stepwell.dialects.graph.stored_scores import store_scores
from stepwell.dialects.graph.unfolding import unfold_images
from stepwell.dialects.graph.uploads import upload_numbers_together
from stepwell.dialects.graph.widening import widen_bytes
from stepwell.dialects.targets.gpu import Gpu


def _on_functions(*steps: Callable[[Block], None]) -> Callable[[Module], None]:
    def run(func: Func) -> None:
        for step in steps:
            step(func.body)

    return on_each(Func, run)


PASSES: PassManager[Module] = PassManager(
    "graph",
    [
        Pass("canonicalize", _on_functions(canonicalize)),
        Pass("multiply-tables", _on_functions(multiply_tables, canonicalize), after=("canonicalize",)),
        Pass("compare-positions", _on_functions(compare_positions, canonicalize), after=("canonicalize",)),
        # Dead ops would count as users of the scores.
        Pass(
            "recognize-attention",
            _on_functions(remove_dead_code, recognize_attention, canonicalize),
            after=("multiply-tables",),
        ),
        Pass(
            "narrow-attention",
            _on_functions(remove_dead_code, narrow_attention, canonicalize),
            after=("recognize-attention",),
        ),
        Pass("find-masks", _on_functions(find_masks, canonicalize), after=("recognize-attention",)),
        Pass(
            "fold-positions", _on_functions(fold_positions, canonicalize, find_masks), after=("find-masks",)
        ),
        Pass("cse", _on_functions(merge_common_subexpressions), after=("fold-positions",)),
        Pass("dead-code", _on_functions(remove_dead_code), after=("cse",)),
        Pass(
            "relax-similarities",
            _on_functions(relax_similarities, canonicalize, remove_dead_code),
            after=("dead-code",),
            before=("share-buffers",),
        ),
        Pass("count-loops", count_loops, after=("dead-code",)),
        Pass("upload-numbers", _on_functions(upload_numbers_together), after=("count-loops",)),
        Pass("share-buffers", _on_functions(share_buffers, remove_dead_code), after=("dead-code",)),
    ],
)


def passes_for(gpu: Gpu | None) -> list[Pass[Module]]:
    """The passes that depend on the machine, which is a CPU if no GPU is given."""
    on_gpu = gpu is not None
    native = gpu.matrix_instructions[0].dtypes if gpu and gpu.matrix_instructions else ()
    widen = _on_functions(partial(widen_bytes, native=native))
    widening = Pass[Module]("widen-bytes", widen, before=("canonicalize",), required=True)
    expand = on_each(Func, partial(expand_sorts, on_gpu=on_gpu))
    sorts = Pass[Module]("expand-sorts", expand, ("fold-positions",), ("cse",), required=True)
    scans = Pass[Module]("split-scans", on_each(Func, split_scans), ("expand-sorts",), ("cse",))
    skip = on_each(Func, partial(skip_masked_tiles, on_gpu=on_gpu))
    spans = Pass[Module]("skip-masked-tiles", skip, ("fold-positions",), ("cse",))
    stack = on_each(Func, stack_shared_heads)
    heads = Pass[Module]("stack-shared-heads", stack, ("fold-positions",), ("skip-masked-tiles",))
    parts = Pass[Module]("cut-keys", on_each(Func, cut_keys), ("skip-masked-tiles",), ("cse",))
    scores = Pass[Module](
        "store-scores", _on_functions(store_scores, canonicalize), ("skip-masked-tiles",), ("cse",)
    )
    images = Pass[Module]("unfold-images", on_each(Func, unfold_images), ("fold-positions",), ("cse",))
    sparse = Pass[Module]("sum-sparse-rows", _on_functions(sum_sparse_rows), ("fold-positions",), ("cse",))
    axes = Pass[Module]("follow-axes", _on_functions(follow_axes), ("fold-positions",), ("cse",))
    crowded = Pass[Module]("spread-sums", on_each(Func, spread_crowded_sums), ("follow-axes",), ("cse",))
    own = (scans, heads, parts, images, crowded) if on_gpu else (scores,)
    return [widening, spans, sorts, axes, sparse, *own]
