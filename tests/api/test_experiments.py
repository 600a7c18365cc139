"""Options for experiments and workarounds."""

import pytest
import torch
import torch.nn.functional as F

import stepwell
from stepwell.frontend.options import MODES, Options


@pytest.mark.parametrize("mode", MODES)
def test_the_max_autotune_modes_ask_for_tuning(mode):
    assert Options.parse(mode).settings(torch.device("cpu")).autotune == mode.startswith("max-autotune")


def activation(x):
    return F.gelu(x).sin() + F.mish(x)


@pytest.mark.parametrize("name", ["aten.gelu", "aten.gelu.default", "aten::gelu", "aten.mish"])
def test_a_named_op_goes_to_aten(name):
    torch.compiler.reset()
    x = torch.randn(9)
    with stepwell.watch() as report:
        got = torch.compile(activation, backend="stepwell", options={"fallback_ops": [name]})(x)
    torch.testing.assert_close(got, activation(x))
    (fallback,) = report.fallbacks
    assert fallback.op.startswith(name.replace("::", "."))
    assert fallback.reason == "the option fallback_ops names it"


def test_a_pinned_schedule_is_used_and_gives_the_same_result():
    def rows(x):
        return x.sum(1)

    x = torch.randn(40, 300)
    (kernel,) = stepwell.inspect(rows, (x,), target="emulator").kernels
    pinned = {"warps": 2, "tile": {"i0": 2, "k0": 64}}
    assert pinned["tile"] != kernel.schedule["tile"]
    options = {"target": "emulator", "schedules": {kernel.name: pinned}}
    with stepwell.watch() as report:
        torch.testing.assert_close(torch.compile(rows, backend="stepwell", options=options)(x), rows(x))
    assert report.kernels[0].schedule == {**kernel.schedule, **pinned}
    again = stepwell.inspect(rows, (x,), options={"schedules": {kernel.name: report.kernels[0].schedule}})
    assert again.ir("gpu") == report.ir("gpu")
    with pytest.raises(stepwell.StepwellError, match=r"^the schedule pinned for .* names j, which"):
        stepwell.inspect(rows, (x,), options={"schedules": {kernel.name: {"tile": {"j": 2}}}})


def test_the_chosen_blocks_grow_to_fit_a_pinned_tile():
    operands = torch.randn(100, 70), torch.randn(70, 200)
    (kernel,) = stepwell.inspect(torch.mm, operands, target="cpu").kernels
    options = {"schedules": {kernel.name: {"tile": {"i0": 7, "i1": 48}}}}
    torch.compiler.reset()
    got = torch.compile(torch.mm, backend="stepwell", options=options)(*operands)
    torch.testing.assert_close(got, torch.mm(*operands))


def test_a_pin_that_meets_no_kernel_is_warned_of(caplog):
    torch.compile(torch.cos, backend="stepwell", options={"schedules": {"gone_0": {}}})(torch.ones(3))
    assert "names gone_0, and no kernel" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fallback_ops": "aten.gelu"}, "takes a list of operator names"),
        ({"fallback_ops": ["gelu"]}, "'gelu' is not an operator, such as"),
        ({"fallback_ops": ["aten.linear"]}, "torch splits aten.linear into other operators"),
        ({"schedules": ["map"]}, "takes a dict such as"),
        ({"schedules": {"map": {"wraps": 4}}}, "a schedule has no 'wraps'.*'warps'"),
        ({"schedules": {"map": {"warps": "4"}}}, "'4' is not a value of a schedule's 'warps'"),
        ({"schedules": {"map": {"tile": 4}}}, "4 is not a value of a schedule's 'tile'"),
        ({"schedules": {"map": {"warps": 4}}}, "names map, and the kernels are map_sin_"),
    ],
)
def test_a_bad_experiment_is_named(options, message):
    with pytest.raises(stepwell.StepwellError, match=message):
        stepwell.inspect(torch.sin, (torch.ones(3),), options=options)


def test_products_are_listed_fallbacks_on_turing():
    def step(x, weight):
        y = F.conv1d(x[0] @ weight, weight.T[:2, :, None].expand(2, 8, 1))
        (F.scaled_dot_product_attention(x, x, x).sum() + y.sin().sum()).backward()

    x, weight = torch.randn(1, 2, 8, 8, requires_grad=True), torch.randn(8, 8, requires_grad=True)
    report = stepwell.inspect(step, (x, weight), target="sm_75")
    names = {fallback.op.split(".")[1] for fallback in report.fallbacks}
    assert {"mm", "convolution", "convolution_backward"} <= names and sum(
        "attention" in n for n in names
    ) == 2
    assert all("tensor cores of sm_75" in f.reason for f in report.fallbacks if "backward" not in f.op)
    assert ".target sm_75" in report.ir("ptx") and "graph.matmul" not in report.ir("graph")


def test_the_emulator_runs_the_kernels_of_sm_80():
    a, b = torch.randint(-3, 3, (2, 64, 64)).half()
    with stepwell.watch() as report:
        got = torch.compile(lambda: a @ b, backend="stepwell", options={"target": "emulator_sm_80"})()
    assert torch.equal(got, a @ b) and ".target sm_80" in report.ir("ptx")
