"""The two ways in which torch stores a backend's work: `save_cache_artifacts` and `aot_compile`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch._dynamo.aot_compile_types import SerializableCallable
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache, AOTAutogradCacheArtifact
from torch.compiler._cache import CacheArtifactManager

__all__ = [
    "SerializableCallable",
    "is_precompiling",
    "loaded_artifacts",
    "record_artifact",
    "without_torchs_cache",
]

_SET_BY_AOT_COMPILE = (
    *("strict_autograd_cache", "bypass_autograd_cache_key", "bundled_autograd_cache"),
    *("force_non_lazy_backward_lowering", "force_autograd_cache"),
)


def record_artifact(name: str, contents: bytes) -> None:
    """It passes as one of AOTAutograd's. torch refuses a kind that it does not know, and a process may load
    its artifacts before it has imported Stepwell."""
    CacheArtifactManager.record_artifact(AOTAutogradCacheArtifact.type(), name, contents)


def loaded_artifacts(name: str) -> list[Path]:
    """The files that `load_cache_artifacts` has written for that name."""
    return sorted(Path(AOTAutogradCache._get_tmp_dir(), name).glob("*"))


def is_precompiling() -> bool:
    """Whether it is `aot_compile` that calls the backend."""
    wanted = "bundled_autograd_cache", "force_non_lazy_backward_lowering"
    return all(getattr(aot_config, name, False) for name in wanted)


@contextmanager
def without_torchs_cache() -> Iterator[None]:
    """`aot_compile` has AOTAutograd store its graphs, which only Inductor's allow."""
    with aot_config.patch({name: False for name in _SET_BY_AOT_COMPILE if hasattr(aot_config, name)}):
        yield
