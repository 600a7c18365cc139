"""The property tests can fail: the check sees each kind of mistake, and the strategy draws every op."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import Phase, find, settings
from hypothesis import strategies as st

from stepwell.dialects.cpu.passes import PASSES as CPU_PASSES
from stepwell.dialects.gpu.passes import PASSES as GPU_PASSES
from stepwell.dialects.graph.passes import PASSES as GRAPH_PASSES
from stepwell.dialects.scalar.ops import Apply
from stepwell.testing.drafts import Draft
from stepwell.testing.expectations import Expectation
from stepwell.testing.levels import WrongStep, check_levels
from stepwell.testing.operations import FAMILIES
from stepwell.testing.programs import DTYPES, Input, Program, name_of

PROGRAM = Program(
    (Input((5, 7), torch.float32, values="fine"), Input((5, 7), torch.int32)),
    ("v0 = x0 * x0.flip(0)", "v1 = x1.add_(1)"),
    ("v0", "v1"),
)


def break_pass(monkeypatch, manager, then):
    """Makes the last pass of a level call `then` on the module, and gives the name of that step."""
    last = manager.ordered()[-1]
    broken = replace(last, run=lambda module: (last.run(module), then(module)))
    monkeypatch.setitem(manager.passes, last.name, broken)
    return f"{manager.level}/{last.name}"


@pytest.mark.parametrize("manager", [GRAPH_PASSES, CPU_PASSES, GPU_PASSES], ids=lambda manager: manager.level)
def test_a_wrong_pass_is_named(monkeypatch, manager):
    def subtract(module):
        for op in module.find(Apply):
            op.function = "sub" if op.function == "add" else op.function

    step = break_pass(monkeypatch, manager, subtract)
    with pytest.raises(WrongStep, match="x1 differs from eager's in 35 of 35 elements") as raised:
        check_levels(PROGRAM)
    assert raised.value.step == step


def test_a_pass_that_spoils_only_a_gradient_is_named(monkeypatch):
    def confuse(module):
        for op in module.find(Apply):
            op.function = "sin" if op.function == "cos" else op.function

    step = break_pass(monkeypatch, GRAPH_PASSES, confuse)
    with pytest.raises(WrongStep, match=r"x0\.grad has an error of") as raised:
        check_levels(
            replace(PROGRAM, statements=("v0 = x0.sin()",), outputs=("v0",), by=(0,)), targets=["cpu"]
        )
    assert raised.value.step == step


@pytest.mark.parametrize(("rows", "keys", "width", "scale"), [(5, 7, 16, 300), (9, 3, 40, 1000)])
def test_large_scores_have_right_gradients_at_every_step(rows, keys, width, scale):
    """Their weights are computed twice, so both graphs must round them alike."""
    inputs = tuple(Input((1, 2, n, width), torch.float32, values="fine") for n in (rows, keys, keys))
    statements = (f"v0 = x0 * {scale}", "v1 = F.scaled_dot_product_attention(v0, x1, x2)")
    check_levels(Program(inputs, statements, ("v1",), by=(2,)))


def test_a_crash_is_placed(monkeypatch):
    break_pass(monkeypatch, CPU_PASSES, lambda module: 1 / 0)
    with pytest.raises(WrongStep, match=r"the step after cpu/[\w-]+: ZeroDivisionError"):
        check_levels(PROGRAM)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("v0", lambda x: x.double(), "v0 is torch.float64"),
        ("v0", lambda x: x.mT.contiguous().mT, "v0 has the strides"),
        ("v0", lambda x: x * (1 + 1e-5), "v0 has an error of"),
        ("v0", lambda x: x.index_fill(0, torch.tensor(1), math.nan), "v0 has NaN or inf in other places"),
        ("x0", lambda x: x + 1, "x0 has an error of"),
        ("v1", lambda x: x.clone(), "share memory"),
    ],
)
def test_each_kind_of_difference_is_seen(name, spoil, message):
    def spoilt(seed):
        results = PROGRAM.run(seed)
        return results | {name: spoil(results[name])}

    expectation = Expectation(PROGRAM, "cpu")
    assert not list(expectation.differences(PROGRAM.run))
    (difference,) = expectation.differences(spoilt)
    assert message in difference


def test_a_nan_that_only_eager_has_is_told_from_ours():
    expectation = Expectation(PROGRAM, "cpu")
    expectation.eager["v0"].fill_(math.nan)
    (difference,) = expectation.differences(PROGRAM.run)
    assert difference.endswith("but where the exact result has them")


def test_on_a_gpu_a_nan_that_only_cudnn_gives_is_not_asked_of_us():
    expectation, results = Expectation(PROGRAM, "cpu"), PROGRAM.run()
    expectation.device, expectation.eager["v0"][0] = "cuda", math.nan
    assert not list(expectation.differences(lambda seed: results))
    results["v0"][1] = math.nan
    assert "NaN or inf in other places" in next(expectation.differences(lambda seed: results))


@pytest.mark.parametrize("operation", [op for family in FAMILIES.values() for op in family])
def test_eager_accepts_each_operation(operation):
    """A statement that eager refuses is dropped in silence, so a misspelt one would never be tested."""
    accepted = st.composite(lambda draw: Draft(draw).extend(operation))()
    assert find(accepted, bool, settings=settings(derandomize=True, phases=[Phase.generate]))


def test_a_program_prints_as_python_that_builds_it():
    program = replace(PROGRAM, dynamic=True, resize=(5, 9), by=(0,))
    names = {"Program": Program, "Input": Input} | {name_of(dtype): dtype for dtype in DTYPES}
    assert eval(repr(program), names) == program
