import pytest
import torch
from support.eager import same

from stepwell.dialects.core.errors import StepwellError
from stepwell.frontend.options import Options


@pytest.mark.parametrize("mode", torch._inductor.list_mode_options())
def test_every_mode_of_inductor_is_accepted(mode):
    torch.compiler.reset()
    x = torch.randn(3)
    same(torch.compile(lambda x: x + 1, backend="stepwell", mode=mode)(x), x + 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"fallbak": "error"}}, "'fallbak' is not an option.*'fallback', 'target', 'freeze'"),
        ({"options": {"fallback": "never"}}, "'never' is not a value.*'allow', 'error'"),
        ({"options": {"target": "sm_70"}}, "'sm_70' is not a value.*'auto', 'cpu'"),
        ({"options": {"freeze": 1}}, "1 is not a value.*False, True"),
        ({"options": {"skip_passes": "cse"}}, "takes a list of pass names"),
        ({"options": {"target": "sm_90"}}, "'sm_90' cannot run on cpu.*'auto', 'cpu', 'emulator'"),
        ({"mode": "fastest"}, "'fastest' is not a mode.*'reduce-overhead'"),
    ],
)
def test_a_bad_setting_lists_the_good_ones(settings, message, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match=message):
        torch.compile(lambda x: x + 1, backend="stepwell", **settings)(torch.ones(3))


def target_on(monkeypatch, capability, target="auto"):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    return Options(target=target).settings(torch.device("cuda:1")).target


def test_the_target_follows_the_gpu(monkeypatch):
    capabilities = (7, 5), (8, 0), (8, 9), (9, 0), (10, 0), (10, 3), (12, 0), (12, 1)
    chosen = [target_on(monkeypatch, capability) for capability in capabilities]
    assert chosen == ["sm_75", "sm_80", "sm_80", "sm_90", "sm_100", "sm_100", "sm_120", "sm_120"]
    for target in ("sm_75", "sm_80", "sm_100", "sm_120"):
        assert target_on(monkeypatch, (9, 0), target) == target


@pytest.mark.parametrize(
    ("capability", "target", "message"),
    [
        ((7, 0), "auto", "needs 7.5"),
        ((8, 6), "sm_90", "cannot run on cuda:1"),
        ((9, 0), "cpu", "cannot run"),
        ((10, 0), "sm_90", "cannot run"),
        ((8, 9), "sm_120", "cannot run"),
    ],
)
def test_a_target_that_does_not_fit_is_refused(monkeypatch, capability, target, message):
    with pytest.raises(StepwellError, match=message):
        target_on(monkeypatch, capability, target)


def test_a_gpu_target_leaves_a_gpu_models_cpu_graphs_on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    assert Options(target="sm_80").settings(torch.device("cpu")).target == "cpu"
