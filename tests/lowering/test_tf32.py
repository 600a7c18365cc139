"""Float32 products reach the tensor cores only where torch's flags allow it."""

import pytest
import torch
import torch.nn.functional as F
from support.backends import compiled, on_each_device
from support.lowered import GPU_TARGETS, Record, device_of, forms_of

import stepwell
from stepwell.backends.compile.driver import compile_module
from stepwell.backends.cuda import toolchain
from stepwell.dialects.targets.gpu import gpus_for
from stepwell.frontend.cache.variants import tf32_flags
from stepwell.lowering.settings import Settings

PRODUCT = """stepwell 1
graph.func @f (%a: f32[300, 200]{{200, 1}}, %b: f32[200, 292]{strides}) {{
  %product = graph.matmul %a, %b {{tf32 = true}}
  %result = graph.materialize %product : f32[300, 292]{{292, 1}}
  return %result
}}"""


def error_of(got, exact):
    return float((got - exact).norm() / exact.norm())


@pytest.mark.parametrize("target", [*GPU_TARGETS[:2], *forms_of("sm_120")])
@pytest.mark.parametrize("strides", [(1, 200), (292, 1)])
def test_operands_are_rounded_and_transposed_on_their_way(target, strides):
    device, record = device_of(target), Record()
    module = stepwell.parse(PRODUCT.format(strides=f"{{{strides[0]}, {strides[1]}}}"))
    a, b = (
        torch.rand(300, 200, device=device),
        torch.empty_strided((200, 292), strides, device=device).uniform_(),
    )
    (got,), _ = compile_module(module, Settings(target, device), record)([], [a, b])
    # The terms are all positive, so cutting bits off would show as an error near 7e-4.
    assert 1e-6 < error_of(got, a.double() @ b.double()) < 1e-4
    assert "f32.tf32.tf32" in record.code["ptx"][0]
    assert toolchain.assemble(record.code["ptx"][0], (9, 0))


def set_flags(products, convolutions):
    with torch.backends.__allow_nonbracketed_mutation():
        torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = products, convolutions


@pytest.fixture
def flags_restored():
    before = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
    yield
    set_flags(*before)


@on_each_device
def test_each_op_follows_its_own_flag_from_call_to_call(device, flags_restored):
    def both(x, weight):
        return x[0].T @ weight[:, :, 0], F.conv1d(x, weight)

    x, weight = torch.randn(1, 256, 600, device=device), torch.randn(256, 256, 3, device=device)
    exact, function = both(x.double(), weight.double()), compiled(both)
    has_tf32 = device == "cuda" and bool(gpus_for(torch.cuda.get_device_capability())[0].matrix_instructions)
    for flags in [(False, True), (False, False), (True, False)]:
        set_flags(*flags)
        errors = list(map(error_of, function(x, weight), exact))
        assert [error > 1e-5 for error in errors] == [flag and has_tf32 for flag in flags]
        assert max(errors) < 4e-4


def test_nvidias_variable_overrules_the_flags(flags_restored, monkeypatch):
    set_flags(True, True)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert tf32_flags() == (False, False)


@pytest.mark.parametrize("products", [False, True])
def test_without_cudnn_convolutions_follow_the_flag_of_products(products, flags_restored):
    set_flags(products, False)
    with torch.backends.cudnn.flags(enabled=False, allow_tf32=not products):
        assert tf32_flags() == (products, products)


@on_each_device
def test_a_convolution_without_cudnn_is_as_exact_as_eagers(device):
    x, weight = torch.randn(1, 256, 600, device=device), torch.randn(256, 256, 3, device=device)
    function, exact = compiled(lambda x: F.conv1d(x, weight)), F.conv1d(x.double(), weight.double())
    with torch.backends.cudnn.flags(enabled=False, allow_tf32=True):
        assert max(error_of(y, exact) for y in (function(x), F.conv1d(x, weight))) < 1e-5
