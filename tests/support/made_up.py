"""Results with chosen scores."""

from dataclasses import replace

import numpy as np

from fsbench.results.record import Predictions, parse_result
from helpers import FIXTURES

SAMPLE = parse_result((FIXTURES / "result-v1.json").read_bytes(), "the fixture")
HOSTILE = "=a_b & <i>50%| *[x](y)* `\\z` #{$^~}"


def result(method, dataset, correct, train_on=(), shots=1, seed=0, leakage="clean", test=None, queries=10, **model):
    """Episodes of `queries` queries, with `correct` right answers in each."""
    predicted = (np.arange(queries) >= np.array(correct)[:, None]).astype(np.uint16)
    model = {"settings": {}, "supervised": False, "transductive": False, "frozen_backbone": True} | model
    test = {"fingerprint": f"{dataset}{shots}", "episodes": len(correct), "queries": 2} | (test or {})
    return replace(
        SAMPLE,
        model=replace(SAMPLE.model, method=method, title=method, train_on=train_on, **model),
        test=replace(SAMPLE.test, dataset=dataset, shots=shots, **test),
        seed=seed,
        leakage=leakage,
        leakage_reason="it saw them",
        predictions=Predictions.pack([predicted.shape[1]] * len(predicted), predicted, np.zeros_like(predicted)),
    )
