"""The statements that programs are made of. Each function draws one and adds it to the draft."""

import math
import re
from collections.abc import Callable, Sequence

import torch

from stepwell.testing.drafts import Draft, Unsuitable, Variable
from stepwell.testing.programs import DTYPES, FLOATS, INTEGERS, name_of

NUMBERS = (*FLOATS, *INTEGERS)
WITH_DIMENSIONS = (2, 3, 1, 4)
MATRIX_FLOATS = (torch.float16, torch.bfloat16, *FLOATS)

SMOOTH = (
    "{}.tanh()", "{}.sigmoid()", "{}.exp()", "{}.sin()", "{}.cos()", "{}.erf()", "{} / 3",
    "F.gelu({})", "F.gelu({}, approximate='tanh')", "F.silu({})", "F.softplus({})",
    "{}.abs().log1p()", "({}.abs() + 1).rsqrt()",
)  # fmt: skip
PIECEWISE = ("-{}", "{}.abs()", "{}.relu()", "{}.clamp(0, 2)", "{} * 2", "{} + 1", "{} ** 2", "1 - {}")
STEPS = ("{}.tanh()", "{} / 2 + 1", "{}.softmax(-1)", "({0}.flip(-1) + {0}.mean()) / 2")
"""For the bodies of loops. None makes an error grow much from turn to turn."""
MOST_TURNS = 8
WITH_POLES = ("{}.log()", "{}.sqrt()", "{}.rsqrt()", "{}.reciprocal()")
SUMS = re.compile(r"@|linear|conv|sum|_mm")
WITH_JUMPS = (
    "{}.floor()",
    "{}.round()",
    "{}.sign()",
    "{} > 0",
    "{}.isnan()",
    "{}.isinf()",
    "{} // 3",
    "{} % 3",
)


def _dimension(draft: Draft, x: Variable) -> int:
    return draft.choose(range(x.rank - 1, -1, -1))


def _resized(x: Variable, dimension: int, size: int) -> tuple[int, ...]:
    return (*x.shape[:dimension], size, *x.shape[dimension + 1 :])


def _across(x: Variable, dimension: int) -> int:
    """The elements in one slice along `dimension`."""
    return math.prod(_resized(x, dimension, 1))


def _width(draft: Draft, x: Variable) -> int:
    """How wide to make a product of `x`."""
    return draft.size(beside=max(x.shape[-1], _across(x, x.rank - 1)))


def _partner(draft: Draft, x: Variable, dtypes: Sequence[torch.dtype], exact: bool = False) -> Variable:
    """An operand that broadcasts to the shape of `x`."""

    def suits(y: Variable) -> bool:
        broadcasts = all(b in (1, a) for a, b in zip(reversed(x.shape), reversed(y.shape), strict=False))
        fits = broadcasts and y.rank <= x.rank and y.dtype in dtypes and (y.exact or not exact)
        return fits and not y.shares_memory_with(x)

    if not draft.one_in(3) and (found := draft.existing(suits)):
        return found
    shape = tuple(1 if draft.one_in(4) else size for size in x.shape[draft.choose((0, 0, 1, 2)) :])
    return draft.input(
        shape, x.dtype if x.dtype in dtypes and not draft.one_in(4) else draft.choose(dtypes), exact=exact
    )


def smooth(draft: Draft) -> None:
    draft.assign(draft.choose(SMOOTH).format(draft.operand(FLOATS)), rounds=True)


def piecewise(draft: Draft) -> None:
    draft.assign(draft.choose(PIECEWISE).format(draft.operand(NUMBERS)))


def pole(draft: Draft) -> None:
    x = draft.operand(FLOATS, exact=True)
    # A pole would show the sign of a zero from a sum, which is not compared. Adding 0.0 drops that sign.
    source = f"({x} + 0.0)" if any(map(SUMS.search, draft.program.statements)) else x
    draft.assign(draft.choose(WITH_POLES).format(source), rounds=True)


def jump(draft: Draft) -> None:
    draft.assign(draft.choose(WITH_JUMPS).format(draft.operand(NUMBERS, exact=True)))


