"""A host program that Python calls, from `torch.compile` or as an exported model.

Its buffers are tensors from torch's allocator. Each is made at its first use, and dropped after its last.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import chain
from typing import Any

import torch

from stepwell.backends.host.objects import PythonFunction, Slot
from stepwell.backends.host.walk import HostEmitter
from stepwell.backends.llvm.code import Register
from stepwell.backends.llvm.indices import Indices
from stepwell.backends.runtime.frozen import KeptBuffers
from stepwell.backends.runtime.huge_pages import LARGE_BYTES, allocate_large
from stepwell.backends.runtime.segment import Run, Segment
from stepwell.dialects.core.function import Return
from stepwell.dialects.core.index import Expr, Index, Symbol, evaluate, is_less, lowest
from stepwell.dialects.core.ir import Op, Value, symbols_in
from stepwell.dialects.core.types import Tensor
from stepwell.dialects.host.control import Control, Else
from stepwell.dialects.host.interpreter import TORCH, Caller, part_of
from stepwell.dialects.host.ops import (
    Alias,
    Alloc,
    Call,
    Keep,
    Program,
    is_fresh,
    offset_in_storage,
    storage_of,
)
from stepwell.internals.tensors import ALLOCATORS, reinterpret

Function = Callable[[Sequence[int], Sequence[Any]], tuple[list[Any], list[int]]]

_MOST_REMEMBERED = 64


class Donation(list[Any]):
    """Inputs that the caller has no more use for. A program with donated arguments empties the list."""


def load_program(program: Program, device: torch.device, load_segment: Callable[[Segment], Run]) -> Function:
    emitter = _Emitter(program, device, load_segment)
    emitter.emit()
    function: Function = emitter.function.loaded()
    if device.type != "cuda" or torch.cuda.device_count() == 1:
        return function
    return partial(_on_gpu, torch.cuda.current_device() if device.index is None else device.index, function)


def _on_gpu(device: int, function: Function, sizes: Sequence[int], inputs: Sequence[Any]) -> Any:
    if torch.cuda.current_device() == device:
        return function(sizes, inputs)
    with torch.cuda.device(device):
        return function(sizes, inputs)


def _taken(inputs: Sequence[Any]) -> tuple[Any, ...]:
    taken = tuple(inputs)
    if type(inputs) is Donation:
        inputs.clear()
    return taken


def _checked_view(x: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> torch.Tensor:
    """`as_strided` may reach past a tensor into the rest of its storage, whose size no guard has seen."""
    return x.detach().as_strided(shape, strides, int(x.storage_offset()) + offset)


def _by_symbol(symbols: Sequence[Symbol], sizes: tuple[int, ...]) -> dict[Symbol, int]:
    return dict(zip(symbols, sizes, strict=True))


def _binding(caller: Caller, inputs: Sequence[Any], known: dict[Symbol, int]) -> list[Any]:
    """The call's results, and then the sizes that it binds."""
    symbols = dict(known)
    return [*caller(inputs, symbols), *map(symbols.__getitem__, caller.call.binds)]


def _evaluated(
    indices: Sequence[Index], symbols: Sequence[Symbol], sizes: tuple[int, ...]
) -> tuple[int, ...]:
    return tuple([evaluate(index, _by_symbol(symbols, sizes)) for index in indices])


def _with_sources(buffer: Value) -> list[Value]:
    """The buffer, and what it is made from if it is a view or a part of a bundle."""
    alloc = buffer.defined_by(Alloc)
    source = alloc.arena if alloc else storage_of(buffer) if buffer.defined_by(Alias) else None
    return [buffer, *(_with_sources(source) if source else ())]


def _sorted(symbols: Iterable[Symbol]) -> list[Symbol]:
    return sorted(set(symbols), key=str)


