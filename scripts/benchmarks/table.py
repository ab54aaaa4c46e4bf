"""Time `fsbench table` over 5,000 result files: 50 models, 10 datasets, 2 shots and 5 seeds, of 500 episodes each.

Usage: python scripts/benchmarks/table.py
"""

import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[2] / "tests" / "support"))

from fsbench.datasets.samplers.fixed import FixedSampler
from fsbench.storage.predictions import Answers, Predictions
from fsbench.storage.results import ResultStore
from made_up import drawn

REFERENCE = Path(__file__).parents[2] / "results" / "reference"
EPISODES, QUERIES = 500, 25


def write_results(folder: Path) -> None:
    sample = next(result for result in ResultStore(REFERENCE).read_all() if result.model.method == "camelu")
    generator, store = np.random.default_rng(0), ResultStore(folder)
    for dataset, shots in product(range(10), (1, 5)):
        sampling, draws = drawn([600] * (20 + dataset), EPISODES, FixedSampler(shots=shots))
        test = replace(sample.test, dataset=f"dataset-{dataset}", shots=shots, fingerprint=sampling.checksum)
        true = draws.query_labels
        for number, seed in product(range(50), range(5)):
            guessed = generator.integers(5, size=len(true))
            predicted = np.where(generator.random(len(true)) < 0.5 + number / 200, true, guessed)
            answers = Answers(np.full(EPISODES, QUERIES), predicted, true, generator.beta(4, 2, len(true)))
            names = {"method": f"method-{number // 5}", "title": f"Method {number // 5}"}
            model = replace(sample.model, settings=sample.model.settings | {"steps": number % 5}, **names)
            predictions = Predictions.of(answers, None, False, 1000)
            store.add(replace(sample, model=model, test=test, seed=seed, predictions=predictions, sampling=sampling))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_results(Path(scratch))
        os.sync()
        for name in ("text", "csv", "html"):
            command = [sys.executable, "-m", "fsbench", "table", "--results", scratch, "--format", name]
            seconds = timeit.repeat(partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL), number=1)
            print(f"{name}: median {statistics.median(seconds):.1f} s, from {min(seconds):.1f} to {max(seconds):.1f}")
