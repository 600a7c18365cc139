"""Repeats usages in a new process, which finds their graphs in the cache."""

import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

from stepwell.frontend import backend
from stepwell.testing.usages import check_usage


def _faults(usages, device):
    warnings.simplefilter("ignore")
    faults = {}
    with (
        patch.object(backend, "callable_of", wraps=backend.callable_of) as joined,
        patch.object(backend, "trace_to_aten", wraps=backend.trace_to_aten) as traced,
    ):
        for usage in usages:
            try:
                assert check_usage(usage, device), "a call fails"
            except Exception as error:
                faults[usage] = f"from a warm cache, {type(error).__name__}: {str(error)[:1500]}\n{usage!r}"
    return faults, joined.call_count - traced.call_count


def faults_in_a_new_process(usages, device):
    """What is wrong with any of them, and at least how many graphs came from the cache."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_faults, usages, device).result()
