"""Training's `scaled_dot_product_attention` as one operator, in Dynamo's graph, before autograd sees it.

Wherever none of torch's kernels fits, as with dropout on a CPU, torch writes attention out, and autograd
then saves a weight for each pair of positions.
"""

from collections.abc import Callable

import torch
from torch import Tensor, fx

from stepwell.frontend.operators import draw_seed
from stepwell.frontend.values.strides import usual
from stepwell.internals.symbols import are_surely_equal
from stepwell.internals.tensors import dynamo_example_of, is_transformed, was_updated

_PADDING = 8
"""torch's flash attention pads a head to a multiple of this, and returns a slice."""


def _like(example: Tensor, is_updated: bool) -> Callable[..., Tensor]:
    """Attention whose result has the example's dtype, which autocast chose, and its layout.

    Written out, attention saves neither its operands nor its result, so a program may update them later.
    """
    dtype, strides = example.dtype, list(map(usual, example.stride()))
    order = sorted(range(example.dim()), key=lambda dim: -strides[dim])
    is_padded = usual(example.size(-1)) % _PADDING and not any(n % _PADDING for n in strides[:-1])
    # Written out, 16-bit attention ends by rounding its result.
    in_float32 = is_updated or bool(example.grad_fn and example.grad_fn.name().startswith("ToCopyBackward"))

    def own(x: Tensor) -> Tensor:
        return x.clone() if is_updated else x

    def fused_attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if attn_mask is not None and attn_mask.is_floating_point() and query.dtype is not dtype:
            attn_mask = attn_mask.to(dtype)
        seed = draw_seed(query.device) if dropout_p else None
        operands = (
            *(own(x.to(dtype)) for x in (query, key, value)),
            None if attn_mask is None else own(attn_mask),
        )
        settings = 0 if is_causal else None, scale, dropout_p, seed, order, in_float32
        output = own(torch.ops.stepwell.attention(*operands, *settings)[0])
        width = output.size(-1)
        if is_padded:
            output = torch.nn.functional.pad(output, (0, -width % _PADDING))
        output = output.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])
        return output[..., :width] if is_padded else output

    return fused_attention


def _tensors(node: fx.Node) -> list[Tensor]:
    """Examples of its result, and of its operands."""
    examples = (dynamo_example_of(source) for source in (node, *node.all_input_nodes))
    return [example for example in examples if isinstance(example, Tensor)]


def _is_training(node: fx.Node) -> bool:
    """Other calls are left to torch: those that broadcast the query, take a tensor subclass, or lie under
    a transform of `torch.func`."""
    result, *operands = _tensors(node)
    query = node.args[0] if node.args else node.kwargs["query"]
    assert isinstance(query, fx.Node)
    drops = node.args[4] if node.args[4:] else node.kwargs.get("dropout_p")
    return (
        (result.requires_grad or bool(drops))
        and all(type(x) is type(result) and not x.is_nested for x in operands)
        and not (hasattr(result, "__tensor_flatten__") or is_transformed(result))
        and result.dim() >= 3
        and are_surely_equal(dynamo_example_of(query).shape[:-1], result.shape[:-1])
    )


def fuse_attention(graph: fx.Graph) -> None:
    calls = graph.find_nodes(op="call_function", target=torch.nn.functional.scaled_dot_product_attention)
    for node in filter(_is_training, calls):
        node.target = _like(_tensors(node)[0], any(map(was_updated, _tensors(node))))
