"""The evaluation loop against easyfsl's, on 5-way episodes with 15 queries a class."""

import random
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import timm
import torch
from easyfsl.datasets import FeaturesDataset
from easyfsl.methods import BDCSPN, PTMAP, TIM, Finetune, LaplacianShot, PrototypicalNetworks
from easyfsl.samplers import TaskSampler
from easyfsl.utils import evaluate as easyfsl_evaluate
from timing import Race, in_turns
from torch.utils.data import DataLoader, Sampler
from torchvision import datasets, transforms

import fsbench
from fsbench.core.cache import empty_cache
from fsbench.core.device import FULL_PRECISION, PRECISIONS
from fsbench.datasets.episodes import Episodes
from fsbench.datasets.loading import DatasetLoader
from fsbench.evaluate import evaluate, shared_features
from fsbench.loaded import LoadedModel
from fsbench.methods.backbones.encoders import IMAGENET_MEAN, IMAGENET_STD
from fsbench.methods.toolkit.features import batch_size, to_unit_range
from fsbench.options import Options
from fsbench.plan.jobs import plan_jobs
from fsbench.training import load

CPU = torch.device("cpu")
WAYS, QUERIES = 5, 15
BACKBONE, SIZE = "resnet18.a1_in1k", 96
SAMPLE = 12  # episodes that easyfsl is timed on, for each number of shots
STANDARD_ERRORS = 4  # by which accuracies on independent draws may differ
_OTHER_VERSION = 5  # points, between two versions of a method


def centroid(data: str, work: Path) -> list[Race]:
    return [_on_features("centroid", PrototypicalNetworks(), data, 10_000, 10_000)]


def finetune(data: str, work: Path) -> list[Race]:
    return [_on_features("finetune", Finetune(), data, 1000, 50)]


def transductive(data: str, work: Path) -> list[Race]:
    """At equal steps. No setting makes easyfsl's versions their authors', so the accuracies need only be close."""
    instance, episodes = _prepared("bd-cspn", "cub", data, 1)
    features = shared_features(instance, episodes.data.images, np.arange(len(episodes.data)))
    units = {"feature_normalization": 2}
    centred = units | {"feature_centering": features.mean(dim=0)}
    weights = {"cross_entropy_weight": 0.1, "marginal_entropy_weight": 1, "conditional_entropy_weight": 0.1}
    peers = {
        "bd-cspn": (BDCSPN(**centred), 5000, 300),
        "laplacianshot": (LaplacianShot(inference_steps=20, lambda_regularization=1, **centred), 3000, 150),
        "tim": (TIM(fine_tuning_steps=1000, temperature=15, **weights, **units), 50, 3),
        "pt-map": (PTMAP(fine_tuning_steps=20, **units), 240, 12),
    }
    return [_on_features(name, peer, data, *counts, _OTHER_VERSION) for name, (peer, *counts) in peers.items()]


def from_files(data: str, work: Path) -> list[Race]:
    """The whole of `fsbench.run`, with its checks, its leakage verdict and its result files."""
    folder, episodes = _cub_as_files(data, work), 600
    steps = [transforms.Resize((SIZE, SIZE)), transforms.ToTensor(), transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD)]
    images = datasets.ImageFolder(folder, transforms.Compose(steps))
    images.get_labels = lambda: images.targets
    peer = PrototypicalNetworks(timm.create_model(BACKBONE, pretrained=True, num_classes=0))
    keywords = {
        "dataset": folder,
        "shots": (1, 5),
        "queries": QUERIES,
        "backbone": BACKBONE,
        "preprocess": "squash",
        "image_size": SIZE,
    }

    def ours() -> None:
        shutil.rmtree(work / "results", ignore_errors=True)
        with empty_cache():
            fsbench.run(
                "centroid", no_control=True, episodes=episodes, results=work / "results", device="cpu", **keywords
            )

    def theirs() -> list[float]:
        return [_score(peer, images, shots, SAMPLE) for shots in (1, 5)]

    seconds, _, _ = in_turns(ours, theirs, 3, episodes / SAMPLE)
    stored = fsbench.load_results(work / "results", level="episode")
    our_accuracy = stored[stored.episode < SAMPLE].accuracy.mean()
    rows = {str(Path(path).relative_to(folder)): row for row, (path, _) in enumerate(images.samples)}
    same = []
    for job in plan_jobs(Options.parse(method="centroid", no_control=True, episodes=SAMPLE, **keywords)):
        names = job.episode_set.split.data.images.names(np.arange(len(job.episode_set.split.data)))
        same.append(_score_these(peer, images, job.episode_set.episodes, np.array([rows[name] for name in names])))
    accuracies = our_accuracy, float(np.mean(same))
    return [Race("1 and 5 shots from files", seconds, accuracies, bool(np.ptp(accuracies) < 0.1))]


