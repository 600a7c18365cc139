"""`stepwell.inspect` and `stepwell.parse`."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import stepwell


def block(x, weight):
    return F.gelu(F.layer_norm(x, x.shape[-1:]) @ weight)


def operands():
    return torch.randn(70, 64).half(), torch.randn(64, 72).half()


def branching(x):
    y = x.exp()
    return y.exp() if y.tolist()[0] > 1 else y.sin()


@pytest.fixture(scope="module")
def report():
    return stepwell.inspect(block, operands())


@pytest.mark.parametrize(
    ("level", "word"),
    [
        ("graph", "graph.matmul"),
        ("loop", "loop.kernel"),
        ("gpu", "gpu.wgmma"),
        ("llvm", "define"),
        ("ptx", "wgmma"),
    ],
)
def test_each_level_has_its_own_text(report, level, word):
    assert word in report.ir(level)


@pytest.mark.parametrize("level", ["graph", "loop", "gpu"])
def test_text_parses_back_in_a_fresh_process_without_torch(report, level):
    script = "import stepwell, sys; print(stepwell.parse(sys.stdin.read()), end='')"
    script += "; assert 'torch' not in sys.modules"
    done = subprocess.run(
        [sys.executable, "-c", script], input=report.ir(level), capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, report.ir(level)), done.stderr


def test_the_report_lists_its_kernels(report):
    assert report.kernels and not report.fallbacks
    for kernel in report.kernels:
        assert kernel.name in str(report)
        assert f".entry {kernel.name}" in report.ir("ptx")


def test_the_cpu_has_its_own_levels():
    report = stepwell.inspect(block, operands(), target="cpu")
    assert str(stepwell.parse(report.ir("cpu"))) == report.ir("cpu") != report.ir("loop")
    with pytest.raises(stepwell.StepwellError, match=r"'ptx' is not a level.*'graph', 'loop', 'cpu', 'llvm'"):
        report.ir("ptx")


def test_graphs_after_a_break_see_real_values_and_share_kernels():
    report = stepwell.inspect(branching, (torch.ones(40),))
    assert [kernel.launches for kernel in report.kernels] == [2]
    assert report.ir("graph").count("graph.func") == 2
    for level in ("graph", "loop", "gpu"):
        assert str(stepwell.parse(report.ir(level))) == report.ir(level)
    assert len(stepwell.inspect(branching, (-torch.ones(40),)).kernels) == 2


def test_the_function_runs_once_with_its_keywords():
    x = torch.zeros(4)
    stepwell.inspect(lambda x, by: x.add_(by), (x,), {"by": 3})
    assert x.tolist() == [3] * 4


def test_fallbacks_are_listed_with_their_source_or_refused():
    def spectrum(x):
        return torch.linalg.eigvalsh(x) + 1

    (fallback,) = stepwell.inspect(spectrum, (torch.eye(3),)).fallbacks
    assert "eigh" in fallback.op
    assert fallback.source == f"{__file__}:{spectrum.__code__.co_firstlineno + 1}"
    with pytest.raises(stepwell.StepwellError, match="eigh"):
        stepwell.inspect(spectrum, (torch.eye(3),), options={"fallback": "error"})


def test_inspections_do_not_use_up_the_recompile_limit():
    def doubled(x):
        return x * 2

    for size in range(2, 12):
        assert f"f32[{size}]" in stepwell.inspect(doubled, (torch.ones(size),), target="cpu").ir("graph")
    graphs = []
    torch.compile(doubled, backend=lambda graph, inputs: graphs.append(graph) or graph)(torch.ones(3))
    assert len(graphs) == 1


def test_other_compiled_functions_stay_compiled():
    graphs = []
    other = torch.compile(lambda x: x - 1, backend=lambda graph, inputs: graphs.append(graph) or graph)
    other(torch.ones(3))
    stepwell.inspect(lambda x: x + 1, (torch.ones(3),), target="cpu")
    other(torch.ones(3))
    assert len(graphs) == 1


def test_a_function_without_tensor_ops_has_an_empty_report():
    report = stepwell.inspect(lambda x: x, (torch.ones(3),))
    assert report.kernels == ()
    assert str(stepwell.parse(report.ir("gpu"))) == report.ir("gpu")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fn": 3}, "fn must be a function"),
        ({"args": torch.ones(3)}, r"args must be a tuple of arguments, such as \(x,\)"),
        ({"target": "sm_70"}, "'sm_70' is not a target; choose from 'cpu', 'sm_75'"),
        ({"options": {"fast": True}}, "'fast' is not an option"),
        ({"options": {"target": "cpu"}}, "pass target='cpu' too"),
        ({"options": {"skip_passes": ["nothing"]}}, "cannot skip nothing"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(stepwell.StepwellError, match=message):
        stepwell.inspect(**{"fn": lambda x: x + 1, "args": (torch.ones(3),), **arguments})


def test_parse_names_the_line_that_is_wrong():
    with pytest.raises(stepwell.StepwellError, match=r"line 2: `graph\.fun` is not an op"):
        stepwell.parse("stepwell 1\ngraph.fun @f () {\n}\n")
    with pytest.raises(stepwell.StepwellError, match="as a str, not a bytes"):
        stepwell.parse(b"stepwell 1\n")
