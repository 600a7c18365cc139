"""What importing a graph gives."""

from dataclasses import dataclass

import torch

from stepwell.dialects.core.module import Module
from stepwell.frontend.calls.convention import Convention
from stepwell.frontend.importer.fallback import Fallback


@dataclass(frozen=True)
class Imported:
    module: Module
    """Holds one `graph.func`, behind those of its regions."""
    kind: str
    """One of "inference", "forward" and "backward"."""
    device: torch.device
    fallbacks: tuple[Fallback, ...]
    convention: Convention
    tangents: tuple[int, ...] = ()
    """The arguments of a backward function that may be None, as a gradient is missing."""
    result_sources: tuple[frozenset[int], ...] = ()
    """For each buffer that it returns, the tangents that it is computed from."""
