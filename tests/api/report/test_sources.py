"""Lines of Python reach every level, the errors and the machine code, and split no kernel."""

import re

import pytest
import torch
import torch.nn.functional as F
from support.backends import on_each_device

import stepwell
from stepwell.backends.compile import kernels


def layer(x, weight):
    y = x @ weight
    return y.abs().sqrt()


PRODUCT, ROOT = (layer.__code__.co_firstlineno + n for n in (1, 2))


@pytest.fixture(scope="module")
def report():
    return stepwell.inspect(layer, (torch.ones(70, 64).half(), torch.ones(64, 72).half()))


def lines_behind(text, word):
    pattern = rf'from "{re.escape(__file__)}":(\d+)'
    found = [re.search(pattern, line) for line in text.splitlines() if re.search(word, line)]
    return {match and int(match[1]) for match in found}


@pytest.mark.parametrize(
    ("level", "product", "root"),
    [
        ("graph", "graph.matmul", "= sqrt"),
        ("loop", r"reduce\(", "= sqrt"),
        ("gpu", "gpu.wgmma ", "= sqrt"),
        ("llvm", "wgmma.mma_async", r"sqrt\.f32|sqrt\.rn|sqrt\.approx"),
        ("ptx", "wgmma.mma_async", r"sqrt\."),
    ],
)
def test_every_level_names_the_lines_that_it_came_from(report, level, product, root):
    text = report.ir(level, sources=True)
    assert (lines_behind(text, product), lines_behind(text, root)) == ({PRODUCT}, {ROOT})
    assert re.sub(r'  (#|;|//) from ".*', "", text) == report.ir(level)


def test_sources_survive_a_file(report, command, tmp_path):
    (path := tmp_path / "graph.sw").write_text(report.ir("graph", sources=True))
    assert lines_behind(command("opt", path, "--to", "gpu", "--sources").stdout, "= sqrt") == {ROOT}
    assert command("opt", path).stdout == report.ir("graph")


def test_an_activation_that_is_rewritten_keeps_each_of_its_lines():
    def silu(x):
        growth = (-x.float()).exp()
        return (x / (growth + 1)).half()

    report = stepwell.inspect(silu, (torch.ones(8).half(),))
    for level, word in (("loop", "exp2_flush"), ("ptx", "ex2")):
        assert lines_behind(report.ir(level, sources=True), word) == {silu.__code__.co_firstlineno + 1}


def test_a_copy_that_is_saved_or_returned_keeps_its_line():
    def loss(x):
        for _ in range(4):
            x = x.T.contiguous() @ x
        return x.T.contiguous()

    report = stepwell.inspect(loss, (torch.ones(8, 8, requires_grad=True),), target="cpu")
    first = loss.__code__.co_firstlineno
    assert "graph.pack" in report.ir("graph")
    for level, word in (("graph", "graph.materialize"), ("loop", "loop.store")):
        assert lines_behind(report.ir(level, sources=True), word) == {first + 2, first + 3}


def test_equal_work_on_other_lines_is_one_kernel_that_names_them_all():
    def twice(x, weight):
        x = (x @ weight).tanh()
        return (x @ weight).tanh()

    (kernel,) = stepwell.inspect(twice, (torch.ones(64, 64), torch.ones(64, 64)), target="cpu").kernels
    first = twice.__code__.co_firstlineno
    assert (kernel.launches, kernel.sources) == (2, (f"{__file__}:{first + 1}", f"{__file__}:{first + 2}"))


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: (x @ x).tanh(), "matmul_tanh"),
        (lambda x: x.softmax(-1), "softmax"),
        (lambda x: x.exp().sum(1), "sum_exp"),
        (lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3), "attention"),
        (lambda x: x.T.contiguous(), "map_transpose"),
        (lambda x: x * x + 1, "map_mul_add"),
    ],
)
def test_a_kernels_name_says_what_it_computes(function, name):
    (kernel,) = stepwell.inspect(function, (torch.ones(16, 16),), target="cpu").kernels
    assert re.fullmatch(f"{name}_[0-9a-f]{{8}}", kernel.name)


@on_each_device
def test_line_info_reaches_the_machine_code(device, monkeypatch):
    emitted, emit = [], kernels.emit
    monkeypatch.setattr(kernels, "emit", lambda *given: emitted.append(emit(*given)) or emitted[-1])
    x, weight = torch.randn(2, 19, 19, device=device)
    for line_info in (False, True):
        torch.compiler.reset()
        compiled = torch.compile(layer, backend="stepwell", options={"line_info": line_info})
        torch.testing.assert_close(compiled(x, weight), layer(x, weight))
    plain, located = emitted
    assert __file__ in located and __file__ not in plain
    assert re.search(rf"(line: |\.loc\t1 ){ROOT}\b", located)


def test_an_index_out_of_range_names_its_line():
    def lookup(table, rows):
        doubled = table.softmax(0) * 2
        return doubled[rows]

    with pytest.raises(IndexError) as raised:
        torch.compile(lookup, backend="stepwell")(torch.ones(3), torch.tensor([5, 0]))
    assert (
        f"aten.index.Tensor at {__file__}:{lookup.__code__.co_firstlineno + 2}" in raised.value.__notes__[0]
    )
