"""What a kernel is called: after the graph ops that it came from, or else after its own structure."""

from stepwell.dialects.core.ir import Op
from stepwell.dialects.loop.analysis import reusing_contractions
from stepwell.dialects.loop.ops import Kernel, Load, Stage, stages_of
from stepwell.dialects.scalar.functions import Combiner
from stepwell.dialects.scalar.ops import Apply, Cast

MOST_WORDS = 4
_TOO_COMMON = frozenset(
    {
        "neg",
        "add",
        "sub",
        "mul",
        "div",
        "rem",
        "select",
        "eq",
        "ne",
        "lt",
        "le",
        "and",
        "or",
        "not",
        "shl",
        "shr",
    }
)
_REDUCTIONS = {Combiner.ADD: "sum", Combiner.MUL: "prod", Combiner.MAX: "amax", Combiner.MIN: "amin"}
_FREE = frozenset({"reshape", "broadcast", "materialize", "update"})


def _graph_op(op: Op) -> str:
    dialect, _, name = (op.origin.name if op.origin else "").partition(".")
    if name == "reduce" and isinstance(op, Stage) and op.combiner:
        return _REDUCTIONS[op.combiner]
    return name if dialect == "graph" and name not in _FREE else ""


def description(kernel: Kernel) -> str:
    """The heavy work first, or else how elements move, and then the arithmetic that stands out."""
    stages = stages_of(kernel.body)
    heavy = [stage for stage in stages if stage.combiner]
    words = list(dict.fromkeys(filter(None, map(_graph_op, heavy))))
    if heavy and not words:
        words = ["contract"] * len(reusing_contractions(stages)) or [
            "sort" if heavy[0].sorts else "scan" if heavy[0].scan else "reduce"
        ]
    functions = [op.function for op in kernel.body.find(Apply) if not _graph_op(op)]
    words += dict.fromkeys(function for function in functions if function not in _TOO_COMMON)
    if not heavy:
        moves = map(_graph_op, (*stages, *kernel.body.find(Load)))
        arithmetic = words or functions or (["cast"] if kernel.body.find(Cast) else [])
        words = ["map", *(dict.fromkeys(filter(None, (*moves, *arithmetic))) or ["copy"])]
    return "_".join(words[:MOST_WORDS])
