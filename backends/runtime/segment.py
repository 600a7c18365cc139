"""A segment, which is a sequence of launches with no Python between them, as the backends see it."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, TypeAlias

from stepwell.backends.llvm.code import I64, Code, Register
from stepwell.backends.llvm.indices import Indices
from stepwell.dialects.core.index import Index, Symbol, evaluate
from stepwell.dialects.core.ir import Value, symbols_in
from stepwell.dialects.host.ops import Alloc, Arena, Launch

SEGMENT_SYMBOL = "stepwell.segment"
"""The name of a segment's native function, which no kernel can have."""

Run: TypeAlias = Callable[[tuple[int, ...], Sequence[Any]], None]
"""Runs a segment, given the values of its `sizes` and a tensor for each of its `buffers`."""


def _evaluated(index: Index, sizes: list[Symbol], values: tuple[int, ...]) -> tuple[int]:
    return (evaluate(index, dict(zip(sizes, values, strict=True))),)


class Segment:
    def __init__(self, launches: list[Launch]) -> None:
        self.launches = launches
        used = dict.fromkeys(buffer for launch in launches for buffer in launch.buffers)
        self.parts = {b: alloc for b in used if (alloc := b.defined_by(Alloc)) and alloc.arena}
        """The buffers that are part of the arena, or of a bundle of saved tensors."""
        wholes = dict.fromkeys(map(self.whole_of, used))
        self.buffers = [buffer for buffer in wholes if not buffer.defined_by(Arena)]
        arenas = wholes.keys() - self.buffers
        launches[0].require(len(arenas) <= 1, "a run of launches has one arena")
        self.arena = next(iter(arenas), None)
        self.arena_bytes: Index = self.arena.shape[0] if self.arena else 0
        mentioned = (self.arena_bytes, *(launch.sizes for launch in launches))
        self.sizes: list[Symbol] = sorted(set(symbols_in(mentioned)), key=str)

        self.arena_size = lru_cache(maxsize=64)(partial(_evaluated, self.arena_bytes, self.sizes))
        """The arena's shape, given the values of the sizes."""

    def whole_of(self, buffer: Value) -> Value:
        alloc = self.parts.get(buffer)
        return alloc.arena if alloc and alloc.arena else buffer

    @property
    def frame_words(self) -> int:
        """Native code takes a frame of 64-bit words: the sizes, the buffers' addresses and the arena's."""
        return len(self.sizes) + len(self.buffers) + 1


class FrameReader:
    """Emits the arguments of each launch, from a segment's frame."""

    def __init__(self, segment: Segment, code: Code, frame: Register) -> None:
        self.segment, self.code, self.frame = segment, code, frame
        self.indices = Indices(code)
        self.words = {item: n for n, item in enumerate([*segment.sizes, *segment.buffers])}
        for size in segment.sizes:
            self.indices.bind(size, self._word(self.words[size]))
        self.array = code.stack(
            I64, max(len(launch.sizes) + len(launch.buffers) for launch in segment.launches)
        )

    def _word(self, n: int) -> Register:
        return self.code.load(self.code.element_at(self.frame, n, I64), typ=I64)

    def address(self, buffer: Value) -> Register:
        if alloc := self.segment.parts.get(buffer):
            start = self._word(self.words.get(self.segment.whole_of(buffer), self.segment.frame_words - 1))
            return self.code.add(start, self.indices.value(alloc.offset))
        return self._word(self.words[buffer])

    def arguments(self, launch: Launch) -> Register:
        """An array of the launch's sizes and then its buffers' addresses, which lasts until the next."""
        for n, word in enumerate(
            [*map(self.indices.value, launch.sizes), *map(self.address, launch.buffers)]
        ):
            self.code.store(word, self.code.element_at(self.array, n, I64))
        return self.array
