"""Embeddings, gathers, scatters, sorting and selection."""

import torch
from torch import Tensor
from torch.nn import functional as F

from stepwell.cli.benchmark.blocks.block import Block, Factory
from stepwell.cli.benchmark.blocks.kind import TOKENS, VOCABULARY, WIDTH, Limit, Size, kind

NUCLEUS = 0.9

_FEATURES = Size((128, 16, 32, 64, 256))
_KEYS = Limit(1 << 24, 1 << 18)
_SORTED_ROWS = Size((32, 1, 8, 256, 4096, 32768, 131072))


def _unread_bytes(table: Tensor, indices: Tensor) -> int:
    return (len(table) - len(indices.unique())) * table[0].nbytes


@kind(
    Limit(1 << 26, 1 << 20),
    tokens=TOKENS,
    width=Size((2048, 128, 512, 768, 1024), ragged=False),
    vocabulary=(32000, 512, 30522, 50257),
)
def embedding(make: Factory, tokens: int, width: int, vocabulary: int) -> Block:
    table, indices = make.noise(vocabulary, width), make.integers(0, vocabulary, tokens)
    return Block(
        lambda table, indices: F.embedding(indices, table),
        (table, indices),
        unread_bytes=_unread_bytes(table, indices),
    )


@kind(
    dtypes=("f32", "f16"),
    bags=Size((4096, 512, 16384, 65536)),
    bag_size=Size((32, 4, 16, 64)),
    width=_FEATURES,
    vocabulary=(100_000, 1000, 30000),
)
def embedding_bag(make: Factory, bags: int, bag_size: int, width: int, vocabulary: int) -> Block:
    table, indices = make.noise(vocabulary, width), make.integers(0, vocabulary, bags, bag_size)
    return Block(
        lambda table, indices: F.embedding_bag(indices, table),
        (table, indices),
        unread_bytes=_unread_bytes(table, indices),
    )


@kind(Limit(1 << 25, 1 << 20), rows=TOKENS, width=WIDTH, op=("gather", "scatter_add"))
def along_rows(make: Factory, rows: int, width: int, op: str) -> Block:
    """Each element has an index of its own, into its row."""

    def run(x: Tensor, indices: Tensor) -> Tensor:
        return x.gather(1, indices) if op == "gather" else torch.zeros_like(x).scatter_add(1, indices, x)

    return Block(run, (make.noise(rows, width), make.integers(0, width, rows, width)))


@kind(
    nodes=Size((200_000, 3000, 20_000, 1_000_000)),
    degree=Size((10, 2, 4, 32)),
    width=_FEATURES,
)
def message_passing(make: Factory, nodes: int, degree: int, width: int) -> Block:
    sources, targets = (make.integers(0, nodes, nodes * degree) for _ in range(2))
    return Block(
        lambda x, sources, targets: torch.zeros_like(x).index_add(0, targets, x[sources]),
        (make.noise(nodes, width), sources, targets),
    )


@kind(
    Limit(1 << 25, 1 << 19),
    dtypes=("f32",),
    batch=Size((8, 1, 32)),
    channels=Size((64, 3, 32, 256)),
    side=Size((64, 32, 128, 256), power=2, least=8),
)
def grid_sample(make: Factory, batch: int, channels: int, side: int) -> Block:
    """Only the image is trained, as the gradient of the grid jumps at the edge of each pixel."""
    return Block(
        lambda x, grid: F.grid_sample(x, grid, align_corners=False),
        (make.noise(batch, channels, side, side), make.noise(batch, side, side, 2, scale=0.5)),
        trained=1,
    )


# Equal keys may come in any order, so these give only the values, and do not train.
@kind(_KEYS, trains=False, rows=_SORTED_ROWS, keys=Size((4096, 64, 256, 1024, 32000, 1 << 20)))
def sort(make: Factory, rows: int, keys: int) -> Block:
    return Block(lambda x: x.sort().values, (make.noise(rows, keys),))


@kind(_KEYS, trains=False, rows=_SORTED_ROWS, keys=Size((128, 64, 1000, 50257, 128256)), k=(8, 1, 2, 50))
def top_k(make: Factory, rows: int, keys: int, k: int) -> Block:
    """Of a softmax, as a router or a sampler takes it."""
    return Block(lambda x: x.softmax(-1).topk(min(k, keys)).values, (make.noise(rows, keys),))


@kind(_KEYS, dtypes=("f32",), trains=False, rows=Size((32, 1, 8, 128)), vocabulary=VOCABULARY)
def top_p(make: Factory, rows: int, vocabulary: int) -> Block:
    def run(logits: Tensor) -> Tensor:
        ordered, places = logits.sort(-1, descending=True)
        dropped = ordered.softmax(-1).cumsum(-1) > NUCLEUS
        return logits.masked_fill(dropped.scatter(1, places, dropped), -30)

    def on_the_edge(logits: Tensor) -> Tensor:
        ordered, places = logits.sort(-1, descending=True)
        near = (ordered.softmax(-1).cumsum(-1) - NUCLEUS).abs() < 1e-4
        return near.scatter(1, places, near)

    return Block(run, (make.noise(rows, vocabulary),), ambiguous=on_the_edge)