def arithmetic(draft: Draft) -> None:
    x = draft.operand()
    form = draft.choose(("{} + {}", "{} * {}", "{} - {}", "torch.maximum({}, {})", "torch.minimum({}, {})"))
    draft.assign(form.format(x, _partner(draft, x, DTYPES)))


def quotient(draft: Draft) -> None:
    x = draft.operand(FLOATS)
    draft.assign(f"{x} / ({_partner(draft, x, FLOATS)}.abs() + 1)", rounds=True)


def comparison(draft: Draft) -> None:
    x = draft.operand(exact=True)
    draft.assign(f"{x} {draft.choose(('<', '>=', '==', '!='))} {_partner(draft, x, (x.dtype,), exact=True)}")


def bitwise(draft: Draft) -> None:
    x = draft.operand((*INTEGERS, torch.bool))
    draft.assign(f"{x} {draft.choose(('&', '|', '^', '& ~'))} {_partner(draft, x, (*INTEGERS, torch.bool))}")


def where(draft: Draft) -> None:
    x = draft.operand()
    condition = _partner(draft, x, (torch.bool,))
    draft.assign(f"torch.where({condition}, {x}, {0 if draft.one_in(3) else _partner(draft, x, DTYPES)})")


def cast(draft: Draft) -> None:
    dtype = draft.choose(DTYPES)
    x = draft.operand(exact=dtype not in FLOATS, finite=dtype in INTEGERS)
    # A float outside an integer's range has no defined conversion.
    lowest = -100 if dtype.is_signed else 0
    source = f"{x}.clamp({lowest}, 100)" if x.dtype in FLOATS and dtype in INTEGERS else x
    draft.assign(f"{source}.to({name_of(dtype)}, copy=True)" if dtype is not torch.bool else f"{x}.bool()")


def round_trip(draft: Draft) -> None:
    """Through a dtype for which eager has little but casts and copies."""
    if draft.differentiable:
        raise Unsuitable  # The gradient would be rounded too, and noise would decide which way.
    x = draft.operand(NUMBERS, exact=True)
    names = ("float8_e4m3fn", "float8_e5m2") if x.dtype in FLOATS else ("uint16", "uint32", "uint64")
    narrow = f"{x}.clamp(-100, 100)" if x.dtype in FLOATS else x
    draft.assign(f"{narrow}.to(torch.{draft.choose(names)}).to({name_of(x.dtype)})")


def complex_product(draft: Draft) -> None:
    x = draft.operand((torch.float32,), (2, 3, 1), finite=True)
    real, imag = (draft.input(x.shape[-1:], x.dtype, finite=True) for _ in range(2))
    turn = f"torch.complex({real}, {imag}){draft.choose(('', '.conj()'))}"
    draft.assign(f"torch.view_as_real(torch.complex({x}, {x}.flip(0)) * {turn}) * 1")


def view(draft: Draft) -> None:
    x = draft.operand(ranks=WITH_DIMENSIONS)
    d, other = _dimension(draft, x), draft.choose(range(x.rank))
    factor = draft.choose([n for n in (2, 3, 5, 8, 1) if x.shape[d] % n == 0])
    forms = [f"transpose({d}, {other})", f"flatten({other})", f"flip({d})", f"reshape(-1, {x.shape[d]})"]
    if x.rank < 4:
        forms += [f"unflatten({d}, ({factor}, -1))", f"unsqueeze({d})", f"expand(2{', -1' * x.rank})"]
    draft.assign(f"{x}.{draft.choose([*forms, 'contiguous()'])}")


def _subscript(draft: Draft, x: Variable) -> str:
    part = draft.choose(("1:", ":-1", "::2", "1::3", "2:7", "-3:", "0", "-1"))
    return f"{x}[{':, ' * _dimension(draft, x)}{part}]"


def subscript(draft: Draft) -> None:
    draft.assign(_subscript(draft, draft.operand(ranks=WITH_DIMENSIONS)))


