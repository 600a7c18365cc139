"""The time of a memory-bound kernel on a GPU, from counts of what its blocks do.

The constants are fitted to timings by `stepwell fit`. The formulas take arrays as well as numbers, for that.
"""

from dataclasses import dataclass
from typing import Any

from stepwell.dialects.loop.costs import Bounds
from stepwell.dialects.targets.gpu import WARPGROUP, Gpu
from stepwell.dialects.tile.layout import WARP

MOST_WARPS, MOST_BLOCKS, REGISTERS, MOST_REGISTERS = 64, 32, 1 << 16, 255
"""What one multiprocessor holds, and one thread."""


@dataclass(slots=True)
class Counts:
    blocks: float
    warps: float
    occupancy: float
    memory: float = 0
    """The bytes that the whole kernel moves."""
    stored: float = 0
    """Those of them that it stores."""
    reads_weights: float = 0
    """Whether they are a matrix of weights, which no cache holds."""

    # For each block.
    loaded_sectors: float = 0
    stored_sectors: float = 0
    lines: float = 0
    requests: float = 0
    """The cache lines that its warps' instructions name, each time again."""
    shared: float = 0
    steps: float = 1
    """Of its longest loop."""
    waits: float = 0
    """How often it waits for loads, one after another."""
    prefetched: float = 0
    """Those waits whose data was asked for ahead."""
    barriers: float = 0

    # For each thread.
    arithmetic: float = 0
    accesses: float = 0
    exchanges: float = 0
    """Shuffles, and accesses of shared memory."""
    serial_exchanges: float = 0
    """Those that wait for one another."""
    loaded_words: float = 0
    small_words: float = 0
    """Of the tensors that stay in the L1 cache."""
    accumulators: float = 0
    widest: float = 1
    """Its elements of the largest tile."""
    kept: float = 0
    """The elements that it loads before a reduction, and needs again after it."""
    gathered: float = 0
    """The partial results of other warps that it loads at once."""


@dataclass(frozen=True)
class Constants:
    """Times are in cycles."""

    launch: float = 1520
    block_start: float = 148
    block_dispatch: float = 9.96
    """What a multiprocessor needs between the starts of two blocks."""
    tail: float = 0.325
    """The share of a block's own time during which the last blocks leave the machine idle."""
    sharpness: float = 4.41
    """Bounds that are close hinder each other. They join in a norm with this exponent."""

    loading: float = 0.962
    storing: float = 0.818
    """The time of memory's bytes, as a multiple of the nominal one."""
    partial_lines: float = 0.228
    """What memory loses if a block uses only part of each cache line."""
    held_share: float = 0.394
    """The share of the L2 cache that keeps data from one kernel to the next."""
    loaded_sector: float = 0.9
    stored_sector: float = 0.777
    line: float = 0.678
    request: float = 1.29
    alone: float = 1.06
    """The time of the L2 cache for one multiprocessor by itself, as a share of that while all ask."""

    memory_latency: float = 1700
    cache_latency: float = 175
    prefetched: float = 0.5
    """The share of a wait that is left after a prefetch."""
    prefetching: float = 0.5
    """The share by which prefetches add to the requests."""
    unrolled: float = 76.1
    """The instructions to which the assembler unrolls a loop without barriers, so that its loads overlap."""
    own_sector: float = 1.16
    locked_sector: float = 0.387
    locked_issue: float = 0.264
    """With barriers in its loop, a block does not load and compute at the same time."""
    barrier: float = 75.5
    serial_exchange: float = 11.9
    serial_instruction: float = 0.895
    first_instruction: float = 2.41
    """For code that a multiprocessor has yet to fetch."""

    arithmetic: float = 0.843
    access: float = 2.73
    exchange: float = 2.02
    thread_start: float = 28.4
    spill: float = 10
    """In issue slots."""

    spare_registers: float = 8.64
    per_loaded_word: float = 0.762
    per_small_word: float = 0.786
    per_accumulator: float = 2.49
    per_element: float = 0.218
    per_kept: float = 0.321
    per_access: float = 0.179
    per_gathered: float = 0.943
    per_root_of_instructions: float = 0.937
    needed_share: float = 0.8
    """The assembler takes more registers than it needs, if it may."""


FITTED = Constants()
MISJUDGED = 0.87, 1.0, 1.15, 1.3
"""The assembler's registers are about so many times the estimate. A schedule should be good for them all."""


