"""`torch.export`, and tracing its programs again."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.exc import UserError
from torch._dynamo.source import LocalSource
from torch._functorch import config as aot_config
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.export import Dim, ExportedProgram
from torch.export._trace import _ignore_backend_decomps
from torch.export.dynamic_shapes import _combine_args, _IntWrapper, _tree_map_with_path
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._pytree import tree_structure
from torch.utils._sympy.functions import ToFloat
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis
from torch.utils._sympy.value_ranges import ValueRanges

_KEPT_META = ("stack_trace", "custom", "nested_region_config")


def _assuming_no_sizes() -> Any:
    """Where torch would only take a shortcut for a size of 1, it takes the general path and adds no guard."""
    return shape_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


class Call(NamedTuple):
    module: torch.nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def export_program(call: Call, dynamic_shapes: Any) -> tuple[ExportedProgram, int]:
    """The program, and the least size that it is right for.

    By default torch takes each dynamic size to be at least 2, so that `if len(x) == 1` leaves no trace, and
    then runs the program for 1 anyway. We first ask it to assume nothing.
    """
    with torch.no_grad():
        try:
            with _assuming_no_sizes():
                return torch.export.export(*call, dynamic_shapes=dynamic_shapes), 1
        except UserError:
            if dynamic_shapes is None:
                raise
        return torch.export.export(*call, dynamic_shapes=dynamic_shapes), 2


def declared_minimum(call: Call, dynamic_shapes: Any, leaf: Any, dim: int) -> int:
    """The least size that the user allows for a dimension of one of the call's tensors."""
    found = [0]

    def note(path: Any, x: Any, dims: Any) -> None:
        if x is leaf and dims:
            found.append(getattr(dims.get(dim) if isinstance(dims, dict) else dims[dim], "min", 0) or 0)

    if not isinstance(dynamic_shapes, dict | tuple | list):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(*call)
    given = _combine_args(*call)
    _tree_map_with_path(
        note,
        given if isinstance(dynamic_shapes, dict) else type(dynamic_shapes)(given.values()),
        dynamic_shapes,
    )
    return max(found)


def export_with_leaves(
    call: Call, leaves: Sequence[Any], dynamic: Sequence[Collection[int | None]]
) -> tuple[ExportedProgram, int]:
    """With other leaves in the arguments. `dynamic` has the dimensions of each, or None for an int itself."""
    shapes, wrapped = torch.export.ShapesCollection(), []
    for x, dims in zip(leaves, dynamic, strict=True):
        wrapped.append(_IntWrapper(x) if None in dims else x)
        if dims:
            shapes[wrapped[-1]] = Dim.AUTO if None in dims else dict.fromkeys(dims, Dim.AUTO)
    structure = tree_structure((call.args, call.kwargs))
    dynamic_shapes = shapes.dynamic_shapes(call.module, *structure.unflatten(wrapped))
    return export_program(Call(call.module, *structure.unflatten(leaves)), dynamic_shapes)


def without_examples(module: fx.GraphModule) -> fx.GraphModule:
    """A copy that knows nothing of the symbols that it was traced with."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.nodes:
        kept = {key: node.meta[key] for key in _KEPT_META if key in node.meta}
        node.meta = kept | {"example_value": node.meta.get("val")}
    copy = fx.GraphModule(module, graph)
    for name, inner in list(copy.named_children()):
        if isinstance(inner, fx.GraphModule):
            setattr(copy, name, without_examples(inner))
    return copy


def _always_holds(condition: Any) -> bool:
    """torch relates two derived dimensions through floats, as in `0.5 * float(2 * n) == float(n)`."""
    exact = {number: sympy.Rational(number) for number in condition.atoms(sympy.Float)}
    is_equation = isinstance(condition, sympy.Eq)
    return bool(
        (condition.replace(ToFloat, lambda x: x).xreplace(exact) if is_equation else condition) is sympy.true
    )


class Retracing:
    """Symbols and fake tensors of our own, since tracing adds guards to those that it is given."""

    def __init__(self) -> None:
        self._shapes = ShapeEnv(specialize_zero_one=False, duck_shape=False)
        self._mode = FakeTensorMode(shape_env=self._shapes, allow_non_fake_inputs=True)

    def size(self, name: str, hint: int, low: int | None, high: int | None) -> torch.SymInt:
        source, is_positive = LocalSource(name), True if low and low > 0 else None
        symbol = self._shapes.create_symbol(hint, source, DimDynamic.DYNAMIC, positive=is_positive)
        widest = ValueRanges.unknown_int()
        self._shapes.var_to_range[symbol] = ValueRanges(
            widest.lower if low is None else low, widest.upper if high is None else high
        )
        size = self._shapes.create_symintnode(symbol, hint=hint, source=source)
        assert isinstance(size, torch.SymInt)
        return size

    def evaluated(self, expression: Any, sizes: Mapping[Any, torch.SymInt]) -> Any:
        """A sympy expression, with these sizes for its symbols."""
        return sympy_interp(PythonReferenceAnalysis, dict(sizes), expression)

    def tensor(self, shape: Sequence[Any], strides: Sequence[Any], like: torch.Tensor) -> torch.Tensor:
        with self._mode:
            return torch.empty_strided(shape, strides, dtype=like.dtype, device=like.device)

    def range_of(self, size: torch.SymInt) -> tuple[int | None, int | None]:
        """As the guards have narrowed it."""
        bounds = self._shapes.bound_sympy(size.node.expr)
        low, high = (int(n) if isinstance(n, sympy.Integer) else None for n in (bounds.lower, bounds.upper))
        return low, high

    @contextmanager
    def active(self) -> Iterator[None]:
        """torch chooses a library for a convolution by its sizes, which would be guarded for no reason."""
        with (
            _ignore_backend_decomps() if self._shapes.var_to_range else nullcontext(),
            compile_lock,
            tracing(TracingContext(self._mode)),
            _assuming_no_sizes(),
            aot_config.patch(unlift_effect_tokens=True),
            torch.inference_mode(False),
            torch.no_grad(),
        ):
            yield

    def guards(self) -> list[Any]:
        """What tracing has taken for granted about the sizes, as sympy conditions."""
        conditions = (self._shapes.replace(guard.expr) for guard in self._shapes.guards)
        return [condition for condition in dict.fromkeys(conditions) if not _always_holds(condition)]


def repeat_guards(program: ExportedProgram, inputs: Sequence[Any]) -> None:
    """Checks the program's own conditions on symbolic inputs, which makes guards of them."""
    if check := getattr(program.module(), "_guards_fn", None):
        check(*inputs)


class Branches(NamedTuple):
    """One container of a program's arguments or results."""

    kind: type
    names: list[Any] | None
    """Its keys or fields, if it has any."""
    children: list[Any]


def branches_of(spec: Any) -> Branches | None:
    """None for a leaf."""
    if spec.is_leaf():
        return None
    kind, context, children = spec.type, spec.context, spec.children()
    if isinstance(context, type):  # a namedtuple
        kind = context
    names = getattr(kind, "__match_args__", None) if issubclass(kind, tuple) else context
    if isinstance(names, list) and names and isinstance(names[0], list):  # a dataclass, and its None fields
        names = names[0]
    has_names = isinstance(names, list | tuple) and len(names) == len(children)
    return Branches(kind, list(names) if has_names and names is not None else None, children)
