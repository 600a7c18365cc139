"""A kind of block: its builder, its parameters, and the values that a sweep draws for them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

from stepwell.cli.benchmark.blocks.block import Block

Values = dict[str, int | str]
Builder = Callable[..., Block]

RAGGED_SHARE = 0.25


@dataclass(frozen=True)
class Size:
    """A parameter that counts towards the volume of a block. The first choice is the default."""

    choices: tuple[int, ...]
    power: int = 1
    """How often it is a factor of the volume, as the side of an image is twice."""
    ragged: bool = True
    """Whether a sweep also draws values between the choices."""
    least: int = 1
    """It is never halved to less than this."""

    def draw(self, random: Random) -> int:
        size = random.choice(self.choices)
        if self.ragged and random.random() < RAGGED_SHARE:
            return max(round(size * random.uniform(0.6, 1)), min(size, self.least))
        return size


class Limit(NamedTuple):
    """The largest volume of a drawn block, and on a CPU of a named one too."""

    gpu: int
    cpu: int

    def on(self, device: str) -> int:
        return self.cpu if device == "cpu" else self.gpu


ELEMENTS = Limit(1 << 27, 1 << 21)
MULTIPLICATIONS = Limit(1 << 37, 1 << 28)

TOKENS = Size((8192, 256, 1024, 2048, 4096, 16384, 32768, 65536, 131072))
WIDTH = Size((1024, 64, 128, 256, 384, 512, 768, 1280, 2048, 3072, 4096, 5120, 8192))
VOCABULARY = Size((50257, 1000, 30522, 32000, 32128, 128256, 151936), ragged=False)
BATCH = Size((64, 1, 2, 8, 16, 32, 128, 256))
CHANNELS = Size((128, 16, 24, 32, 64, 96, 192, 256, 320, 512, 1024, 2048))
SIDE = Size((28, 7, 14, 16, 32, 56, 64, 112, 128), power=2, least=7)


@dataclass(frozen=True)
class Kind:
    name: str
    build: Builder
    parameters: Mapping[str, Size | tuple[int, ...] | tuple[str, ...]]
    """With dynamic shapes, the first is symbolic. Of plain choices too, the first is the default."""
    limit: Limit
    dtypes: tuple[str, ...]
    """Those that a sweep draws on a GPU. A CPU has its own, unless there is no choice."""
    memory_bound: bool
    trains: bool
    dynamic: bool
    trains_on_cpu: bool
    """Whether torch has its backward pass there."""

    @property
    def sizes(self) -> dict[str, Size]:
        return {name: each for name, each in self.parameters.items() if isinstance(each, Size)}

    def trains_on(self, device: str) -> bool:
        return self.trains and (self.trains_on_cpu or device != "cpu")

    def dtypes_on(self, device: str) -> tuple[str, ...]:
        return ("f32", "f32", "bf16") if device == "cpu" and len(self.dtypes) > 1 else self.dtypes

    def defaults(self) -> Values:
        return {
            name: each.choices[0] if isinstance(each, Size) else each[0]
            for name, each in self.parameters.items()
        }

    def draw(self, random: Random) -> Values:
        return {
            name: each.draw(random) if isinstance(each, Size) else each[random.randrange(len(each))]
            for name, each in self.parameters.items()
        }

    def volume(self, values: Values) -> int:
        return math.prod(int(values[name]) ** size.power for name, size in self.sizes.items())

    def shrunk(self, values: Values, volume: int) -> Values:
        """Halves the size that is furthest above its usual range's low end, until the block fits."""
        values, sizes = dict(values), self.sizes
        while self.volume(values) > volume:
            room = {
                name: int(values[name]) / min(size.choices)
                for name, size in sizes.items()
                if int(values[name]) >= 2 * size.least
            }
            if not room:
                break
            name = max(room, key=room.__getitem__)
            values[name] = (int(values[name]) + 1) // 2
        return values


KINDS: dict[str, Kind] = {}


def kind(
    limit: Limit = ELEMENTS,
    *,
    dtypes: tuple[str, ...] = ("bf16", "bf16", "f16", "f32"),
    memory_bound: bool = True,
    trains: bool = True,
    dynamic: bool = True,
    trains_on_cpu: bool = True,
    **parameters: Size | tuple[int, ...] | tuple[str, ...],
) -> Callable[[Builder], Builder]:
    """Declares a builder, which takes a `Factory` and the parameters by name."""

    def register(build: Builder) -> Builder:
        name = build.__name__
        KINDS[name] = Kind(
            name, build, parameters, limit, dtypes, memory_bound, trains, dynamic, trains_on_cpu
        )
        return build

    return register
