"""What a report tells beyond the last text of each level."""

import itertools

import networkx as nx
import pytest
import torch
import torch.nn.functional as F
from support.backends import on_each_device

import stepwell
from stepwell.dialects.targets.gpu import gpus_for

M, K, N = 128, 64, 192


def network(x, first, second):
    hidden = (F.layer_norm(x, (K,)) @ first).relu()
    return (hidden @ second).softmax(-1)


@pytest.fixture(scope="module")
def report():
    return stepwell.inspect(network, [torch.ones(shape).half() for shape in ((M, K), (K, N), (N, K))])


def test_a_kernels_figures(report):
    norm, product, _, softmax = report.kernels
    assert (product.operators, product.schedule["target"]) == (("mm", "relu"), "sm_90")
    assert product.bytes == 2 * (M * K + K * N + M * N)
    assert product.flops == 2 * M * K * N + M * N
    assert norm.bytes == softmax.bytes == 2 * 2 * M * K
    assert all(8 <= kernel.registers <= 255 and kernel.spills == 0 for kernel in report.kernels)
    assert product.seconds is product.roofline_seconds is None


def test_spills_are_seen():
    function, operands = (lambda x: x.softmax(-1)), (torch.ones(4, 4096),)
    (kernel,) = stepwell.inspect(function, operands).kernels
    crowded = {"warps": 1, "tile": {"k0": 4096}, "occupancy": 32}
    assert (
        stepwell.inspect(function, operands, options={"schedules": {kernel.name: crowded}}).kernels[0].spills
    )


def test_the_ir_before_and_after_a_pass(report):
    before, after = (report.ir("loop", **{side: "fuse-producers"}) for side in ("before", "after"))
    assert before == report.ir("loop", after="lower")
    assert before.count("loop.nest") > after.count("loop.nest") == 4
    assert str(stepwell.parse(after)) == after
    assert report.ir("gpu", after=report.steps[-1].name) == report.ir("gpu")
    with pytest.raises(stepwell.StepwellError, match=r"'cse' is not a step of the level 'loop'.*'schedule'"):
        report.ir("loop", after="cse")


def test_a_diff_shows_what_changed_and_not_what_was_renumbered():
    report = stepwell.inspect(lambda x: (x.exp() + x.exp()).sin().cos(), (torch.ones(4),), target="cpu")
    steps = {step.name: step for step in report.steps}
    changes = [
        line.split()[:1] + line.split()[3:4] for line in steps["cse"].diff().splitlines() if line[0] in "+-"
    ]
    assert changes == [["-", "exp"], ["-", "add"], ["+", "add"]]
    assert steps["cse"].changed and not steps["dead-code"].changed and not steps["dead-code"].diff()
    assert all(step.seconds > 0 for step in report.steps)


def test_fusions_and_refusals(report):
    outcomes = {(fusion.first, fusion.second): fusion for fusion in report.fusions}
    assert outcomes["mm", "relu"].refusal is None
    refused = outcomes["mm, relu", "mm"]
    assert refused.refusal and refused.source == f"{__file__}:{network.__code__.co_firstlineno + 2}"


def reasons_by_pair(report):
    def stem(name):
        return name.rpartition("_")[0]

    return {(stem(each.first), stem(each.second)): dict(each.reasons) for each in report.separations}


def test_each_two_neighbours_have_their_own_reason():
    def step(x, y, square):
        wide = (x @ x.T).softmax(-1)
        unrelated = y.cumsum(0)
        return wide, torch.linalg.eigvalsh(square).sum() * unrelated

    arguments = torch.ones(64, 64).half(), torch.ones(9), torch.eye(3)
    report = stepwell.inspect(step, arguments, options={"skip_passes": ["fuse-unequal-siblings"]})
    reasons = reasons_by_pair(report)
    assert "does not hold whole rows" in reasons["matmul", "softmax"]["fuse-producers"]
    assert reasons["softmax", "scan"] == {"": "never compared, as neither reads what the other writes"}
    assert any(
        first == "scan" and "ATen runs aten._linalg_eigh" in why[""] for (first, _), why in reasons.items()
    )
    names = {kernel.name for kernel in report.kernels}
    assert all(set(fusion.kernels) <= names for fusion in report.fusions)


def test_a_verdict_that_was_given_again_is_not_final(report):
    refusals = [(f.step, f.kernels) for f in report.fusions if f.refusal and f.final]
    assert len(set(refusals)) == len(refusals) < sum(1 for fusion in report.fusions if fusion.refusal)


def test_a_split_names_both_kernels_and_the_costs_that_it_compared():
    report = stepwell.inspect(lambda x: x.exp().T @ x.sin(), (torch.ones(1 << 14, 64).half(),))
    *_, product, adding = report.kernels
    weighed, split = product.splits
    assert adding.splits[:2] == product.splits and weighed.step == "split-products"
    best = min(weighed.estimates, key=weighed.estimates.get)
    assert "whole" in weighed.estimates and best in weighed.reason and best in split.reason
    why = {(each.first, each.second): each.reasons for each in report.separations}
    assert why[product.name, adding.name] == (("split-products", split.reason),)
    assert "many times over" in why[report.kernels[0].name, product.name][0][1]


