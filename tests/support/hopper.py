"""Inputs for the tensor cores, and what the assembler says of a kernel."""

import torch

from stepwell.backends.cuda import resources
from stepwell.dialects.targets.gpu import GPUS


def halves(*shapes, dtype=torch.float16):
    torch.manual_seed(0)
    return [(torch.randn(shape) / shape[-1] ** 0.25).to(dtype) for shape in shapes]


def assembler_log(ptx):
    return resources.assembler_log(ptx, GPUS["sm_90"])
