"""Delta debugging."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import TypeVar

T = TypeVar("T")


def shrink(items: Sequence[T], fails: Callable[[tuple[T, ...]], bool]) -> tuple[T, ...]:
    """A part of `items` that still fails, and that no single item can be taken from."""
    kept, chunks, fails = tuple(items), 2, cache(fails)
    while len(kept) > 1:
        ends = [len(kept) * n // chunks for n in range(chunks + 1)]
        cuts = list(pairwise(ends))
        if part := next(filter(fails, (kept[start:end] for start, end in cuts)), None):
            kept, chunks = part, 2
        elif rest := next(filter(fails, (kept[:start] + kept[end:] for start, end in cuts)), None):
            kept, chunks = rest, min(max(chunks - 1, 2), len(rest))
        elif chunks < len(kept):
            chunks = min(2 * chunks, len(kept))
        else:
            break
    return kept
