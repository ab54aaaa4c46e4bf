"""Computing and storing jobs' results in this process."""

import platform
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fsbench.checks.checker import Checker
from fsbench.checks.repeating import Replay
from fsbench.core.cache import cache_path, digest, lock
from fsbench.core.device import describe_hardware
from fsbench.core.errors import FsbenchError, MethodFaultError
from fsbench.core.files import reporting_full_disk
from fsbench.core.lineage import Lineage
from fsbench.datasets.episodes import Episodes
from fsbench.datasets.resizing import Lookup
from fsbench.datasets.scan import copies_within_classes, require_readable
from fsbench.evaluate import configure
from fsbench.leakage import Finding, Verdict, judge
from fsbench.loaded import LoadedModel
from fsbench.plan.jobs import Failure, Failures, Job
from fsbench.plan.model import UNDECLARED
from fsbench.plan.training_data import TRAINING_ROLE
from fsbench.storage.predictions import Answers, Predictions
from fsbench.storage.results import FIXED_FEATURES, Result
from fsbench.storage.side_files import write_side_files
from fsbench.training import load

_RECORDED_PACKAGES = ("fsbench", "torch", "torchvision", "timm", "numpy", "pillow")


def check_inputs(jobs: Sequence[Job], device: torch.device) -> None:
    """A later method's bad weights, or a broken image, must not surface after hours of training."""
    jobs = [job for job in jobs if not job.why_not_applicable]
    models = list({id(job.model): job.model for job in jobs}.values())
    for model in models if len(models) > 1 else ():
        try:
            LoadedModel.build(model, 0, device)
        except FsbenchError:
            raise
        except Exception:  # a fault in the method's own code fails its cells alone, when their turn comes
            continue
    for job in jobs:
        for dataset in (job.episode_set.dataset, *(job.model.training.datasets if job.model.training else ())):
            if dataset.feature_width and job.model.backbone:
                job.model.backbone.require_width(dataset.feature_width)
        if isinstance(lookup := job.model.resizing, Lookup):
            episodes = job.episode_set.episodes
            lookup.features(episodes.data.images.names(episodes.used_images))
    episode_sets = dict.fromkeys(job.episode_set for job in jobs)
    for split in dict.fromkeys(episode_set.split for episode_set in episode_sets):
        require_readable(split.data.images)
    for fixed in dict.fromkeys(episode_set.fixed for episode_set in episode_sets):
        if fixed and fixed.images:
            require_readable(fixed.images)
    for model in models:
        if model.training:
            model.training.require_readable(model.traits)
        for split in model.centring.splits if model.centring else ():
            require_readable(split.data.images)


def store_results(jobs: Sequence[Job], device: torch.device) -> Failures:
    """A job that fails stops no other method's, and one that another process has stored meanwhile is not repeated."""
    scorer, failures, asked = Scorer(device), {}, [job for job in jobs if not job.model.is_control]
    for job in jobs:
        if job.model.is_control and asked and all(map(scorer.has_refused, asked)):
            failures[job.key] = Failure("The method that it is the control of was refused.", is_crash=False)
            continue
        try:
            key = digest(str(job.store.folder.resolve()), job.key)
            with reporting_full_disk(f"a file for {job.label}"), lock(cache_path("scoring", key), f"on {job.label}"):
                if job.is_pending:
                    result = scorer.result_of(job)
                    write_side_files(job.store.folder, result, job.episode_set.episodes)
                    job.store.add(result)
        except Exception as error:
            failures[job.key] = Failure.report(error, job.label)
    return failures


