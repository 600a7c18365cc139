"""Operators that the benchmark's models use little or not at all, for `stepwell bench operators.py:NAME`.

Run as a script, it prints each of those arguments.
"""

import sys
from functools import partial

import torch
import torch.nn.functional as F


class Operator(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def labels(count, *shape):
    return torch.randint(count, shape)


OPERATORS = {
    "conv_3x3": (partial(F.conv2d, padding=1), (2, 64, 56, 56), (64, 64, 3, 3)),
    "conv_small_image": (partial(F.conv2d, padding=1), (2, 512, 7, 7), (512, 512, 3, 3)),
    "conv_stem": (partial(F.conv2d, stride=2, padding=3), (2, 3, 224, 224), (64, 3, 7, 7)),
    "conv_patches": (partial(F.conv2d, stride=16), (2, 3, 224, 224), (768, 3, 16, 16)),
    "conv_depthwise": (partial(F.conv2d, padding=1, groups=144), (2, 144, 56, 56), (144, 1, 3, 3)),
    "conv_depthwise_7x7": (partial(F.conv2d, padding=3, groups=384), (2, 384, 14, 14), (384, 1, 7, 7)),
    "conv_transposed_1d": (partial(F.conv_transpose1d, stride=8, padding=4), (1, 256, 200), (256, 128, 16)),
    "conv_transposed_2d": (partial(F.conv_transpose2d, stride=2), (2, 128, 32, 32), (128, 64, 4, 4)),
    "linear_narrow": (F.linear, (8192, 768), (2, 768)),
    "max_pool": (lambda x: F.max_pool2d(x, 3, 2, 1), (4, 64, 112, 112)),
    "adaptive_pool": (lambda x: F.adaptive_avg_pool2d(x, 6), (4, 256, 32, 32)),
    "bilinear": (partial(F.interpolate, scale_factor=2, mode="bilinear"), (2, 64, 64, 64)),
    "reflection_pad": (lambda x: F.pad(x, (3, 3, 3, 3), mode="reflect"), (2, 64, 128, 128)),
    "group_norm": (lambda x: F.group_norm(x, 32), (2, 320, 64, 64)),
    "transpose": (lambda x: x.t().contiguous(), (2048, 2048)),
    "cat_many": (lambda x: torch.cat([row * 2 for row in x], -1), (32, 512, 64)),
    "snake": (lambda x: x + x.sin() ** 2, (1 << 21,)),
    "softplus": (F.softplus, (1 << 21,)),
    "cumsum": (lambda x: x.cumsum(-1), (16, 50257)),
    "sort": (lambda x: x.sort().values, (4, 50257)),
    "top_50": (lambda x: x.topk(50).values, (4, 50257)),
    "median": (lambda x: x.median(-1).values, (512, 301)),
    "cross_entropy": (partial(F.cross_entropy, reduction="none"), (128, 50257), labels(50257, 128)),
    "embedding_bag": (F.embedding_bag, labels(30000, 256, 64), (30000, 128)),
    "linear_bfloat16": (F.linear, torch.randn(256, 1024).bfloat16(), torch.randn(1024, 1024).bfloat16()),
}
"""A function and its operands. A shape stands for normal floats, which are float16 on a GPU."""


def build(function, operands, device):
    dtype = torch.float32 if device == "cpu" else torch.float16
    tensors = (torch.randn(each, dtype=dtype) if isinstance(each, tuple) else each for each in operands)
    return Operator(function), tuple(tensor.to(device) for tensor in tensors)


globals().update({name: partial(build, each[0], each[1:]) for name, each in OPERATORS.items()})

if __name__ == "__main__":
    print(*(f"{sys.argv[0]}:{name}" for name in OPERATORS))
