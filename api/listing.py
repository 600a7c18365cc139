"""The text of one or more modules at the end of each level."""

from stepwell.backends.compiler import lower_module
from stepwell.dialects.core.errors import StepwellError
from stepwell.dialects.core.function import Function
from stepwell.dialects.core.printer import print_op, print_ops
from stepwell.dialects.core.text import Module
from stepwell.lowering.settings import Observer, Settings

CODE_COMMENTS = {"llvm": ";", "ptx": "//"}


class Listing(Observer):
    """Keeps the latest text of each function by its label. Kernels with one label are one kernel."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.tiled = "cpu" if settings.target == "cpu" else "gpu"
        levels = ["graph", "loop", self.tiled, "llvm", *(["ptx"] if self.tiled == "gpu" else [])]
        self._texts: dict[str, dict[str, str]] = {level: {} for level in levels}
        self._latest: dict[str, dict[str, str]] = {}

    def add(self, module: Module) -> None:
        """Lowers the module in place."""
        lower_module(module, self.settings, self)
        # A module without kernels has no step at the tiled level.
        self._latest[self.tiled] = _by_label(module)
        while self._latest:
            level, texts = self._latest.popitem()
            self._texts[level] |= texts

    def require_level(self, level: str) -> None:
        if level not in self._texts:
            raise StepwellError(
                f"{level!r} is not a level of the target {self.settings.target!r}; "
                f"choose from {', '.join(map(repr, self._texts))}"
            )

    def text(self, level: str) -> str:
        self.require_level(level)
        texts = self._texts[level]
        if comment := CODE_COMMENTS.get(level):
            return "\n".join(f"{comment} kernel {label}\n{text}" for label, text in texts.items())
        return print_ops(()) + "".join(f"\n{text}\n" for text in texts.values())

    def changed(self, level: str, step: str, module: Module) -> None:
        if level in ("graph", "loop"):
            self._latest[level] = _by_label(module)

    def emitted(self, level: str, kernel: str, text: str) -> None:
        self._latest.setdefault(level, {})[kernel] = text


def _by_label(module: Module) -> dict[str, str]:
    return {op.label: print_op(op) for op in module if isinstance(op, Function)}
