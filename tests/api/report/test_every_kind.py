"""Each kind of op, region and dtype shows in the page, goes through `stepwell opt`, and can be diagnosed."""

import pytest
import torch
from torch._higher_order_ops import while_loop
from torch.nn import functional as F
from torch.nn.attention.flex_attention import flex_attention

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


def branches(x):
    return torch.cond(x.sum() > 0, lambda x: x.sin() + 1, lambda x: x.sin() * 2, (x,))


def repeats(x):
    return while_loop(lambda n, x: n < 3, lambda n, x: (n + 1, x.cos() @ x), (torch.tensor(0), x / 9))[1]


def rotated(x):
    pairs = torch.view_as_complex(x.view(32, 16, 2))
    return torch.view_as_real(pairs * pairs.conj().roll(1, 0))


def experts(x):
    weights = x.bfloat16().expand(2, -1, -1).contiguous().mT
    return torch._grouped_mm(x.bfloat16(), weights, torch.tensor([8, 32], dtype=torch.int32))


def capped(x):
    return flex_attention(*[x[None, None]] * 3, lambda score, *_: score.tanh())


KINDS = {
    "graph.if": branches,
    "graph.repeat": repeats,
    "graph.concat": rotated,
    "graph.gather": experts,
    "similarity %": capped,
    "f8e4m3": float8_product,
    "i8": int8_weights,
    "u16": unsigned,
    "graph.sort": ordered,
    "graph.attention": causal,
}
"""By a word of the graph dialect that shows them."""


def every_kind(x):
    return [kind(x).float().sin() for kind in KINDS.values()]


@pytest.fixture(scope="module")
def report():
    torch.manual_seed(0)
    return stepwell.inspect(every_kind, (torch.randn(32, 32),))


def test_each_leads_back_to_its_source_in_the_page(report, visit, tmp_path):
    report.save_html(tmp_path / "page.html")
    page = visit(tmp_path / "page.html")
    for word in KINDS:
        assert word in report.ir("graph")
        page.fill("#search", word)
        page.locator(".line.current").click(position={"x": 20, "y": 9})
        assert page.locator("[data-pane=Source] .ancestor").count(), word
    for tab in page.get_by_role("tab").all():
        tab.click()


@pytest.mark.parametrize("level", ["graph", "loop"])
def test_opt_reads_and_lowers_them(level, report, command, tmp_path):
    (source := tmp_path / "all.sw").write_text(report.ir(level))
    assert command("opt", source, "--to", "gpu").output.count("tile.kernel") == len(report.kernels)


@pytest.mark.parametrize("kind", [float8_product, branches, repeats, rotated])
def test_diagnose_finds_a_fault_beside_them(kind, tmp_path):
    torch.manual_seed(0)
    with extend.rewrite("graph", "sin", name="planted")(lambda op, b: op.operands[0]):
        found = stepwell.diagnose(lambda x: kind(x).float().sin(), (torch.randn(32, 32),), folder=tmp_path)
    assert (found.step, found.op) == ("graph/planted", "aten.sin.default")