def cat(draft: Draft) -> None:
    x = draft.operand(ranks=WITH_DIMENSIONS)
    d = _dimension(draft, x)
    parts = [x] + [
        draft.existing(lambda y: y is not x and y.rank == x.rank and _resized(y, d, 0) == _resized(x, d, 0))
        or draft.input(_resized(x, d, draft.size(beside=_across(x, d))), x.dtype)
        for _ in range(draft.choose((1, 2, 1, 5)))
    ]
    draft.assign(f"torch.cat([{', '.join(map(str, parts[:: draft.choose((1, -1))]))}], {d})")


def pad(draft: Draft) -> None:
    x = draft.operand(ranks=WITH_DIMENSIONS)
    widths = tuple(draft.choose((1, 0, 3, -1)) for _ in range(2 * min(x.rank, draft.choose((1, 2)))))
    draft.assign(f"F.pad({x}, {widths}, value={draft.choose((0, 1))})")


def _reduce(draft: Draft, x: Variable, function: str, rounds: bool = False) -> None:
    dimensions = sorted({_dimension(draft, x) for _ in range(draft.choose((1, 1, 2, 4)))})
    draft.assign(f"{x}.{function}({dimensions}, keepdim={draft.one_in(2)})", rounds=rounds)


def reduction(draft: Draft) -> None:
    x = draft.operand(ranks=WITH_DIMENSIONS)
    _reduce(draft, x, draft.choose(("sum", "amax", "amin", *(("any", "all") if x.exact else ()))))


def statistic(draft: Draft) -> None:
    x = draft.operand(FLOATS, WITH_DIMENSIONS)
    _reduce(draft, x, draft.choose(("mean", "var", "logsumexp")), rounds=True)


def argmax(draft: Draft) -> None:
    x = draft.operand(NUMBERS, WITH_DIMENSIONS, exact=True)
    draft.assign(f"{x}.{draft.choose(('argmax', 'argmin'))}({_dimension(draft, x)})")


def cumsum(draft: Draft) -> None:
    x = draft.operand(ranks=WITH_DIMENSIONS)
    draft.assign(f"{x}.cumsum({_dimension(draft, x)})")


def sort(draft: Draft) -> None:
    x = draft.operand(NUMBERS, WITH_DIMENSIONS, exact=True)
    order = f"dim={_dimension(draft, x)}, descending={draft.choose((False, True))}, stable=True"
    draft.assign(f"{x}.sort({order}).{draft.choose(('values', 'indices'))}")


def softmax(draft: Draft) -> None:
    x = draft.operand(FLOATS, WITH_DIMENSIONS)
    draft.assign(f"{x}.{draft.choose(('softmax', 'log_softmax'))}({_dimension(draft, x)})", rounds=True)


def layer_norm(draft: Draft) -> None:
    x = draft.operand(FLOATS, WITH_DIMENSIONS)
    affine = "".join(
        f", {draft.input(x.shape[-1:], x.dtype, finite=True)}" for _ in range(draft.choose((2, 0, 1)))
    )
    draft.assign(f"F.layer_norm({x}, {x}.shape[-1:]{affine})", rounds=True)


def matmul(draft: Draft) -> None:
    x = draft.operand(MATRIX_FLOATS, WITH_DIMENSIONS)
    batch = x.shape[:-2] if draft.one_in(2) else ()
    y = draft.existing(
        lambda y: y is not x and y.dtype == x.dtype and y.rank > 1 and y.shape[:-1] == (*batch, x.shape[-1])
    )
    draft.assign(f"{x} @ {y or draft.input((*batch, x.shape[-1], _width(draft, x)), x.dtype)}")


def linear(draft: Draft) -> None:
    x = draft.operand(MATRIX_FLOATS, WITH_DIMENSIONS)
    width = _width(draft, x)
    weight = draft.input((width, x.shape[-1]), x.dtype)
    draft.assign(f"F.linear({x}, {weight}, {None if draft.one_in(3) else draft.input((width,), x.dtype)})")


