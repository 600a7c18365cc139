"""Wrong rewrites are caught by the property tests, and named and shrunk by `diagnose`."""

import math
import runpy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, Phase, given, settings
from support.backends import on_each_device

import stepwell
from stepwell import extend
from stepwell.debugging import trials
from stepwell.testing import WrongStep, check_levels, strategies

PLANTED_AFTER = {"graph": "canonicalize", "loop": "fuse-producers", "gpu": "simplify-tiles"}
on_each_level = pytest.mark.parametrize("level", PLANTED_AFTER)


def planted(level):
    """Sums become differences."""
    rewrite = extend.rewrite(level, "add", name="planted", after=PLANTED_AFTER[level])
    return rewrite(lambda op, b: b.apply("sub", *op.operands))


STEPS = [torch.neg, lambda x: x.flip(0), lambda x: x * 1.25, lambda x: x.t(), lambda x: x / 1.25]


def hundred_ops(x, y):
    for n in range(100):
        x = x + y if n == 61 else x - y if n % 10 == 3 else STEPS[n % 5](x)
    return x


@on_each_level
def test_the_property_tests_fail(level):
    @settings(
        max_examples=40,
        derandomize=True,
        deadline=None,
        phases=[Phase.generate],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(strategies.programs().filter(lambda program: " + " in program.source))
    def agrees(program):
        check_levels(program, ["emulator"])

    with planted(level), pytest.raises(WrongStep) as raised:
        agrees()
    assert raised.value.step == f"{level}/planted"


@on_each_level
def test_the_finder_names_the_pass_and_shrinks_the_program(level, tmp_path):
    operands, options = list(torch.randn(2, 6, 6)), {"target": "emulator"}
    with planted(level):
        found = stepwell.diagnose(hundred_ops, operands, options=options, folder=tmp_path)
        with pytest.raises(SystemExit, match=f"{level}/planted goes wrong at aten.add"):
            runpy.run_path(str(found.reproducer))
    assert (found.step, found.op, found.ops) == (f"{level}/planted", "aten.add.Tensor", ("aten.add.Tensor",))
    assert found.source == f"{__file__}:{hundred_ops.__code__.co_firstlineno + 2}"
    assert "add" in str(stepwell.parse((tmp_path / "graph.sw").read_text()))
    with pytest.raises(SystemExit) as mended:
        runpy.run_path(str(found.reproducer))
    assert mended.value.code is None


@on_each_device
def test_a_fault_that_takes_several_ops_keeps_them(device):
    def forget_sign(op, b):
        inner = op.operands[0].op
        return b.apply("exp", *inner.operands) if inner and inner.name == "neg" else None

    def function(x):
        return (-x.sin().cumsum(0)).exp().softmax(0) * 2

    torch._dynamo.mark_dynamic(x := torch.randn(9, device=device), 0)
    level = "cpu" if device == "cpu" else "gpu"
    with extend.rewrite(level, "exp")(forget_sign):
        found = stepwell.diagnose(function, (x,))
    assert (found.step, found.ops) == (f"{level}/forget-sign", ("aten.neg.default", "aten.exp.default"))


def test_what_is_too_large_to_interpret_is_found_by_skipping(monkeypatch):
    monkeypatch.setitem(trials.MOST_POINTS, "cpu", 1)
    with planted("loop"):
        assert stepwell.diagnose(torch.add, list(torch.randn(2, 9))).step == "loop/planted"


def test_a_fault_in_the_backward_graph():
    def step(x):
        x.sin().sum().backward()

    with extend.rewrite("graph", "cos", name="planted")(lambda op, b: op.operands[0]):
        found = stepwell.diagnose(step, (x := torch.ones(4, requires_grad=True),))
    assert (found.step, found.op) == ("graph/planted", "aten.cos.default")
    torch.testing.assert_close(x.grad, torch.ones(4).cos())


@pytest.mark.parametrize(
    ("register", "step", "problem"),
    [
        (lambda: extend.lowering("aten.tanh")(lambda b, x: x), "graph/import", "its result has an error of"),
        (lambda: extend.lowering("aten.tanh")(lambda b, x: 1 / 0), "graph/import", "ZeroDivisionError"),
        (
            lambda: extend.rewrite("loop", "tanh", name="r")(lambda op, b: 1 / 0),
            "loop/r",
            "ZeroDivisionError",
        ),
        (lambda: extend.decomposition("aten.tanh")(torch.cos), "tracing", "a decomposition is wrong"),
    ],
)
def test_crashes_and_faults_of_the_frontend(register, step, problem):
    with register():
        found = stepwell.diagnose(lambda x: (x * 2).tanh(), (torch.ones(4),))
    assert found.step == step and problem in found.problem
    assert step == "tracing" or found.ops == ("aten.tanh.default",)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_right_program_has_no_diagnosis_and_runs_once(dtype):
    def function(x, weight, count):
        count += 1
        y = F.dropout(F.layer_norm(x, (16,)) @ weight, 0.5)
        print(end="")
        return (y - y.mean()).sum(), y.argmax(1), y[y > 0] * 2

    torch.manual_seed(0)
    x, weight = torch.randn(2, 16, 16, dtype=dtype)
    assert stepwell.diagnose(function, (x, weight, count := torch.zeros(1))) is None
    assert count.item() == 1


def centred_sum(y):
    return (y - y.mean()).sum()


@pytest.mark.parametrize("seed", [73, 88])
def test_a_sum_that_is_all_rounding_error_is_not_blamed(seed):
    """On these inputs eager happens to err far less than we do."""
    y = torch.randn(16, 16, generator=torch.Generator().manual_seed(seed))
    assert stepwell.diagnose(centred_sum, (y,)) is None


def test_a_small_fault_is_found_by_perturbing_the_input():
    def slightly_off(op, b):
        return b.apply("mul", b.apply("exp2", b.apply("mul", *op.operands, math.log2(math.e))), 1 + 2**-19)

    with extend.rewrite("graph", "exp", name="planted")(slightly_off):
        found = stepwell.diagnose(torch.exp, (torch.linspace(-1, 1, 50),))
    assert found.step == "graph/planted" and "over 33 inputs" in found.problem


def test_it_does_not_pass_what_it_never_saw():
    with pytest.raises(stepwell.StepwellError, match="nothing was checked"):
        stepwell.diagnose(lambda x: x, (torch.ones(3),))