def _least(a: Any, b: Any) -> Any:
    return (a + b - abs(a - b)) / 2


def _most(a: Any, b: Any) -> Any:
    return (a + b + abs(a - b)) / 2


def _allowed_registers(n: Counts) -> Any:
    return _least(REGISTERS / (WARP * n.warps * n.occupancy), MOST_REGISTERS)


def _wanted_registers(n: Counts, c: Constants) -> Any:
    words = c.per_loaded_word * n.loaded_words + c.per_small_word * n.small_words + c.per_kept * n.kept
    code = c.per_access * n.accesses / n.steps + c.per_root_of_instructions * (n.arithmetic / n.steps) ** 0.5
    return c.spare_registers + words + code + c.per_accumulator * n.accumulators + c.per_element * n.widest


def registers(n: Counts, c: Constants = FITTED, factor: float = 1) -> Any:
    """Those that the assembler gives each thread."""
    gathering = c.spare_registers + c.per_gathered * _least(n.gathered, MOST_REGISTERS)
    return _least(factor * _most(_wanted_registers(n, c), gathering), _allowed_registers(n))


def bounds(n: Counts, gpu: Gpu, c: Constants = FITTED, known_registers: Any = None) -> Bounds:
    hits = (1 - n.reads_weights) / (1 + (n.memory / (c.held_share * gpu.cache_bytes)) ** 4)
    prefetched, locked = n.prefetched / _most(n.waits, 1), _least(n.barriers // n.steps, 1)

    # What one block asks of its multiprocessor's share of each resource.
    sectors = n.loaded_sectors + n.stored_sectors
    waste = 1 + c.partial_lines * (4 * n.lines / _most(sectors, 1) - 1)
    whole = (c.loading * (n.memory - n.stored) + c.storing * n.stored) / gpu.memory_bytes
    memory = whole * waste * (1 - hits) * gpu.multiprocessors / n.blocks
    cache = c.loaded_sector * n.loaded_sectors + c.stored_sector * n.stored_sectors + c.line * n.lines
    requests = _most(c.request * n.requests, c.alone * cache) * (1 + c.prefetching * prefetched)
    spilled = _most(c.needed_share * _wanted_registers(n, c) - _allowed_registers(n), 0)
    instructions = c.thread_start + c.arithmetic * n.arithmetic + c.access * n.accesses
    instructions = instructions + c.exchange * n.exchanges + c.spill * spilled * n.steps
    issue = instructions * n.warps / WARPGROUP + c.block_dispatch

    # How long it takes by itself.
    overlap = _least(_most(c.unrolled * (1 - locked) * n.steps / instructions, 1), n.steps)
    waiting = n.waits / overlap * (hits * c.cache_latency + (1 - hits) * c.memory_latency)
    waiting = waiting + (c.own_sector + locked * c.locked_sector) * sectors
    alone = c.block_start + waiting * (1 - prefetched * (1 - c.prefetched)) + locked * c.locked_issue * issue
    alone = alone + c.barrier * n.barriers + c.serial_exchange * n.serial_exchanges
    alone = alone + c.serial_instruction * instructions

    def joined(*limits: Any) -> Any:
        return sum(limit**c.sharpness for limit in limits) ** (1 / c.sharpness)

    def wave(blocks: Any) -> Any:
        """With so many blocks on a multiprocessor, on average."""
        most = -(-blocks // 1)
        return joined(blocks * memory, blocks * cache, most * requests, most * issue, _least(most, 1) * alone)

    def all_waves(held: Any) -> Any:
        fitting = _least(
            REGISTERS // (-(-held // 8) * 8 * WARP * n.warps), gpu.shared_bytes // (n.shared + 1024)
        )
        resident = _most(_least(fitting, _least(MOST_WARPS // n.warps, MOST_BLOCKS)), 1)
        return each // resident * wave(resident) + wave(each % resident)

    each = n.blocks / gpu.multiprocessors
    guesses = [registers(n, c, f) for f in MISJUDGED] if known_registers is None else [known_registers]
    fixed = c.launch + c.tail * alone + c.first_instruction * instructions / n.steps
    spread = joined(whole * (1 - hits), each * issue, whole / 2)
    return Bounds(
        cycles=fixed + sum(map(all_waves, guesses)) / len(guesses),
        cycles_if_spread=c.launch + 2 * c.memory_latency + spread,
        memory=whole,
    )
