"""`STEPWELL_DUMP`."""

import pytest
import torch
from support.backends import compiled

import stepwell


def test_every_step_is_written_even_when_the_kernel_is_cached(tmp_path, monkeypatch):
    x = torch.randn(5, 9)
    compiled(lambda x: x.softmax(-1))(x)
    monkeypatch.setenv("STEPWELL_DUMP", str(tmp_path / "dump"))
    torch.testing.assert_close(compiled(lambda x: x.softmax(-1))(x), x.softmax(-1))
    (folder,) = (tmp_path / "dump").iterdir()
    steps = sorted(folder.glob("*.sw"))
    assert steps[0].name == "00-graph-import.sw"
    assert list(dict.fromkeys(step.name.split("-")[1] for step in steps)) == ["graph", "loop", "cpu"]
    for step in steps:
        assert str(stepwell.parse(step.read_text())) == step.read_text()
    assert len(list(folder.glob("*.ll"))) == 1


def test_a_dump_folder_that_cannot_be_made(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("STEPWELL_DUMP", str(tmp_path / "file"))
    with pytest.raises(RuntimeError, match="STEPWELL_DUMP must name a folder that can be written"):
        compiled(lambda x: x + 1)(torch.ones(3))
