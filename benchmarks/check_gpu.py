"""Checks every kernel on a real GPU, and races it against the vendor's library.

Usage: check_gpu.py PREFIX OUT [--device cuda|opencl] [--minutes 9]

It needs no network and nothing but Python's standard library. PREFIX holds prebuilt bin/meshmul and
lib/, and perhaps bin/meshmul_tests. Logs and result files go to OUT. Each step runs in a process of
its own with a time limit, so a kernel that hangs or faults costs only its own verdict.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SANITIZERS = ("memcheck", "racecheck", "synccheck")
CLOCKS = "--query-gpu=timestamp,name,clocks.sm,power.draw,temperature.gpu"


class Steps:
    def __init__(self, out: Path, seconds: float) -> None:
        self.out = out
        self.start, self.seconds = time.monotonic(), seconds
        self.verdicts: dict[str, str] = {}

    def run(self, name: str, command: Sequence[object], *, until: float, limit: float) -> bool:
        """Stops after `limit` seconds, or when the share `until` of all the time is spent."""
        left = self.start + until * self.seconds - time.monotonic()
        verdict = "no time left"
        with (self.out / f"{name}.log").open("w") as log:
            try:
                if left > 1:
                    words = list(map(str, command))
                    done = subprocess.run(words, stdout=log, stderr=log, timeout=min(left, limit))
                    verdict = "passed" if done.returncode == 0 else f"FAILED ({done.returncode})"
            except subprocess.TimeoutExpired:
                verdict = "TIMED OUT" if limit < left else "no time left"
        self.verdicts[name] = verdict
        return verdict == "passed"


def usable_kernels(meshmul: Path, platform: str) -> list[str]:
    listing = subprocess.run([meshmul, "kernels"], check=True, capture_output=True, text=True)
    rows = [re.split(r" {2,}", line) for line in listing.stdout.splitlines()]
    return [row[0] for row in rows if row[1] == platform and "yes" in row and row[0] != "clblast"]


def check(steps: Steps, meshmul: Path, platform: str) -> list[str]:
    """Returns the kernels that are right."""
    kernels = usable_kernels(meshmul, platform)
    if not kernels:
        sys.exit(f"there is no {platform} device; see `meshmul info`")

    def check_one(kernel: str) -> bool:
        command = [meshmul, "check", "--device", platform, "--kernels", kernel]
        return steps.run(f"check-{kernel}", command, until=0.3, limit=150)

    def sanitize(tool: str, kernel: str) -> None:
        command: list[object] = ["compute-sanitizer", "--tool", tool, "--error-exitcode", 1]
        command += [meshmul, "check", "--device", platform, "--kernels", kernel, "--quick"]
        steps.run(f"{tool}-{kernel}", command, until=0.55, limit=100)

    # The oracle on the host takes most of the time.
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        tests = meshmul.with_name("meshmul_tests")
        if tests.exists():
            command = [tests, f"--gtest_filter=*/{platform}-*RandomContractions*"]
            pool.submit(steps.run, "tests", command, until=0.55, limit=280)
        verdicts = list(pool.map(check_one, kernels))
        passed = [kernel for kernel, is_right in zip(kernels, verdicts, strict=True) if is_right]
        for tool in SANITIZERS if platform == "cuda" and shutil.which("compute-sanitizer") else ():
            for kernel in passed:
                if kernel != "cublaslt":
                    pool.submit(sanitize, tool, kernel)
    return passed


def race(steps: Steps, meshmul: Path, platform: str, passed: list[str], sizes: list[str]) -> None:
    def bench(name: str, pattern: str, *flags: object, sizes: list[str] = sizes) -> None:
        kernels = [kernel for kernel in passed if re.match(pattern, kernel)]
        command: list[object] = [meshmul, "bench", "--device", platform, "--sizes", *sizes, *flags]
        command += ["--kernels", *kernels, "--warmup", 2, "--iters", 3, "--rounds", 7]
        if kernels:
            command += ["-o", steps.out / f"{name}.json"]
            steps.run(f"race-{name}", command, until=1, limit=90)

    own = "" if platform == "cuda" else "|general_tiled"
    for dtype in ("bf16", "f16"):
        bench(dtype, f"(wg|w|)mma_{dtype}{own}", "--dtype", dtype, "--result-dtype", dtype)
    bench("f32", f"warptiling{own}")
    bench("emulated", "emulated_", "--precision", "emulated")
    bench("ladder", "naive|smem_|blocktiling_|warptiling", sizes=sizes[:1])
    bench("bf16-nt", "(wg|w|)mma_bf16", "--dtype", "bf16", "--trans-b", sizes=sizes[:1])
    bench("tf32", "mma_tf32", "--precision", "tf32", sizes=sizes[:1])
    bench("i8", f"mma_i8{own}", "--dtype", "i8", "--trans-b", sizes=sizes[:1])
    # The races above are short bursts. Clocks settle only after some seconds.
    sweep: list[object] = [meshmul, "sweep", "--device", platform, "--sizes", sizes[0]]
    sweep += ["--dtype", "bf16", "--duration", 5, "-o", steps.out / "sustained.json"]
    steps.run("sustained", sweep, until=1, limit=60)


def main() -> int:
    parser = argparse.ArgumentParser(description="Checks and races every kernel on a real GPU.")
    parser.add_argument("prefix", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--device", default="cuda", choices=["cuda", "opencl"])
    parser.add_argument("--minutes", type=float, default=9)
    parser.add_argument("--sizes", nargs="+", default=["4096", "8192"])
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    os.environ["MESHMUL_CACHE_DIR"] = str(arguments.out / "cache")
    meshmul = arguments.prefix.resolve() / "bin" / "meshmul"
    steps = Steps(arguments.out, 60 * arguments.minutes)

    passed = check(steps, meshmul, arguments.device)
    logger = None
    if shutil.which("nvidia-smi"):
        log = ["-f", str(arguments.out / "clocks.csv")]
        logger = subprocess.Popen(["nvidia-smi", CLOCKS, "--format=csv", "-lms", "200", *log])
    try:
        race(steps, meshmul, arguments.device, passed, arguments.sizes)
    finally:
        if logger:
            logger.terminate()

    for name in steps.verdicts:
        text = (arguments.out / f"{name}.log").read_text(errors="replace")
        if name.startswith("race-") and "TFLOPS, and" in text:
            print(f"== {name}\n{text[text.index('TFLOPS, and') :]}")
    others = {name: verdict for name, verdict in steps.verdicts.items() if verdict != "passed"}
    print(f"Right: {' '.join(passed)}\n{len(steps.verdicts) - len(others)} steps passed")
    print(*(f"{name}: {verdict}" for name, verdict in others.items()), sep="\n")
    return 1 if others else 0


if __name__ == "__main__":
    sys.exit(main())
