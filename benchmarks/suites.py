"""The shapes of each suite that is raced from Python."""

import csv
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path


@dataclass(frozen=True)
class Case:
    label: str
    spec: str
    extents: dict[str, int]
    dtype: str = "float32"
    result: str = "float32"
    packs_weight: bool = False

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        terms = self.spec.split("->")[0].split(",")
        return [tuple(self.extents[label] for label in term) for term in terms]

    @property
    def flops(self) -> int:
        return 2 * prod(self.extents.values())


def contractions(path: Path) -> Iterator[Case]:
    """Reads a CSV file with the columns `einsum` and `sizes`, such as "a=2 b=3"."""
    for row in csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()):
        pairs = (size.split("=") for size in row["sizes"].split())
        yield Case(row["einsum"], row["einsum"], {label: int(size) for label, size in pairs})


def batched() -> Iterator[Case]:
    for b, m, n, k in [
        (100_000, 4, 4, 4),
        (10_000, 16, 16, 16),
        (1000, 64, 64, 64),
        (96, 512, 512, 64),
    ]:
        yield Case(f"{b} of {m}x{n}x{k}", "bmk,bkn->bmn", {"b": b, "m": m, "n": n, "k": k})


def narrow() -> Iterator[Case]:
    for dtype, result in [("float16", "float16"), ("bfloat16", "float32"), ("int8", "int32")]:
        for size in (512, 2048):
            yield Case(f"{size} {dtype}", "mk,kn->mn", dict.fromkeys("mnk", size), dtype, result)


def weights() -> Iterator[Case]:
    for dtype in ("float32", "bfloat16"):
        for n, k in [(3072, 768), (4096, 4096)]:
            for m in (1, 16, 128):
                yield Case(
                    f"{m}x{n}x{k} {dtype}",
                    "mk,nk->mn",
                    {"m": m, "n": n, "k": k},
                    dtype,
                    packs_weight=True,
                )


SUITES: dict[str, Callable[[], Iterator[Case]]] = {
    "batched": batched,
    "narrow": narrow,
    "weights": weights,
}
