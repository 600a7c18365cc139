"""What a nest or a kernel computes, in the user's terms: ATen's operators, and lines of Python."""

from stepwell.dialects.core.ancestry import origin_within
from stepwell.dialects.core.ir import Op
from stepwell.dialects.core.origins import Origin, joined, lineage, sources
from stepwell.dialects.scalar.ops import Apply, Bind


def _arithmetic_in(op: Op) -> list[Op]:
    ops = op.region.walk() if op.region else ()
    return [each for each in ops if isinstance(each, Apply | Bind) or getattr(each, "combiner", None)]


def work_in(op: Op) -> Origin | None:
    """Loads and casts count only where there is no arithmetic, as they would name every view."""
    return joined(each.origin for each in _arithmetic_in(op)) or origin_within(op)


def operators(op: Op) -> list[str]:
    """In ATen's words, or for a graph that was read from a file in those of the graph dialect."""
    origin = work_in(op)
    names = [source.operator.rpartition(".")[0].removeprefix("aten.") for source in sources(origin)]
    if not any(names):
        names = [each.name.removeprefix("graph.") for each in lineage(origin)]
        names += [each.name for each in _arithmetic_in(op) if isinstance(each, Apply)]
    return list(dict.fromkeys(filter(None, names)))


def described(nest: Op) -> str:
    listed = ", ".join(operators(nest))
    return listed if _arithmetic_in(nest) else f"a copy or cast ({listed})".removesuffix(" ()")


def locations(origin: Origin | None) -> list[str]:
    return list(dict.fromkeys(source.location for source in sources(origin) if source.file))


def location(origin: Origin | None) -> str:
    return next((source.location for source in sources(origin) if source.file), "")
