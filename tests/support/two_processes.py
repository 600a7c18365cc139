"""Run by `torchrun`. Each process trains on its half of every batch, and checks against one eager process."""

import copy
import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from stepwell.cli.counting import CountingCompiler

compile = CountingCompiler()
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.group.WORLD


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, width), nn.GELU(), nn.Linear(width, 16))

    def forward(self, x):
        return x + self.layers(x)


def train(model, share=slice(None)):
    """Every step accumulates two batches."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.9)
    for batch, x in enumerate(torch.randn(8, 6, 5, 16, generator=torch.Generator().manual_seed(1))):
        F.mse_loss(model(x[share]), x[share].sin()).backward()
        if batch % 2:
            optimizer.step()
            optimizer.zero_grad()


def reaches_eagers_weights(distribute, width=32):
    torch.manual_seed(0)
    model = nn.Sequential(Block(width), Block(width))
    alone = copy.deepcopy(model)
    train(alone)
    assert compile.launches_of(lambda: train(distribute(model), slice(rank, None, 2)))
    whole = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters()]
    torch.testing.assert_close(whole, list(alone.parameters()))


def ddp():
    reaches_eagers_weights(lambda model: compile(DistributedDataParallel(model)))


def ddp_in_buckets():
    """Dynamo splits the graph where a bucket ends."""
    reaches_eagers_weights(
        lambda model: compile(DistributedDataParallel(model, bucket_cap_mb=1)), width=20_000
    )


def fsdp2():
    def shard(model):
        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        for block in model:
            block.forward = compile(block.forward)
            fully_shard(block, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    reaches_eagers_weights(shard)


def fsdp2_compiled_whole():
    def shard(model):
        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        for block in model:
            fully_shard(block, mesh=mesh)
        return compile(fully_shard(model, mesh=mesh))

    reaches_eagers_weights(shard)


def collectives_in_a_graph():
    """Only one process runs compiled code, so that any change of order pairs the wrong tensors."""

    def exchange(x):
        first, second, gathered = x.sin(), x.cos(), x.new_empty(8, 6)
        dist.all_reduce(second)
        dist.all_reduce(first, dist.ReduceOp.MAX)
        dist.all_reduce(x.exp())
        dist.all_gather_into_tensor(gathered, first + second * (rank + 1))
        sent = collectives.broadcast((x * 3).t(), 0, world)
        return gathered * 2, second + 1, sent + 1

    x = torch.arange(24.0).view(4, 6) / 10 + rank
    want = exchange(x)
    torch.testing.assert_close((exchange if rank else compile(exchange))(x), want)


def collectives_in_both_passes():
    def loss_of(x):
        first = collectives.all_to_all_single_autograd(x.sin(), None, None, world)
        second = collectives.all_to_all_single_autograd(first * x, None, None, world)
        return (second * x).sum()

    x = (torch.arange(24.0).view(4, 6) / 10 + rank).requires_grad_()
    want = torch.autograd.grad(loss_of(x), x)
    torch.testing.assert_close(torch.autograd.grad((loss_of if rank else compile(loss_of))(x), x), want)


for name in sys.argv[1:]:
    torch.compiler.reset()
    globals()[name]()
    os.write(1, f"{name} holds in process {rank}\n".encode())
dist.destroy_process_group()
