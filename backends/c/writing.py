"""`stepwell.export_c`. It compiles the graphs of a `.stepwell` file again, into one object file."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import torch

from stepwell.backends.c.entries import Compiled, Entries
from stepwell.backends.c.graphs import require_standalone, return_own_buffers
from stepwell.backends.c.header import header
from stepwell.backends.c.layout import Field, Layout, identifiers, results_of
from stepwell.backends.c.machines import Cpu, Gpu, Machine
from stepwell.backends.compile.kernels import compile_kernels
from stepwell.backends.exported.file import File, replacing, require_writable
from stepwell.backends.exported.interface import Interface, Signature
from stepwell.backends.exported.model import allocated
from stepwell.backends.llvm import machine as llvm
from stepwell.dialects.core.errors import StepwellError
from stepwell.dialects.core.function import Return
from stepwell.dialects.core.index import Index
from stepwell.dialects.core.module import Module
from stepwell.dialects.core.parser import parse_module
from stepwell.dialects.host.ops import Program, entry_of
from stepwell.dialects.targets.gpu import GPUS
from stepwell.dialects.tile.ops import Kernel
from stepwell.lowering.pipeline import Pipeline, skippable_passes
from stepwell.lowering.settings import Settings

_SUFFIXES = ".o", ".h", ".weights"


def _returned(module: Module) -> Return:
    end = entry_of(module).body.last
    assert isinstance(end, Return)
    return end


def _outputs(signature: Signature, module: Module) -> tuple[dict[str, int], dict[str, Index]]:
    """The position of each that is a buffer, and the value of each that is an int."""
    end, buffers, ints = _returned(module), {}, {}
    for name, leaf in results_of(signature).items():
        if isinstance(leaf, int) and leaf < len(end.values):
            buffers[name] = leaf
        elif isinstance(leaf, int):
            ints[name] = end.sizes[leaf - len(end.values)]
        elif type(leaf["constant"]) is int:
            ints[name] = leaf["constant"]
    return buffers, ints


def _layout(prefix: str, interface: Interface, first: Signature, module: Module) -> Layout:
    symbols = entry_of(module).sizes
    buffers, ints = _outputs(first, module)
    tensors = [(f"in {x.name}", x.type(symbols), x.is_updated) for x in first.inputs if not x.is_int]
    tensors += [(name, _returned(module).values[n].tensor.contiguous(), True) for name, n in buffers.items()]
    names = identifiers([*(name for name, *_ in tensors), *ints])
    fields = [
        Field(name, type, is_written) for name, (_, type, is_written) in zip(names, tensors, strict=False)
    ]
    return Layout(prefix, interface, fields, names[len(fields) :])


def _require_alike(layout: Layout, signature: Signature, module: Module) -> None:
    """One header serves all programs."""
    other = _layout(layout.prefix, layout.interface, signature, module)
    kinds = [
        (
            [
                (field.name, field.type.dtype, len(field.type.shape), field.is_written)
                for field in each.tensors
            ],
            each.ints,
        )
        for each in (layout, other)
    ]
    if kinds[0] != kinds[1]:
        raise StepwellError("the model has other results for a size of 1; export it with min=2 for that size")


def _object_file(entries: Entries, machine: Machine) -> bytes:
    """Only the header's functions are global, so a program can link several models."""
    public = entries.finish()
    whole = llvm.parse(str(entries.module), machine.target)
    for part in (*machine.parts, *(llvm.parse(str(module), machine.target) for module in machine.support())):
        whole.link_in(part)
    for function in whole.functions:
        if not function.is_declaration and function.name not in public:
            function.linkage = "internal"
    return bytes(machine.target.emit_object(whole))


def _weights(opened: File, layout: Layout) -> Iterator[bytes]:
    """Each with the strides that the kernels expect."""
    offsets = layout.weight_offsets
    for n, operand in enumerate(layout.interface.weights):
        weight = allocated(operand, torch.device("cpu")).copy_(opened.tensor(operand.name))
        memory = weight.as_strided([weight.numel()], [1]).view(torch.uint8).numpy().tobytes()
        yield memory.ljust(offsets[n + 1] - offsets[n], b"\0")


def _settings(opened: File, target: str | None) -> tuple[Settings, tuple[int, int]]:
    if target not in (None, "cpu", *GPUS):
        raise StepwellError(f"{target!r} is not a target; choose from {', '.join(map(repr, ('cpu', *GPUS)))}")
    major, minor = opened.requirements.capability
    if target not in (None, opened.requirements.target):
        major, minor = GPUS[target].capability if target in GPUS else (0, 0)
    skipped = frozenset(opened.description.skip_passes) & skippable_passes()
    return Settings(target or opened.requirements.target, skip_passes=skipped), (major, minor)


def write_c(
    path: str | os.PathLike[str], output: str | os.PathLike[str] | None, target: str | None
) -> list[Path]:
    opened = File(path)
    stem = Path(path).with_suffix("") if output is None else Path(output)
    stem = stem.with_suffix("") if stem.suffix in _SUFFIXES else stem
    if not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", stem.name):
        raise StepwellError(
            f"{stem.name!r} would begin the names in C, and is no identifier; "
            "give an output such as 'build/model'"
        )
    paths = [stem.with_suffix(suffix) for suffix in _SUFFIXES]
    for each in paths:
        require_writable(each)
        if each.exists() and each.samefile(path):
            raise StepwellError(f"the output would overwrite {each}; name another")
    interface, modules = opened.description.interface, list(map(parse_module, opened.description.graphs))
    for module in modules:
        require_standalone(module)
    settings, capability = _settings(opened, target)
    layout = _layout(stem.name, interface, interface.signatures[0], modules[0])
    machine = Cpu() if settings.target == "cpu" else Gpu()
    entries = Entries(layout, machine)
    for signature, module in zip(interface.signatures, modules, strict=True):
        _require_alike(layout, signature, module)
        buffers, ints = _outputs(signature, module)
        return_own_buffers(module, list(buffers.values()))
        (pipeline := Pipeline(settings)).to_loops(module)
        binaries = {} if settings.target == "cpu" else compile_kernels(module, settings, capability)
        pipeline.to_tiles(module)
        (program,) = module.find(Program)
        with llvm.LOCK:
            machine.add_kernels(module.find(Kernel), binaries)
            entries.add(Compiled(signature, program, list(ints.values())))
    with llvm.LOCK:
        code = _object_file(entries, machine)
    contents = (
        [code],
        [header(layout, settings.target, machine.code_words).encode()],
        _weights(opened, layout),
    )
    with ExitStack() as stack:  # All three are replaced, or none.
        for each, parts in zip(paths, contents, strict=True):
            with stack.enter_context(replacing(each)).open("wb") as file:
                file.writelines(parts)
    return paths
