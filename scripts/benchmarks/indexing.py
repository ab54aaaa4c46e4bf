"""Time the indexing and reopening of class folders of 20,000, 60,000 and 200,000 files.

Usage: python scripts/benchmarks/indexing.py
Each figure is a new process's, imports included. The files are tiny and freshly written, so no disk is waited for.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FILES_PER_CLASS = 200
OPEN = """
import resource, sys
from fsbench.datasets.loading import Library
Library().open(sys.argv[1]).split("test").digest
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


def write_files(root: Path, count: int) -> None:
    for label in range(count // FILES_PER_CLASS):
        (root / f"class{label}").mkdir(parents=True)
        for number in range(FILES_PER_CLASS):
            (root / f"class{label}" / f"{number}.ppm").write_bytes(b"P6\n8 8\n255\n" + os.urandom(192))


def measure(root: Path) -> str:
    started = time.perf_counter()
    peak = subprocess.run([sys.executable, "-c", OPEN, root], check=True, stdout=subprocess.PIPE).stdout
    return f"{time.perf_counter() - started:.2f} s, {int(peak) / 1e9:.2f} GB"


if __name__ == "__main__":
    for count in (20_000, 60_000, 200_000):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["FSBENCH_CACHE"] = f"{folder}/cache"
            write_files(Path(folder, "images"), count)
            os.sync()
            print(f"{count} files: index {measure(Path(folder, 'images'))}; reopen {measure(Path(folder, 'images'))}")
