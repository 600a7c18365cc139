"""`stepwell opt` on files written by hand."""

from pathlib import Path

import pytest
import torch
from support.backends import on_each_device
from typer.testing import CliRunner

from stepwell.cli import app
from stepwell.lowering import extensions
from stepwell.testing import check_file

GRAPH = """stepwell 1
# PASS: cse
graph.func @twins sizes(n) (%x: f32[n]{1}) {
  %a = exp %x
  %b = exp %x
  %c = add %a, %b
  %y = graph.materialize %c : f32[n]{1}
  return %y
}
# CHECK: %1 = exp %0
# CHECK-NEXT: add %1, %1
# CHECK-NOT: exp
"""

KERNEL = """stepwell 1
loop.kernel @row_sums sizes(m) (%x: f16[m, 300]{300, 1}, %y: f32[m]{1}) {
  %sum = loop.stage parallel(i < m) reduce(k < 300) with add {
    %0 = loop.load %x[i, k]
    %1 = cast %0 to f32
    yield %1
  }
  loop.stage parallel(i < m) {
    %0 = loop.read %sum
    loop.store %y[i], %0
  }
}
"""


@pytest.fixture
def opt(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(text, arguments=""):
        Path("f.sw").write_bytes(text.encode())
        return command("opt", "f.sw", *arguments.split())

    return run


def test_named_passes_run_and_print_after_each(opt):
    result = opt(GRAPH, "-p cse,dead-code --print-after-all")
    assert result.stdout.count("exp") == 1
    assert result.stderr == f"# after graph/cse\n{result.stdout}\n# after graph/dead-code: no change\n"


def test_lowering_can_skip_a_pass(opt):
    assert "# after graph/cse" in opt(GRAPH, "--to loop --print-after-all").stderr
    assert "cse" not in opt(GRAPH, "--to loop --skip cse --print-after-all").stderr


def test_the_passes_are_listed_in_order(command):
    listed = command("opt", "--list-passes").stdout
    names = [line.split()[0] for line in listed.splitlines()]
    positions = map(names.index, ("graph:", "cse", "loop:", "fuse-producers", "schedule", "gpu:", "cpu:"))
    assert (positions := list(positions)) == sorted(positions) and "required" in listed.splitlines()[
        positions[4]
    ]


@pytest.mark.parametrize("arguments", [[], ["-"]])
def test_standard_input(opt, arguments):
    piped = CliRunner().invoke(app, ["opt", *arguments, "-p", "cse"], input=GRAPH)
    assert piped.stdout == opt(GRAPH, "-p cse").stdout
    assert (
        CliRunner()
        .invoke(app, ["opt", *arguments], input="stepwell 1\n?")
        .stderr.startswith("error: <stdin>:2:1: ")
    )


@pytest.mark.parametrize(
    "retyped",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(" ", "\t").replace("\n", " \n\n").rstrip(),
    ],
)
def test_a_file_as_an_editor_saved_it(opt, retyped):
    for arguments in ("--to loop", "--check"):
        result = opt(retyped(GRAPH), arguments)
        assert (result.exit_code, result.stdout) == (0, opt(GRAPH, arguments).stdout)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("%1 = exp", "%1 = sin", "f.sw:10:3: CHECK: `%1 = sin %0` is on no line from 1 on"),
        ("add %1, %1", "return", "f.sw:11:3: CHECK-NEXT: `return` is not on line 5"),
        ("NOT: exp", "NOT: return", "f.sw:12:3: CHECK-NOT: `return` is on line 7"),
    ],
)
def test_a_check_that_fails_names_its_line(opt, old, new, message):
    result = opt(GRAPH.replace(old, new), "--check")
    assert result.exit_code == 1 and result.stderr.startswith(f"error: {message}")
    with pytest.raises(AssertionError, match=message):
        check_file("f.sw")


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        (GRAPH, "-p ces", "f.sw: 'ces' is not a graph pass for sm_90; choose from"),
        (GRAPH, "-p pipeline", "'pipeline' is a pass of the gpu level, and this is graph IR"),
        (GRAPH, "--skip cse", "no effect without --to"),
        (GRAPH, "--run --size m=3", "twins has no size m; it has n"),
        (GRAPH, "--run --size n", "such as m=128"),
        (GRAPH, "--run --time", "choose one of"),
        (GRAPH, "--html missing/page.html", "the page cannot be written to missing/page.html"),
        (GRAPH.replace("CHECK-NEXT", "CHECK-NXT"), "--check", "f.sw:11:3: write one of PASS, CHECK"),
        (KERNEL, "--check", "there is no `# CHECK:` line"),
        (
            KERNEL.replace("{1}) {", "{1}) {schedule = {target = cpu, warps = 3}} {"),
            "--to cpu",
            "working on f.sw:2",
        ),
        ("stepwell 1", "--run", "needs one graph.func"),
    ],
)
def test_what_cannot_be_done_gets_a_message(opt, text, arguments, message):
    result = opt(text, arguments)
    assert result.exit_code != 0 and message in result.stderr and not result.stdout


@pytest.mark.parametrize(
    ("text", "arguments", "subject"),
    [
        (GRAPH, "", "native code"),
        (GRAPH, "-p cse", "the graph IR that results"),
        (GRAPH, "--to gpu", "the gpu IR that results"),
        (KERNEL, "--size m=5 --target cpu", "native code on cpu"),
        (KERNEL, "--target sm_80", "native code" if torch.cuda.is_available() else "the emulator of sm_80"),
    ],
)
def test_a_file_runs_against_its_reference(opt, text, arguments, subject):
    result = opt(text, f"--run {arguments}")
    heading, verdict = result.stdout.splitlines()
    assert result.exit_code == 0 and heading.startswith(subject)
    assert f"float32[{5 if 'm=5' in arguments else 37}]" in verdict and verdict.endswith(": ok")


def test_a_loaded_pass_that_is_wrong_is_a_mismatch(opt):
    Path("wrong.py").write_text(
        "from stepwell import extend\n"
        "extend.rewrite('graph', 'exp', name='wrong')(lambda op, b: b.apply('sin', *op.operands))\n"
    )
    try:
        result = opt(GRAPH, "--load wrong.py -p wrong --run")
    finally:
        extensions.REGISTERED[-1].remove()
    assert result.exit_code == 1 and result.stdout.endswith("MISMATCH\n")


@pytest.mark.parametrize("is_tiled", [False, True])
@on_each_device
def test_a_file_is_timed(opt, device, is_tiled):
    level, target = ("cpu", "--target cpu") if device == "cpu" else ("gpu", "")
    result = opt(opt(KERNEL, f"--to {level}").stdout if is_tiled else KERNEL, f"--time --size m=64 {target}")
    print(result.stdout)
    (row,) = (line for line in result.stdout.splitlines() if " row_sums " in line)
    assert " us" in row and (is_tiled or "38.7 kB" in row)
