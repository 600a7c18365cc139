"""Fusion: which nests share a kernel, and the order in which kernels run."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

import networkx as nx

from stepwell.dialects.core.index import product
from stepwell.dialects.core.ir import Value
from stepwell.dialects.core.remarks import remark
from stepwell.dialects.host.ops import Program
from stepwell.dialects.loop.dead_code import remove_dead_stores
from stepwell.dialects.loop.fusion.chains import chains_with_a_common_factor, plan_chains, share_stages
from stepwell.dialects.loop.fusion.legality import (
    SMALL_KERNEL,
    Plan,
    plan_columns,
    plan_merge,
    plan_products,
    plan_prologue,
    plan_readers,
    plan_reductions,
    plan_siblings,
    plan_total,
)
from stepwell.dialects.loop.fusion.moves import Refusal, Summary, merge
from stepwell.dialects.loop.fusion.unequal import (
    fold_projections,
    is_small,
    plan_projections,
    plan_side_by_side,
)
from stepwell.dialects.loop.ops import Nest, Stage, nests_by_segment

log = logging.getLogger("stepwell.fusion")

SMALL_FLAT_KERNEL = 1 << 22
"""`SMALL_KERNEL` for a nest that makes one flat pass over arguments, as an optimizer's nests do."""
NEIGHBOURS_TRIED = 4


class _Dependencies:
    """The nests seen so far, by position, with an edge wherever one must run before another."""

    def __init__(self, program: Program, plan: Plan) -> None:
        self.program, self.plan = program, plan
        self.graph: nx.DiGraph[int] = nx.DiGraph()
        self.nests: dict[int, Summary] = {}
        self.merged_into: dict[int, int] = {}
        self.writer: dict[Value, int] = {}
        self.readers: dict[Value, list[int]] = defaultdict(list)
        self.by_domain: dict[object, list[int]] = defaultdict(list)

    def current(self, node: int) -> int:
        while node in self.merged_into:
            node = self.merged_into[node]
        return node

    def add(self, node: int, nest: Summary) -> None:
        earlier = [self.writer[buffer] for buffer in (*nest.reads, *nest.writes) if buffer in self.writer]
        earlier += [reader for buffer in nest.writes for reader in self.readers.pop(buffer, ())]
        self.nests[node] = nest
        self.graph.add_node(node)
        self.graph.add_edges_from((self.current(other), node) for other in earlier)
        self.writer.update(dict.fromkeys(nest.writes, node))
        for buffer in nest.reads:
            self.readers[buffer].append(node)

    def producers(self, node: int) -> list[int]:
        reads = self.nests[node].reads
        return sorted(
            (p for p in self.graph.predecessors(node) if self.nests[p].writes & reads), reverse=True
        )

    def small_siblings(self, node: int) -> list[int]:
        nest = self.nests[node]
        sizes = tuple(axis.size for axis in nest.axes)
        # A flat pass over arguments waits for no other nest, and suits any schedule.
        is_flat = len(sizes) == 1 and all(buffer.op is None or not buffer.rank for buffer in nest.reads)
        # Fusing makes it run earlier, so results that are larger than their sources would raise peak memory.
        is_flat = is_flat and self._bytes(nest.writes) <= self._bytes(nest.reads)
        limit = SMALL_FLAT_KERNEL if is_flat else SMALL_KERNEL
        if not nest.is_pointwise or self.program.hint(product(sizes)) > limit:
            return []
        recent = [self.current(other) for other in self.by_domain[sizes][-NEIGHBOURS_TRIED:]]
        self.by_domain[sizes].append(node)
        return [other for other in dict.fromkeys(reversed(recent)) if other < node]

    def recent_small_ones(self, node: int) -> list[int]:
        earlier = dict.fromkeys(map(self.current, range(node - 1, max(node - NEIGHBOURS_TRIED, 0) - 1, -1)))
        small = (other for other in earlier if other < node and is_small(self.nests[other]))
        return list(small) if is_small(self.nests[node]) else []

    def _bytes(self, buffers: Iterable[Value]) -> int:
        return sum(self.program.hint(buffer.tensor.numel) * buffer.dtype.bytes for buffer in buffers)

    def _sharing_an_input(self, node: int) -> list[int]:
        readers = (
            reader for buffer in self.nests[node].reads for reader in self.readers[buffer][-NEIGHBOURS_TRIED:]
        )
        return sorted({other for other in map(self.current, readers) if other < node}, reverse=True)

    def products_beside(self, node: int) -> list[int]:
        others = self._sharing_an_input(node)
        return [other for other in others if self.nests[node].contracts and self.nests[other].contracts]

    def reductions_beside(self, node: int) -> list[int]:
        def reduces(number: int) -> bool:
            return self.nests[number].streams and any(stage.reduce for stage in self.nests[number].stages)

        others = [*self._sharing_an_input(node), *self.producers(node)] if reduces(node) else []
        return list(filter(reduces, dict.fromkeys(others)))

    def readers_beside(self, node: int) -> list[int]:
        """Only near ones, as a result that is made much earlier than it is needed raises peak memory."""
        near = (other for other in self._sharing_an_input(node) if node - other <= NEIGHBOURS_TRIED)
        return [other for other in near if self.nests[node].is_pointwise or self.nests[other].is_pointwise]

    def try_merge(self, first: int, second: int) -> bool:
        try:
            move = self.plan(self.nests[first], self.nests[second], self.program)
            if nx.has_path(self.graph, second, first) or any(
                nx.has_path(self.graph, between, second) for between in self.graph[first] if between != second
            ):
                raise Refusal("another kernel must run between them")
        except Refusal as refusal:
            log.debug("nests %d and %d stay apart: %s", first, second, refusal)
            remark("refused", self.nests[first].nest, self.nests[second].nest, reason=refusal)
            return False
        remark("fused", self.nests[first].nest, self.nests[second].nest)
        merge(self.nests[first], self.nests.pop(second), move)
        self.nests[first] = Summary(self.nests[first].nest)
        self.merged_into[second] = first
        self.graph.add_edges_from(
            [(other, first) for other in self.graph.predecessors(second) if other != first]
        )
        self.graph.add_edges_from([(first, other) for other in self.graph.successors(second)])
        self.graph.remove_node(second)
        return True


