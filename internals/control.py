"""torch's control flow that has no public name yet."""

from collections.abc import Callable, Sequence
from typing import Any

import torch._higher_order_ops as operators
from torch._higher_order_ops.associative_scan import generic_associative_scan

scan: Callable[..., Any] = operators.scan
map_rows: Callable[..., Any] = operators.map


def scan_as_eager_does(combine: Callable[..., Any], xs: Sequence[Any], more: Sequence[Any]) -> Any:
    """An associative scan along the first dimension, whose steps depend on every bit of the length."""
    return generic_associative_scan(combine, xs, additional_inputs=more)
