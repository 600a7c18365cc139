"""Removing the stores, stages and ops of a nest that nothing needs."""

from stepwell.dialects.core.ir import Block
from stepwell.dialects.host.ops import Alloc, Program, is_fresh
from stepwell.dialects.loop.analysis import cone
from stepwell.dialects.loop.ops import Nest, Store, stages_of
from stepwell.dialects.scalar.ops import Bind


def remove_dead_stores(program: Program) -> None:
    """Drop stores that nothing loads, and the stages, nests and buffers that only they needed."""
    for op in reversed(list(program.body)):
        if isinstance(op, Nest):
            for store in op.body.find(Store):
                if is_fresh(store.buffer) and all(isinstance(u, Store) for u in store.buffer.users):
                    store.erase()
            remove_dead_stages(op.body)
            if op.body.first is None:
                op.erase()
        elif isinstance(op, Alloc) and not op.result.users:
            op.erase()


def remove_dead_stages(body: Block) -> None:
    for stage in reversed(stages_of(body)):
        if not stage.effects and not any(result.users for result in stage.results):
            stage.erase()
            continue
        live = set(
            cone(stage, [*stage.effects, *stage.body.find(Bind), stage.body.last if stage.results else None])
        )
        for op in reversed(list(stage.body)):
            if op not in live:
                op.erase()