def _fuse(
    program: Program, candidates: Callable[[_Dependencies, int], Iterable[int]], plan: Plan = plan_merge
) -> list[Nest]:
    """Gives the nests that others have joined."""
    joined = []
    for nests, end in nests_by_segment(program):
        dependencies = _Dependencies(program, plan)
        for node, nest in enumerate(nests):
            dependencies.add(node, Summary(nest))
            while any(dependencies.try_merge(other, node) for other in candidates(dependencies, node)):
                node = dependencies.current(node)
        for node in nx.lexicographical_topological_sort(dependencies.graph):
            program.body.insert(dependencies.nests[node].nest, end)
        hosts = set(dependencies.merged_into.values())
        joined += [summary.nest for node, summary in dependencies.nests.items() if node in hosts]
    return joined


def fuse_producers(program: Program) -> None:
    """Join each nest to those that produce its inputs, so that the values stay in registers."""
    _fuse(program, _Dependencies.producers)


def fuse_siblings(program: Program) -> None:
    """Join small independent nests of one shape, which saves launches."""
    _fuse(program, _Dependencies.small_siblings, plan_siblings)


def fuse_unequal_siblings(program: Program) -> None:
    """Join small independent nests of any shapes. Nothing else could join them afterwards."""
    _fuse(program, _Dependencies.recent_small_ones, plan_side_by_side)


def fuse_projections(program: Program) -> None:
    """Join the products of one vector, whatever their widths."""
    if sum(map(fold_projections, (nests for nests, _ in nests_by_segment(program)))):
        _fuse(program, _Dependencies.products_beside, plan_projections)


def fuse_products(program: Program) -> None:
    """Join small contractions that read one input, such as the projections of queries, keys and values."""
    _fuse(program, _Dependencies.products_beside, plan_products)


def fuse_chains(program: Program) -> None:
    """Join chains of products that start alike, such as the gradients of keys and of values."""

    def chains_beside(dependencies: _Dependencies, node: int) -> list[int]:
        others = dependencies.products_beside(node) if dependencies.nests[node].nest in chains else []
        return [other for other in others if dependencies.nests[other].nest in chains]

    chains = chains_with_a_common_factor(program)
    for nest in _fuse(program, chains_beside, plan_chains) if chains else ():
        share_stages(nest)


def fuse_reductions(program: Program) -> None:
    """Join reductions that read one input, such as the two sums of a batch norm's gradient."""
    _fuse(program, _Dependencies.reductions_beside, plan_reductions)


def fuse_readers(program: Program) -> None:
    """Join independent nests that read one large input, such as the two gradients of a product of tensors."""
    _fuse(program, _Dependencies.readers_beside, plan_readers)


def fuse_columns(program: Program) -> None:
    """Join sums down columns to the kernel that reads or writes the rows. They must be split afterwards."""
    _fuse(program, _Dependencies.reductions_beside, plan_columns)


def fuse_prologues(program: Program) -> None:
    """Join a norm of one vector to the product that reads it."""

    def lone_vectors(dependencies: _Dependencies, node: int) -> list[int]:
        return [other for other in dependencies.producers(node) if len(dependencies.nests[other].axes) == 1]

    if any(len(nest.body.first.declared) <= 1 for nest in program.body.find(Nest) if nest.body.first):
        _fuse(program, lone_vectors, plan_prologue)
        remove_dead_stores(program)


def fuse_totals(program: Program) -> None:
    """Join the last step of a reduction to one number, such as a norm or a maximum, to what reads it."""

    def totals(dependencies: _Dependencies, node: int) -> list[int]:
        return [other for other in dependencies.producers(node) if dependencies.nests[other].is_total]

    if any(stage.reduce and not stage.parallel for stage in program.body.find(Stage)):
        _fuse(program, totals, plan_total)
        remove_dead_stores(program)


def fuse_with_readers(program: Program, nests: Collection[Nest]) -> None:
    """Join each of `nests` to a nest that reads its result."""

    def among_them(dependencies: _Dependencies, node: int) -> list[int]:
        if any(stage.reduce[1:] for stage in dependencies.nests[node].stages):
            return []  # a reduction over several axes has few blocks, and each would read too much
        return [other for other in dependencies.producers(node) if dependencies.nests[other].nest in nests]

    _fuse(program, among_them)
    remove_dead_stores(program)