@pytest.mark.parametrize(
    ("target", "dtype", "unit"),
    [
        ("sm_90", torch.half, "cycles"),
        ("sm_80", torch.half, "FLOPs"),
        ("sm_80", torch.float, "FLOPs"),
        ("cpu", torch.float, "FLOPs"),
    ],
)
def test_candidates_come_cheapest_first(target, dtype, unit):
    operands = torch.ones(256, 96, dtype=dtype), torch.ones(96, 512, dtype=dtype)
    (kernel,) = stepwell.inspect(torch.mm, operands, target=target).kernels
    first, *others = kernel.candidates
    assert first.chosen and first.schedule == kernel.schedule and not any(each.chosen for each in others)
    assert list(kernel.tile) == ["M", "N", "K"] and kernel.tile["M"] == kernel.schedule["tile"]["i0"]
    amounts = [candidate.estimate.amount for candidate in kernel.candidates]
    assert amounts == sorted(amounts) and amounts[0] < amounts[-1] and first.estimate.unit == unit
    assert unit == "cycles" or amounts[0] >= kernel.flops


def test_a_pinned_schedule_is_the_chosen_candidate():
    (kernel,) = stepwell.inspect(torch.sin, (torch.ones(4096),)).kernels
    pin = {"schedules": {kernel.name: {"tile": {"i0": 96}}}}
    *beaten, pinned = stepwell.inspect(torch.sin, (torch.ones(4096),), options=pin).kernels[0].candidates
    assert (pinned.chosen, pinned.tile, pinned.blocks, pinned.estimate) == (True, {"i0": 96}, 43, None)
    assert [each.schedule for each in beaten] == [each.schedule for each in kernel.candidates]


def test_the_buffer_plan(report):
    *scratch, output = sorted(report.buffers, key=lambda buffer: buffer.lifetime)
    assert (output.arena, output.bytes, output.lifetime) == (None, 2 * M * K, (3, 3))
    assert [(buffer.arena, buffer.lifetime) for buffer in scratch] == [(0, (0, 1)), (0, (1, 2)), (0, (2, 3))]
    for first, second in itertools.pairwise(scratch):
        assert first.offset + first.bytes <= second.offset or second.offset + second.bytes <= first.offset
    assert scratch[0].offset == scratch[2].offset


def test_a_buffer_has_a_name_a_kernel_and_a_line(report):
    for buffer in report.buffers:
        assert f"{buffer.name} = host.alloc" in report.ir("loop") and buffer.source.startswith(__file__)
        assert buffer.writer == report.kernels[buffer.lifetime[0]].name


def test_networkx_graphs(report):
    launches, ops, passes = map(report.networkx, ("kernels", "ops", "passes"))
    path = nx.dag_longest_path(launches)
    assert [launches.nodes[node]["name"] for node in path] == [kernel.name for kernel in report.kernels]
    first, second = (node for node, name in ops.nodes(data="name") if name == "graph.matmul")
    assert nx.has_path(ops, first, second) and ops.nodes[first]["source"].startswith(__file__)
    assert nx.has_path(passes, ("loop", "fuse-producers"), ("loop", "schedule"))


def test_forward_and_backward_graphs():
    def step(x):
        x.sin().sum().backward()

    report = stepwell.inspect(step, (torch.ones(5, requires_grad=True),), target="cpu")
    assert report.graphs == ("forward", "backward_1")
    assert "cos" in report.ir("graph").partition("@backward")[2]


def test_it_prints_for_a_terminal_and_a_notebook(report):
    text, markup = str(report), report._repr_html_()
    assert max(map(len, text.splitlines())) <= 120 and "\x1b" not in text
    refusal = next(fusion.refusal for fusion in report.fusions if fusion.refusal)
    for kernel in report.kernels:
        (row,) = (line.split() for line in text.splitlines() if kernel.name in line)
        assert str(kernel.registers) in row and f">{kernel.name}</td>" in markup
    assert refusal in text


@on_each_device
def test_each_kernel_is_timed_without_changing_the_results(device):
    def step(x, weight, count, out):
        count += 1
        out.copy_((x @ weight).softmax(-1))

    dtype, size = (torch.float16, 2048) if device == "cuda" else (torch.float32, 64)
    x, weight, out = torch.randn(3, size, size, dtype=dtype, device=device) / 8
    count = torch.zeros(7, device=device)
    target = "cpu" if device == "cpu" else gpus_for(torch.cuda.get_device_capability())[0].name
    report = stepwell.inspect(step, (x, weight, count, out), target=target, measure=True)
    print(report)
    assert count.tolist() == [1] * 7
    torch.testing.assert_close(out, (x @ weight).softmax(-1), rtol=1e-2, atol=1e-5)
    assert all(kernel.seconds > 0 and kernel.roofline_seconds > 0 for kernel in report.kernels)
    assert "of roofline" in str(report)
    product = max(report.kernels, key=lambda kernel: kernel.flops)
    assert product.estimated_seconds > product.roofline_seconds / 2
    assert min(report.kernels, key=lambda kernel: kernel.bytes).bound == "launch"


def test_timing_needs_the_targets_device():
    with pytest.raises(stepwell.StepwellError, match="'sm_90' cannot run on cpu"):
        stepwell.inspect(torch.sin, (torch.ones(3),), measure=True)
