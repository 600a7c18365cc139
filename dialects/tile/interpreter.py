"""The reference semantics of a tile kernel, one block and one whole tile at a time.

Running a block is a generator, so that the GPU's emulator can interleave warps that wait for each other.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from stepwell.dialects.core import points
from stepwell.dialects.core.arrays import NUMPY, Array, convert
from stepwell.dialects.core.index import Symbol, evaluate
from stepwell.dialects.core.ir import Block, Op, Value, Yield, yielded
from stepwell.dialects.core.masks import holds
from stepwell.dialects.scalar.networks import sorted_along
from stepwell.dialects.scalar.ops import Bind, Check, Elementwise
from stepwell.dialects.targets.cpu import MATRIX_INSTRUCTIONS
from stepwell.dialects.tile import ops as tile
from stepwell.dialects.tile.accesses import descends


class Interpreter:
    def __init__(
        self, kernel: tile.Kernel, sizes: Mapping[Symbol, int], memory: Mapping[Value, Array]
    ) -> None:
        """`memory` has a flat array for each argument."""
        self.kernel = kernel
        self.space = points.Space(kernel.layouts, sizes)
        self.symbols: dict[Symbol, Any] = {**sizes, **self.space.coordinates}
        self.values: dict[Value, Any] = dict(memory)

    def run(self) -> None:
        with np.errstate(all="ignore"):
            for block in itertools.product(*(range(self.index(axis.size)) for axis in self.kernel.grid)):
                self.symbols.update(zip(self.kernel.grid, block, strict=True))
                self.run_block()

    def run_block(self) -> None:
        for _ in self.region(self.kernel.body):
            pass

    def index(self, index: Any) -> Any:
        return evaluate(index, self.symbols)

    def region(self, block: Block) -> Iterator[Op]:
        """Runs the ops, and yields one whenever it has to wait."""
        for op in block:
            yield from self.step(op)

    def step(self, op: Op) -> Iterator[Op]:
        if isinstance(op, tile.For):
            carried = [self.values[value] for value in op.initial]
            for step in range(self.index(op.counter.size)):
                self.symbols[op.counter] = step
                self.values.update(zip(op.body.arguments, carried, strict=True))
                yield from self.region(op.body)
                carried = [self.values[value] for value in yielded(op.body)]
            self.values.update(zip(op.results, carried, strict=True))
        elif (result := self.compute(op, *(self.values[operand] for operand in op.operands))) is not None:
            self.values[op.result] = result

    def compute(self, op: Op, *operands: Any) -> Any:
        spread = self.space.spread
        match op:
            case Elementwise():
                return spread(op.evaluate(self.symbols, *operands), op.result.axes)
            case Bind():
                bound = op.evaluate(self.symbols, *operands)
                self.symbols[op.symbol] = bound if op.x.axes else bound.item()
            case Check():
                op.evaluate(self.symbols, *operands)
            case tile.Let(symbol, index):
                self.symbols[symbol] = self.index(index)
            case tile.Load():
                self.check_run(op)
                loaded = points.load(operands[0], self.index(op.offset), holds(op.bounds, self.symbols))
                return spread(loaded, op.type.axes)
            case tile.Store():
                self.check_run(op)
                memory, x = operands
                combine = op.combiner and op.combiner.ufunc
                points.store(memory, self.index(op.offset), holds(op.mask, self.symbols), x, combine)
            case tile.Scratch(type):
                return np.full(self.index(type.numel), convert(np.nan, type.dtype))
            case tile.Broadcast():
                return spread(operands[0], op.type.axes)
            case tile.Reduce(combiner, _, over):
                dims = tuple(self.space.dims[axis] for axis in over)
                # A machine combines in a tree. NumPy does so only along what is contiguous.
                last = tuple(range(-len(dims), 0))
                rows = np.ascontiguousarray(np.moveaxis(operands[0], dims, last))
                totals = combiner.ufunc.reduce(rows, last, NUMPY[op.result.dtype], keepdims=True)
                return np.moveaxis(totals, last, dims)
            case tile.Accumulate(combiner):
                return combiner.ufunc(*operands)
            case tile.Scan(combiner, _, along):
                return combiner.ufunc.accumulate(operands[0], self.space.dims[along], NUMPY[op.result.dtype])
            case tile.Sort(_, along, bitonic):
                return sorted_along(operands[0], self.space.dims[along], bitonic)
            case tile.Lookup(_, along):
                return np.take_along_axis(operands[0], operands[1].astype(np.intp), self.space.dims[along])
            case tile.Copy(_, rows, columns, type):
                return self.as_tile(self.as_matrix(operands[0], rows, columns), type.rows, type.columns)
            case tile.Dot():
                return self.dot(*operands)
            case tile.MultiplyPanels():
                self.multiply_panels(op, *operands[:3])
            case tile.Axis() | tile.Prefetch() | Yield():
                pass
            case _:
                op.require(False, "does not belong in this kernel")
        return None

    def as_matrix(self, array: Array, rows: Symbol, columns: Symbol) -> Array:
        moved = np.moveaxis(array, (self.space.dims[rows], self.space.dims[columns]), (0, 1))
        return moved.reshape(moved.shape[:2])

    def as_tile(self, matrix: Array, rows: Symbol, columns: Symbol) -> Array:
        ordered = matrix if self.space.dims[rows] < self.space.dims[columns] else matrix.T
        return ordered.reshape(self.space.shape((rows, columns)))

    def dot(self, a: Array, b: Array, accumulator: Array) -> Array:
        def subscripts(array: Array) -> list[int]:
            return [dim for dim, extent in enumerate(array.shape) if extent > 1]

        kept = [dim for dim in subscripts(accumulator) if a.shape[dim] > 1 or b.shape[dim] > 1]
        left, right = (x.astype(accumulator.dtype).squeeze() for x in (a, b))
        sums = np.einsum(left, subscripts(a), right, subscripts(b), kept, optimize=True)
        total: Array = accumulator + np.reshape(
            sums, [n if dim in kept else 1 for dim, n in enumerate(accumulator.shape)]
        )
        return total

    def multiply_panels(self, op: tile.MultiplyPanels, sums: Array, rows: Array, columns: Array) -> None:
        own, (height, width) = MATRIX_INSTRUCTIONS[op.instruction], op.shape
        m, k, n = np.ogrid[:height, : own.k * self.index(op.steps), :width]

        def flushed(x: Array) -> Array:
            x = x.astype(sums.dtype)
            return np.where(abs(x) < np.finfo(np.float32).tiny, x * 0, x)

        left = points.load(rows, (self.index(op.rows_at) + op.pitch * m + k)[:, :, 0], True)
        right = points.load(columns, ((k // own.group * width + n) * own.group + k % own.group)[0], True)
        at = (self.index(op.sums_at) + width * m + n)[:, 0]
        earlier = points.load(sums, at, holds(op.adds, self.symbols))
        points.store(sums, at, True, flushed(earlier + flushed(left) @ flushed(right)), None)

    def check_run(self, access: tile.Access) -> None:
        """A run must be neighbours in memory that the mask takes or leaves together."""
        if access.along is None:
            return
        offset, active = np.broadcast_arrays(self.index(access.offset), holds(access.bounds, self.symbols))
        offset, active = (
            np.moveaxis(x, self.space.dims[access.along], -1).reshape(-1, access.run)
            for x in (offset, active)
        )
        taken = offset[active[:, 0], :: -1 if descends(access, access.along) else 1]
        if isinstance(access, tile.Load) and access.window:
            strays = taken // access.window != taken[:, :1] // access.window
        else:
            strays = taken != taken[:, :1] // access.run * access.run + np.arange(access.run)
        if np.any(active != active[:, :1]) or np.any(strays):
            raise points.KernelMisbehaved(
                f"{access.name} moves runs of {access.run} that are not whole and aligned"
            )
