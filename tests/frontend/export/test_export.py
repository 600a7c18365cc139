"""`stepwell.export` and `stepwell.load`: what a loaded model computes, and the calls that it refuses."""

import collections
import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support.eager import LOOSE, agree, same, seeded
from torch import nn
from torch.export import Dim

import stepwell
from stepwell import StepwellError


@pytest.fixture
def exported(tmp_path):
    def export(model, *args, **settings):
        stepwell.export(model, args, tmp_path / "model.stepwell", **settings)
        return stepwell.load(tmp_path / "model.stepwell", recompile=False)

    return export


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x, mask, scale=1.0):
        return self.linear(x).relu() * mask[:, None] * scale

    def first(self, x):
        return self.linear(x)[0]


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    model, path, rows = seeded(Scorer), tmp_path_factory.mktemp("scorer") / "s.stepwell", Dim("rows", max=16)
    shapes = {"x": {0: rows}, "mask": {0: rows}, "scale": None}
    stepwell.export(model, (torch.randn(4, 8), torch.ones(4)), path, {"scale": 2.0}, shapes)
    return model, stepwell.load(path)


@pytest.mark.parametrize("rows", [1, 2, 16])
def test_every_size_in_the_range_runs(scorer, rows):
    (model, run), x, mask = scorer, torch.randn(rows, 8), torch.rand(rows)
    for got in (run(x, mask), run(x, mask, 2.0), run(mask=mask, scale=2.0, x=x)):
        same(got, model(x, mask, 2.0), **LOOSE)


def test_a_tensor_that_comes_twice_or_requires_a_gradient_is_checked_in_full_only_once(tmp_path, monkeypatch):
    stepwell.export(lambda a, b, c: a * b + c, tuple(torch.randn(3, 4)), tmp_path / "f")
    run, x, y = stepwell.load(tmp_path / "f"), torch.randn(4), torch.randn(4, requires_grad=True)
    run(x, x, y)
    monkeypatch.delattr("stepwell.backends.exported.inputs.InputChecker._checked")
    torch.testing.assert_close(run(x, x, y), x * x + y)


def test_inputs_may_lie_in_any_way(scorer):
    (model, run), mask = scorer, torch.rand(1).expand(4)
    for x in (torch.randn(8, 4).t(), torch.randn(5, 9)[1:, 1:], torch.randn(4, 8, requires_grad=True)) * 2:
        same(got := run(x, mask), model(x, mask, 2.0), **LOOSE)
        assert not got.requires_grad
    with torch.inference_mode():
        same(run(x := torch._neg_view(torch.randn(4, 8)), mask), model(x, mask, 2.0), **LOOSE)


