"""The `.stepwell` file: its weights, damage to it, and other machines and releases."""

import logging
import pickle
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
from support import exported_models
from support.eager import LOOSE, same, seeded
from torch import nn
from typer.testing import CliRunner

import stepwell
from stepwell import StepwellError
from stepwell.backends.exported import code
from stepwell.backends.exported.file import File
from stepwell.cli import app

TOKENS = torch.tensor([[1, 5, 2]])


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head, self.spare = nn.Embedding(8, 16), nn.Linear(16, 8), nn.Linear(2, 2)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.embed(tokens).tanh())


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    stepwell.export(seeded(Tied), (TOKENS,), path := tmp_path_factory.mktemp("tied") / "tied.stepwell")
    return path


@pytest.fixture
def path(original, tmp_path):
    return Path(shutil.copy(original, tmp_path))


def check(run, seed=0):
    same(run(TOKENS), seeded(Tied, seed)(TOKENS), **LOOSE)


def test_loading_neither_compiles_nor_unpickles(path, monkeypatch):
    for owner, name in ((pickle, "loads"), (pickle, "Unpickler"), (torch, "load"), (code, "build_module")):
        monkeypatch.delattr(owner, name)
    check(stepwell.load(path))


def test_the_weights_are_safetensors_and_tied_ones_are_stored_once(path):
    stored = safetensors.torch.load_file(path)
    (table,) = {"embed.weight", "head.weight"} & stored.keys()
    same(stored[table], seeded(Tied).embed.weight)
    assert {name for name in stored if not name.startswith("stepwell/")} == {table, "head.bias"}


def test_weights_are_replaced_from_a_file_or_a_state_dict(path, tmp_path):
    safetensors.torch.save_model(seeded(Tied, 1), other := tmp_path / "other.safetensors")
    check(run := stepwell.load(path, weights=other), seed=1)
    run.load_weights(seeded(Tied, 2).state_dict())
    check(run, seed=2)
    run.save(path)
    check(stepwell.load(path, recompile=False), seed=2)


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("lack head.bias", {"head.bias": None}),
        ("have extra, which the model has not", {"extra": torch.ones(1)}),
        (r"head.bias has the shape \[1\], and must have \[8\]", {"head.bias": torch.ones(1)}),
        ("head.bias has the dtype torch.float16", {"head.bias": torch.ones(8).half()}),
        ("tied to another weight", {"head.weight": torch.ones(8, 16)}),
    ],
)
def test_wrong_weights_change_nothing(path, message, changes):
    run, new = stepwell.load(path), seeded(Tied, 1).state_dict() | changes
    with pytest.raises(StepwellError, match=message):
        run.load_weights({name: x for name, x in new.items() if x is not None})
    check(run)


def test_some_weights_alone_can_be_replaced(path):
    run, model = stepwell.load(path), seeded(Tied)
    run.load_weights({"head.bias": nn.init.ones_(model.head.bias)}, strict=False)
    same(run(TOKENS), model(TOKENS), **LOOSE)


def test_a_loaded_model_no_longer_needs_its_file(path):
    run = stepwell.load(path)
    path.write_bytes(b"")
    check(run)


