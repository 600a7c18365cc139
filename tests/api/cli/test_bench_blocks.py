"""`stepwell bench --blocks` and `--sweep`, at tiny sizes."""

import json
import re
from dataclasses import replace

import pytest
import torch

from stepwell.cli.benchmark.blocks.block import Block
from stepwell.cli.benchmark.blocks.kind import KINDS, Size
from stepwell.cli.benchmark.blocks.named import NAMED
from stepwell.cli.benchmark.blocks.scheduler import Scheduler
from stepwell.cli.benchmark.blocks.spec import Spec
from stepwell.cli.benchmark.blocks.sweep import draw_blocks
from stepwell.cli.benchmark.blocks.trial import BlockTrial
from stepwell.cli.benchmark.plan import Plan
from stepwell.cli.benchmark.results import BlockFigures, Compiler, Figures, Measurement, Results

QUICKLY = "--without", "inductor", "--rounds", 1, "--jobs", 0, "--device", "cpu"
NORM = "layer_norm:rows=6,width=32"
OURS = Compiler("stepwell", "")


@pytest.fixture
def declare(monkeypatch):
    """Adds a kind of block with one operand."""

    def add(name, function, **fields):
        def build(make, rows):
            return Block(function, (make.noise(rows, 8),), **fields)

        kind = replace(
            KINDS["transpose"], name=name, build=build, parameters={"rows": Size((4,))}, trains=True
        )
        monkeypatch.setitem(KINDS, name, kind)

    return add


def test_a_block_is_timed_checked_saved_and_read_back_with_its_kernels(command, tmp_path):
    name, path = f"{NORM},train", tmp_path / "run.json"
    result = command("bench", "--blocks", name, "--kernels", "--json", path, *QUICKLY)
    assert result.exit_code == 0, result.output
    assert re.search(rf"([\d.]+ +){{6}}ok +{name}", result.stdout)
    assert "native_layer_norm_backward" in result.stdout
    stored = json.loads(path.read_text())["workloads"][name]
    # x, its gradient, the result and its gradient; the weight, the bias and their gradients.
    assert stored["block"]["bytes"] == 4 * (4 * 6 * 32 + 4 * 32)
    kernels = stored["block"]["kernels"]
    assert sum(each["launches"] for each in kernels) == stored["compilers"]["stepwell"]["kernels"]
    assert all(each["ms"] > 0 for each in kernels) and stored["block"]["floor_ms"] > 0
    assert command("bench", path).stdout == result.stdout


def test_a_drawn_block_can_be_run_alone_by_its_name(command, declare):
    declare("doubled", lambda x: 2 * x)
    swept = command("bench", "--sweep", 1, "--seed", 3, "--kind", "doubled", *QUICKLY)
    (name,) = re.findall(r"ok +(doubled:\S+)", swept.stdout)
    assert re.findall(r"ok +(\S+)", command("bench", "--blocks", name, *QUICKLY).stdout) == [name]


def test_a_mismatch_a_failure_and_a_fallback_are_listed(command, declare):
    declare("drifting", lambda x: x + 0.5 if torch.compiler.is_compiling() else x + 0.25)
    declare("broken", lambda x: x.view(7))
    declare("unsupported", lambda x: torch.linalg.eigvalsh(x @ x.T))
    result = command("bench", "--blocks", "drifting", "broken", "unsupported", *QUICKLY)
    assert result.exit_code == 1
    assert re.search(r"MISMATCH +drifting\n.*FAILED +broken\n.*ok +unsupported", result.stdout)
    assert re.search(r"unsupported: stepwell left to ATen: \S*eigh", result.stdout)
    assert "geometric mean over 1 of 3" in result.stdout