def quantised_linear(draft: Draft) -> None:
    x = draft.operand(MATRIX_FLOATS, WITH_DIMENSIONS)
    (width, k), dtype = (_width(draft, x), x.shape[-1]), name_of(x.dtype)
    if k % 2 == 0 and draft.one_in(2):
        packed = draft.input((width, k // 2), torch.uint8)
        weight = f"(torch.stack([{packed} & 15, {packed} >> 4], -1).flatten(1).to({dtype}) - 8)"
    else:
        stored = draft.choose(("", ".to(torch.float8_e4m3fn)"))
        weight = f"{draft.input((width, k), torch.int8)}{stored}.to({dtype})"
    draft.assign(f"F.linear({x}, {weight} * {draft.input((width, 1), x.dtype, finite=True)})")


def integer_matmul(draft: Draft) -> None:
    """In the sizes and layouts that eager takes on a GPU."""
    m, n, k = (draft.choose((24, 72, 136)) for _ in range(3))
    x, y = (draft.input((rows, k), torch.int8) for rows in (m, n))
    draft.assign(f"torch._int_mm({x}.contiguous().clone(), {y}.contiguous().clone().T)")


def experts(draft: Draft) -> None:
    x = draft.operand(MATRIX_FLOATS, (3,))
    weights = draft.input((3, x.shape[-1], _width(draft, x)), x.dtype)
    draft.assign(f"{x} @ {weights}[{draft.input(x.shape[:1], torch.int64, below=3)}]")


def convolution(draft: Draft) -> None:
    x = draft.operand(MATRIX_FLOATS, (3, 4))
    groups = draft.choose([n for n in (1, 1, 2, x.shape[1]) if n and x.shape[1] % n == 0])
    width = groups * max(draft.size(beside=groups * _across(x, 1)), 1)
    window = [draft.choose((3, 1, 2, 5)) for _ in x.shape[2:]]
    kind = draft.choose(("conv", "conv", "conv_transpose"))
    channels = (width, x.shape[1] // groups) if kind == "conv" else (x.shape[1], width // groups)
    # Whether padding times an infinite weight gives NaN differs among eager's own kernels.
    weight = draft.input((*channels, *window), x.dtype, finite=True)
    bias = None if draft.one_in(2) else draft.input((width,), x.dtype)
    stride, padding, dilation = draft.choose((1, 1, 2, 3)), draft.choose((1, 0, 2)), draft.choose((1, 1, 2))
    settings = f"{stride=}, {padding=}, {dilation=}, {groups=}"
    draft.assign(f"F.{kind}{len(window)}d({x}, {weight}, {bias}, {settings})")


def _heads(draft: Draft) -> tuple[Variable, Variable, Variable]:
    """Operands are finite, as a tile that is skipped passes on no NaN."""
    q = draft.operand(MATRIX_FLOATS, (4, 3), finite=True) if draft.one_in(3) else None
    q = q if q and all(q.shape[:-2]) else None  # torch 2.11 divides by zero heads, and crashes
    q = q or draft.input(
        (
            draft.choose((1, 2)),
            draft.choose((2, 1, 3)),
            draft.size(beside=40),
            draft.choose((16, 64, 8, 40, 5)),
        ),
        draft.choose(MATRIX_FLOATS),
        finite=True,
    )
    keys = draft.size(beside=40) if draft.one_in(2) else q.shape[-2]
    k, v = (draft.input(_resized(q, q.rank - 2, keys), q.dtype, finite=True) for _ in "kv")
    return q, k, v


def modified_attention(draft: Draft) -> None:
    q, k, v = _heads(draft)
    scores = draft.choose(SMOOTH).format(f"({q} @ {k}.mT / 8)")
    if draft.one_in(2):
        scores = f"{scores} + {draft.input(k.shape[-2:-1], q.dtype, finite=True)}"
    draft.assign(f"({scores}).softmax(-1) @ {v}", rounds=True)


def attention(draft: Draft) -> None:
    q, k, v = _heads(draft)
    rows, keys = q.shape[-2], k.shape[-2]
    masking = draft.choose(("is_causal=True", "attn_mask=None", torch.bool, q.dtype))
    if isinstance(masking, torch.dtype):
        masking = f"attn_mask={draft.input((draft.choose((rows, 1)), keys), masking, finite=True)}"
    draft.assign(f"F.scaled_dot_product_attention({q}, {k}, {v}, {masking})", rounds=True)


def lookup(draft: Draft) -> None:
    x = draft.operand(ranks=WITH_DIMENSIONS)
    d, count = _dimension(draft, x), draft.size(beside=x.tensor.numel() // 4)
    forms = [
        (f"{x}.gather({d}, {{}})", _resized(x, d, count), x.shape[d]),
        (f"{x}.index_select({d}, {{}})", (count,), x.shape[d]),
        (f"F.embedding({{}}, {x})" if x.rank == 2 else f"{x}[{{}}]", (2, count), x.shape[0]),
    ]
    form, shape, size = draft.choose(forms)
    draft.assign(form.format(draft.input(shape, torch.int64, below=size)))


def update(draft: Draft) -> None:
    x = draft.operand(NUMBERS, WITH_DIMENSIONS)
    aliases = [each for each in draft.variables.values() if each.shares_memory_with(x)]
    if 0 in aliases[0].tensor.stride():
        raise Unsuitable  # Stepwell refuses that.
    if 0 in x.tensor.stride():
        # Where elements overlap, eager defines only what a fill writes.
        return draft.assign(f"{_subscript(draft, x)}.fill_(1)")
    match draft.choose(("whole", "part", "indexed")):
        case "whole":
            draft.assign(f"{x}.{draft.choose(('add_', 'mul_', 'copy_'))}({_partner(draft, x, (x.dtype,))})")
        case "part":
            draft.assign(f"{_subscript(draft, x)}.{draft.choose(('mul_(2)', 'fill_(1)', 'relu_()'))}")
        case "indexed":
            d = _dimension(draft, x)
            position, row = (
                draft.input((1,), torch.int64, below=x.shape[d]),
                draft.input(_resized(x, d, 1), x.dtype),
            )
            draft.assign(f"{x}.index_copy_({d}, {position}, {row})")


def control(draft: Draft) -> None:
    x = draft.operand(FLOATS, WITH_DIMENSIONS, finite=True)
    if not x.tensor.numel() or x.shape[0] > MOST_TURNS:
        raise Unsuitable
    step, kind = draft.choose(STEPS), draft.choose(("cond", "repeat", "scan", "each"))
    if kind == "cond":
        flag, y = draft.input((), torch.bool), _partner(draft, x, (x.dtype,))
        branches = (
            f"lambda: ({each}).contiguous()" for each in (f"{step.format(x)} - {y}", f"{x} * 2 + {y}")
        )
        call = f"cond({flag}, {', '.join(branches)})"
    elif kind == "repeat":
        turns = 3 if draft.one_in(2) else f"{draft.input((), torch.int64, below=3)} + 1"
        call = f"repeat({turns}, lambda s: ({step.format('s')}).contiguous(), {x}.contiguous())"
    else:
        call = f"scan(lambda s, r: {step.format('s')} + r, {x})"
        call = call if kind == "scan" else f"each(lambda r: {step.format('r')}, {x})"
    draft.assign(f"{call}.contiguous()", rounds=True)


Operation = Callable[[Draft], None]

FAMILIES: dict[str, tuple[Operation, ...]] = {
    "pointwise": (
        *(arithmetic, smooth, piecewise, cast, where, quotient, pole, jump, comparison, bitwise),
        *(round_trip, complex_product),
    ),
    "movement": (view, subscript, cat, pad),
    "reduction": (reduction, statistic, argmax, cumsum, sort),
    "normalisation": (softmax, layer_norm),
    "matmul": (matmul, linear, matmul, linear, quantised_linear, integer_matmul, experts),
    "convolution": (convolution,),
    "attention": (attention, attention, modified_attention),
    "lookup": (lookup,),
    "update": (update,),
    "control": (control,),
}