X, MASK = torch.ones(4, 8), torch.ones(4)
REFUSED = {
    r"x has the shape \[4, 7\], and must have \[4, 8\]": ((X[:, :7], MASK), {}),
    r"mask has the shape \[3\], and must have \[4\] where x.shape\[0\] is 4": ((X, MASK[:3]), {}),
    r"x has the shape \[\], and must have 2 dimensions": ((X[0, 0], MASK), {}),
    r"x.shape\[0\] is 17, and the model was exported for 1 to 16": ((torch.ones(17, 8), torch.ones(17)), {}),
    r"x.shape\[0\] is 0": ((X[:0], MASK[:0]), {}),
    "x has the dtype torch.float64, and must have torch.float32": ((X.double(), MASK), {}),
    "mask is on meta, and must be on cpu": ((X, MASK.to("meta")), {}),
    "x is a ndarray": ((X.numpy(), MASK), {}),
    "mask is a NoneType": ((X, None), {}),
    "x is a sparse": ((X.to_sparse(), MASK), {}),
    "scale is 3.0, and the model was exported for the constant 2.0": ((X, MASK, 3.0), {}),
    "mask is missing": ((X,), {}),
    "exported without bias": ((X, MASK), {"bias": MASK}),
    "x was given by position and by name": ((X, MASK), {"x": X}),
    "4 arguments were given": ((X, MASK, 2.0, 1), {}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_wrong_call_names_its_cause(scorer, message):
    (_, run), (args, kwargs) = scorer, REFUSED[message]
    run(X, MASK)
    with pytest.raises(StepwellError, match=message):
        run(*args, **kwargs)


def test_threads_call_at_once(scorer):
    (model, run), inputs = scorer, [(torch.randn(n % 5 + 1, 8), torch.rand(n % 5 + 1)) for n in range(40)]
    with ThreadPoolExecutor(4) as pool:
        same(list(pool.map(lambda each: run(*each), inputs)), [model(*each, 2.0) for each in inputs], **LOOSE)


def test_a_branch_on_a_size_is_checked(exported):
    def function(x):
        return x * 2 if x.shape[0] % 3 == 0 else x

    run = exported(function, torch.ones(6), dynamic_shapes=({0: Dim.AUTO},))
    same(run(torch.ones(9)), torch.full((9,), 2.0))
    with pytest.raises(StepwellError, match=r"x.shape\[0\]"):
        run(torch.ones(7))


def forking(x, y):
    return (x + 1 if x.shape[0] == 1 else x * 2).sum() + (y.sum() if y.shape[0] > 1 else -y[0])


@pytest.mark.parametrize("dims", [[Dim.AUTO] * 2, [Dim("m"), Dim("n", max=9)]], ids=["auto", "named"])
def test_a_path_for_the_size_one_gets_its_own_program(exported, dims):
    run = exported(forking, torch.ones(4), torch.ones(3), dynamic_shapes=[{0: dim} for dim in dims])
    for m, n in ((1, 1), (1, 5), (5, 1), (2, 2)):
        same(run(x := torch.randn(m), y := torch.randn(n)), forking(x, y), **LOOSE)
    if dims[1] is not Dim.AUTO:
        with pytest.raises(StepwellError, match="is 10, and the model was exported for 2 to 9"):
            run(torch.ones(1), torch.ones(10))


def test_a_least_size_of_two_is_kept(exported):
    run = exported(forking, torch.ones(4), torch.ones(3), dynamic_shapes=({0: Dim("m", min=2)}, None))
    with pytest.raises(StepwellError, match=r"x.shape\[0\] is 1"):
        run(torch.ones(1), torch.ones(3))


def test_derived_sizes_and_ints(exported):
    def function(x, y, n):
        return x.view(-1, 2).sum(1) + y[1:] * n, x.shape[0] + n

    half = Dim("half", min=2, max=50)
    shapes = {0: 2 * half}, {0: half + 1}, Dim.DYNAMIC
    run = exported(function, torch.ones(8), torch.ones(5), 3, dynamic_shapes=shapes)
    got, want = (each(torch.arange(6.0), torch.arange(4.0), 7) for each in (run, function))
    assert got[1] == want[1] == 13
    same(got, want)
    with pytest.raises(StepwellError, match="4 to 100 in steps of 2"):
        run(torch.ones(7), torch.ones(4), 3)
    with pytest.raises(StepwellError, match="n is a float"):
        run(torch.ones(6), torch.ones(4), 7.0)


def test_a_size_that_needs_floats_is_refused_at_export(exported):
    with pytest.raises(StepwellError, match=r"x.shape\[2\].*an export cannot compute"):
        exported(
            lambda x: F.interpolate(x, scale_factor=0.7),
            torch.ones(1, 1, 20),
            dynamic_shapes=({2: Dim.AUTO},),
        )


Pair = collections.namedtuple("Pair", "low high")


def test_nested_arguments_and_results(exported):
    def function(batch, pairs):
        x = batch["x"] + pairs[0][1]
        return {"pair": Pair(x - 1, [x + 1, None]), "best": x.max(0), "same": pairs[0][0], "kind": "sum"}

    def make():
        return {"x": torch.randn(3), "unused": torch.ones(1)}, [(torch.randn(2), torch.randn(3))]

    run, (batch, pairs) = exported(function, *make()), make()
    got, want = run(dict(reversed(batch.items())), pairs), function(batch, pairs)
    same(
        [got["pair"].low, got["pair"].high[0], *got["best"]],
        [want["pair"][0], want["pair"][1][0], *want["best"]],
    )
    assert (got["pair"].high[1], got["kind"], got["best"].indices) == (None, "sum", want["best"].indices)
    assert got["same"].data_ptr() == pairs[0][0].data_ptr()
    with pytest.raises(StepwellError, match=r"pairs\[0\] has 1 items"):
        run(batch, [pairs[0][:1]])
    with pytest.raises(StepwellError, match=r"batch has the keys \['x'\]"):
        run({"x": batch["x"]}, pairs)


def append(cache, position, row):
    cache.index_copy_(0, position, row)
    return cache.sum(0), cache[1]


def test_an_input_is_updated_in_place(exported):
    def make():
        return torch.randn(4, 3), torch.tensor([2]), torch.randn(1, 3)

    run = exported(append, *make())
    for seed in (0, 1):
        agree(run, append, make, seed, **LOOSE)
    cache, position, row = make()
    run(wide := torch.zeros(4, 6)[:, ::2], position, row)
    same(wide[2], row[0])
    for _ in range(2):
        run(cache, position, row)
        with pytest.raises(StepwellError, match="updates cache, which shares memory with row"):
            run(cache, position, cache[:1])
    with pytest.raises(StepwellError, match="expanded"):
        run(cache[:1].expand(4, 3), position, row)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = nn.Buffer(torch.zeros(3), persistent=False)

    def forward(self, x):
        return self.total.add_(x) * torch.tensor([1.0, 2.0, 3.0])


@pytest.mark.parametrize("form", ["module", "program", "decomposed"])
def test_buffers_keep_their_state_between_calls(exported, form):
    model, x = Counter(), torch.ones(3)
    program = model if form == "module" else torch.export.export(model, (x,))
    run = exported(program.run_decompositions() if form == "decomposed" else program, x)
    assert [run(x).tolist() for _ in range(2)] == [[1, 2, 3], [2, 4, 6]]
    run.weights["total"].zero_()
    assert (run(x).tolist(), model.total.tolist()) == ([1, 2, 3], [0, 0, 0])


def test_a_method_keeps_the_names_of_its_weights(exported):
    model, x = Scorer(), torch.randn(2, 8)
    run = exported(model.first, x)
    same(run(x), model.first(x), **LOOSE)
    assert set(run.weights) == {"linear.weight", "linear.bias"}


def test_fallbacks_and_sizes_that_depend_on_data(exported):
    def function(x):
        with torch.autocast("cpu", torch.bfloat16):
            rounded = x @ x
        return torch.linalg.inv(x) + rounded, x[x > 0] * 2, torch.fft.fft(x)

    x = seeded(lambda: torch.randn(3, 3))
    same(exported(function, x)(x.t()), function(x.t()), rtol=1e-2, atol=1e-2)
    with pytest.raises(StepwellError, match="linalg_inv"):
        exported(function, x, options={"fallback": "error"})


def test_random_numbers_follow_torchs_seed(exported):
    run, x = exported(lambda x: F.dropout(x), torch.ones(64)), torch.ones(64)
    assert seeded(lambda: run(x)).equal(seeded(lambda: run(x))) and not run(x).equal(run(x))


def test_frozen_weights_are_folded_again_when_they_are_replaced(exported):
    def make():
        return nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)))

    model, other, x = make(), make(), torch.randn(2, 8)
    with torch.inference_mode():
        run = exported(model, x, options={"freeze": True})
        same(run(x), model(x), **LOOSE)
        run.load_weights(other.state_dict())
        same(run(x), other(x), **LOOSE)


