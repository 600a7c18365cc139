"""Shortening a first call: workers start ahead of their jobs, and the garbage collector runs rarely."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from stepwell.backends.compile import workers
from stepwell.backends.compile.kernels import load_toolchain
from stepwell.dialects.core.collector import collecting_rarely

LARGE_GRAPH = 100
"""Nodes, as Dynamo counts them."""


@contextmanager
def warming_up(nodes: int, on_gpu: bool) -> Iterator[None]:
    """Workers start while a large graph is traced."""
    if nodes >= LARGE_GRAPH:
        workers.start(partial(load_toolchain, on_gpu))
    try:
        with collecting_rarely():
            yield
    except KeyboardInterrupt:
        workers.stop()
        raise
