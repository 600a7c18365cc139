"""Products on AMX and on the dot products of AVX-512, which every machine can interpret and compile."""

import ctypes
from dataclasses import replace

import llvmlite.binding as llvm
import pytest
import torch
import torch.nn.functional as F
from support import sapphire_rapids
from support.lowered import (
    Record,
    assert_as_accurate_as_eager,
    compile_recording,
    run_and_check,
    with_gradients,
)
from support.sapphire_rapids import SAPPHIRE_RAPIDS

import stepwell
from stepwell.backends.compile.driver import interpret_module, lower_module
from stepwell.backends.llvm import machine
from stepwell.backends.runtime import interpreted
from stepwell.dialects.graph import stored_scores
from stepwell.dialects.targets import cpu as targets
from stepwell.frontend.backend import make_backend
from stepwell.frontend.options import Options
from stepwell.lowering.graph_to_loop import stages
from stepwell.lowering.schedules import choose

WITHOUT_AMX = replace(SAPPHIRE_RAPIDS, features=SAPPHIRE_RAPIDS.features.replace("+amx", "-amx"))
CPUS = {"amx": SAPPHIRE_RAPIDS, "avx512": WITHOUT_AMX}
INSTRUCTIONS = {"amx": ("tdpbf16ps", "tdpbssd"), "avx512": ("vdpbf16ps", "vpdpbusd")}


def halves(*shape):
    return torch.randn(shape).bfloat16()