def test_a_channels_last_model_keeps_its_layout(exported):
    model = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last).requires_grad_(False)

    def make():
        return (torch.randn(2, 3, 6, 6).contiguous(memory_format=torch.channels_last),)

    agree(exported(copy.deepcopy(model), *make()), model, make, **LOOSE)


def test_a_batch_has_no_limit_that_the_user_did_not_set(exported):
    model = nn.Conv1d(2, 4, 3)
    run = exported(model, torch.ones(2, 2, 9), dynamic_shapes=({0: Dim.AUTO, 2: Dim.AUTO},))
    for x in (torch.randn(1, 2, 5), torch.randn(40, 2, 600)):
        same(run(x), model(x), **LOOSE)


@pytest.mark.parametrize(
    ("message", "settings"),
    [
        ("args must be a tuple", {"args": X}),
        ("model must be a module", {"model": "model.pt2"}),
        ("is a folder", {"path": "."}),
        ("folder is missing", {"path": "missing/model.stepwell"}),
        ("not a target to export for", {"target": "emulator"}),
        ("options ask for the target", {"target": "cpu", "options": {"target": "sm_90"}}),
        ("autotune times kernels", {"target": "sm_90", "options": {"autotune": True}}),
    ],
)
def test_a_wrong_export_writes_nothing(tmp_path, monkeypatch, message, settings):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StepwellError, match=message):
        stepwell.export(**{"model": lambda x: -x, "args": (X,), "path": "m.stepwell"} | settings)
    assert not list(tmp_path.iterdir())