class Scorer:
    """Keeps the last job's model. Protocols that cannot differ for it share one evaluation."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._kept: dict[tuple[int, int], LoadedModel] = {}
        self._answers: dict[tuple[Episodes, str | None], tuple[Answers, Replay | None]] = {}
        self._load_errors: dict[Path | tuple[int, int], Exception] = {}
        self._faults: dict[int, MethodFaultError] = {}  # by model

    def has_refused(self, job: Job) -> bool:
        return id(job.model) in self._faults

    def still_gives(self, job: Job, stored: Result) -> bool:
        """False if a replay shows other scores. A model that would have to be trained first is not replayed."""
        recorded = stored.provenance.get("replay")
        is_at_hand = not job.model.training or (job.checkpoint and job.checkpoint.exists())
        if not (recorded and is_at_hand) or recorded["device"] != self._device.type:
            return True
        instance = self._instance(job)
        if instance.weights != recorded["weights"]:  # it was trained again, which rounding may take elsewhere
            return True
        configure(instance, job.episode_set.split)
        return Replay(**recorded).agrees_with(
            Replay.of(instance, job.episode_set.episodes, job.fixed), job.model.precision
        )

    def result_of(self, job: Job) -> Result:
        model, episode_set = job.model, job.episode_set
        test, provenance = job.record.test, dict[str, Any]()
        result = partial(
            Result, job.record.model, test, job.seed, model.is_in_domain(episode_set.split), tuning=job.tuning
        )
        if job.why_not_applicable:
            return result("", "", "", provenance, None, f"Not applicable: {job.why_not_applicable}.")

        if fault := self._faults.get(id(model)):
            raise fault
        try:
            instance = self._instance(job)
            started = time.monotonic()
            configure(instance, episode_set.split)
            label = f"{model.name} on {test.dataset}, {test.task}, {test.protocol}"
            answers, replay = self._answer(job, instance, label)
        except MethodFaultError as error:
            self._faults[id(model)] = error
            raise
        if replay and model.spec.watcher:
            provenance |= {"inputs": model.spec.watcher.inputs.read, "replay": asdict(replay)}
        lineage = model.lineage(
            selected=bool(instance.report and instance.report.selected_on), tested=episode_set.split
        )
        verdict = judge(lineage, episode_set.split)
        provenance["lineage"] = [f"{source.role} on {source.dataset}" for source in lineage]
        selected_on = instance.report.selected_on if instance.report else UNDECLARED if model.checkpoint else ""
        if tuning := job.tuning:
            provenance["lineage"].append(f"tuning on {tuning.dataset}")
            selected_on = ",".join(dict.fromkeys(filter(None, [*selected_on.split(","), f"{tuning.dataset}:val"])))
            if tuning.leakage_reason:
                verdict = Verdict.of([*verdict.findings, Finding(tuning.leakage, tuning.leakage_reason)])
        sampling = episode_set.sampling_for(answers.predicted == answers.true)
        return result(
            selected_on,
            verdict.status,
            verdict.reason,
            _conditions(job, instance, time.monotonic() - started) | provenance,
            Predictions.of(answers, episode_set.unscored, keep_true=bool(sampling.listed_images)),
            FIXED_FEATURES if episode_set.fixed and not model.traits.adapts else "",
            sampling,
            labels_seen=_labels_seen(job, lineage) if test.is_all_way else None,
        )

    def _instance(self, job: Job) -> LoadedModel:
        key = id(job.model), job.seed
        if key not in self._kept:
            self._kept, self._answers = {}, {}
            weights = job.checkpoint or key
            if weights in self._load_errors:  # a training run that failed would only fail again
                raise self._load_errors[weights]
            try:
                self._kept[key] = load(job.model, job.seed, self._device, job.options.workers, job.episode_set)
            except Exception as error:
                self._load_errors[weights] = error
                raise
        return self._kept[key]

    def _answer(self, job: Job, instance: LoadedModel, label: str) -> tuple[Answers, Replay | None]:
        """A built-in method needs no replay: its version names all that it depends on."""
        episodes, fixed = job.episode_set.episodes, job.fixed
        key = episodes, fixed.info.digest if fixed else None
        if key not in self._answers:
            snapshot = cache_path("answers", digest(job.key, instance.weights, self._device.type))
            answers = Checker(instance, episodes, label, fixed).evaluate(snapshot)
            snapshot.unlink(missing_ok=True)
            self._answers[key] = answers, Replay.of(instance, episodes, fixed) if job.model.spec.origin else None
        return self._answers[key]


def _labels_seen(job: Job, lineage: Lineage) -> int:
    """`tune` chooses on all the draws together, so each then depends on the labels of all."""
    model, episodes = job.model, job.episode_set.episodes
    is_tuned = bool(job.tuning and job.tuning.dataset == job.episode_set.dataset.name)
    roles = ["support"] * model.traits.reads_support + ["validation"] * bool(model.traits.reads_validation or is_tuned)
    seen = np.zeros(len(episodes.data), dtype=bool)
    seen[(episodes if is_tuned else replace(episodes, count=1)).images_as(*roles)] = True
    for source in lineage:
        if (
            source.packed_images
            and source.role != "centring"
            and (model.spec.declared.supervised or source.role != TRAINING_ROLE)
        ):
            seen |= np.isin(episodes.data.images.ids, source.image_ids)
    return int(seen.sum())


def _conditions(job: Job, instance: LoadedModel, seconds: float) -> dict[str, Any]:
    episode_set, training, device = job.episode_set, job.model.training, instance.device
    centred_on = job.model.centring.splits_for(episode_set.split) if job.model.centring else ()
    splits = (episode_set.split, *(training.splits if training else ()), *centred_on)
    skipped = [item for split in splits for item in split.skipped]
    return {
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "seconds": round(seconds, 2),
        "hardware": describe_hardware(device),
        "precision": job.model.precision,
        "preprocessing": instance.preprocessing(),
        "versions": {"python": platform.python_version()} | {name: version(name) for name in _RECORDED_PACKAGES},
        "benchmark": episode_set.split.benchmark,
        "classes": len(episode_set.split.data.sizes),
        "images": len(episode_set.split.data),
        "duplicates_left_out": episode_set.split.duplicates_left_out,
        "near_copies": len(copies_within_classes(episode_set.split.data, episode_set.split.kind)),
        "read_as": {split.dataset: split.reading for split in splits},
        "unofficial_training_data": list(training.unofficial if training else ()),
        "data_warnings": list(dict.fromkeys(f"{split.dataset}: {text}" for split in splits for text in split.warnings)),
        "skipped": list(dict.fromkeys(skipped)),
        "training": asdict(instance.report) if instance.report else None,
        "fixed_set": asdict(episode_set.fixed.info) if episode_set.fixed else None,
    }
