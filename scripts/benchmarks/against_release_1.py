"""Time this checkout and release 1 by turns, with the same libraries.

Usage: python scripts/benchmarks/against_release_1.py DATA [WORK ...]
WORK is main, cell, host or workers. It needs the git history, and imagenet-pool in the data folder.
"""

import io
import json
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import count
from pathlib import Path

from fsbench.datasets.loading import Library

RELEASE_1 = "95bbace"
ROUNDS = 3
HERE = Path(__file__).parent
CLASSES, IMAGES_PER_CLASS = 50, 40
# The steps that release 1 and this checkout take, and the method's options.
HOST = {
    "camelu": (20, 40, []),
    "psco": (10, 200, []),
    "umtra": (40, 400, []),
    "beclr": (2, 40, []),
    "cnaps": (1, 10, ["--set", "stem=imagenet", "--set", "validate_every=0", "--set", "keep_best=false"]),
}

Rows = Iterator[tuple[str, Callable[[], float], Callable[[], float]]]  # the work, and the two sides' timers


class Version:
    def __init__(self, folder: Path, package: str = "") -> None:
        self.folder, self._package, self._runs = folder, package, count()
        folder.mkdir()

    def run(self, *arguments: object) -> tuple[float, str]:
        """Seconds, and what it printed."""
        environment = os.environ | {"FSBENCH_CACHE": str(self.folder / "cache"), "PYTHONPATH": self._package}
        command, started = [sys.executable, *map(str, arguments)], time.perf_counter()
        finished = subprocess.run(command, env=environment, cwd=self.folder, capture_output=True, text=True)
        if finished.returncode:
            sys.exit(finished.stderr)
        return time.perf_counter() - started, finished.stdout

    def main_job(self) -> float:
        shutil.rmtree(self.folder / "cache", ignore_errors=True)
        job = "--method", "camelu", "--shots", "1,5", "--results", next(self._runs)
        return self.run("-m", "fsbench", "run", *job)[0]

    def new_cell(self) -> float:
        cell = "--method", "simpleshot", "--dataset", "digits", "--shots", 5, "--results", next(self._runs)
        return self.run("-m", "fsbench", "run", *cell)[0]

    def step(self, clock: str, *arguments: object) -> float:
        shutil.rmtree(self.folder / "cache" / "training", ignore_errors=True)
        photos = write_photos(self.folder.parent / "photos")
        return json.loads(self.run(HERE / "host_steps.py", *arguments, "--train-on", photos)[1])[clock]


def export_release_1(folder: Path) -> str:
    """As a package that PYTHONPATH can name."""
    for tree, place in {"benchmark": "", "core": "core", "datasets": "datasets", "methods": "methods"}.items():
        archive = subprocess.check_output(["git", "archive", f"{RELEASE_1}:{tree}"], cwd=HERE.parents[1])
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder / "fsbench" / place, filter="data")
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)
    return str(folder)


@cache
def write_photos(root: Path) -> Path:
    """imagenet-pool's, enlarged to ImageNet's usual size."""
    images = Library(sys.argv[1]).open("imagenet-pool").listing.images
    for position in range(CLASSES * IMAGES_PER_CLASS):
        folder = root / "train" / f"kind-{position % CLASSES}"
        folder.mkdir(parents=True, exist_ok=True)
        images.open(position).resize((500, 375)).save(folder / f"{position}.jpg", quality=96, subsampling=0)
    return root


def main_job(then: Version, today: Version) -> Rows:
    yield "The main job from an empty cache", then.main_job, today.main_job


def new_cell(then: Version, today: Version) -> Rows:
    then.new_cell(), today.new_cell()  # they fill the caches
    yield "A new cell on cached features", then.new_cell, today.new_cell


def host(then: Version, today: Version) -> Rows:
    for method, (few, many, options) in HOST.items():
        options = [*options, "--backbone", "resnet18.a1_in1k", "--image-size", "84"] if method == "cnaps" else options
        with_workers = partial(today.step, "cpu", method, many, *options, "--workers", 2)
        with_workers()  # fills the store
        yield f"Host CPU time of a {method} step", partial(then.step, "cpu", method, few, *options), with_workers


def workers(then: Version, today: Version) -> Rows:
    one, two = (partial(today.step, "wall", "camelu", 100, "--workers", number) for number in (1, 2))
    yield "A camelu step with 1 worker, and with 2", one, two


WORKS = {"main": main_job, "cell": new_cell, "host": host, "workers": workers}

if __name__ == "__main__":
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= WORKS.keys():
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as name:
        versions = Version(Path(name, "then"), export_release_1(Path(name, "package"))), Version(Path(name, "today"))
        for work in sys.argv[2:] or WORKS:
            for label, first, second in WORKS[work](*versions):
                rounds = [(first(), second()) for _ in range(ROUNDS)]
                slow, fast = map(statistics.median, zip(*rounds, strict=True))
                least, ratio, most = sorted(before / after for before, after in rounds)
                print(f"{label}: {slow:.3g} s and {fast:.3g} s; {ratio:.2f} ({least:.2f} to {most:.2f})", flush=True)
