"""Repeats usages in a new process, which finds their graphs in the cache."""

import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

from stepwell.frontend.cache import graphs
from stepwell.testing.usages import check_usage


def _faults(usages, device):
    warnings.simplefilter("ignore")
    faults = {}
    with patch.object(graphs.TracingEntry, "write", autospec=True) as written:
        for usage in usages:
            try:
                assert check_usage(usage, device), "a call fails"
            except Exception as error:
                faults[usage] = f"from a warm cache, {type(error).__name__}: {str(error)[:1500]}\n{usage!r}"
    return faults, written.call_count


def faults_in_a_new_process(usages, device):
    """What is wrong with any of them, and how many graphs that the cache could hold were traced."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_faults, usages, device).result()
