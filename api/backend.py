"""The entry point, which torch imports when it first meets `backend="stepwell"`."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from stepwell.frontend.backend import make_backend
from stepwell.frontend.environment import with_environment
from stepwell.frontend.precompiled import precompile
from stepwell.internals.artifacts import is_precompiling


def stepwell_backend(
    gm: fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(..., backend="stepwell")` calls for each graph."""
    parsed = with_environment(mode, options)
    if is_precompiling():
        return precompile(gm, example_inputs, parsed)
    return make_backend(parsed)(gm, example_inputs)


if (_destination := os.environ.get("STEPWELL_REPORT", "")) not in ("", "0"):
    from stepwell.report.watching import report_at_exit

    report_at_exit(_destination)
