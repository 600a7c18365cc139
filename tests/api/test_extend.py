"""Extensions, and what a crash in one leaves behind."""

import runpy
import shlex

import pytest
import torch
import torch.nn.functional as F
from support.backends import on_each_device

import stepwell
from stepwell import extend
from stepwell.frontend.aten.table import LOWERINGS, Lowering


@pytest.fixture(autouse=True)
def nothing_compiled_yet():
    torch.compiler.reset()


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="stepwell", options=options)


@torch.library.custom_op("stepwell_tests::leak", mutates_args=())
def leak(x: torch.Tensor, slope: float = 0.25) -> torch.Tensor:
    return torch.where(x > 0, x, x * slope)


leak.register_fake(lambda x, slope=0.25: torch.empty_like(x))


def around_leak(x):
    return leak(x.sin()).exp()


@pytest.mark.parametrize(
    "register",
    [
        lambda: extend.lowering(leak)(lambda b, x, slope: b.where(b.less(0, x), x, b.mul(x, slope))),
        lambda: extend.decomposition("stepwell_tests::leak")(
            lambda x, slope=0.25: x.relu() - (-x).relu() * slope
        ),
    ],
    ids=["lowering", "decomposition"],
)
def test_a_library_op_fuses_with_its_neighbours(register):
    x = torch.randn(33)
    with register(), stepwell.watch() as report:
        torch.testing.assert_close(compiled(around_leak, fallback="error")(x), around_leak(x))
    assert [kernel.launches for kernel in report.kernels] == [1]
    assert len(stepwell.inspect(around_leak, (x,)).fallbacks) == 1


@pytest.mark.parametrize("operator", [torch.ops.aten.tanh, torch.ops.aten.mish.default])
def test_a_lowering_comes_ahead_of_ours_and_of_a_decomposition(operator):
    with extend.lowering(operator)(lambda b, x: b.add(x, 1)):
        assert compiled(lambda x: operator(x))(torch.ones(2)).tolist() == [2, 2]


@pytest.mark.parametrize("level", ["graph", "loop", "tile"])
@on_each_device
def test_no_cache_hides_a_change_to_an_extension(level, device):
    """The rule's code is the same each time. Only a variable that it reads differs."""
    level = {"tile": "cpu" if device == "cpu" else "gpu"}.get(level, level)
    x = torch.zeros(5, device=device)

    def function(x):
        return x.cos()

    def scale(op, b):
        return b.apply("add", op.operands[0], amount)

    assert compiled(function)(x)[0] == 1
    for amount in (2, 3):
        with extend.rewrite(level, "cos")(scale):
            assert compiled(function)(x)[0] == amount
    assert compiled(function)(x)[0] == 1


def test_a_pass_takes_its_place_and_can_be_skipped():
    seen = []

    @extend.compiler_pass("loop", after="fuse-producers", before=["outline-kernels"])
    def count_nests(module):
        seen.append([op.name for op in module.walk()].count("loop.nest"))

    with count_nests:
        report = stepwell.inspect(lambda x: x.sum(1).sin(), (torch.ones(3, 4),))
        stepwell.inspect(torch.sin, (torch.ones(3),), options={"skip_passes": ["count-nests"]})
    names = [step.name for step in report.steps]
    assert seen == [1] and names[names.index("fuse-producers") + 1] == "count-nests"


def test_registering_a_name_again_replaces_the_pass():
    ran = []
    extend.compiler_pass("graph", name="mine")(lambda module: ran.append("old"))
    with extend.compiler_pass("graph", name="mine")(lambda module: ran.append("new")):
        stepwell.inspect(torch.sin, (torch.ones(3),))
    stepwell.inspect(torch.sin, (torch.ones(3),))
    assert ran == ["new"]


@pytest.mark.parametrize(
    ("register", "message"),
    [
        (lambda: extend.compiler_pass("ptx"), "'ptx' is not a level with passes"),
        (lambda: extend.compiler_pass("graph", after="ces")(print), "no pass named ces"),
        (lambda: extend.compiler_pass("graph", after="cse", before="canonicalize")(print), "each follow"),
        (lambda: extend.compiler_pass("graph", name="cse")(print), "already has a step named cse"),
        (lambda: extend.compiler_pass("graph")(lambda module: None), "cannot name a pass"),
        (lambda: extend.rewrite("graph", "aten.mul"), "`aten.mul` is not an op; did you mean `mul`"),
        (lambda: extend.rewrite("graph", "matmul"), "did you mean `graph.matmul`"),
        (lambda: extend.rewrite("graph"), "names the ops that it looks at"),
        (lambda: extend.lowering("aten.sin")(lambda: 0), "must take a builder"),
        (lambda: extend.lowering(torch.sin), "is not an operator"),
        (lambda: extend.lowering("aten.add_"), "changes its arguments"),
    ],
)
def test_a_bad_extension_is_refused_and_leaves_nothing(register, message):
    with pytest.raises(stepwell.StepwellError, match=message):
        register()
    assert not stepwell.lowering.extensions.in_use()


def test_a_rewrite_that_never_ends_is_stopped():
    swap = extend.rewrite("graph", "add", name="swap")(
        lambda op, b: b.create("add", tuple(op.operands[::-1]))
    )
    with swap, pytest.raises(stepwell.StepwellError, match="swap never ends"):
        stepwell.inspect(lambda x: x + x.sin(), (torch.ones(3),))


