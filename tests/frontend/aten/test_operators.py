"""The op table: a sample of the OpInfo sweep, and what that suite's small inputs do not reach."""

import random
from pathlib import Path

import pytest
import torch
from support import opinfo
from support.backends import compiled
from support.eager import EXACT, check, check_gradients, same
from support.operators_page import page

from stepwell.frontend.aten import lowering_of
from stepwell.frontend.rewrites.decompositions import decompositions

SHARDS, PER_SHARD = 2, 7


@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64], ids=str)
def test_opinfo_sample(on, dtype, shard):
    entries = opinfo.entries(dtype, on.device)
    names = random.Random(str(dtype)).sample(sorted(entries), SHARDS * PER_SHARD)[shard::SHARDS]
    gradients = dtype is torch.float32
    outcomes = {
        name: opinfo.try_entry(entries[name], dtype, on.device, 2, gradients=gradients) for name in names
    }
    assert {name: outcome.detail for name, outcome in outcomes.items() if outcome.verdict == "wrong"} == {}
    assert any(outcome.verdict == "compiled" for outcome in outcomes.values())


def test_the_opinfo_suite_leaves_backend_flags_to_later_tests():
    opinfo.entries(torch.float32, "cpu")
    assert not torch.backends.flags_frozen()


def test_core_aten_is_covered():
    missing = set()
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        packet, _, overload = name.partition(".")
        if namespace != "aten" or packet.startswith("sym_") or overload == "out":
            continue
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        is_composite = operator._can_decompose()
        is_handled = is_composite or lowering_of(operator) or operator in decompositions()
        if torch.Tag.core in operator.tags and not is_handled and not operator._schema.is_mutable:
            missing.add(packet)
    assert missing <= {"_fft_c2r", "_fft_r2c", "_fft_c2c"}


def test_the_list_of_operators_is_current():
    written = (Path(__file__).parents[3] / "docs" / "operators.md").read_text()
    assert written == page(), "run: PYTHONPATH=tests python -m support.operators_page > docs/operators.md"


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8], ids=str)
def test_long_rows_sort_stably(on, dtype):
    def make():
        x = on.whole(2, 1100, low=-100, high=100, dtype=dtype)
        if dtype.is_floating_point:
            x[0, :5] = on.tensor([float("nan"), -0.0, float("inf"), -float("inf"), 1e-3])
        return (x,)

    check(compiled, lambda x: x.sort(stable=True, descending=dtype is torch.int8), make, **EXACT)


def test_top_few_of_a_long_row(on):
    x = on.randn(3, 1000)
    same(compiled(lambda x: x.topk(5), fullgraph=True)(x), x.topk(5), **EXACT)


@pytest.mark.sampled
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32], ids=str)
@pytest.mark.parametrize(("length", "count"), [(1031, 3), (30_011, 50), (5003, 150)])
def test_the_top_of_a_very_long_row_is_the_start_of_a_stable_sort(on, length, count, dtype):
    x = on.whole(3, length, low=-100, high=100, dtype=dtype)
    x[1] = float("nan") if dtype.is_floating_point else torch.iinfo(dtype).max  # It ties with the padding.
    x[2, -1] = x[1, -1] = -101
    values, positions = x.sort(stable=True)
    got = compiled(lambda x: tuple(x.topk(count, largest=False)), fullgraph=True)(x)
    same(got, (values[:, :count].contiguous(), positions[:, :count].contiguous()), **EXACT)


def test_a_bias_is_rounded_with_its_product(on):
    """The product 2049 is no float16, so rounding it on its own would lose the 1."""
    left, right = on.tensor([[2048, 1]], torch.float16), on.tensor([[1], [1]], torch.float16)
    assert compiled(torch.addmm)(on.tensor([-2048], torch.float16), left, right).item() == 1


def test_a_convolution_without_channels_has_gradients(on):
    check_gradients(compiled, torch.conv1d, lambda: (on.randn(4, 0, 7), on.randn(2, 0, 1), on.randn(2)))


def test_python_numbers_are_not_rounded_to_half(on):
    check(compiled, lambda x: x * 1e5, lambda: (on.tensor([0.25, -0.125], torch.float16),), **EXACT)
