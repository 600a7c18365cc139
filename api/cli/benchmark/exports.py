"""The compilers that work ahead of time, `stepwell.export` and AOTInductor. The first call exports."""

import copy
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import stepwell
from stepwell.cli.benchmark.results import INDUCTOR, STEPWELL, Compiler
from stepwell.cli.benchmark.steps import Training, Workload
from stepwell.internals.aot_inductor import Packaged
from stepwell.internals.tensors import leaves

AHEAD_OF_TIME = Compiler(STEPWELL, "export"), Compiler(INDUCTOR, "aot")
_CACHE = "past_key_values"


def _tensors_of(cache: Any) -> list[dict[str, torch.Tensor]]:
    layers = () if cache is None else cache.layers
    return [{name: x for name, x in vars(layer).items() if torch.is_tensor(x)} for layer in layers]


class _Exportable(torch.nn.Module):
    """It gives only tensors, and takes those of a static cache as inputs to update."""

    def __init__(self, model: Callable[..., Any], cache: Any) -> None:
        super().__init__()
        self.model, self.cache = model, cache

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any], cached: list[Any]) -> list[torch.Tensor]:
        if cached:
            kwargs = {**kwargs, _CACHE: (cache := copy.copy(self.cache))}
            cache.layers = list(map(copy.copy, cache.layers))
            for layer, tensors in zip(cache.layers, cached, strict=True):
                vars(layer).update(tensors)
        return list(filter(torch.is_tensor, leaves(self.model(*args, **kwargs))))


class Exporter:
    def __init__(self, family: str, workload: Workload, is_dynamic: bool) -> None:
        if is_dynamic or isinstance(workload, Training) or not workload.repeats_shapes:
            raise stepwell.StepwellError("an export is timed only for inference with fixed shapes")
        self._family, self._options = family, {"fallback": workload.fallback}
        self._reloads: list[Callable[[], None]] = []

    def __call__(self, model: Callable[..., Any]) -> Callable[..., Any]:
        run, cached = None, []

        def forward(*args: Any, **kwargs: Any) -> Any:
            nonlocal run, cached
            cache = kwargs.pop(_CACHE, None)
            if run is None:
                cached = _tensors_of(cache)
                run = self._exported(_Exportable(model, cache), (args, kwargs, cached))
            return run(args, kwargs, cached)

        return forward

    def _exported(self, module: _Exportable, arguments: tuple[Any, ...]) -> Any:
        run: Any
        load_weights: Callable[..., None]
        with tempfile.TemporaryDirectory() as folder:
            if self._family == STEPWELL:
                stepwell.export(
                    module, arguments, path := Path(folder, "model.stepwell"), options=self._options
                )
                run = stepwell.load(path)
                load_weights = partial(run.load_weights, strict=False)
            else:
                packaged = Packaged(torch.export.export(module, arguments), Path(folder))
                run, load_weights = packaged.run, packaged.load_weights
        self._reloads.append(lambda: load_weights(dict(module.named_parameters(remove_duplicate=False))))
        return run

    def reload_weights(self) -> None:
        """An export has its own copy of them."""
        for reload in self._reloads:
            reload()
