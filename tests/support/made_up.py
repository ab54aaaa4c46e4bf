"""Results with chosen scores."""

from dataclasses import replace

import numpy as np

from fsbench.datasets.samplers import FixedSampler
from fsbench.results.cells import Cell
from fsbench.results.draws import Draws
from fsbench.results.packing import pack, pack_as
from fsbench.results.predictions import Answers, Predictions
from fsbench.results.queries import labels_of
from fsbench.results.record import parse_result
from fsbench.results.sampling import Sampling
from helpers import FIXTURES

SAMPLE = parse_result((FIXTURES / "result-v1.json").read_bytes(), None)
HOSTILE = "=a_b & <i>50%| *[x](y)* `\\z` #{$^~}"


def result(method, dataset, correct, train_on=(), shots=1, seed=0, leakage="clean", test=None, queries=10, **model):
    """In format 1: episodes of `queries` queries, with `correct` right answers in each."""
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
        predictions=Predictions(*map(pack_as, ([queries] * len(predicted), predicted, np.zeros_like(predicted)))),
    )


def drawn(sizes, episodes=500, sampler=None):
    """The sampling record and the draws of episodes on classes of these sizes."""
    sampler, sampling = sampler or FixedSampler(), Sampling(len(sizes), pack(sizes), "")
    draws = Draws.of(sampling.sizes, sampler.batches(sampling, episodes, episodes))
    return replace(sampling, checksum=draws.checksum, settings=vars(sampler)), draws


def with_hits(made, sampling, draws, hits):
    """`made` in format 2, right at the queries that `hits` [total] marks."""
    counts, true = np.bincount(draws.query_episodes), draws.query_labels
    predicted = np.where(hits, true, (true + 1) % draws.ways[draws.query_episodes])
    confidence = np.random.default_rng(0).uniform(0.2, 1, len(true))
    predictions = Predictions.of(Answers(counts, predicted, true, confidence), None, False, 1000)
    return replace(made, test=replace(made.test, episodes=len(counts)), predictions=predictions, sampling=sampling)


def in_format_1(run):
    """The same answers, as release 1 stored them."""
    arrays = run.predictions.counts(run.test.episodes), *labels_of(run, Cell((run,)).draws)
    return replace(run, predictions=Predictions(*map(pack_as, arrays)), sampling=None)
