import pytest
import support  # noqa: F401  It sets up eager, for every test.

from stepwell.backends.cache import GRAPHS
from stepwell.frontend import options


def pytest_addoption(parser):
    parser.addoption("--without-target", help="such as sm_90, so that an H100 runs the kernels of sm_80")


@pytest.fixture(autouse=True)
def available_targets(request, monkeypatch):
    usual, left_out = options._targets_for, request.config.getoption("--without-target")
    monkeypatch.setattr(options, "_targets_for", lambda d: tuple(t for t in usual(d) if t != left_out))


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STEPWELL_CACHE_DIR", str(tmp_path_factory.mktemp("kernel-cache")))
        yield


@pytest.fixture(autouse=True)
def no_cached_graphs(kernel_cache):
    """A test that patches the compiler must see it run."""
    GRAPHS.clear()
