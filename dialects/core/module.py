"""The container of top-level ops, which passes work on."""

from stepwell.dialects.core.ir import Block, Op
from stepwell.dialects.core.printer import print_ops


class Module(Block):
    """The ops of one `.sw` file. `str(module)` is its text."""

    __slots__ = ()

    def __init__(self, *ops: Op) -> None:
        super().__init__()
        for op in ops:
            self.insert(op)

    def __str__(self) -> str:
        return print_ops(self)
