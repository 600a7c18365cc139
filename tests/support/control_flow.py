"""Functions of a matrix and a square weight, with each kind of control flow."""

import torch
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop


def zero(like):
    return torch.zeros((), dtype=torch.int64, device=like.device)


def branched(x, w):
    return torch.cond(x[0, 0] > 0, lambda x: (x @ w).tanh(), lambda x: x.sin() * 2, (x * 2,))


def branched_on_a_size(x, w):
    return torch.cond(x.shape[0] > 4, lambda x: x.t() * 2, lambda x: x.t().sin(), (x @ w,))


def counted(x, w):
    return while_loop(lambda n, x: n < 3, lambda n, x: (n + 1, (x @ w).tanh()), (zero(x), x))[1]


def converging(x, w):
    return while_loop(lambda x: x.abs().max() > 0.1, lambda x: (x * w[0].sigmoid() / 2,), (x,))[0]


def scanned(x, w):
    def step(state, row):
        state = (state @ w + row).tanh()
        return state, state * 2

    return scan(step, torch.zeros_like(x[0]), x)


def mapped(x, w):
    return map_rows(lambda row, w: (row @ w).sin(), x, w)


def nested(x, w):
    def step(state, row):
        state = torch.cond(row[0] > 0, lambda: state + row, lambda: state @ w)
        return state, state.sum()

    return scan(step, x[0].cos(), x, reverse=True)


FUNCTIONS = [branched, branched_on_a_size, counted, converging, scanned, mapped, nested]