class _Sizes(Indices):
    """Sizes are Python's ints, which may be too large for a word until they are used as one."""

    def __init__(self, function: PythonFunction) -> None:
        super().__init__(function.code)
        self.function = function
        self.slots: dict[Symbol, Slot] = defaultdict(function.new_slot)

    def _build(self, index: Expr) -> Register:
        return self.function.unbox(self.slots[index]) if isinstance(index, Symbol) else super()._build(index)

    def forget(self, symbols: Iterable[Symbol]) -> None:
        """A region that is inlined twice binds its sizes twice."""
        if any(symbol in self.slots for symbol in symbols):
            for known in self.code.available.maps:
                known.clear()


class _Emitter(HostEmitter):
    def __init__(self, program: Program, device: torch.device, load: Callable[[Segment], Run]) -> None:
        self.function = function = PythonFunction(parameters=2)
        self.sizes = _Sizes(function)
        super().__init__(program, function.code, self.sizes)
        self.device, self.load = device, load
        self.slots: dict[Value, Slot] = {argument: function.new_slot() for argument in program.body.arguments}
        self.operands, self.discard = function.new_slot(), function.new_slot()
        """For the tuple of a step's tensors, and for a result that nothing reads."""
        self.dying = self._last_uses()
        sizes, inputs = function.arguments
        function.spread(sizes, [self.sizes.slots[size] for size in program.sizes])
        if program.donated:
            function.apply(_taken, inputs, into=inputs)
        function.spread(inputs, list(self.slots.values()))

    def _tensors_used(self, op: Op) -> list[Value]:
        if op in self.segments:
            return self.segments[op].buffers
        return op.operands if isinstance(op, Call | Return | Keep | Control) else []

    def _last_uses(self) -> dict[Op, list[Value]]:
        """A buffer that a region uses, and does not define, lives until the region is done."""
        last: dict[Value, Op] = {}
        for op in self.program.body.walk():
            used = *self._tensors_used(op), *(op.results if isinstance(op, Call) else ())
            for value in chain.from_iterable(map(_with_sources, used)):
                step, home = op, value.op.parent if value.op else self.program.body
                while step.parent is not home:
                    step = next(step.ancestors())
                last[value] = step.next if isinstance(step.next, Else) else step
        donated = {self.program.body.arguments[n] for n in self.program.donated}
        dying = defaultdict(list)
        for value, step in last.items():
            if (value.op or value in donated) and not isinstance(step, Return):
                dying[step].append(value)
        return dying

    def after(self, op: Op) -> None:
        if values := self.dying.get(op):
            self.function.drop(
                [self.operands, *(self.slots[value] for value in values if value in self.slots)]
            )

    def before_regions(self, ops: list[Control]) -> None:
        """What they share with the code around them must exist whether or not they run."""
        inside = [inner for op in ops for inner in (op, *op.body.walk())]
        defined = {result for op in inside for result in op.results}
        for value in chain.from_iterable(
            map(_with_sources, chain.from_iterable(map(self._tensors_used, inside)))
        ):
            if value not in defined:
                self.tensor(value)

    @contextmanager
    def once_for_the_weights(self, keep: Keep) -> Iterator[None]:
        function, kept, outside = self.function, KeptBuffers(), dict(self.slots)
        weights = function.gather([self.tensor(weight) for weight in keep.weights])
        found = function.apply(kept.find, weights)
        with self.code.if_else(function.truth(found)) as (reuse, fold):
            with fold, self.code.scope():
                yield
                buffers = {buffer: self.tensor(buffer) for buffer in keep.buffers}
                function.apply(kept.remember, weights, function.gather_list(list(buffers.values())))
            with reuse:
                function.spread(found, list(buffers.values()))
        self.slots = outside | buffers

    def run_segment(self, segment: Segment) -> None:
        tensors = self.tensors(segment.buffers)
        self.function.apply(self.load(segment), self.ints(segment.sizes), tensors, into=self.discard)

    def call(self, op: Call) -> None:
        function, caller = self.function, Caller(op)
        if (limit := caller.seed_limit) is not None:
            # The same numbers as from the operator, for half of the time.
            seed = self.slots[op.result] = self.allocate(op.result.tensor)
            function.apply(torch.Tensor.random_, seed, function.constant(limit), into=seed)
            return
        operands = self.tensors(op.operands), self.by_symbol(op.symbols - set(op.binds))
        results = function.apply(partial(_binding, caller) if op.binds else caller.__call__, *operands)
        self.slots |= {result: function.new_slot() for result in op.results}
        self.sizes.forget(op.binds)
        function.spread(
            results, [*map(self.slots.__getitem__, op.results), *map(self.sizes.slots.__getitem__, op.binds)]
        )

    def read_flag(self, flag: Value) -> Register:
        return self.function.truth(self.tensor(flag))

    def finish(self, op: Return) -> None:
        function = self.function
        buffers = function.gather_list([self.tensor(value) for value in op.values])
        if all(isinstance(size, int | Symbol) for size in op.sizes):
            ints = function.gather_list([self.integer(size) for size in op.sizes])
        else:  # What Python gets back has no limit of 64 bits.
            symbols = _sorted(symbols_in(op.sizes))
            computed = function.apply(
                lru_cache(_MOST_REMEMBERED)(partial(_evaluated, op.sizes, symbols)), self.ints(symbols)
            )
            ints = function.apply(list, computed)
        function.give([buffers, ints])

    def tensors(self, values: Sequence[Value]) -> Slot:
        return self.function.gather([self.tensor(value) for value in values], self.operands)

    def tensor(self, value: Value) -> Slot:
        if value not in self.slots:
            self.slots[value] = self.allocate(value.tensor) if is_fresh(value) else self.view(value)
        return self.slots[value]

    def allocate(self, type: Tensor) -> Slot:
        allocate = ALLOCATORS["cpu" if type.on_host else self.device.type]
        if self.device.type == "cpu" and self.program.hint(type.numel) * type.dtype.bytes >= LARGE_BYTES:
            allocate = allocate_large
        return self.function.apply(allocate, *self.layout(type), self.function.constant(TORCH[type.dtype]))

    def view(self, value: Value) -> Slot:
        if (part := value.defined_by(Alloc)) and part.arena:
            # Kernels need only its address, but ATen and the caller need a tensor.
            where = map(self.function.constant, (part.offset, part.type))
            return self.function.apply(part_of, self.tensor(part.arena), *where, self.by_symbol(part.symbols))
        owner, offset = storage_of(value), offset_in_storage(value)
        stays_inside = lowest(offset) >= 0 and is_less(offset + value.tensor.span, owner.tensor.span + 1)
        view = reinterpret if is_fresh(owner) or stays_inside else _checked_view
        return self.function.apply(view, self.tensor(owner), *self.layout(value.tensor), self.integer(offset))

    def by_symbol(self, symbols: Iterable[Symbol]) -> Slot:
        """A dict of their values, which is not to be changed."""
        if not (listed := _sorted(symbols)):
            return self.function.constant({})
        return self.function.apply(
            lru_cache(_MOST_REMEMBERED)(partial(_by_symbol, listed)), self.ints(listed)
        )

    def layout(self, type: Tensor) -> tuple[Slot, Slot]:
        return self.ints(type.shape), self.ints(type.strides or ())

    def ints(self, indices: Sequence[Index]) -> Slot:
        """A tuple. Equal ones are built once."""
        if all(isinstance(index, int) for index in indices):
            return self.function.constant(tuple(indices))
        slot: Slot = self.code.once(
            ("tuple", *indices), lambda: self.function.gather(list(map(self.integer, indices)))
        )
        return slot

    def integer(self, index: Index) -> Slot:
        if isinstance(index, int):
            return self.function.constant(index)
        if isinstance(index, Symbol):
            return self.sizes.slots[index]
        slot: Slot = self.code.once(("object", index), lambda: self.function.box(self.indices.value(index)))
        return slot
