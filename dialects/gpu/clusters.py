"""Clusters: two blocks that work on neighbouring output tiles, and fetch their common operand once.

Below the largest tiles, a product waits for the L2 cache and not for the tensor cores. The pass `pipeline`
lets the blocks take turns to fetch a common tile, which TMA multicasts into the shared memory of both.
"""

from functools import partial
from itertools import dropwhile
from operator import is_not

from stepwell.dialects.core.index import Symbol, fresh_symbol, is_multiple
from stepwell.dialects.core.ir import Block, Value
from stepwell.dialects.core.slicing import backward_slice
from stepwell.dialects.gpu import ops as gpu
from stepwell.dialects.targets.gpu import Feature
from stepwell.dialects.tile.declining import Declined, declining
from stepwell.dialects.tile.ops import For, Kernel


def form_clusters(kernel: Kernel) -> None:
    if (name := kernel.schedule.cluster) and is_on_grid(kernel, name):
        with declining(kernel, "cluster"):
            _form(kernel, name)


def is_on_grid(kernel: Kernel, name: str) -> bool:
    return name in kernel.schedule.grid or any(axis.name == f"{name}_block" for axis in kernel.grid)


def _form(kernel: Kernel, name: str) -> None:
    if not gpu.target_of(kernel).has(Feature.CLUSTERS):
        raise Declined(f"{kernel.schedule.target} has no clusters")
    axis = next((axis for axis in kernel.grid if axis.name == f"{name}_block"), None)
    names, size = kernel.names, kernel.schedule.cluster_size
    if axis is None or not is_multiple(axis.size, size):
        raise Declined(f"the tiles along {name} are not known to be a multiple of {size}")
    pair, rank = fresh_symbol(f"{name}_pair", axis.size // size, names), fresh_symbol("rank", size, names)
    body, values = Block(), dict[Value, Value]()
    work = list(dropwhile(partial(is_not, gpu.first_op_of_work(kernel)), kernel.body))
    for op in work:
        body.insert(op.clone(values, {axis: size * pair + rank}))
    differing = _following_from(rank, body)
    common = [fetch for fetch in body.find(gpu.Fetch) if not fetch.symbols & differing]
    is_in_step = not any(loop.symbols & differing for loop in body.find(For))
    for op in work if common and is_in_step else body:
        op.erase()
    if not common:
        raise Declined(f"TMA fetches no operand that is the same all along {name}")
    if not is_in_step:
        raise Declined(f"the length of a loop varies along {name}")
    kernel.body.insert(gpu.Cluster(rank))
    for op in body:
        kernel.body.insert(op)
    for fetch in common:
        fetch.multicast = True
    kernel.grid = tuple(pair if each is axis else each for each in kernel.grid)


def _following_from(symbol: Symbol, body: Block) -> set[Symbol]:
    """The symbols whose values depend on this one's, also through data that it selects."""
    found = {symbol}
    for op in body.walk():
        if op.declared and any(each.symbols & found for each in backward_slice([op])):
            found.update(op.declared)
    return found
