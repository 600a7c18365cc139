"""Custom operators that update an input, such as a cache, are given the input itself.

AOTAutograd has such an operator work on a clone, and copies the clone back at the end of the graph. Both
copies can go where nothing else reads the old contents. Kernels read their operands as late as they like, so
it is not enough for another reader to stand earlier in the graph.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from stepwell.frontend.values.memory import example_of
from stepwell.internals.control import updating_call
from stepwell.internals.operators import WrappedUpdate, updated_by, without_cloning
from stepwell.internals.tensors import leaves, storage_id


@dataclass(frozen=True)
class InPlace:
    keywords: dict[fx.Node, dict[str, Any]]
    """What to add to the arguments of a call."""
    done: set[fx.Node]
    """The copies into inputs that the calls have already made."""


def _updates_behind(copy: fx.Node) -> list[WrappedUpdate]:
    """The calls that lead from an input to its new value, if each is the only reader of what it updates."""
    target, value = copy.all_input_nodes[0], copy.all_input_nodes[-1]
    updates = []
    while update := updated_by(value):
        call, value = update
        if updating_call(call):
            return []  # It becomes a region, whose updates are values like any other.
        if value.users.keys() - {call, copy} or leaves((call.args, call.kwargs)).count(value) > 1:
            return []
        updates.append(update)
    return updates if value is target and target.op == "placeholder" else []


def updates_in_place(graph: fx.Graph, may_be_returned: bool) -> InPlace:
    """A forward graph returns what it saves, and a later call must not change that."""
    returned = {storage_id(example_of(node)) for node in graph.output_node().all_input_nodes}
    uncloned: dict[fx.Node, list[fx.Node]] = {}
    done = set()
    for copy in graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        if may_be_returned or storage_id(example_of(copy.all_input_nodes[-1])) not in returned:
            for call, old in _updates_behind(copy):
                uncloned.setdefault(call, []).append(old)
                done.add(copy)
    return InPlace({call: without_cloning(call, tensors) for call, tensors in uncloned.items()}, done)
