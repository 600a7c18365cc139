import gc
from collections import Counter
from contextlib import nullcontext

import pytest
import support  # noqa: F401  It sets up eager, for every test.
from support.ptx import thread_by_thread
from support.stand_in_gpu import emulated_gpu

from stepwell.backends.cache import GRAPHS
from stepwell.frontend import options


def pytest_addoption(parser):
    parser.addoption("--auto-target", help="what 'auto' chooses on a GPU that runs it, such as sm_80")
    parser.addoption(
        "--threads", action="store_true", help="run the PTX of emulated kernels, thread by thread"
    )


@pytest.fixture(autouse=True)
def threads(request):
    with thread_by_thread() if request.config.getoption("--threads") else nullcontext():
        yield


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    cases = Counter()
    for item in (item for item in items if item.get_closest_marker("sampled")):
        if cases[item.function] % 3:
            item.add_marker(pytest.mark.slow)
        cases[item.function] += 1


def pytest_collection_finish():
    gc.freeze()  # Every full collection would otherwise walk all of torch and transformers.


@pytest.fixture(autouse=True)
def auto_target(request, monkeypatch):
    usual, first = options.targets_for, request.config.getoption("--auto-target")
    monkeypatch.setattr(options, "targets_for", lambda d: tuple(sorted(usual(d), key=lambda t: t != first)))


@pytest.fixture
def stand_in_gpu(monkeypatch):
    """A stand-in for the CUDA driver that runs kernels in the emulator."""
    with emulated_gpu(monkeypatch) as stand_in:
        yield stand_in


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