def codes(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def in_groups(x, packed, scales):
    nibbles = torch.stack([packed & 15, packed >> 4], -1).view(len(packed), -1, 32)
    return F.linear(x, ((nibbles.to(x.dtype) - 8) * scales).flatten(1))


def channels_last(*shape):
    return halves(*shape).to(memory_format=torch.channels_last)


PRODUCTS = {
    "linear": (lambda *xs: F.linear(*xs).relu(), lambda: (halves(37, 75), halves(45, 75), halves(45))),
    "long K": (torch.mm, lambda: (halves(9, 1101), halves(1101, 33))),
    "transposed batch": (lambda a, b: a.mT @ b, lambda: (halves(2, 50, 19), halves(2, 50, 40))),
    "convolution": (
        lambda x, w: F.conv2d(x, w, padding=1),
        lambda: (channels_last(1, 24, 5, 7), channels_last(36, 24, 3, 3)),
    ),
    "stem": (
        lambda x, w: F.conv2d(x, w, stride=2, padding=3),
        lambda: (channels_last(1, 3, 9, 11), channels_last(20, 3, 7, 7)),
    ),
    "narrow groups": (
        lambda x, w: F.conv2d(x, w, padding=1, groups=2),
        lambda: (channels_last(1, 20, 5, 7), channels_last(24, 10, 3, 3)),
    ),
    "int8 weights": (
        lambda x, w, scales: F.linear(x, w.to(x.dtype)) * scales,
        lambda: (halves(8, 70), codes(40, 70), halves(40)),
    ),
    "int4 weights": (in_groups, lambda: (halves(8, 64), codes(40, 32).view(torch.uint8), halves(40, 2, 1))),
}


def compile_for(cpu, function, monkeypatch, dynamic=False):
    """Its kernels go to `interpreted.run_kernel`."""
    for module in (choose, stages, stored_scores):
        monkeypatch.setattr(module, "host_cpu", lambda: cpu)
    record = Record()

    def lower(imported, settings):
        lower_module(imported.module, settings, record)
        return interpret_module(imported.module)

    torch.compiler.reset()
    return torch.compile(
        function, backend=make_backend(Options(fallback="error"), lower), dynamic=dynamic
    ), record


@pytest.fixture
def emitted(monkeypatch):
    """Kernels run as LLVM IR, and not in the interpreter."""
    monkeypatch.setattr(interpreted, "run_kernel", sapphire_rapids.run_kernel)


@pytest.mark.parametrize(("name", "cpu"), [*((name, "amx") for name in PRODUCTS), ("linear", "avx512")])
def test_bfloat16_products(name, cpu, monkeypatch):
    check_product(name, cpu, monkeypatch)


@pytest.mark.usefixtures("emitted")
@pytest.mark.parametrize(
    ("name", "cpu"), [("linear", "amx"), ("long K", "amx"), ("long K", "avx512"), ("narrow groups", "amx")]
)
def test_their_emitted_code(name, cpu, monkeypatch):
    check_product(name, cpu, monkeypatch)


def check_product(name, cpu, monkeypatch):
    torch.manual_seed(0)
    function, operands = PRODUCTS[name]
    compiled, record = compile_for(CPUS[cpu], function, monkeypatch)
    assert_as_accurate_as_eager(compiled, function, operands())
    assert f"tile.multiply_panels {INSTRUCTIONS[cpu][0]}" in record.text["cpu"]


@pytest.mark.parametrize(
    ("cpu", "k", "transposes", "emits"),
    [
        ("amx", 1100, True, False),
        ("amx", 64, True, True),
        ("amx", 70, False, True),
        ("avx512", 70, False, True),
        ("avx512", 20, False, True),
    ],
)
def test_int8_products_are_exact(cpu, k, transposes, emits, monkeypatch, request):
    if emits:
        request.getfixturevalue("emitted")
    torch.manual_seed(0)
    a, b = codes(19, k), codes(40, k).T if transposes else codes(k, 40)
    a[0], b[:, 0] = -128, -128
    compiled, record = compile_for(CPUS[cpu], torch._int_mm, monkeypatch)
    assert torch.equal(compiled(a, b).double(), a.double() @ b.double())
    assert f"tile.multiply_panels {INSTRUCTIONS[cpu][1] if k >= 32 else 'vpdpwssd'}" in record.text["cpu"]


@pytest.mark.parametrize("name", ["stem", "narrow groups"])
def test_short_taps_lie_side_by_side_on_this_cpu(name):
    torch.manual_seed(0)
    function, operands = PRODUCTS[name]
    run_and_check(function, operands(), "cpu")


def causal(*operands):
    return F.scaled_dot_product_attention(*operands, is_causal=True)


@pytest.mark.parametrize("emits", [False, True], ids=["interpreted", "emitted"])
def test_both_products_of_attention(emits, monkeypatch, request):
    if emits:
        request.getfixturevalue("emitted")
    torch.manual_seed(0)
    compiled, record = compile_for(SAPPHIRE_RAPIDS, causal, monkeypatch)
    assert_as_accurate_as_eager(compiled, causal, halves(3, 1, 1, 70, 40))
    assert record.text["cpu"].count("tile.multiply_panels") == 2 and "tile.dot" not in record.text["cpu"]


def test_all_products_of_attention_s_gradients(monkeypatch):
    torch.manual_seed(0)
    compiled, record = compile_for(WITHOUT_AMX, causal, monkeypatch)
    assert_as_accurate_as_eager(with_gradients(compiled), with_gradients(causal), halves(4, 1, 1, 45, 24))
    gradients = [text for text in record.text["cpu"].split("tile.kernel") if "exp2" in text]
    assert len(gradients) >= 3 and not any("tile.dot" in text for text in gradients)


def scaled_first(x, w, scales):
    return F.linear(x, w.to(x.dtype) * scales)


@pytest.mark.parametrize("rows", [1, 5])
def test_a_few_rows_pair_their_terms(rows, monkeypatch):
    torch.manual_seed(0)
    arguments = halves(rows, 301), codes(9, 301), halves(9, 1)
    run_and_check(scaled_first, arguments, "cpu")
    compiled, record = compile_for(SAPPHIRE_RAPIDS, scaled_first, monkeypatch)
    assert_as_accurate_as_eager(compiled, scaled_first, arguments)
    assert "instruction = vdpbf16ps" in record.text["cpu"] and "tile.scratch" not in record.text["cpu"]


def test_a_few_rows_do_not_narrow_whole_numbers_to_pair_them(monkeypatch):
    torch.manual_seed(0)
    function, arguments = PRODUCTS["int8 weights"][0], (halves(1, 301), codes(9, 301), halves(9))
    compiled, record = compile_for(SAPPHIRE_RAPIDS, function, monkeypatch)
    assert_as_accurate_as_eager(compiled, function, arguments)
    assert "deferred" in record.text["cpu"] and "instruction" not in record.text["cpu"]


@pytest.mark.usefixtures("emitted")
def test_the_next_panel_is_prefetched_between_the_steps_of_the_tiles(monkeypatch):
    torch.manual_seed(0)
    compiled, record = compile_for(SAPPHIRE_RAPIDS, F.linear, monkeypatch)
    assert_as_accurate_as_eager(compiled, F.linear, (halves(40, 600), halves(130, 600)))
    assert "for line < " in record.text["cpu"] and "tile.prefetch" not in record.text["cpu"]
    assert str(stepwell.parse(record.text["cpu"])) == record.text["cpu"]
    (step,) = (block for block in record.code["llvm"][0].split(":\n") if 'call void @"llvm.x86.tdp' in block)
    assert "llvm.prefetch" in step


def test_each_expert_multiplies_its_own_rows(monkeypatch):
    torch.manual_seed(0)
    x, w = ((codes(*shape) // 64).bfloat16() for shape in ((20, 32), (3, 32, 40)))
    ends = torch.tensor([7, 7, 20], dtype=torch.int32)
    compiled, record = compile_for(SAPPHIRE_RAPIDS, torch._grouped_mm, monkeypatch)
    assert torch.equal(compiled(x, w, ends), torch.cat([x[:7] @ w[0], x[7:] @ w[2]]))
    assert "tile.multiply_panels" in record.text["cpu"]


def test_one_kernel_serves_every_size(monkeypatch):
    torch.manual_seed(0)
    compiled, record = compile_for(SAPPHIRE_RAPIDS, F.linear, monkeypatch, dynamic=True)
    for m, n, k in ((40, 70, 90), (2, 3, 5), (97, 33, 600)):
        assert_as_accurate_as_eager(compiled, F.linear, (halves(m, k), halves(n, k)))
    assert len(record.code["llvm"]) == 1 and "tdpbf16ps" in record.code["llvm"][0]


def test_what_lies_beyond_an_operand_never_reaches_a_sum(monkeypatch):
    a, b = (torch.full((40, 64), torch.nan).bfloat16()[:33, :33].fill_(1) for _ in range(2))
    assert (compile_for(SAPPHIRE_RAPIDS, F.linear, monkeypatch)[0](a, b) == 33).all()


@pytest.mark.parametrize("cpu", CPUS)
def test_the_assembly_has_the_instructions(cpu, monkeypatch):
    compiled, record = compile_for(CPUS[cpu], lambda x, w: (x @ x, torch._int_mm(w, w)), monkeypatch)
    compiled(halves(64, 64), codes(64, 64))
    target, assembly = machine.target_machine("x86_64-unknown-linux-gnu", "sapphirerapids", ""), ""
    for text in record.code["llvm"]:
        machine.optimise(module := machine.parse(text, target), target)
        assembly += target.emit_assembly(module)
    assert all(name in assembly for name in INSTRUCTIONS[cpu])
    assert assembly.count("ldtilecfg") == assembly.count("tilerelease") == (2 if cpu == "amx" else 0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_other_floats_are_not_rounded_for_an_instruction(dtype, monkeypatch):
    compiled, record = compile_for(SAPPHIRE_RAPIDS, lambda x: x @ x, monkeypatch)
    compiled(torch.randn(32, 32).to(dtype))
    assert "instruction" not in record.text["cpu"]


def test_this_cpu_runs_its_own_instructions():
    torch.manual_seed(0)
    a, b = codes(70, 1500), codes(1500, 50)
    compiled, record = compile_recording(torch._int_mm, "cpu")
    assert torch.equal(compiled(a, b).double(), a.double() @ b.double())
    assert ("multiply_panels" in record.text["cpu"]) == bool(targets.host_cpu().matrix_instructions)


def test_a_pinned_instruction_must_be_one_of_this_cpu(monkeypatch):
    monkeypatch.setattr(choose, "host_cpu", lambda: WITHOUT_AMX)
    text = stepwell.inspect(lambda x: x @ x, (halves(32, 32),), target="cpu").ir("loop")
    with pytest.raises(stepwell.StepwellError, match="instructions are: vpdpbusd, vpdpwssd, vdpbf16ps"):
        lower_module(stepwell.parse(text.replace("vdpbf16ps", "tdpbf16ps")), Options().settings_for("cpu"))


@pytest.mark.parametrize(("status", "first"), [(0, "tdpbssd"), (-1, "vpdpbusd")])
def test_where_linux_refuses_the_tiles_the_vectors_run(status, first, monkeypatch):
    class Libc:
        def syscall(self, *arguments):
            assert [each.value for each in arguments] == [158, 0x1023, 18]
            return status

    features = llvm.FeatureMap(dict.fromkeys(sapphire_rapids.FEATURES.split(","), True))
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: features)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: Libc())
    assert targets.host_cpu.__wrapped__().matrix_instructions[0].name == first
