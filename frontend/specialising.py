"""What only a call shows, as Dynamo does not tell us: TF32 flags, and which inputs are weights."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from stepwell.backends.compiler import Executable
from stepwell.dialects.core.types import DType
from stepwell.dialects.graph.algebra import Convolution, Matmul
from stepwell.dialects.graph.ops import Func, Update
from stepwell.frontend.program import Imported


def _tf32_flags() -> tuple[bool, bool]:
    backends: Any = torch.backends
    return backends.cuda.matmul.fp32_precision == "tf32", backends.cudnn.conv.fp32_precision == "tf32"


def _float32_products(imported: Imported) -> list[Matmul | Convolution]:
    ops = imported.module.walk() if imported.device.type == "cuda" else ()
    return [op for op in ops if isinstance(op, Matmul | Convolution) and op.operands[0].dtype is DType.F32]


def _freeze(imported: Imported, inputs: Sequence[Any]) -> None:
    for func in imported.module.find(Func):
        updated = {update.argument for update in func.body.find(Update)}
        pairs = enumerate(zip(func.body.arguments, inputs, strict=True))
        func.frozen = tuple(
            n for n, (a, x) in pairs if isinstance(x, torch.nn.Parameter) and a not in updated
        )


def specialised(
    imported: Imported,
    import_again: Callable[[], Imported],
    build: Callable[[Imported], Executable],
    freeze: bool,
) -> Executable:
    """Builds the graph, and again whenever the flags that it depends on take values that are new to it."""
    follows_flags, freeze = bool(_float32_products(imported)), freeze and imported.kind == "inference"
    if not follows_flags and not freeze:
        return build(imported)
    unused, built = [imported], dict[object, Executable]()

    def variant(inputs: Sequence[Any]) -> Executable:
        flags = _tf32_flags() if follows_flags else (False, False)
        if flags not in built:
            graph = unused.pop() if unused else import_again()
            for product in _float32_products(graph):
                product.tf32 = flags[isinstance(product, Convolution)]
            if freeze:
                _freeze(graph, inputs)
            built[flags] = build(graph)
        return built[flags]

    if not freeze:
        variant(())
    return lambda sizes, inputs: variant(inputs)(sizes, inputs)
