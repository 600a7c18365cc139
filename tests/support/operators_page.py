"""Writes docs/operators.md from the op table."""

import textwrap
from collections import defaultdict

from stepwell.frontend.aten import LOWERINGS

_INTRODUCTION = """\
# Operators

Stepwell compiles the ATen operators below, in bool, the signed and unsigned integers, float8 (e4m3fn and
e5m2), float16, bfloat16, float32 and float64.
It also compiles every operator that torch decomposes into them, such as `linear`, `einsum`,
`cross_entropy`, `interpolate` and most backward formulas. That covers core ATen, except for its FFTs.

Anything else is a *fallback*: ATen runs it between our kernels, and the logger `stepwell` warns once for each
operator. With `options={"fallback": "error"}` the compilation stops instead, and names each operator and its
source line. These always fall back:

- sparse tensors, and those of torch's quantised dtypes
- most functions of complex tensors. Views, indexing, arithmetic, `abs`, `angle`, `exp`, sums and matrix
  products compile, unless the tensor is an input that is updated or lazily conjugated.
- FFTs, matrix factorisations, and most of `torch.special`
- `flex_attention` in float64
- `interpolate` with a `scale_factor` just over 1 that leaves a size as it is, or in the mode `nearest` just
  over 2 that doubles it. Some of eager's kernels ignore such a factor, and others do not.
- [a few kinds of control flow](deploying.md#control-flow), such as branches whose results differ in shape
- custom operators, and ATen operators whose kernel you have overridden. One that updates an input, such as a
  cache, gets the input itself if nothing else in the graph reads its old contents, and otherwise a copy.
- a random operator that is given a `generator`, and a tensor made with `pin_memory`
- a subscript that mixes a mask with other indices
- `grid_sample` in three dimensions, and the backward pass of `cdist`
- an `embedding_bag` that trains with `mode="max"`, `sparse` or `scale_grad_by_freq`
- `histc` of 16-bit floats

## Where results may differ from eager

| Operators | Difference |
|---|---|
| Random numbers | Eager's distributions, but not its stream. `torch.manual_seed` repeats a run. |
| `topk`, `kthvalue`, `median` | Equal elements come in the order of a stable sort. Eager promises none. |
| `var` and `std` of over 16,384 elements | A constant row may have a variance of 1e-16 times its square. |
| Convolutions, transposed too | An infinite weight times padding is NaN. Eager's kernels differ on this. |
| `nn.TransformerEncoder` | As with any backend, padded positions are computed. Eager may return zeros. |
| `empty` and its relatives | Hold zeros. |
| `unique` and `unique_consecutive` along a `dim` | The result is contiguous. |

## Adding one

A lowering is a function in `frontend/aten/`; `table.py` there says how its parameters are filled.

```python
@lowers("silu")
def silu(b: OpBuilder, x: Value) -> Value:
    x = b.widen(x)
    return b.div(x, b.add(b.apply("exp", b.apply("neg", x)), 1))
```

```sh
PYTHONPATH=tests python -m support.opinfo_sweep nn.functional.silu --gradients    # compare with eager
PYTHONPATH=tests python -m support.operators_page > docs/operators.md       # rewrite this page
```

## The table

A name stands for all of its overloads, unless it names one.
"""


def page():
    families = defaultdict(list)
    for name, lowering in LOWERINGS.items():
        family = lowering.function.__module__.rpartition(".")[2].replace("_", " ").capitalize()
        families[family].append(name.removeprefix("aten."))
    sections = [
        f"### {family}\n\n{textwrap.fill(', '.join(f'`{n}`' for n in sorted(names)), 110)}\n"
        for family, names in sorted(families.items())
    ]
    return "\n".join([_INTRODUCTION, *sections])


if __name__ == "__main__":
    print(page(), end="")
