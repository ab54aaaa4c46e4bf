"""Results with chosen scores."""

from dataclasses import replace

import numpy as np

from fsbench.datasets.samplers.fixed import FixedSampler
from fsbench.stats.cells import Cell
from fsbench.stats.frames import labels_of
from fsbench.storage.predictions import Answers, Predictions, pack
from fsbench.storage.results import read_result
from fsbench.storage.sampling import Draws, Sampling
from helpers import FIXTURES

SAMPLE = replace(read_result(FIXTURES / "result-v1.json"), file=None)
HOSTILE = "=a_b & <i>50%| *[x](y)* `\\z` #{$^~}"


def result(method, dataset, correct, train_on=(), shots=1, seed=0, leakage="clean", test=None, queries=10, **model):
    """5-way episodes of `queries` queries, with `correct` right answers in each."""
    model = {"settings": {}, "changed": (), "supervised": False, "transductive": False, "frozen_backbone": True} | model
    test = {"fingerprint": f"{dataset}{shots}", "episodes": len(correct), "queries": 2} | (test or {})
    made = replace(
        SAMPLE,
        model=replace(SAMPLE.model, method=method, title=method, train_on=train_on, **model),
        test=replace(SAMPLE.test, dataset=dataset, shots=shots, **test | {"episodes": SAMPLE.test.episodes}),
        seed=seed,
        in_domain=dataset in train_on,
        leakage=leakage,
        leakage_reason="it saw them",
    )
    sampling, draws = drawn((1000,) * 20, len(correct), FixedSampler(5, shots or 1, queries // 5))
    made = with_hits(made, sampling, draws, (np.arange(queries) < np.array(correct)[:, None]).ravel())
    if made.test.sampler == "fixed":
        return made
    fixed = replace(made, test=replace(made.test, sampler="fixed"))  # which drew them
    return replace(without_images(fixed), test=made.test)


def drawn(sizes, episodes=500, sampler=None):
    """The sampling record and the draws of episodes on classes of these sizes."""
    sampler, sampling = sampler or FixedSampler(), Sampling(len(sizes), pack(sizes), "")
    draws = Draws.of(sampling.sizes, sampler.batches(sampling, episodes, episodes))
    return replace(sampling, checksum=draws.checksum, settings=vars(sampler)), draws


def with_hits(made, sampling, draws, hits):
    """`made`, right at the queries that `hits` [total] marks."""
    counts, true = np.bincount(draws.query_episodes), draws.query_labels
    predicted = np.where(hits, true, (true + 1) % draws.ways[draws.query_episodes])
    confidence = np.random.default_rng(0).uniform(0.2, 1, len(true))
    predictions = Predictions.of(Answers(counts, predicted, true, confidence), None, False)
    return replace(made, test=replace(made.test, episodes=len(counts)), predictions=predictions, sampling=sampling)


def without_images(run):
    """The same answers, as a result of release 1 is read."""
    true = pack(labels_of(run, Cell((run,)).draws)[1])
    kept = Predictions(run.predictions.queries_per_episode, run.predictions.mistakes, true)
    return replace(run, predictions=kept, sampling=None)
