"""What `stepwell.inspect` returns."""

from dataclasses import dataclass

from stepwell.frontend.fallback import Fallback
from stepwell.listing import Listing


@dataclass(frozen=True)
class Kernel:
    name: str
    launches: int
    """How many places in the program launch it. Identical kernels are compiled once."""


@dataclass(frozen=True, repr=False)
class Report:
    kernels: tuple[Kernel, ...]
    """In the order of their first launches."""
    fallbacks: tuple[Fallback, ...]
    _graphs: int
    _listing: Listing

    def ir(self, level: str) -> str:
        """The text at the end of "graph", "loop", "gpu", "llvm" or "ptx". The CPU has "cpu" and no "ptx"."""
        return self._listing.text(level)

    def __repr__(self) -> str:
        launches = sum(kernel.launches for kernel in self.kernels)
        return "\n".join(
            [
                f"target: {self._listing.settings.target}",
                f"graphs: {self._graphs}",
                f"kernels: {len(self.kernels)} (launches: {launches})",
                *(f"  {kernel.launches:3} x {kernel.name}" for kernel in self.kernels),
                f"fallbacks: {len(self.fallbacks)}",
                *(f"  {fallback}" for fallback in self.fallbacks),
            ]
        )
