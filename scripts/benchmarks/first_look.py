"""Time the first look at a folder of photos of ImageNet's size, and count the bytes that it reads.

Usage: python scripts/benchmarks/first_look.py DATA [FOLDER]
The photos are imagenet-pool's, enlarged to 500 × 375. FOLDER holds another version of the fsbench package, to compare.
"""

import io
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fsbench.datasets.loading import DatasetLoader

COPIES, ROUNDS = 10, 3
INFO = """
import sys
from fsbench.datasets.loading import Library
from fsbench.datasets.scan import require_readable
require_readable(Library().open(sys.argv[1]).split("test").data.images)
print(open("/proc/self/io").read().split()[1])  # it counts the workers that have ended
"""


def write_photos(root: Path) -> int:
    images, total = DatasetLoader(sys.argv[1]).open("imagenet-pool").listing.images, 0
    for position in range(len(images)):
        stored, folder = io.BytesIO(), root / str(position % 20)
        images.open(position).resize((500, 375)).save(stored, "JPEG", quality=96, subsampling=0)
        folder.mkdir(parents=True, exist_ok=True)
        for copy in range(COPIES):
            total += (folder / f"{position}-{copy}.jpg").write_bytes(stored.getvalue() + bytes([copy]))
    print(f"{COPIES * len(images):,} photos of {total / COPIES / len(images) / 1000:.0f} kB")
    return total


def measure(root: Path, total: int, package: str) -> str:
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"FSBENCH_CACHE": cache, "PYTHONPATH": package, "TQDM_DISABLE": "1"}
        before, started = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter()
        read = subprocess.run([sys.executable, "-c", INFO, root], env=environment, check=True, capture_output=True)
        seconds, used = time.perf_counter() - started, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    return f"{seconds:.1f} s, {used:.1f} CPU s, {used / seconds:.2f} cores, {int(read.stdout) / total:.2f} reads"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        size = write_photos(Path(folder))
        for _ in range(ROUNDS):
            for package in ["", *sys.argv[2:]]:
                print(f"{package or 'This version'}: {measure(Path(folder), size, package)}", flush=True)