def embedding(data: str, work: Path) -> list[Race]:
    """Reading, decoding, resizing and storing, against the eager float32 module at that batch size on ready tensors."""
    folder, races = _cub_as_files(data, work, per_class=20), []
    for precision in PRECISIONS if torch.cpu._is_avx512_bf16_supported() else [FULL_PRECISION]:
        instance, episodes = _prepared("centroid", folder, data, 2000, precision=precision)
        races.append(_embedding_race(instance, episodes))
    return races


def _embedding_race(instance: LoadedModel, episodes: Episodes) -> Race:
    images, everything = episodes.data.images, np.arange(len(episodes.data))
    ready = to_unit_range(images.pixels(everything, SIZE), CPU).contiguous(memory_format=torch.channels_last)
    module = instance.backbone.for_method(CPU).extractor()

    def ours() -> torch.Tensor:
        with empty_cache():
            return shared_features(instance, images, everything)

    def theirs() -> torch.Tensor:
        return torch.cat([module(batch) for batch in ready.split(batch_size(SIZE, CPU))])

    ours(), theirs()
    seconds, *features = in_turns(ours, theirs, 7)
    mine, bare = (_score_these(PrototypicalNetworks(), _as_peer(episodes, table), episodes) for table in features)
    precision = instance.model.precision
    agrees = torch.allclose(*features, atol=1e-4) if precision == FULL_PRECISION else abs(mine - bare) <= 0.3
    return Race(f"embedding in {precision}", seconds, (mine, bare), agrees)


def _on_features(method: str, peer: Any, data: str, count: int, peer_count: int, slack: float = 0) -> Race:
    """Each side draws its own episodes. fsbench's time includes reading the features from its cache."""
    instance, episodes = _prepared(method, "cub", data, count)
    everything = np.arange(len(episodes.data))
    features = _as_peer(episodes, shared_features(instance, episodes.data.images, everything))
    seconds, answers, their_accuracy = in_turns(
        lambda: evaluate(instance, episodes, method),
        lambda: _score(peer, features, 5, peer_count),
        5,
        count / peer_count,
    )
    by_episode = 100 * (answers.predicted == answers.true).reshape(count, -1).mean(axis=1)
    error = by_episode.std() * np.sqrt(1 / count + 1 / peer_count)
    accuracies = by_episode[:peer_count].mean(), _score_these(peer, features, replace(episodes, count=peer_count))
    is_near = abs(answers.accuracy - their_accuracy) < STANDARD_ERRORS * error + slack
    agrees = is_near and np.ptp(accuracies) < max(slack, 0.1)
    return Race(f"{method}, {count} episodes", seconds, accuracies, bool(agrees))


def _prepared(method: str, dataset: Any, data: str, count: int, **keywords: Any) -> tuple[LoadedModel, Episodes]:
    keywords |= {
        "shots": 5,
        "queries": QUERIES,
        "episodes": count,
        "backbone": BACKBONE,
        "preprocess": "squash",
        "image_size": SIZE,
    }
    (job,) = plan_jobs(Options.parse(method=method, dataset=dataset, data=data, no_control=True, **keywords))
    return load(job.model, 0, CPU), job.episode_set.episodes


def _cub_as_files(data: str, work: Path, per_class: int | None = None) -> Path:
    split = DatasetLoader(data).open("cub").split("test").data
    for name, start, size in zip(split.class_names, split.starts, split.sizes, strict=True):
        (work / "birds" / name).mkdir(parents=True)
        for position in range(start, start + min(size, per_class or size)):
            (work / "birds" / name / f"{position}.jpg").write_bytes(split.images._read(position))
    return work / "birds"


def _as_peer(episodes: Episodes, features: torch.Tensor) -> FeaturesDataset:
    return FeaturesDataset(episodes.data.labels.tolist(), features, list(episodes.data.class_names))


def _task_sampler(dataset: Any, shots: int, count: int) -> TaskSampler:
    # It passes an argument that torch's Sampler no longer takes.
    with mock.patch.object(Sampler, "__init__", lambda self, data_source=None: None):
        return TaskSampler(dataset, WAYS, shots, QUERIES, count)


def _score(peer: Any, dataset: Any, shots: int, count: int) -> float:
    random.seed(0)
    sampler = _task_sampler(dataset, shots, count)
    loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=sampler.episodic_collate_fn)
    return 100 * easyfsl_evaluate(peer, loader, "cpu", use_tqdm=False)


def _score_these(peer: Any, dataset: Any, episodes: Episodes, rows: np.ndarray | None = None) -> float:
    """easyfsl's accuracy on fsbench's episodes. `rows` has each image's place in `dataset`."""

    def by_class() -> Iterator[list[int]]:
        for batch in episodes.batches(1):
            members = np.hstack([batch.support, batch.query])[0]
            order = np.hstack([batch.support_labels, batch.query_labels])[0].argsort(kind="stable")
            yield (members[order] if rows is None else rows[members[order]]).tolist()

    collate = _task_sampler(dataset, episodes.sampler.shots, 1).episodic_collate_fn
    loader = DataLoader(dataset, batch_sampler=list(by_class()), collate_fn=collate)
    return 100 * easyfsl_evaluate(peer, loader, "cpu", use_tqdm=False)
