"""Races meshmul against NumPy, PyTorch, JAX or other peers, with every result checked.

Each library has a process of its own, which is stopped while another is timed.
"""

import argparse
import multiprocessing
import os
import random
import signal
import statistics
import sys
import time
from importlib import import_module, metadata
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from libraries import LIBRARIES, Call, is_right, operands
from suites import SUITES, Case, contractions

ROUND_SECONDS = 0.05


def seconds_of(call: Call) -> float:
    """The mean over one round, after a call that wakes the threads and warms the caches."""
    call()
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < ROUND_SECONDS:
        call()
        calls += 1
    return elapsed / calls


def version_of(name: str) -> str:
    if name == "libxsmm":
        return ""
    return str(getattr(import_module(name), "__version__", None) or metadata.version(name))


def serve(name: str, pipe: Connection) -> None:
    pipe.send(version_of(name))
    calls: list[Call] = []
    while True:
        case = pipe.recv()
        if case is None:
            pipe.send(seconds_of(calls[0]))
            continue
        a, b = operands(case)
        calls = sorted(LIBRARIES[name](case, a, b), key=seconds_of)
        pipe.send("-" if not calls else "" if is_right(case, a, b, calls[0]()) else "WRONG")


class Runner:
    def __init__(self, name: str) -> None:
        context = multiprocessing.get_context("spawn")
        self.name = name
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(name, theirs))
        self.process.start()
        theirs.close()
        self.version = self.pipe.recv()

    def ask(self, request: Case | None) -> Any:
        """Prepares a case; or, given None, times one round of it."""
        assert self.process.pid is not None
        os.kill(self.process.pid, signal.SIGCONT)
        self.pipe.send(request)
        answer = self.pipe.recv()
        os.kill(self.process.pid, signal.SIGSTOP)
        return answer


def race(runners: list[Runner], case: Case, rounds: int) -> float | None:
    """Prints one row, and returns our speed over the best peer's; None if ours was wrong."""
    cells = {runner.name: runner.ask(case) for runner in runners}
    order = [runner for runner in runners if not cells[runner.name]]
    samples: dict[str, list[float]] = {runner.name: [] for runner in order}
    for _ in range(rounds):
        random.shuffle(order)
        for runner in order:
            samples[runner.name].append(runner.ask(None))
    for name, seconds in samples.items():
        cells[name] = f"{case.flops / statistics.median(seconds) / 1e9:.1f}"
    ours = samples.pop("meshmul", None)
    ratio = None
    if ours:
        best = min(samples.values(), key=statistics.median)
        ratio = statistics.median(theirs / mine for theirs, mine in zip(best, ours, strict=True))
    print_row(case.label, [*cells.values(), f"{ratio:.2f}" if ratio else "-"])
    return ratio


def print_row(label: str, cells: list[str]) -> None:
    print(f"{label:28}" + "".join(f"{cell:>9}" for cell in cells), flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+", help=f"{', '.join(SUITES)}, or a CSV file of einsums")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument(
        "--peers", nargs="+", choices=list(LIBRARIES)[1:], default=["numpy", "torch", "jax"]
    )
    arguments = parser.parse_args()
    names = ["meshmul", *arguments.peers]
    for suite in arguments.suites:
        if suite not in SUITES and not Path(suite).is_file():
            parser.error(f"{suite} is neither a suite nor a file")
    # Every library takes all the cores, with the widest instructions that it has.
    for variable in list(os.environ):
        if variable.endswith("_NUM_THREADS") or variable in (
            "OPENBLAS_CORETYPE",
            "OPENBLAS_L2_SIZE",
        ):
            del os.environ[variable]
    for prefix in ("OMP", "MKL", "OPENBLAS", "TBLIS"):
        os.environ[f"{prefix}_NUM_THREADS"] = str(len(os.sched_getaffinity(0)))
    random.seed(42)
    runners: list[Runner] = []
    try:
        for name in names:
            runners.append(Runner(name))
        print(", ".join(f"{runner.name} {runner.version}" for runner in runners))
        for suite in arguments.suites:
            print_row(f"{Path(suite).stem}, GFLOP/s", [*names, "ratio"])
            cases = SUITES[suite]() if suite in SUITES else contractions(Path(suite))
            outcomes = [race(runners, case, arguments.rounds) for case in cases]
            ratios = [ratio for ratio in outcomes if ratio is not None]
            if len(ratios) < len(outcomes):
                return 1
            mean = statistics.geometric_mean(ratios)
            print(f"geometric mean {mean:.2f}, lowest {min(ratios):.2f}\n")
    finally:
        for runner in runners:
            runner.process.kill()
    return 0


if __name__ == "__main__":
    sys.exit(main())
