"""The thin wrapper that runs on every call of an imported graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from stepwell.backends.compile.driver import Executable
from stepwell.backends.host.python import Donation
from stepwell.backends.runtime.picking import picker
from stepwell.frontend.calls.admission import ArgumentSpec, Fitter
from stepwell.frontend.values.sizes import Computed
from stepwell.internals.tracing import BoxedCall


@dataclass(frozen=True)
class Convention:
    """How the arguments and results of AOTAutograd's graph map to those of our function."""

    read_sizes: Callable[[Sequence[Any]], tuple[int, ...]]
    sizes: Computed
    specs: tuple[ArgumentSpec, ...]
    is_guarded: bool
    """Whether Dynamo's guards have checked the arguments. They never check those of a backward graph."""
    constants: list[Any]
    inputs: list[int]
    """For each argument of the function, its position in `[*arguments, *constants]`."""
    literals: list[Any]
    outputs: list[int]
    """For each result of the graph, its position in `[*buffers, *ints, *literals]`."""
    twins: tuple[int, ...]
    """The results that lie exactly where another tensor does, but in eager are objects of their own."""

    def wrap(self, executable: Executable) -> BoxedCall:
        read_sizes, constants, literals, twins = self.read_sizes, self.constants, self.literals, self.twins
        pick_inputs, pick_outputs = picker(self.inputs), picker(self.outputs)
        fitter = Fitter(self.specs, self.sizes.symbols, self.is_guarded)

        has_sizes = bool(self.sizes.symbols)

        def run(arguments: list[Any]) -> Sequence[Any]:
            sizes = read_sizes(arguments) if has_sizes else ()
            if fitter.is_needed:
                fitter.fit(sizes, arguments)
            inputs = Donation(pick_inputs(arguments + constants))
            arguments.clear()
            buffers, ints = executable(sizes, inputs)
            results = pick_outputs([*buffers, *ints, *literals])
            if twins:
                results = list(results)
                for position in twins:
                    if results[position] is not None:
                        results[position] = results[position].detach()
            return results

        return run
