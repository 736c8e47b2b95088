"""The precisions "fast" and "reproducible" beside the default, in shuffled rounds.

A's rows differ by ten orders of magnitude. The error is the worst among some sampled rows, each
relative to its own norm.
"""

import argparse
import random
import statistics
import time
from typing import Literal, get_args

import numpy as np

import meshmul as mm

Precision = Literal["default", "fast", "reproducible"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)


def race(size: int, dtype: str, rounds: int) -> None:
    rng = np.random.default_rng(0)
    a, b = rng.uniform(-1, 1, (2, size, size)).astype(dtype)
    a *= 10 ** rng.uniform(-5, 5, (size, 1))
    out, some = np.empty_like(a), slice(None, None, max(size // 16, 1))
    expected = np.einsum("mk,kn", a[some], b, dtype="f8")  # NumPy's own loop starts no threads
    calls = max(1, 10**9 // size**3)
    samples: dict[Precision, list[float]] = {name: [] for name in PRECISIONS}
    errors = {}
    for _ in range(1 + rounds):
        for name in random.sample(PRECISIONS, len(PRECISIONS)):
            start = time.perf_counter()
            for _ in range(calls):
                mm.matmul(a, b, out=out, precision=name)
            samples[name].append((time.perf_counter() - start) / calls)
            norms = np.linalg.norm([out[some] - expected, expected], axis=2)
            errors[name] = max(norms[0] / norms[1])
    for name, (_, *seconds) in samples.items():
        pairs = zip(samples["default"][1:], seconds, strict=True)
        ratio = statistics.median(default / own for default, own in pairs)
        rate = 2 * size**3 / statistics.median(seconds) / 1e9
        print(f"{size:6} {dtype} {name:13}{rate:18.0f}{ratio:7.2f}{errors[name]:9.1e}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[4096])
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    print(f"{'effective GFLOP/s':>46}{'ratio':>7}{'error':>9}")
    for size in arguments.sizes:
        race(size, arguments.dtype, arguments.rounds)


if __name__ == "__main__":
    main()