def test_a_truncated_or_damaged_file_is_an_error(path):
    whole = path.read_bytes()
    for place in (0, 5, *range(8, len(whole), len(whole) // 97), len(whole) - 1):
        for broken in (whole[:place], whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :]):
            path.write_bytes(broken)
            if b'"format":"pt"' in broken or len(broken) < len(whole):  # That note is for other readers.
                with pytest.raises(StepwellError, match=r"damaged|format version|only weights"):
                    stepwell.load(path)


def test_other_files_are_named(tmp_path):
    safetensors.torch.save_file({"w": torch.ones(1)}, tmp_path / "weights")
    torch.save({}, tmp_path / "pickled")
    problems = {
        "weights": "only weights",
        "pickled": "not a file from",
        "absent": "No such file",
        ".": "directory",
    }
    for name, message in problems.items():
        with pytest.raises(StepwellError, match=message):
            stepwell.load(tmp_path / name)


def test_a_later_format_asks_for_an_upgrade(path):
    path.write_bytes(path.read_bytes().replace(b'"stepwell":"1"', b'"stepwell":"2"'))
    with pytest.raises(StepwellError, match=r"format version 2.*upgrade"):
        stepwell.load(path)


def test_format_1_still_opens():
    """Its model is `x @ weight + bias`, for any number of rows, and it counts its calls in a buffer."""
    run = stepwell.load(Path(__file__).with_name("format_1.stepwell"))
    for rows in (1, 3):
        assert run(torch.ones(rows, 2))["y"].tolist() == [[4.5, 6.5]] * rows
    assert run.weights["calls"].item() == 2


@pytest.mark.parametrize(
    ("name", "other", "message"),
    [
        ("compiler_version", lambda: "later", "another version of Stepwell"),
        ("_cpu_features", list, "a CPU with .* which this one lacks"),
    ],
)
def test_code_that_does_not_suit_is_compiled_again(path, monkeypatch, caplog, name, other, message):
    monkeypatch.setattr(code, name, other)
    with pytest.raises(StepwellError, match=message):
        stepwell.load(path, recompile=False)
    with caplog.at_level(logging.WARNING, "stepwell"):
        check(run := stepwell.load(path))
    assert "compiles it again" in caplog.text
    run.save(path)
    check(stepwell.load(path, recompile=False))


@pytest.fixture(scope="module")
def for_gpu(tmp_path_factory):
    path = tmp_path_factory.mktemp("gpu") / "tied.stepwell"
    stepwell.export(seeded(Tied), (TOKENS,), path, target="sm_80")
    return path


def test_a_machine_without_a_gpu_exports_for_one(for_gpu, monkeypatch):
    assert all(binary.cubin.startswith(b"\x7fELF") for binary in File(for_gpu).code().binaries.values())
    check(stepwell.load(for_gpu, device="cpu"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(StepwellError, match=r"finds no GPU.*exported for sm_80"):
        stepwell.load(for_gpu)


@pytest.mark.parametrize(
    ("major", "minor", "shared", "runs"),
    [
        (8, 0, 1 << 17, True),
        (8, 9, 1 << 17, True),
        (9, 0, 1 << 17, False),
        (7, 5, 1 << 17, False),
        (8, 6, -1, False),
    ],
)
def test_which_gpus_run_the_code_as_it_is(for_gpu, monkeypatch, major, minor, shared, runs):
    gpu = SimpleNamespace(name="Other", major=major, minor=minor, shared_memory_per_block_optin=shared)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    monkeypatch.setattr(code, "_cpu_features", list)  # The host's CPU does not matter.
    assert (File(for_gpu).requirements.unmet_on(torch.device("cuda:0")) is None) == runs


def test_the_command_compiles_a_saved_program(tmp_path):
    shapes = ({1: torch.export.Dim("length")},)
    torch.export.save(torch.export.export(seeded(Tied), (TOKENS,), dynamic_shapes=shapes), tmp_path / "m.pt2")
    assert CliRunner().invoke(app, ["export", str(tmp_path / "m.pt2")], catch_exceptions=False).exit_code == 0
    run, longer = stepwell.load(tmp_path / "m.stepwell"), TOKENS.repeat(1, 3)
    same(run(tokens=longer), seeded(Tied)(longer), **LOOSE)
    for arguments, message in (
        ([tmp_path / "m.stepwell", "-o", tmp_path / "n"], "not a file from torch.export.save"),
        ([tmp_path / "m.pt2", "-o", tmp_path / "m.pt2"], "would overwrite"),
    ):
        result = CliRunner().invoke(app, ["export", *map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == 1 and message in result.stderr


def test_a_language_model_decodes_without_dynamo_or_its_code(tmp_path):
    exported_models.check_in_a_new_process(tmp_path, [exported_models.llama])