@pytest.mark.parametrize("flags", ["", ":train"])
def test_only_the_elements_on_a_threshold_are_left_out_of_the_check(command, declare, flags):
    def differs_above_one(x):
        return torch.where(x > 1, 3 * x, x) if torch.compiler.is_compiling() else x * 1

    declare("covered", differs_above_one, ambiguous=lambda x: x > 1)
    declare("exposed", differs_above_one, ambiguous=lambda x: x < 0)
    result = command("bench", "--blocks", f"covered{flags}", f"exposed{flags}", *QUICKLY)
    assert re.search(r"MISMATCH +exposed.*\n.*ok +covered", result.stdout)


def test_the_worst_block_comes_first_and_the_means_are_geometric(command, tmp_path):
    def block(eager, inductor, ours, tuned):
        times = {"eager": eager, "inductor": inductor, "stepwell": ours, "stepwell max-autotune": tuned}
        compilers = {label: Figures(step_ms=ms, accurate=True) for label, ms in times.items()}
        return Measurement("", compilers, BlockFigures(floor_ms=ours / 4))

    blocks = {"good": block(8, 9, 1, 1), "short": block(0.02, 0.01, 0.01, 0.01), "poor": block(3, 1, 8, 1)}
    Results("", "", blocks).save(tmp_path / "run.json")
    printed = command("bench", tmp_path / "run.json").stdout
    assert re.findall(r"([\d.]+) +0.25 +[\d.]+ +ok +(\w+)", printed) == [
        ("0.12", "poor"),
        ("1.00", "short"),
        ("8.00", "good"),
    ]
    assert "Speed: 1.00 in geometric mean over 3 of 3, and 0.12 at worst" in printed
    assert "over 30 us: 1.00 in geometric mean over 2 of 2" in printed
    assert "The tuned time over ours: 0.50" in printed


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_sweep_follows_its_seed_and_its_names_spell_its_blocks(device):
    specs = draw_blocks(200, 7, (), False, device)
    assert specs[:50] == draw_blocks(50, 7, (), False, device) != draw_blocks(50, 8, (), False, device)
    assert [Spec.parse(str(spec), device) for spec in specs] == specs
    assert {spec.kind_name for spec in specs} == set(KINDS)
    assert len({(spec.train, spec.dynamic) for spec in specs}) == 4
    assert all(spec.kind.volume(spec.values) <= spec.kind.limit.on(device) for spec in specs)
    assert all(spec.kind.memory_bound for spec in draw_blocks(50, 7, (), True, device))


def test_a_named_block_is_smaller_on_a_cpu_unless_its_sizes_are_given():
    assert Spec.parse("layer_norm_train", "cuda") == Spec.parse(
        "layer_norm:rows=65536,width=1024,train", "cuda"
    )
    assert Spec.parse("layer_norm_train:rows=65536", "cpu").values["rows"] == 65536
    for name in NAMED:
        spec = Spec.parse(name, "cpu")
        assert spec.kind.volume(spec.values) <= spec.kind.limit.cpu, name


def tiny_variants(kind):
    """Each choice of each parameter comes once. Sizes stay multiples of 16, which some ops need."""
    small = {name: 16 if name in ("m", "n", "k", "side", "width", "length") else 2 for name in kind.sizes}
    values = kind.defaults() | small | {name: 5 for name in ("vocabulary",) if name in kind.parameters}
    choices = {name: each for name, each in kind.parameters.items() if name not in small}
    changes = [{name: each} for name in choices.keys() - {"vocabulary"} for each in set(choices[name])]
    return [values | change for change in ({}, *changes)]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("name", KINDS)
def test_each_kind_agrees_with_its_float64_reference(name):
    kind = KINDS[name]
    trains = kind.trains_on("cpu")
    for values in tiny_variants(kind):
        trial = BlockTrial(Spec(name, values, "f32", trains), "cpu", 1)
        for got, eager, exact in trial._samples(trial.block.eager or trial.block.function, 0).values():
            assert exact.dtype == torch.float64 and torch.equal(got, eager), values
            assert (eager - exact).norm() <= (0.05 if name == "fp8_matmul" else 1e-4) * exact.norm(), values


