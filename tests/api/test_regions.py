"""Regions show in reports, `stepwell opt` and `diagnose`."""

import torch
from typer.testing import CliRunner

import stepwell
from stepwell import extend
from stepwell.cli import app


def function(x, w):
    def step(x):
        return (torch.cond(x.sum() > 0, lambda: (x @ w).tanh() / 4, lambda: x / 3),)

    return torch.while_loop(lambda x: x.abs().max() > 0.1, step, (x + 1,))[0] * 2


def arguments():
    torch.manual_seed(0)
    return torch.randn(3, 4), torch.randn(4, 4)


def test_a_report_and_opt(tmp_path):
    report = stepwell.inspect(function, arguments(), target="cpu")
    assert "graph.while @test" in report.ir("graph") and "host.else" in report.ir("loop")
    assert not report.fallbacks and any("tanh" in str(kernel.operators) for kernel in report.kernels)
    places = {place for _, place in report.networkx().nodes(data="inside")}
    assert places == {"", "while", "while > if", "while > else"}
    assert all("edge of a region" in each.reasons[0][1] for each in report.separations)
    assert any(fusion.refusal is None and "tanh" in fusion.kernels[0] for fusion in report.fusions)
    report.save_html(page := tmp_path / "page.html")
    assert page.stat().st_size
    for level in ("graph", "loop"):
        (path := tmp_path / f"{level}.sw").write_text(report.ir(level))
        result = CliRunner().invoke(app, ["opt", str(path), "--target", "cpu", "--run"])
        assert result.exit_code == 0 and ": ok" in result.output, result.output


def test_diagnose_finds_a_fault_inside_a_region(tmp_path):
    assert stepwell.diagnose(function, arguments()) is None
    with extend.rewrite("graph", "tanh", name="planted")(lambda op, b: b.apply("sin", *op.operands)):
        found = stepwell.diagnose(function, arguments(), folder=tmp_path)
    assert (found.step, found.op) == ("graph/planted", "aten.tanh.default")
