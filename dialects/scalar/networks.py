"""Batcher's bitonic network, which sorts a power of two of integers in a fixed sequence of exchanges."""

from collections.abc import Iterator

import numpy as np

from stepwell.dialects.core.arrays import Array
from stepwell.dialects.core.index import Index
from stepwell.dialects.core.types import DType


def fits_network(dtype: DType, length: Index) -> bool:
    return dtype in (DType.I32, DType.I64) and isinstance(length, int) and length.bit_count() == 1


def network_length(length: int) -> int:
    """That of the shortest network with room for `length` values."""
    return 1 << max(length - 1, 0).bit_length()


def network_steps(length: int, bitonic: bool) -> Iterator[tuple[int, int]]:
    """Each step as `run, distance`. It orders the pairs of positions that differ in the bit `distance`.

    A pair descends if its positions have the bit `run`. A `bitonic` row needs only the last run's steps.
    """
    levels = length.bit_length() - 1
    for level in [levels] if bitonic else range(1, levels + 1):
        for bit in reversed(range(level)):
            yield 1 << level, 1 << bit


def sorted_along(x: Array, dim: int, bitonic: bool) -> Array:
    """The reference. A row that is wrongly called `bitonic` comes out as it would from a machine."""
    if not bitonic:
        return np.sort(x, dim)
    rows = np.moveaxis(x, dim, -1)
    for _, distance in network_steps(x.shape[dim], bitonic):
        pairs = rows.reshape(-1, 2, distance)
        rows = np.stack([pairs.min(1), pairs.max(1)], 1).reshape(rows.shape)
    return np.moveaxis(rows, -1, dim)
