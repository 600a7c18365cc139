"""What only a call shows, as Dynamo does not tell us: TF32 flags, which inputs are weights, and which
gradients are missing."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from stepwell.backends.compile.driver import Executable
from stepwell.backends.compile.warmup import warming_up
from stepwell.dialects.core.types import DType
from stepwell.dialects.graph.algebra import Convolution, Matmul
from stepwell.dialects.graph.ops import Func, Update
from stepwell.dialects.graph.tangents import drop_missing_tangents, is_missing
from stepwell.dialects.host.ops import entry_of
from stepwell.frontend.importer.imported import Imported
from stepwell.internals.modes import outside_tracing


def tf32_flags(are_followed: bool = True) -> tuple[bool, bool]:
    """A graph that does not follow them is built once, as if they were off."""
    # The variable overrules torch's flags inside cuBLAS and cuDNN.
    if not are_followed or os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return False, False
    backends: Any = torch.backends
    products = backends.cuda.matmul.fp32_precision == "tf32"
    # Without cuDNN, eager's convolutions are cuBLAS's products.
    return products, backends.cudnn.conv.fp32_precision == "tf32" if backends.cudnn.enabled else products


def float32_products(imported: Imported) -> list[Matmul | Convolution]:
    """The ops that follow the TF32 flags."""
    ops = imported.module.walk() if imported.device.type == "cuda" else ()
    return [op for op in ops if isinstance(op, Matmul | Convolution) and op.operands[0].dtype is DType.F32]


@dataclass(frozen=True)
class Variant:
    tf32: tuple[bool, bool]
    """For matrix products, and for convolutions."""
    weights: tuple[int, ...]
    """The inputs to freeze."""
    missing: tuple[int, ...] = ()
    """The tangents that autograd has no gradient for."""

    def applied_to(self, imported: Imported) -> Imported:
        for_matmuls, for_convolutions = self.tf32
        for product in float32_products(imported):
            product.tf32 = for_convolutions if isinstance(product, Convolution) else for_matmuls
        func = entry_of(imported.module)
        assert isinstance(func, Func)
        if self.missing:
            drop_missing_tangents(func, imported.tangents, frozenset(self.missing))
        updated = {update.argument for update in func.body.find(Update)}
        func.frozen = tuple(n for n in self.weights if func.body.arguments[n] not in updated)
        return imported


def _with_gaps(executable: Executable, imported: Imported, missing: tuple[int, ...]) -> Executable:
    """Gives None for each gradient that the variant does not compute."""
    gaps = [n for n, sources in enumerate(imported.result_sources) if is_missing(sources, frozenset(missing))]

    def run(sizes: Sequence[int], inputs: Sequence[Any]) -> tuple[list[Any], list[int]]:
        buffers, ints = executable(sizes, inputs)
        for position in gaps:
            buffers.insert(position, None)
        return buffers, ints

    return run if gaps else executable


def specialised(
    build: Callable[[Variant], Executable], imported: Imported, follows_flags: bool, freeze: bool
) -> Executable:
    """Builds a graph, and again whenever a call shows something that it depends on and is new to it."""
    built: dict[object, Executable] = {}
    tangents = imported.tangents

    def variant(inputs: Sequence[Any]) -> Executable:
        key = flags, missing = tf32_flags(follows_flags), tuple([n for n in tangents if inputs[n] is None])
        if key not in built:
            weights = (n for n, x in enumerate(inputs) if freeze and isinstance(x, torch.nn.Parameter))
            with outside_tracing(), warming_up(0, False):
                built[key] = _with_gaps(build(Variant(flags, tuple(weights), missing)), imported, missing)
        return built[key]

    if not (freeze or tangents):
        first = variant(())
        if not follows_flags:
            return first
    return lambda sizes, inputs: variant(inputs)(sizes, inputs)
