"""The kernels with the most registers, assembled for Hopper. `tests/sweeps` has all the other blocks."""

from dataclasses import replace

import pytest
from support.assembly import assert_products_run_freely

from stepwell.lowering.schedules import choose
from stepwell.lowering.schedules.gpu.scheduler import gpu_candidates

BLOCK = "attention:length=1024,batch=2,heads=8,size=128,mask=causal,train"


def test_attention_and_its_gradients(tmp_path):
    assert assert_products_run_freely(BLOCK, tmp_path) == 3


def test_a_kernel_that_lacks_registers_is_caught(tmp_path, monkeypatch):
    def with_producers(shape, gpu):
        return (replace(each, self_fed=False) for each in gpu_candidates(shape, gpu))

    monkeypatch.setattr(choose, "gpu_candidates", with_producers)
    with pytest.raises(AssertionError, match="attention_gradient"):
        assert_products_run_freely(BLOCK, tmp_path)
