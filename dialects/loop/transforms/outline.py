"""Turning nests into kernels, in a canonical form, so that equal work becomes one kernel."""

import hashlib
from itertools import chain

from stepwell.dialects.core.ancestry import absorb, origin_within
from stepwell.dialects.core.index import Index, Symbol, substitute
from stepwell.dialects.core.ir import Block, Builder, Op, Value, substituted, symbols_in
from stepwell.dialects.core.module import Module
from stepwell.dialects.core.printer import print_op
from stepwell.dialects.core.remarks import remark
from stepwell.dialects.host.control import Control
from stepwell.dialects.host.inlining import inline_regions
from stepwell.dialects.host.ops import Launch, Program, storage_of
from stepwell.dialects.loop.kernel_names import description
from stepwell.dialects.loop.ops import Access, Kernel, Nest, Stage, Store, nests_by_segment, stages_of


def outline_kernels(module: Module) -> None:
    """Regions are inlined first, since what a kernel may read early depends on its whole segment."""
    inline_regions(module)
    kernels: dict[str, Kernel] = {}
    for program in module.find(Program):
        written: dict[Nest, frozenset[Value]] = {}
        owners: list[Program | Control] = [program, *program.body.find(Control)]
        for nests, _ in chain.from_iterable(map(nests_by_segment, owners)):
            stores = (store for nest in nests for store in nest.body.find(Store))
            written |= dict.fromkeys(nests, frozenset(storage_of(store.buffer) for store in stores))
        for nest, written_in_segment in written.items():
            ops = list(nest.body.walk())
            buffers = tuple(dict.fromkeys(op.buffer for op in ops if isinstance(op, Access)))
            sizes = _free_symbols(ops, buffers)
            kernel = _canonical_kernel(nest, buffers, sizes, program)
            text = print_op(kernel)
            if text not in kernels:
                kernel.label = f"{description(kernel)}_{hashlib.sha256(text.encode()).hexdigest()[:8]}"
                kernels[text] = module.insert(kernel, program)
                kernel.settled = tuple(range(len(buffers)))
            absorb(kernels[text], kernel)
            kernels[text].settled = tuple(
                n for n in kernels[text].settled if storage_of(buffers[n]) not in written_in_segment
            )
            launch = Builder.ahead_of(nest).insert(Launch(kernels[text].label, buffers, sizes))
            launch.origin = origin_within(nest)
            remark("outlined", nest, launch)
            nest.erase()


def _free_symbols(ops: list[Op], buffers: tuple[Value, ...]) -> tuple[Symbol, ...]:
    used = {*symbols_in(tuple(buffer.type for buffer in buffers)), *(s for op in ops for s in op.symbols)}
    return tuple(sorted(used - {symbol for op in ops for symbol in op.declared}, key=str))


def _canonical_kernel(
    nest: Nest, buffers: tuple[Value, ...], sizes: tuple[Symbol, ...], program: Program
) -> Kernel:
    own_sizes = tuple(Symbol(f"s{n}", low=size.low) for n, size in enumerate(sizes))
    renamed: dict[Symbol, Index] = dict(zip(sizes, own_sizes, strict=True))
    counts = {"i": 0, "k": 0, "t": 0}
    reduced = {axis for stage in stages_of(nest.body) for axis in stage.reduce}
    for op in nest.body.walk():
        for symbol in op.declared:
            if symbol not in renamed:
                stem = "k" if symbol in reduced else "i" if isinstance(op, Stage) else "t"
                renamed[symbol] = Symbol(f"{stem}{counts[stem]}", substitute(symbol.size, renamed))
                counts[stem] += 1
    body = Block(substituted(buffer.type, renamed) for buffer in buffers)
    values = dict(zip(buffers, body.arguments, strict=True))
    for stage in nest.body:
        body.insert(stage.clone(values, renamed))
    hints = {own.name: program.hint(size) for own, size in zip(own_sizes, sizes, strict=True)}
    return Kernel("kernel", body, own_sizes, hints)
