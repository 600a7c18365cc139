"""Compares many random programs with eager, and goes on past a mismatch.

    PYTHONPATH=tests python -m support.program_sweep --programs 20000 [--target emulator] [--calls]

A quarter of the programs have gradients, or with --calls a half. Those whose calls torch's own aot_eager
cannot run are not counted. The exit status is 1 if any program is wrong.
"""

import argparse
import itertools
import os
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import torch
from hypothesis import HealthCheck, Phase, assume, given, seed, settings

from stepwell.dialects.core.collector import collecting_rarely
from stepwell.testing.levels import check_levels
from stepwell.testing.operations import FAMILIES
from stepwell.testing.programs import Program
from stepwell.testing.strategies import programs, usages
from stepwell.testing.usages import check_usage
from support.warm_cache import faults_in_a_new_process
from support.workers import Workers, restart_the_clock

PROGRAMS_IN_A_TASK = 20


def for_each_program(check, count, name, family, gradients, device, strategy=programs):
    """Calls `check` on `count` different programs, which `name` seeds."""
    passed = set()

    @seed(f"{name} {family}")
    @settings(
        max_examples=count,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # Programs are short, and each try at shrinking one is a compilation.
        suppress_health_check=list(HealthCheck),
    )
    @given(strategy(family, gradients, device))
    def agrees(program):
        # Hypothesis likes to vary one detail of an example, and a compilation is better spent on a new one.
        assume(program.statements not in passed)
        check(program)
        passed.add(program.statements)

    agrees()


def timing_each_run(restart):
    """The emulator can take a minute over one run, and there is a run for each step. Only a hang is wrong."""

    def observe(*arguments, run=Program.observe):
        restart()
        return run(*arguments)

    return patch.object(Program, "observe", observe)


def _try(name, family, gradients, given):
    """What is wrong with each program, or None."""
    warnings.simplefilter("ignore")
    # Programs are drawn on the CPU, where torch 2.11's oneDNN can crash in a float16 convolution.
    torch.backends.mkldnn.enabled = given.device == "cpu"
    faults = {}

    def check(program):
        try:
            if not given.calls:
                faults[program] = check_levels(program, given.target, given.device)
            elif check_usage(program, given.device):
                faults[program] = None
        except Exception as error:
            faults[program] = f"{type(error).__name__}: {str(error)[:1500]}\n{program!r}"
        if given.device != "cpu":
            torch.cuda.synchronize()

    with collecting_rarely(), timing_each_run(restart_the_clock):
        strategy = usages if given.calls else programs
        for_each_program(check, PROGRAMS_IN_A_TASK, name, family, gradients, given.device, strategy)
    if given.calls:
        restart_the_clock()
        faults |= faults_in_a_new_process([usage for usage in faults if not faults[usage]], given.device)[0]
    return faults


def _parser():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--programs", type=int, default=1800, help="at least this many, all different")
    parser.add_argument("--seed", default=str(int(time.time())))
    parser.add_argument("--first-task", type=int, default=0, help="to go on where a run of this seed ended")
    parser.add_argument(
        "--calls", action="store_true", help="vary how each is called, and repeat that from a warm cache"
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="the number of processes")
    parser.add_argument(
        "--target", action="append", default=[], help="also interpret each step towards it; may be repeated"
    )
    return parser


def main():
    given = _parser().parse_args()
    if given.jobs > 1:
        os.environ.setdefault("LOKY_MAX_CPU_COUNT", "1")  # The jobs already fill the cores.
    workers, families, faults = Workers(given.jobs), list(FAMILIES), {}
    numbers = itertools.count(given.first_task)

    def report(when):
        wrong = sum(map(bool, list(faults.values())))
        print(f"seed {given.seed}, {when}: {len(faults)} programs, {wrong} wrong", flush=True)
        return wrong

    def work():
        while len(faults) < given.programs:
            number = next(numbers)
            task = (
                f"{given.seed} {number}",
                families[number % len(families)],
                number % (2 if given.calls else 4) == 1,
            )
            try:
                found = workers.run(_try, *task, given)
            except Exception as error:
                found = {task: f"the task {task} ended with {type(error).__name__}: {error}"}
            faults.update(found)
            for fault in filter(None, found.values()):
                print(f"{fault}\n", flush=True)
            if number % 10 == 9:
                report(f"at task {number}")

    with ThreadPoolExecutor(given.jobs) as pool:
        for each in [pool.submit(work) for _ in range(given.jobs)]:
            each.result()
    return int(report(f"before task {next(numbers)}") > 0)


if __name__ == "__main__":
    sys.exit(main())
