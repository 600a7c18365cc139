"""Fitting a graph to C, where the caller owns the memory and there is no ATen."""

from collections.abc import Sequence

from stepwell.dialects.core.errors import StepwellError
from stepwell.dialects.core.function import Return
from stepwell.dialects.core.ir import Builder, Value
from stepwell.dialects.core.module import Module
from stepwell.dialects.core.origins import describe
from stepwell.dialects.core.types import Tensor
from stepwell.dialects.graph.ops import Materialize, Update
from stepwell.dialects.host.ops import Alias, Call, entry_of, offset_in_storage, storage_of

_NEEDS = {
    "aten.randint.default": "draws random numbers",
    "aten._local_scalar_dense.default": "reads a size or a number from a tensor",
}


def require_standalone(module: Module) -> None:
    for call in module.find(Call):
        need = _NEEDS.get(call.target) if not call.computes else None
        where = call.source or describe(call.origin)
        raise StepwellError(
            f"the model {need or f'leaves {call.target} to ATen'}{f' at {where}' if where else ''}, "
            "which C code cannot do without torch"
        )
    for op in module.walk():
        for x in (*op.results, *(op.region.arguments if op.region else ())):
            if not isinstance(x.type, Tensor) or x.type.on_host:
                raise StepwellError(f"C code takes plain tensors on one device, and the model has a {x.type}")


def return_own_buffers(module: Module, positions: Sequence[int]) -> None:
    """The function returns those of its buffers, each contiguous and in memory of its own."""
    entry = entry_of(module)
    end = entry.body.last
    assert isinstance(end, Return)
    b, updates = Builder.ahead_of(end), {op.argument: op.x for op in entry.body.find(Update)}

    def contents(x: Value) -> Value:
        """A returned view of an updated argument shows the new elements."""
        if (owner := storage_of(x)) in updates:
            new = b.emit(Materialize(updates[owner], owner.tensor))
            return updates[owner] if x is owner else b.emit(Alias(new, x.tensor, offset_in_storage(x)))
        return x.op.x if isinstance(x.op, Materialize) else x

    returned = [end.values[n] for n in positions]
    end.update(values=tuple(b.emit(Materialize(contents(x), x.tensor.contiguous())) for x in returned))
    entry.frozen = ()  # There is nowhere to keep folded weights.
