"""The fixed costs of a call, of compiling, and of sharding. Medians of shuffled rounds."""

import random
import statistics
import subprocess
import sys
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np

import meshmul as mm


def compare(calls: dict[str, Callable[[], Any]], number: int) -> None:
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(21):
        for name in random.sample(list(calls), len(calls)):
            samples[name].append(timeit.timeit(calls[name], number=number) / number)
    for name, seconds in samples.items():
        print(f"{name:44}{statistics.median(seconds) * 1e6:10.2f} µs")


def mlp(x: Any, w1: Any, b1: Any, w2: Any, b2: Any) -> Any:
    return mm.relu(x @ w1 + b1) @ w2 + b2


def import_seconds() -> float:
    script = "from time import time; import numpy; t = time(); import meshmul; print(time() - t)"
    return float(subprocess.check_output([sys.executable, "-c", script]))


def main() -> None:
    rng = np.random.default_rng(0)
    a = rng.random((4, 4), "f4")
    x = mm.device_put(a)
    product, model = mm.jit(mm.matmul), mm.jit(mlp)
    weights = mm.device_put([a, a[0], a, a[0]])
    compare(
        {
            "4x4 product, NumPy": lambda: np.matmul(a, a),
            "4x4 product, meshmul": lambda: mm.matmul(a, a),
            "4x4 product, cached jit": lambda: product(x, x),
            "4x4 two-layer MLP, cached jit": lambda: model(x, *weights),
            "4x4 addition": lambda: x + x,
        },
        2000,
    )
    shapes = [(128, 768), (768, 3072), (3072,), (3072, 768), (768,)]
    types = [mm.ShapeDtypeStruct(shape, "f4") for shape in shapes]
    compare({"compiling a two-layer MLP": lambda: mm.jit(mlp).lower(*types).compile()}, 10)

    mm.set_cpu_devices(2)
    sharding = mm.NamedSharding(mm.make_mesh((2,), ("batch",)), mm.PartitionSpec("batch"))
    whole = mm.device_put(rng.random((16, 256, 256), "f4"))
    split = mm.device_put(whole, sharding)
    compare(
        {
            "16 products of 256, one device": lambda: product(whole, whole),
            "16 products of 256, sharded over two": lambda: product(split, split),
        },
        10,
    )
    seconds = statistics.median(import_seconds() for _ in range(7))
    print(f"{'import, after NumPy':44}{seconds * 1e3:10.2f} ms")


if __name__ == "__main__":
    main()
