"""Extensions, and what a crash in one leaves behind."""

import runpy
import shlex

import pytest
import torch
from support.backends import on_each_device

import stepwell
from stepwell import extend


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
        (lambda: extend.rewrite("graph", "aten.mul"), "'aten.mul' is none"),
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


def crash_of(function):
    with pytest.raises(RuntimeError, match="Stepwell failed to compile a graph: ZeroDivisionError") as raised:
        compiled(function)(torch.ones(3))
    message = str(raised.value)
    return message, shlex.split(message.partition("To repeat it: ")[2].splitlines()[0])


@pytest.mark.parametrize("level", ["graph", "loop", "cpu"])
def test_a_crash_in_a_pass_leaves_a_file_that_repeats_it(level, command):
    with extend.rewrite(level, "sin", name="divide")(lambda op, b: 1 / 0):
        message, (_, *arguments) = crash_of(wave)
        again = command(*arguments)
    assert again.exit_code == 1 and "Traceback" not in again.stderr
    for text in (message, again.stderr):
        assert "ZeroDivisionError" in text and f"in {level}/divide" in text and WAVE in text
    assert command(*arguments).exit_code == 0


def test_a_crash_in_a_lowering_leaves_a_script_that_repeats_it():
    with extend.lowering("aten.sin")(lambda b, x: 1 / 0):
        message, (_, script) = crash_of(wave)
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            runpy.run_path(script)
    assert WAVE in message
