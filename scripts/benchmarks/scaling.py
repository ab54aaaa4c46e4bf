"""Time and peak memory of `fsbench run` as the episodes grow tenfold, on cached features.

Usage: python scripts/benchmarks/scaling.py DATA_FOLDER
"""

import os
import subprocess
import sys
import tempfile
import time

COUNTS = {"centroid": (1000, 10_000, 100_000), "camelu": (500, 5000)}
BRIEF_TRAINING = ["--train-on", "mini-imagenet", "--set", "steps=100", "--set", "bank_images=100"]


def measure(method: str, episodes: int, data: str) -> tuple[float, float]:
    """Seconds and megabytes."""
    with tempfile.TemporaryDirectory() as results:
        command = [sys.executable, "-m", "fsbench", "run", "--method", method, "--no-control", "--preset", "small"]
        command += ["--dataset", "cub", "--shots", "5", "--episodes", str(episodes), "--data", data]
        command += ["--results", results, *(BRIEF_TRAINING if method == "camelu" else [])]
        started = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit(f"{method} failed.")
    return time.perf_counter() - started, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    for method, counts in COUNTS.items():
        measure(method, counts[0], sys.argv[1])  # fills the cache
        for count in counts:
            print("{}, {} episodes: {:.1f} s, {:.0f} MB".format(method, count, *measure(method, count, sys.argv[1])))
