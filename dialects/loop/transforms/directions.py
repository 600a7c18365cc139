"""Letting a memory-bound kernel start where the one before it ended, whose data the L2 cache still holds.

If both ran forwards through more than the cache holds, the second would evict all of that before using it.
"""

from stepwell.dialects.core.module import Module
from stepwell.dialects.host.ops import Launch
from stepwell.dialects.loop.analysis import reusing_contractions
from stepwell.dialects.loop.ops import Kernel, stages_of


def alternate_directions(module: Module, cache_bytes: int) -> None:
    """A kernel's first launch decides for all. Products keep the order that their schedules choose."""
    kernels, decided = {op.label: op for op in module if isinstance(op, Kernel)}, set[Kernel]()
    went_backwards = False
    for launch in module.find(Launch):
        kernel = kernels.get(launch.kernel)
        if kernel is None or 2 * _bytes(kernel) <= cache_bytes:
            continue
        is_product = any(found.is_product for found in reusing_contractions(stages_of(kernel.body)))
        if kernel not in decided and not is_product:
            kernel.backwards = not went_backwards
        decided.add(kernel)
        went_backwards = kernel.backwards


def _bytes(kernel: Kernel) -> int:
    on_device = (buffer for buffer in kernel.body.arguments if not buffer.tensor.on_host)
    return sum(kernel.hint(buffer.tensor.numel) * buffer.dtype.bytes for buffer in on_device)