@pytest.mark.parametrize("rule", ["adamw", "sgd"])
def test_a_compiled_optimizer_step_matches_the_fused_one(rule):
    trial = BlockTrial(Spec.parse(f"optimizer:layers=1,width=2,vocabulary=3,rule={rule}", "cpu"), "cpu", 1)
    traced = torch.compile(trial.block.function, backend="eager", fullgraph=True)
    before = torch.cat([x.flatten() for x in trial.spec.build("cpu").operands[0]])
    samples = trial._samples(traced, 0)
    assert not torch.equal(samples[0].got, before)
    for got, eager, _ in samples.values():
        torch.testing.assert_close(got, eager)


def test_a_dynamic_block_is_compiled_for_any_value_of_its_first_size():
    trial = BlockTrial(Spec.parse(f"{NORM},residual=yes,dynamic", "cpu"), "cpu", 1)
    assert trial.symbolic == [{0}, set(), set(), {0}]
    trial.compile(OURS, figures := Figures(), BlockFigures())
    trial.spec = trial.spec.grown()
    with torch.compiler.set_stance("fail_on_recompile"):
        trial.check(OURS, figures, BlockFigures())
    assert figures.accurate


def scheduled(specs, jobs):
    scheduler = Scheduler(specs, "cpu", Plan(("inductor", "stepwell"), (), (), 1, jobs, False, 0), print)
    scheduler.run(lambda measurements: None)
    return {name: each.compilers["eager"] for name, each in scheduler.measurements.items()}


FATAL = """
import os
from stepwell.cli.benchmark.blocks.spec import Spec

class Fatal(Spec):
    def build(self, device, seed=0):
        os._exit(9)
"""


@pytest.mark.slow
def test_a_crash_costs_only_the_block_that_caused_it(tmp_path, monkeypatch):
    (tmp_path / "fatal_block.py").write_text(FATAL)
    monkeypatch.syspath_prepend(tmp_path)
    from fatal_block import Fatal

    spec = Spec.parse(NORM, "cpu")
    figures = scheduled({"before": spec, "fatal": Fatal(**vars(spec)), "after": spec}, jobs=1)
    assert figures["fatal"].failure == "its process died in the stage 'compile'"
    assert figures["before"].step_ms > 0 and figures["after"].step_ms > 0


@pytest.mark.parametrize("shortages", [1, 2])
def test_a_block_that_ran_out_of_memory_gets_a_second_chance(declare, shortages):
    calls = []

    def crowded(x):
        calls.append(x)
        if len(calls) <= shortages:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x

    declare("crowded", crowded)
    figures = scheduled({"crowded": Spec.parse("crowded", "cpu")}, jobs=0)["crowded"]
    assert (figures.step_ms is None) == (figures.failure is not None) == (shortages == 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--blocks norm", "'norm' is not a block; choose from"),
        ("--blocks softmax:rows=0", "rows is a whole number from 1, not '0'"),
        ("--blocks softmax:dtype=f64", "dtype is one of bf16, f16, f32, not 'f64'"),
        ("--blocks product:layout=tt", "layout is one of nt, nn, tn, not 'tt'"),
        ("--blocks sort:train", "sort does not take 'train'; it takes rows=, keys=, dtype=, dynamic"),
        ("--blocks a.json", "not both"),
        ("--sweep 2 --kind norm", "'norm' is not a kind of block"),
        ("--sweep 2 --kind product --memory-bound", "none of product is memory-bound"),
        ("--sweep 2 t5", "'t5' is not a block"),
        ("--seed 0", "no effect without --sweep"),
        ("t5 --kernels", "no effect without --blocks or --sweep"),
        ("--blocks --warm", "no effect without workloads"),
        ("loss_train", "'loss_train' is a block, so add --blocks"),
    ],
)
def test_a_mistake_is_named(command, arguments, message):
    result = command("bench", *arguments.split(), "--device", "cpu")
    assert result.exit_code != 0 and message in result.output
