"""The reference semantics of a kernel, one whole stage at a time. It ignores the schedule."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from stepwell.dialects.core import points
from stepwell.dialects.core.arrays import Array, convert, with_more_digits
from stepwell.dialects.core.index import Symbol, evaluate
from stepwell.dialects.core.ir import Block, Value, Yield
from stepwell.dialects.core.masks import holds
from stepwell.dialects.loop.ops import Load, Read, Stage, Store, stages_of
from stepwell.dialects.scalar.networks import sorted_along
from stepwell.dialects.scalar.ops import Bind, Check, Elementwise


def interpret(body: Block, sizes: Mapping[Symbol, int], memory: Mapping[Value, Array]) -> None:
    """Run the stages of a kernel or a nest. `memory` has a flat array for each buffer."""
    stages = stages_of(body)
    space = points.Space((axis for stage in stages for axis in stage.declared), sizes)
    symbols: dict[Symbol, Any] = {**sizes, **space.coordinates}
    values: dict[Value, Any] = {}
    stores: list[tuple[Any, ...]] = []
    with np.errstate(all="ignore"):
        for stage in stages:
            everywhere = space.spread(True, stage.declared)
            for op in stage.body:
                match op:
                    case Elementwise():
                        values[op.result] = op.evaluate(symbols, *(values[x] for x in op.operands))
                    case Read(source):
                        values[op.result] = values[source]
                    case Bind(x, symbol):
                        symbols[symbol] = op.evaluate(symbols, space.spread(values[x], stage.declared))
                    case Check(condition):
                        op.evaluate(symbols, space.spread(values[condition], stage.declared))
                    case Load(buffer):
                        active = holds(op.mask, symbols) & (everywhere.size > 0)
                        values[op.result] = points.load(memory[buffer], evaluate(op.offset, symbols), active)
                    case Store(buffer, _, x, combiner):
                        destination = (
                            memory[buffer],
                            evaluate(op.offset, symbols),
                            everywhere & holds(op.mask, symbols),
                        )
                        if combiner and op.over:
                            stores.append((*destination, combiner.identity(x.dtype)))
                        stores.append((*destination, values[x], combiner and combiner.ufunc))
                    case Yield((x,)):
                        terms = space.spread(values[x], stage.declared)
                        if stage.combiner:
                            terms = _combined(stage, terms, space, _included(stage, symbols, values))
                        values[stage.result] = terms
        for store in stores:
            points.store(*store)


def _included(stage: Stage, symbols: Mapping[Symbol, Any], values: Mapping[Value, Any]) -> Any:
    included = holds(stage.mask, symbols)
    if stage.stop is None:
        return included
    place = evaluate(stage.position, symbols) // stage.granule
    return included & (place >= (values[stage.start] if stage.start else 0)) & (place < values[stage.stop])


def _combined(stage: Stage, terms: Array, space: points.Space, included: Any) -> Array:
    assert stage.combiner is not None
    dtype, ufunc = stage.result.dtype, stage.combiner.ufunc
    terms = with_more_digits(terms, dtype)
    if stage.scan and stage.sorts:
        return sorted_along(terms, space.dims[stage.scan], stage.bitonic)
    if stage.scan:
        return convert(stage.combiner.scan(terms, space.dims[stage.scan]), dtype)
    initial = stage.combiner.identity(dtype) if stage.initial is None else stage.initial
    dims = tuple(space.dims[axis] for axis in stage.reduce)
    return convert(
        ufunc.reduce(terms, dims, terms.dtype, keepdims=True, initial=initial, where=included), dtype
    )
