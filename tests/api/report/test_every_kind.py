"""Each kind of op, region and dtype shows in the page, goes through `stepwell opt`, and can be diagnosed."""

import pytest
import torch
from torch.nn import functional as F

import stepwell
from stepwell import extend


def float8_product(x):
    scale, codes = x.new_ones(()), x.to(torch.float8_e4m3fn)
    return torch._scaled_mm(codes, codes.T, scale, scale, out_dtype=torch.float32)


def int8_weights(x):
    return F.linear(x.bfloat16(), (9 * x).to(torch.int8).bfloat16() * x[:, :1].bfloat16())


def unsigned(x):
    return x.abs().to(torch.uint16) ^ (9 * x).abs().to(torch.uint16)


def ordered(x):
    return x.sort().values


def causal(x):
    return F.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True)


KINDS = {
    "f8e4m3": float8_product,
    "i8": int8_weights,
    "u16": unsigned,
    "graph.sort": ordered,
    "graph.attention": causal,
}
"""By a word of the graph dialect that shows them."""


@pytest.mark.parametrize("word", KINDS)
def test_it_shows_in_every_tool(word, visit, command, tmp_path):
    def function(x):
        return KINDS[word](x).float().sin()

    torch.manual_seed(0)
    report = stepwell.inspect(function, (x := torch.randn(32, 32),))
    report.save_html(tmp_path / "page.html")
    page = visit(tmp_path / "page.html")
    page.fill("#search", word)
    page.locator(".line.current").click(position={"x": 20, "y": 9})
    assert page.locator("[data-pane=Source] .ancestor").count()
    for tab in page.get_by_role("tab").all():
        tab.click()

    for level in ("graph", "loop"):
        (source := tmp_path / f"{level}.sw").write_text(report.ir(level))
        assert ".entry" in command("opt", source, "--to", "ptx").output

    with extend.rewrite("graph", "sin", name="planted")(lambda op, b: op.operands[0]):
        found = stepwell.diagnose(function, (x,), folder=tmp_path)
    assert (found.step, found.op) == ("graph/planted", "aten.sin.default")
