"""Control flow for test programs. Compiled, each is torch's operator. In eager it is plain Python, which
shares nothing with that operator, and which every dispatch mode can see through."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stepwell.internals import control


def cond(flag: Tensor, then: Callable[[], Tensor], otherwise: Callable[[], Tensor]) -> Any:
    if torch.compiler.is_compiling():
        return torch.cond(flag, then, otherwise, ())
    return then() if flag else otherwise()


def repeat(turns: Tensor | int, step: Callable[[Tensor], Tensor], x: Tensor) -> Any:
    """A `while_loop` with at least one turn."""
    if torch.compiler.is_compiling():
        start = torch.zeros((), dtype=torch.int64, device=x.device), x
        return torch.while_loop(lambda n, x: n < turns, lambda n, x: (n + 1, step(x)), start)[1]
    for _ in range(turns):
        x = step(x)
    return x


def scan(step: Callable[[Tensor, Tensor], Tensor], rows: Tensor) -> Any:
    """Each state after the first, which is zeros."""
    states = [rows.new_zeros(rows.shape[1:])]
    if torch.compiler.is_compiling():

        def keeping(state: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
            state = step(state, row).contiguous()
            return state, state.clone()

        return control.scan(keeping, states[0], rows)[1]
    for row in rows:
        states.append(step(states[-1], row))
    return torch.stack(states[1:])


def each(step: Callable[[Tensor], Tensor], rows: Tensor) -> Any:
    if torch.compiler.is_compiling():
        return control.map_rows(step, rows)
    return torch.stack([step(row) for row in rows])


NAMES = {function.__name__: function for function in (cond, repeat, scan, each)}
