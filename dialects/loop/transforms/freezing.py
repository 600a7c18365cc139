"""Moving the work that depends only on frozen weights to the start of the program, where it runs once."""

from stepwell.dialects.core.ir import Value, symbols_in
from stepwell.dialects.host.ops import Keep, Program
from stepwell.dialects.loop.ops import Access, Load, Nest, Store, is_private


def hoist_frozen(program: Program) -> None:
    weights = [program.body.arguments[n] for n in program.frozen]
    if not weights:
        return
    constant: dict[Value, None] = dict.fromkeys(weights)
    keep = program.body.insert(Keep(), program.body.first)
    hoisted: set[object] = set()
    for nest in program.body.find(Nest):
        ops, stores = list(nest.body.walk()), nest.body.find(Store)
        used = {s for op in ops for s in op.symbols}.union(
            *(symbols_in(a.buffer.type) for a in nest.body.find(Access))
        )
        has_fixed_sizes = used <= {symbol for op in ops for symbol in op.declared}
        writes_alone = all(
            is_private(store.buffer) and all(u in stores for u in store.buffer.users if isinstance(u, Store))
            for store in stores
        )
        if has_fixed_sizes and writes_alone and all(load.buffer in constant for load in nest.body.find(Load)):
            for store in stores:
                assert store.buffer.op is not None
                program.body.insert(store.buffer.op, keep)
                constant[store.buffer] = None
            program.body.insert(nest, keep)
            hoisted.update(ops)
    # A buffer that only hoisted nests read is not needed after the first call.
    kept = tuple(buffer for buffer in constant if buffer.op and not hoisted.issuperset(buffer.users))
    keep.update(buffers=kept, weights=tuple(weight for weight in weights if hoisted & weight.users.keys()))
    if not keep.weights:
        keep.erase()
