"""What users have added to the compiler.

No cache needs a key for their code. Kernels are cached by their text, which is taken once the last such pass
has run, and whole graphs are not cached while anything is registered.
"""

from stepwell.dialects.core.errors import StepwellError
from stepwell.dialects.core.module import Module
from stepwell.dialects.core.passes import Pass
from stepwell.lowering.settings import LEVELS

PASSES: dict[str, list[Pass[Module]]] = {level: [] for level in LEVELS}
REGISTERED: list[object] = []
"""Every extension, of passes or of the frontend."""


class ExtensionFailed(StepwellError):
    """A mistake in a user's extension. The message points at their line."""


def in_use() -> bool:
    return bool(REGISTERED)


def reach_tiles() -> bool:
    return bool(PASSES["gpu"] or PASSES["cpu"])
