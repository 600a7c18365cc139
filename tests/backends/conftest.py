import pytest


@pytest.fixture
def folder(monkeypatch, tmp_path):
    """A cache that does not exist yet."""
    monkeypatch.setenv("STEPWELL_CACHE_DIR", str(tmp_path / "my [red] cache"))
    return tmp_path / "my [red] cache"
