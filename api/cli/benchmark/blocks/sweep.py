"""Drawing blocks from a seed."""

from collections.abc import Sequence
from random import Random

from stepwell.cli.benchmark.blocks.kind import Kind
from stepwell.cli.benchmark.blocks.kinds import KINDS
from stepwell.cli.benchmark.blocks.spec import Spec
from stepwell.dialects.core.errors import StepwellError

TRAINING_SHARE, DYNAMIC_SHARE = 0.5, 0.2
LEAST_SHARES = 1 / 8, 1 / 8, 1 / 8, 1 / 64, 1 / 4096
"""Of a kind's largest volume, one of which a block must reach. Most blocks should fill the device."""
ATTEMPTS = 30


def _draw(kind: Kind, random: Random, device: str) -> Spec:
    least = kind.limit.gpu * random.choice(LEAST_SHARES)
    candidates = [kind.draw(random) for _ in range(ATTEMPTS)]
    values = next((each for each in candidates if kind.volume(each) >= least), candidates[0])
    # A CPU gets the same mixture of small and large blocks, scaled down.
    volume = min(kind.volume(values), kind.limit.gpu) * kind.limit.on(device) // kind.limit.gpu
    values = kind.shrunk(values, volume)
    trains, dynamic = random.random() < TRAINING_SHARE, random.random() < DYNAMIC_SHARE
    can_be_symbolic = kind.dynamic and next(iter(values.values())) != 1  # Dynamo specialises a size of 1.
    dtype = random.choice(kind.dtypes_on(device))
    return Spec(kind.name, values, dtype, trains and kind.trains_on(device), dynamic and can_be_symbolic)


def draw_blocks(count: int, seed: int, names: Sequence[str], memory_bound: bool, device: str) -> list[Spec]:
    """No kind comes again before all have come. A longer sweep starts with the blocks of a shorter one."""
    for name in names:
        if name not in KINDS:
            raise StepwellError(f"{name!r} is not a kind of block; choose from {', '.join(KINDS)}")
    kinds = [kind for kind in KINDS.values() if kind.name in names or not names]
    kinds = [kind for kind in kinds if kind.memory_bound or not memory_bound]
    if not kinds:
        raise StepwellError(f"none of {', '.join(names)} is memory-bound")
    random, drawn = Random(seed), dict[str, Spec]()
    for _ in range(count * ATTEMPTS):
        for kind in random.sample(kinds, len(kinds)):
            spec = _draw(kind, random, device)
            drawn[str(spec)] = spec
            if len(drawn) == count:
                return list(drawn.values())
    raise StepwellError(f"found only {len(drawn)} different blocks of those kinds; ask for fewer")
