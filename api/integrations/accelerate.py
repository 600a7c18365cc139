"""Making Hugging Face's accelerate, and so its Trainer, accept our name."""

import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

from stepwell.dialects.core.errors import StepwellError

_NAME = "STEPWELL"


def register() -> None:
    """accelerate checks a backend against a closed enum, and not against torch's registry."""
    try:
        from accelerate.utils import DynamoBackend
    except ModuleNotFoundError as error:
        if error.name != "accelerate":
            raise
        raise StepwellError('accelerate is not installed; pip install "stepwell[models]" adds it') from None
    if _NAME not in DynamoBackend:
        member = str.__new__(DynamoBackend, _NAME)
        member._name_ = member._value_ = _NAME
        DynamoBackend._value2member_map_[_NAME] = DynamoBackend._member_map_[_NAME] = member
        DynamoBackend._member_names_.append(_NAME)


class _RegisteringImporter(MetaPathFinder, Loader):
    """Imports accelerate with its usual loader, and then registers."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "accelerate":
            return None
        position = sys.meta_path.index(self)
        del sys.meta_path[position]
        try:
            spec = find_spec(name)
        finally:  # Libraries look for accelerate long before they import it.
            sys.meta_path.insert(position, self)
        if spec is None or spec.loader is None:
            return None
        self.usual, spec.loader = spec.loader, self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__spec__.loader = module.__loader__ = self.usual
        self.usual.exec_module(module)
        register()


def register_on_import() -> None:
    """Imports nothing yet, as a script may first set variables that torch reads when it is imported."""
    if "accelerate" in sys.modules:
        register()
    else:
        sys.meta_path.insert(0, _RegisteringImporter())
