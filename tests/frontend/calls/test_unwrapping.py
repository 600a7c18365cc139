"""Weights that are tensor subclasses take a short way through each call, and no change to one is missed."""

import copy
import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support.backends import compiled
from support.eager import LOOSE, same
from torch import nn
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten


class Scaled(torch.Tensor):
    """`codes * gain + shift`, where the gain is a number, or is held by a list or by another object."""

    flattened = 0

    def __new__(cls, codes, gain, shift=None):
        strides, device = codes.stride(), codes.device
        return cls._make_wrapper_subclass(cls, codes.shape, strides=strides, dtype=codes.dtype, device=device)

    def __init__(self, codes, gain, shift=None):
        self.codes, self.gain, self.shift = codes, gain, shift

    def __repr__(self):
        return f"Scaled({self.codes.shape})"

    def factor(self):
        return self.gain[0] if isinstance(self.gain, list) else getattr(self.gain, "value", self.gain)

    def __tensor_flatten__(self):
        Scaled.flattened += 1
        return ["codes"] if self.shift is None else ["codes", "shift"], self.factor()

    @staticmethod
    def __tensor_unflatten__(inner, gain, size, strides):
        return Scaled(inner["codes"], gain, inner.get("shift"))

    @classmethod
    def __torch_dispatch__(cls, operator, types, args, kwargs=None):
        first = args[0]
        if operator in (aten.detach.default, aten.t.default, aten.neg.default):
            return Scaled(operator(first.codes), first.gain, first.shift)
        if operator in (aten.neg_.default, aten.copy_.default):
            operator(*(x.codes for x in args[:2]))
            return first
        args = tree_map_only(
            Scaled, lambda x: x.codes * x.factor() + (0 if x.shift is None else x.shift), args
        )
        return operator(*args, **kwargs or {})


def layer_of(on, gain=2, nested=False):
    layer, codes = nn.Linear(8, 8, bias=False), on.randn(8, 8)
    layer.weight = nn.Parameter(Scaled(Scaled(codes, 3) if nested else codes, gain), requires_grad=False)
    return layer


CHANGES = {
    "a number": (2, lambda weight: setattr(weight, "gain", 5)),
    "an item of a list": ([2], lambda weight: weight.gain.__setitem__(0, 5)),
    "a field of an object": (SimpleNamespace(value=2), lambda weight: setattr(weight.gain, "value", 5)),
    "one more tensor": (2, lambda weight: setattr(weight, "shift", weight.codes.new_ones(()))),
    "another tensor": (2, lambda weight: setattr(weight, "codes", weight.codes + 1)),
    "a tensor's values": (2, lambda weight: weight.codes.add_(1)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_weight_is_noticed(on, change):
    gain, alter = CHANGES[change]
    layer, x = layer_of(on, copy.deepcopy(gain)), on.randn(3, 8)
    run = compiled(lambda x: layer(x))
    before = [run(x) for _ in range(3)][-1]
    alter(layer.weight)
    same(run(x), layer(x), **LOOSE)
    assert not torch.allclose(before, layer(x))


def test_a_change_within_a_nested_weight_is_noticed(on):
    layer, x = layer_of(on, nested=True), on.randn(3, 8)
    run = compiled(lambda x: layer(x))
    for gain in (3, 3, 7):
        layer.weight.codes.gain = gain
        same(run(x), layer(x), **LOOSE)


def test_layers_share_a_graph_and_their_weights_are_flattened_once(on):
    def step(layer, x, cache):
        cache[1] = layer(x)
        return cache[1], x.sum()

    layers, x, cache = [layer_of(on, [2], nested=True) for _ in range(3)], on.randn(8), on.randn(2, 8)
    run = compiled(step)
    run(layers[0], x, cache)
    with torch.compiler.set_stance("fail_on_recompile"):
        for layer in layers:
            run(layer, x, cache)
        flattened, version = Scaled.flattened, cache._version
        results = [run(layer, x, cache)[0].clone() for layer in layers]
        assert run(layers[0], x, cache)[0]._base is cache
    assert Scaled.flattened == flattened and cache._version > version
    same(results, [layer(x) for layer in layers], **LOOSE)


def test_a_weight_may_be_returned_or_updated(on):
    layer, x = layer_of(on), on.randn(3, 8)
    want = layer(x)
    transposed = compiled(lambda: layer.weight.t())()
    assert type(transposed) is Scaled
    same(x @ transposed, want, **LOOSE)
    same(compiled(lambda x: F.linear(x, layer.weight.neg_()))(x), -want, **LOOSE)
    same(layer(x), -want, **LOOSE)


def test_a_weight_that_is_replaced_is_freed(on):
    layer, x = layer_of(on, [2]), on.randn(3, 8)
    run = compiled(lambda x: layer(x))
    for _ in range(2):
        layer.weight = layer_of(on, [2]).weight
        same(run(x), layer(x), **LOOSE)
    codes = weakref.ref(layer.weight.codes)
    layer.weight = layer_of(on, [2]).weight
    gc.collect()
    assert codes() is None
