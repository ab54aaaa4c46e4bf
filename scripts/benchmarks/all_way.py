"""The heads on features of ImageNet's size, against their bare matrix products; and the memory of whole runs.

Usage: python scripts/benchmarks/all_way.py
"""

import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import normalize, one_hot

sys.path.insert(0, str(Path(__file__).parents[2] / "tests" / "support"))

from made_up_clip import Task

from fsbench.core.cache import empty_cache
from fsbench.methods.builtin.text_heads import Cache

WAYS, SHOTS, QUERIES, WIDTH = 1000, 16, 50_000, 512
PIECE = 1000  # queries at a time, so that the bare products fit in memory too
SETTINGS = {"tip-adapter": {"views": 0, "alpha": 1, "beta": 5}, "proker": {"views": 0}, "gda": {"views": 0}}


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def bare(name: str, task: Task) -> None:
    """The products and the factorisation in each head's formula, less those with Y, which a sum replaces."""
    support, query, texts = task.support, task.query, task.texts
    if name in ("ridge", "gda", "mahalanobis"):
        support.T @ support
    if name == "gda":
        task.validation[0] @ texts.T, task.validation[0] @ texts.T
    if name == "proker":
        gram = support @ support.T
        gram.diagonal().add_(1e3)
        weights = torch.cholesky_solve(support @ texts.T, torch.linalg.cholesky(gram.T, out=gram.T))
    if name == "mahalanobis":  # in float64
        support, query, texts = support.double(), query.double(), texts.double()
    query @ texts.T
    for piece in query.split(PIECE) if name in ("tip-adapter", "proker", "mahalanobis") else ():
        products = piece @ support.T
        if name == "proker":
            products @ weights


def race(name: str) -> str:
    task = Task([SHOTS] * WAYS, queries=QUERIES, width=WIDTH)

    method = task.method(name, **SETTINGS.get(name, {}))

    def draw() -> None:
        method.classify(task.support[None], task.labels[None], task.query[None])

    with empty_cache():
        first = seconds(draw)  # which embeds the texts
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    rounds = [(seconds(lambda: bare(name, task)), seconds(draw)) for _ in range(5 if first < 3 else 1)]
    least, ours = np.median(rounds, axis=0)
    return f"{name} | {ours:.2f} | {least:.2f} | {ours / least:.2f} | {peak:.1f}"


def search() -> str:
    """The plain loop is timed on four of its 4,000 points."""
    task = Task([SHOTS] * WAYS, queries=1, width=WIDTH)
    keys, values, texts = normalize(task.support), one_hot(task.labels).float(), 100 * task.texts
    rows, true = normalize(task.validation[0]), task.validation[1]
    betas, alphas = (np.linspace(0.1, end, steps, endpoint=False).tolist() for end, steps in ((7, 200), (3, 20)))

    def point() -> None:
        logits = rows @ texts.T + alphas[1] * (-betas[1] * (1 - rows @ keys.T)).exp() @ values
        (logits.argmax(dim=1) == true).sum()

    plain = len(betas) * len(alphas) * np.mean([seconds(point) for _ in range(4)])
    ours = seconds(lambda: Cache(keys, task.labels).search((rows, true), texts, betas, alphas))
    return (
        f"Tip-Adapter's search: {ours:.1f} s, against {plain:.0f} s for a plain loop: {plain / ours:.0f} times as fast"
    )


def whole_run(sizes: dict[str, int], width: int, arguments: str) -> str:
    generator, split = np.random.default_rng(0), np.repeat(list(sizes), [WAYS * size for size in sizes.values()])
    labels = np.arange(len(split)) % WAYS
    features = generator.standard_normal((WAYS, width), "f4")[labels] / 4
    features += generator.standard_normal(features.shape, "f4")
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "features.npz"), features=features, labels=labels, split=split)
        command = [sys.executable, "-m", "fsbench", "run", "--dataset", "features.npz", *arguments.split()]
        taken = seconds(lambda: subprocess.run(command, cwd=folder, check=True, capture_output=True))
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    return f"fsbench run {arguments}, on {features.nbytes / 1e6:.0f} MB: {taken:.0f} s, {peak:.1f} GB"


def alone(work: Callable[..., str], *arguments: object) -> None:
    """In a new process, which has its own peak of memory."""
    with get_context("spawn").Pool(1) as pool:
        print(pool.apply(work, arguments), flush=True)


if __name__ == "__main__":
    print("head | seconds a draw | its bare products | ratio | peak GB")
    for head in sys.argv[1:] or ("centroid", "simpleshot", "ridge", "mahalanobis", "zero-shot", *SETTINGS):
        alone(race, head)
    if not sys.argv[1:]:
        alone(search)
        alone(whole_run, {"test": 24}, 64, "--method simpleshot --ways 1000 --shots 1")
        alone(whole_run, {"train": 32, "test": 50}, WIDTH, "--method simpleshot,ridge --sampler all-way --shots 16")
