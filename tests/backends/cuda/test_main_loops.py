"""The kernels with the most registers, assembled for Hopper. `tests/sweeps` has all the other blocks."""

import ctypes
import itertools
from dataclasses import replace

import pytest
import torch
from llvmlite import ir
from support.assembly import assert_products_run_freely
from support.hopper import assembler_log
from support.lowered import lowered_kernels

from stepwell.backends.compile.kernels import emit
from stepwell.backends.cuda.ptx import CallFreeIndices
from stepwell.backends.llvm import machine
from stepwell.backends.llvm.code import I32, I64, POINTER, Code
from stepwell.dialects.gpu.ops import Wgmma
from stepwell.lowering.schedules import choose
from stepwell.lowering.schedules.gpu.scheduler import gpu_candidates
from stepwell.lowering.settings import Observer

BLOCK = "attention:length=1024,batch=2,heads=8,size=128,mask=causal,train"


def test_attention_and_its_gradients(tmp_path):
    assert assert_products_run_freely(BLOCK, tmp_path) == 3


def test_a_kernel_that_lacks_registers_is_caught(tmp_path, monkeypatch):
    def with_producers(shape, gpu):
        return (
            replace(each, self_fed=False, registers=None, lag=False) for each in gpu_candidates(shape, gpu)
        )

    monkeypatch.setattr(choose, "gpu_candidates", with_producers)
    with pytest.raises(AssertionError, match="attention_gradient"):
        assert_products_run_freely(BLOCK, tmp_path)


def test_a_symbolic_k_is_not_serialised():
    """Neither by a call that divides by a size, nor by a path around a loop that always has a step."""
    a, b = (torch.empty(198, size, 32, 32, dtype=torch.float16) for size in (256, 128))
    for x in (a, b):
        torch._dynamo.mark_dynamic(x, 0)
    kernels = lowered_kernels(lambda a, b: torch.einsum("nchw,nfhw->cf", a, b), a, b)
    logs = [assembler_log(emit(kernel, Observer())) for kernel in kernels if kernel.body.find(Wgmma)]
    assert logs and not any("serialized" in log for log in logs)


def test_indices_divide_without_a_call():
    """The code is plain LLVM, so a CPU can run it."""
    code = Code(ir.Module(), "divide", I32, [I64, I64, POINTER])
    *operands, results = code.function.args
    indices = CallFreeIndices(code)
    for n, divide in enumerate((indices.quotient, indices.remainder)):
        code.store(divide(*operands), code.element_at(results, n, I64))
    code.ret(I32(0))
    library = machine.Library([machine.compile_glue(code.module)], {}, ["divide"])
    divide = library.function("divide", ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
    numbers = [1, 3, 1000, 2**32 - 1, 2**32, 2**32 + 7, 3**35, 2**62, 2**63 - 1]
    for left, right in itertools.product([0, *numbers], numbers):
        divide(left, right, found := (ctypes.c_int64 * 2)())
        assert tuple(found) == divmod(left, right)
