"""A host program becomes a Python function, which allocates tensors, calls ATen and calls each segment.

It is straight-line code, since a model with graph breaks spends more time here than in its kernels. The text
holds only numbers and names of our own. Everything else reaches it as a global.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch

from stepwell.backends.runtime.frozen import KeptBuffers
from stepwell.backends.runtime.interpreted import flat_memory
from stepwell.backends.runtime.segment import Run, Segment
from stepwell.dialects.core import index as indices
from stepwell.dialects.core.function import Return
from stepwell.dialects.core.index import Index, Symbol, is_less
from stepwell.dialects.core.ir import Op, Value
from stepwell.dialects.core.types import Tensor
from stepwell.dialects.host.interpreter import TORCH, Caller, part_of
from stepwell.dialects.host.memory_planning import segments
from stepwell.dialects.host.ops import (
    Alias,
    Alloc,
    Arena,
    Call,
    Keep,
    Launch,
    Program,
    Release,
    is_fresh,
    storage_of,
)
from stepwell.dialects.loop import interpreter as loop
from stepwell.dialects.loop.ops import Access, Nest
from stepwell.internals.tensors import ALLOCATORS, reinterpret

Function = Callable[[Sequence[int], Sequence[Any]], tuple[list[Any], list[int]]]


class Donation(list[Any]):
    """Inputs that the caller has no more use for. A program with donated arguments empties the list."""


def load_program(program: Program, device: torch.device, load_segment: Callable[[Segment], Run]) -> Function:
    writer = _Writer(program, device, load_segment)
    exec(compile(writer.source(), "<stepwell host program>", "exec"), writer.globals)
    function: Function = writer.globals.pop("program")
    if device.type != "cuda" or torch.cuda.device_count() == 1:
        return function
    return partial(_on_gpu, torch.cuda.current_device() if device.index is None else device.index, function)


def _on_gpu(device: int, function: Function, sizes: Sequence[int], inputs: Sequence[Any]) -> Any:
    if torch.cuda.current_device() == device:
        return function(sizes, inputs)
    with torch.cuda.device(device):
        return function(sizes, inputs)


def _offset_in_storage(view: Value) -> Index:
    alias = view.defined_by(Alias)
    return alias.offset + _offset_in_storage(alias.buffer) if alias else 0


def _checked_view(x: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> torch.Tensor:
    """`as_strided` may reach past a tensor into the rest of its storage, whose size no guard has seen."""
    return x.detach().as_strided(shape, strides, int(x.storage_offset()) + offset)


def _interpret(nest: Nest, buffers: list[Value], symbols: dict[Symbol, int], tensors: Sequence[Any]) -> None:
    loop.interpret(nest.body, symbols, dict(zip(buffers, map(flat_memory, tensors), strict=True)))


def _tuple(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


class _Writer:
    def __init__(self, program: Program, device: torch.device, load: Callable[[Segment], Run]) -> None:
        self.program, self.device, self.load = program, device, load
        self.ends: dict[Op, list[Launch]] = {launches[-1]: launches for launches in segments(program)}
        self.globals: dict[str, Any] = {}
        self.numbers, self.indent = itertools.count(), "    "
        self.lines: list[str] = []
        self.names: dict[Value | indices.Expr, str] = {}
        self.sizes = list(program.sizes)
        """Those that have a value so far."""
        self.last_uses: dict[str, int] = {}
        """For each tensor, the line after which it is dropped."""

    def source(self) -> str:
        self.write(f"{self.named(self.sizes)} = sizes")
        self.write(f"{self.named(self.program.body.arguments)} = inputs")
        arguments, ops = set(self.names.values()), list(self.program.body)
        if self.program.donated:
            self.write(f"if type(inputs) is {self.given(Donation)}: inputs.clear()")
            arguments -= {self.names[self.program.body.arguments[n]] for n in self.program.donated}
        if keep := next((op for op in ops if isinstance(op, Keep)), None):
            self.once_for_the_weights(ops[: ops.index(keep)], keep)
            ops = ops[ops.index(keep) + 1 :]
        for op in ops:
            self.op(op)
        for name, line in self.last_uses.items():
            if name not in arguments and line < len(self.lines) - 1:
                self.lines[line] += f"; del {name}"
        return "\n".join(["def program(sizes, inputs):", *self.lines])

    def once_for_the_weights(self, ops: list[Op], keep: Keep) -> None:
        kept, weights, outside = self.given(KeptBuffers()), self.tensors(keep.weights), dict(self.names)
        self.write(f"if kept := {kept}.find({weights}):")
        reuse = self.write("")
        self.write("else:")
        self.indent *= 2
        for op in ops:
            self.op(op)
        buffers = self.tensors(keep.buffers)
        self.write(f"{kept}.remember({weights}, list({buffers}))")
        self.lines[reuse] = f"{self.indent}{buffers} = kept"
        self.indent, self.names = "    ", outside | {buffer: self.names[buffer] for buffer in keep.buffers}

    def op(self, op: Op) -> None:
        if isinstance(op, Return):
            sizes = self.integers(op.sizes)
            self.write(f"return [*{self.tensors(op.values)}], [*{sizes}]")
        elif op in self.ends:
            segment = Segment(self.ends[op])
            run, sizes = self.given(self.load(segment)), self.integers(segment.sizes)
            self.write(f"{run}({sizes}, {self.tensors(segment.buffers)})")
        elif isinstance(op, Nest):
            buffers = list(dict.fromkeys(access.buffer for access in op.body.find(Access)))
            run = self.given(partial(_interpret, op, buffers))
            self.write(f"{run}({self.symbols()}, {self.tensors(buffers)})")
        elif not isinstance(op, Launch | Arena | Alloc | Alias | Release):
            op.require(isinstance(op, Call), "does not belong in a host program")
            assert isinstance(op, Call)
            self.call(op)

    def call(self, op: Call) -> None:
        caller = Caller(op)
        if (limit := caller.seed_limit) is not None:
            # The same numbers as from the operator, for half of the time.
            self.assign(op.result, f"{self.allocation(op.result.tensor)}.random_({limit})")
            return
        self.write(f"symbols = {self.symbols()}")
        operands = self.tensors(op.operands)
        line = self.write(f"{self.named(op.results)} = {self.given(caller)}({operands}, symbols)")
        self.last_uses |= {self.names[result]: line for result in op.results}
        for symbol in op.binds:
            self.assign(symbol, f"symbols[{self.given(symbol)}]")
        self.sizes += op.binds

    def tensors(self, values: Sequence[Value]) -> str:
        """For use in the next line. Buffers and views are made at their first use."""
        for value in values:
            if value not in self.names:
                self.assign(value, self.made(value))
        names = [self.names[value] for value in values]
        self.last_uses |= dict.fromkeys(names, len(self.lines))
        return _tuple(names)

    def made(self, value: Value) -> str:
        if is_fresh(value):
            return self.allocation(value.tensor)
        if part := value.defined_by(Alloc):
            # Kernels need only its address, but ATen and the caller need a tensor.
            where = f"{self.given(part.offset)}, {self.given(part.type)}, {self.symbols()}"
            return f"{self.given(part_of)}(*{self.tensors(part.operands)}, {where})"
        owner, offset = storage_of(value), _offset_in_storage(value)
        stays_inside = indices.lowest(offset) >= 0 and is_less(
            offset + value.tensor.span, owner.tensor.span + 1
        )
        view = reinterpret if is_fresh(owner) or stays_inside else _checked_view
        where = f"{self.layout(value.tensor)}, {self.integer(offset)}"
        return f"{self.given(view)}(*{self.tensors([owner])}, {where})"

    def allocation(self, type: Tensor) -> str:
        allocate = self.given(ALLOCATORS["cpu" if type.on_host else self.device.type])
        return f"{allocate}({self.layout(type)}, {self.given(TORCH[type.dtype])})"

    def layout(self, type: Tensor) -> str:
        return f"{self.integers(type.shape)}, {self.integers(type.strides or ())}"

    def integers(self, items: Iterable[Index]) -> str:
        return _tuple(map(self.integer, items))

    def integer(self, index: Index) -> str:
        """Each expression is computed once."""
        if isinstance(index, int):
            return str(index)
        if index not in self.names:
            self.assign(index, self.computed(index))
        return self.names[index]

    def computed(self, index: indices.Expr) -> str:
        assert not isinstance(index, Symbol), f"{index} has no value"
        if not isinstance(index, indices.Call):
            terms = index.terms.items()
            return " + ".join("*".join([str(factor), *map(self.integer, atoms)]) for atoms, factor in terms)
        left, right = self.integer(index.left), self.integer(index.right)
        if index.function.isalpha():
            return f"{index.function}({left}, {right})"
        return f"({left}) {index.function} ({right} or 1)"

    def symbols(self) -> str:
        return f"{{{', '.join(f'{self.given(size)}: {self.names[size]}' for size in self.sizes)}}}"

    def named(self, items: Sequence[Value | indices.Expr]) -> str:
        self.names |= {item: f"v{next(self.numbers)}" for item in items}
        return _tuple(self.names[item] for item in items)

    def assign(self, item: Value | indices.Expr, expression: str) -> None:
        self.named([item])
        self.write(f"{self.names[item]} = {expression}")

    def given(self, constant: object) -> str:
        name = f"g{id(constant)}"
        self.globals[name] = constant
        return name

    def write(self, line: str) -> int:
        self.lines.append(self.indent + line)
        return len(self.lines) - 1
