"""Each `.sw` file here must come out of its passes as its comments say, and compute what it did before."""

from pathlib import Path

import pytest
import torch
from support.filecheck import check_output, run_passes

from stepwell.dialects.core.parser import parse_module
from stepwell.dialects.core.passes import PassManager
from stepwell.dialects.graph.interpreter import interpret
from stepwell.dialects.graph.ops import concrete
from stepwell.dialects.host.interpreter import TORCH
from stepwell.lowering.pipeline import passes_of

PASSES = PassManager("graph", (passes_of("graph", "cpu").passes | passes_of("graph").passes).values())
FILES = sorted(Path(__file__).parent.glob("*.sw"))
on_each_file = pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)


def outputs(func):
    torch.manual_seed(0)
    sizes = {symbol: 5 + position for position, symbol in enumerate(func.sizes)}
    inputs = [
        torch.randint(-2, 3, concrete(argument.shape, sizes)).to(TORCH[argument.dtype])
        for argument in func.body.arguments
    ]
    return interpret(func, list(sizes.values()), inputs)[0]


@on_each_file
def test_text(path):
    text = path.read_text()
    check_output(text, str(run_passes(text, PASSES)))


@on_each_file
def test_meaning_is_kept(path):
    text = path.read_text()
    for before, after in zip(parse_module(text), run_passes(text, PASSES), strict=True):
        torch.testing.assert_close(outputs(after), outputs(before), equal_nan=True)


def test_every_pass_has_a_file():
    named = "".join(line for path in FILES for line in path.read_text().splitlines() if "# PASS:" in line)
    assert [name for name in PASSES.passes if name not in named] == []


@pytest.mark.parametrize(
    "checks", ["# CHECK: c", "# CHECK: b\n# CHECK: a", "# CHECK-NEXT: b", "# CHECK-NOT: b"]
)
def test_a_wrong_expectation_fails(checks):
    with pytest.raises(AssertionError):
        check_output(checks, "a\nb")
