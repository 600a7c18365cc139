"""Cross entropy saves its logits, and nothing else of their size."""

import pytest
import torch
import torch.nn.functional as F
from support.backends import compiled
from support.eager import LOOSE, check_gradients


def test_only_the_logits_are_saved(on):
    def loss(x, w, labels):
        return F.cross_entropy(F.linear(x, w).float(), labels)

    x, w = (on.randn(rows, 16, dtype=torch.bfloat16).requires_grad_() for rows in (64, 1001))
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
        compiled(loss)(x, w, on.whole(64, low=0, high=1001, dtype=torch.int64))
    assert sum(size for size in sizes if size > w.nbytes) < 1.1 * 64 * 1001 * 2


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("reduction", "smoothing"), [("mean", 0.0), ("none", 0.0), ("sum", 0.1)])
def test_gradients_with_weights_and_ignored_labels(on, reduction, smoothing, dynamic):
    weight = on.randn(131).abs()

    def loss(x, w, labels):
        options = {"ignore_index": 2, "reduction": reduction, "label_smoothing": smoothing}
        return F.cross_entropy(F.linear(x, w), labels, weight, **options)

    def make():
        return on.randn(24, 16), on.randn(131, 16), on.whole(24, low=0, high=6, dtype=torch.int64)

    check_gradients(compiled, loss, make, dynamic, **LOOSE)


def test_gradients_of_a_loss_over_pixels(on):
    def make():
        return on.randn(2, 5, 6, 7), on.whole(2, 6, 7, low=0, high=5, dtype=torch.int64)

    check_gradients(compiled, F.cross_entropy, make, **LOOSE)