def wave(x):
    return x.sin()


WAVE = f"aten.sin.default at {__file__}:{wave.__code__.co_firstlineno + 1}"


def failure_of(function, start):
    with pytest.raises(RuntimeError, match=start) as raised:
        compiled(function)(torch.ones(3))
    return str(raised.value)


def command_in(message):
    return shlex.split(message.partition("To repeat it: ")[2].splitlines()[0])


def divide(op, b):
    return 1 / 0


@pytest.mark.parametrize("level", ["graph", "loop", "cpu"])
def test_a_failed_rewrite_names_its_line_and_leaves_a_file_that_repeats_it(level, command):
    with extend.rewrite(level, "sin")(divide):
        message = failure_of(wave, "your rewrite divide failed")
        _, *arguments = command_in(message)
        again = command(*arguments)
    assert again.exit_code == 1 and "Traceback" not in again.stderr
    for text in (message, again.stderr):
        assert f"{__file__}:{divide.__code__.co_firstlineno + 1}" in text
        assert "ZeroDivisionError" in text and f"in {level}/divide" in text and WAVE in text
    assert command(*arguments).exit_code == 0


def test_a_crash_in_our_own_lowering_leaves_a_script_that_repeats_it(monkeypatch):
    monkeypatch.setitem(LOWERINGS, "aten.sin", Lowering(lambda b, x: 1 / 0))
    message = failure_of(wave, "Stepwell failed to compile a graph: ZeroDivisionError")
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        runpy.run_path(command_in(message)[1])
    assert WAVE in message


@pytest.mark.parametrize(
    ("lower", "cause"),
    [
        (lambda b, x: b.apply("sigmoid", x), "'sigmoid' is not a function; choose from abs, .* tanh"),
        (lambda b, x: b.create("matmul", x, x), "did you mean `graph.matmul`"),
        (lambda b, x: b.sum(x, -2), "rank 1 has no dimension -2"),
        (lambda b, x: torch.sin(x), "TypeError"),
        (lambda b, x, y: x, "missing 1 required"),
        (lambda b, x: None, "it returned None; .* NotImplemented"),
        (lambda b, x: [x], "needs its one result"),
        (lambda b, x: b.slice(x, 0, 0, 2), r"it returned f32\[2\], and aten.sin.default gives f32\[3\]"),
    ],
)
def test_a_mistake_in_a_lowering_points_at_its_line(lower, cause):
    with extend.lowering("aten.sin")(lower):
        message = failure_of(wave, cause)
    assert f"failed at {__file__}:{lower.__code__.co_firstlineno}\n    (lambda b, x" in message
    assert WAVE in message and "To repeat it" not in message and "Stepwell failed" not in message


def test_a_mistake_in_a_decomposition_points_at_its_line():
    with extend.decomposition("aten.sin")(rule := lambda x: x.cosine()):
        failure_of(wave, f"your decomposition <lambda> failed at .*:{rule.__code__.co_firstlineno}")


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("operator", ["aten.tanh", "aten.mish", "aten.aminmax", "aten.tanh_backward"])
def test_a_lowering_that_declines_leaves_the_op_to_us(operator, dynamic):
    def function(x):
        return F.mish(x.tanh().T).T[1:] * torch.aminmax(x.detach()[1:], dim=0).max

    asked, x = [], torch.randn(5, 7, requires_grad=True)
    with extend.lowering(operator)(lambda b: asked.append(b.shape) or NotImplemented):
        ours = torch.compile(function, backend="stepwell", dynamic=dynamic, options={"fallback": "error"})(x)
        results = [(y, *torch.autograd.grad(y.sum(), x)) for y in (ours, function(x))]
    torch.testing.assert_close(*results)
    assert asked


def test_a_declined_op_goes_to_an_earlier_lowering_or_to_aten():
    def steep(b, x, slope):
        return b.mul(x, 100) if slope > 1 else NotImplemented

    def both(x):
        return leak(x, 2.0), leak(x, 0.5)

    with extend.lowering(leak)(steep):
        with stepwell.watch() as report:
            assert [y.item() for y in compiled(both)(-torch.ones(1))] == [-100, -0.5]
        assert [fallback.reason for fallback in report.fallbacks] == ["an extension's lowering declined it"]
        with extend.lowering(leak)(lambda b, x, slope: NotImplemented if slope > 1 else x):
            assert [y.item() for y in compiled(both)(-torch.ones(1))] == [-100, -1]


@pytest.mark.parametrize("keepdim", [False, True])
def test_builders_take_negative_dimensions(keepdim):
    def doubled_sum(b, x, dims, keepdim):
        halves = [b.slice(x, -1, start, 2) for start in (2, 0)]
        return b.sum(b.concat([x, *halves], -1), dims, keepdim)

    x = torch.randn(2, 3, 4)
    with extend.lowering("aten.sum.dim_IntList")(doubled_sum):
        ours = compiled(lambda x: x.sum((0, -1), keepdim))(x)
    torch.testing.assert_close(ours, 2 * x.sum((0, -1), keepdim))
