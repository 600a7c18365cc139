"""Compares every entry of PyTorch's OpInfo suite with eager.

    PYTHONPATH=tests python -m support.opinfo_sweep --dtype float32 --samples 3 [--gradients] [NAME ...]

The exit status is 1 if any entry is wrong, or crashes the compiler or the device.
"""

import argparse
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import torch

from stepwell.frontend.backend import compile_imported
from support.backends import interpret_imported
from support.opinfo import TRANSFORMS, Outcome, entries, try_entry
from support.workers import Workers


def _try(name, dtype, given):
    entry = entries(dtype, given.device)[name]
    compile_graph = interpret_imported if given.interpret else compile_imported
    more = {"dynamic": given.dynamic, "transform": given.transform}
    outcome = try_entry(entry, dtype, given.device, given.samples, compile_graph, given.gradients, **more)
    if given.device != "cpu":
        torch.cuda.synchronize()
    return outcome


def _outcome(workers, *task):
    try:
        return workers.run(_try, *task)
    except Exception as error:
        return Outcome("wrong", f"{type(error).__name__}: {error}")


def _parser():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="entries to try; all by default")
    parser.add_argument("--dtype", action="append", help="float32 by default; may be repeated")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--samples", type=int, default=3, help="at most this many for each entry")
    parser.add_argument("--jobs", type=int, default=1, help="the number of processes")
    parser.add_argument("--gradients", action="store_true", help="compare gradients too")
    parser.add_argument("--dynamic", action="store_true", help="trace with symbolic sizes")
    parser.add_argument(
        "--transform", choices=TRANSFORMS, default="none", help="of torch.func, around each op"
    )
    parser.add_argument("--interpret", action="store_true", help="stop at the graph dialect's interpreter")
    parser.add_argument("--verbose", action="store_true", help="print every entry, not only the wrong ones")
    return parser


def _sweep(names, dtype, workers, given):
    """The number of entries that are wrong."""
    tally = Counter()
    with ThreadPoolExecutor(given.jobs) as pool:
        outcomes = pool.map(lambda name: _outcome(workers, name, dtype, given), names)
        for name, outcome in zip(names, outcomes, strict=True):
            tally[outcome.verdict] += 1
            if outcome.verdict == "wrong" or given.verbose:
                detail = " ".join(outcome.detail.split())[: 700 if outcome.verdict == "wrong" else 150]
                print(f"{outcome.verdict:12}{name}  {detail}", flush=True)
    print(f"{dtype}: {', '.join(f'{count} {verdict}' for verdict, count in tally.most_common())}", flush=True)
    return tally["wrong"]


def main():
    parser = _parser()
    given = parser.parse_args()
    workers, dtypes = Workers(given.jobs), [getattr(torch, name) for name in given.dtype or ["float32"]]
    available = {dtype: entries(dtype, given.device) for dtype in dtypes}
    if unknown := sorted(set(given.names).difference(*available.values())):
        parser.error(f"OpInfo has no entry named {', '.join(unknown)} for these dtypes")
    chosen = {
        dtype: [name for name in given.names or known if name in known] for dtype, known in available.items()
    }
    return int(sum(_sweep(names, dtype, workers, given) for dtype, names in chosen.items()) > 0)


if __name__ == "__main__":
    sys.exit(main())
