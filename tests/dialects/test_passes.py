"""Text tests of the loop, CPU and GPU passes. A file lies in the folder of its level."""

from pathlib import Path

import pytest
from support.filecheck import check_output, run_passes

import stepwell
from stepwell.dialects.core.passes import PassManager
from stepwell.dialects.cpu.passes import PASSES as CPU_PASSES
from stepwell.dialects.gpu.passes import PASSES as GPU_PASSES
from stepwell.dialects.loop.passes import CPU_ONLY
from stepwell.lowering.pipeline import loop_passes

# Of two passes with one name the later counts, and the text test of `fuse-columns` is a GPU's.
FOR_A_CPU = [each for each in CPU_ONLY if each.name != "fuse-columns"]
LOOP_PASSES = PassManager("loop", [*loop_passes("sm_90").passes.values(), *FOR_A_CPU])
MANAGERS = {"loop": LOOP_PASSES, "cpu": CPU_PASSES, "gpu": GPU_PASSES}
FILES = sorted(path for level in MANAGERS for path in (Path(__file__).parent / level).glob("*.sw"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_text(path):
    text = path.read_text()
    output = str(run_passes(text, MANAGERS[path.parent.name]))
    check_output(text, output)
    assert str(stepwell.parse(output)) == output


@pytest.mark.parametrize("level", MANAGERS)
def test_every_pass_has_a_text_test(level):
    lines = [line for path in FILES if path.parent.name == level for line in path.read_text().splitlines()]
    tested = {name for line in lines if line.startswith("# PASS: ") for name in line[8:].split(", ")}
    assert tested == MANAGERS[level].passes.keys()
