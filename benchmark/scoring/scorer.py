"""Computing and storing jobs' results in this process."""

import json
import platform
import shutil
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fsbench.core.cache import cache_path, digest, lock
from fsbench.core.device import describe_hardware
from fsbench.core.errors import FsbenchError, MethodFaultError
from fsbench.core.files import atomic_path, reporting_full_disk, write_text
from fsbench.datasets.copies import copies_within_classes
from fsbench.datasets.episodes import Episodes
from fsbench.datasets.scan import require_readable
from fsbench.leakage import Finding, Verdict, judge
from fsbench.plan.jobs import Job
from fsbench.plan.model import UNDECLARED
from fsbench.plan.request import request_for
from fsbench.plan.trials import Trial
from fsbench.results.draws import Draws
from fsbench.results.failure import Failure, Failures
from fsbench.results.jackknife import variances
from fsbench.results.predictions import Answers, Predictions
from fsbench.results.record import FIXED_FEATURES, Result
from fsbench.results.sampling import Sampling
from fsbench.results.side_files import write_side_files
from fsbench.results.statistics import CLASSES, IMAGES, interval
from fsbench.scoring.briefing import brief
from fsbench.scoring.checker import Checker
from fsbench.scoring.instance import Instance
from fsbench.scoring.loading import load
from fsbench.scoring.replay import Replay

_RECORDED_PACKAGES = ("fsbench", "torch", "torchvision", "timm", "numpy", "pillow")
_LEAST_DESCRIPTION = 1500  # the characters that a result has beside its predictions, in any format


def check_inputs(jobs: Sequence[Job], device: torch.device) -> None:
    """A later method's bad weights, or a broken image, must not surface after hours of training."""
    jobs = [job for job in jobs if not job.why_not_applicable]
    models = list({id(job.model): job.model for job in jobs}.values())
    for model in models if len(models) > 1 else ():
        try:
            Instance.build(model, 0, device)
        except FsbenchError:
            raise
        except Exception:  # a fault in the method's own code fails its cells alone, when their turn comes
            continue
    for job in jobs:
        for dataset in (job.trial.dataset, *(job.model.training.datasets if job.model.training else ())):
            if dataset.feature_width and job.model.backbone:
                job.model.backbone.require_width(dataset.feature_width)
    trials = dict.fromkeys(job.trial for job in jobs)
    for split in dict.fromkeys(trial.split for trial in trials):
        require_readable(split.data.images)
    for fixed in dict.fromkeys(trial.fixed for trial in trials):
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
            failures[job.path.name] = Failure("The method that it is the control of was refused.", is_crash=False)
            continue
        try:
            key = digest(str(job.path.resolve()))
            with reporting_full_disk(f"a file for {job.label}"), lock(cache_path("scoring", key), f"on {job.label}"):
                if job.is_due:
                    _store(job, scorer.result_of(job))
        except Exception as error:
            failures[job.path.name] = Failure.report(error, job.label)
    return failures


def _store(job: Job, result: Result) -> None:
    write_side_files(job.path.parent, result, job.trial.episodes)
    job.free_path()
    if job.path.exists():  # a paper may quote it, and training again need not give its figure
        with atomic_path(job.path.with_suffix(".json.old")) as partial:
            shutil.copyfile(job.path, partial)
    write_text(job.path, result.to_json())


class Scorer:
    """Keeps the last job's model. Protocols that cannot differ for it share one evaluation."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._kept: dict[tuple[int, int], Instance] = {}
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
        brief(instance, job.trial.split)
        return Replay(**recorded).agrees_with(Replay.of(instance, job.trial.episodes, job.fixed), job.model.precision)

    def result_of(self, job: Job) -> Result:
        model, trial = job.model, job.trial
        described, test = job.describe_model(), trial.describe()
        provenance: dict[str, Any] = {
            "changed_settings": sorted(model.replaced),
            "request": request_for(model, trial, job.options),
        }
        provenance |= {"named_settings": sorted(model.named)} if model.named else {}
        provenance |= {"tuning": asdict(job.tuning)} if job.tuning else {}
        if job.why_not_applicable:
            return Result(
                described, test, job.seed, "", "", "", provenance, None, f"Not applicable: {job.why_not_applicable}."
            )

        if fault := self._faults.get(id(model)):
            raise fault
        try:
            instance = self._instance(job)
            started = time.monotonic()
            brief(instance, trial.split)
            label = f"{model.name} on {test.dataset}, {test.task}, {test.protocol}"
            answers, replay = self._answer(job, instance, label)
        except MethodFaultError as error:
            self._faults[id(model)] = error
            raise
        if replay and model.spec.watcher:
            provenance |= {"inputs": model.spec.watcher.inputs.read, "replay": asdict(replay)}
        lineage = model.lineage(selected=bool(instance.report and instance.report.selected_on), tested=trial.split)
        verdict = judge(lineage, trial.split)
        provenance["lineage"] = [f"{source.role} on {source.dataset}" for source in lineage]
        selected_on = instance.report.selected_on if instance.report else UNDECLARED if model.checkpoint else ""
        if tuning := job.tuning:
            provenance["lineage"].append(f"tuning on {tuning.dataset}")
            selected_on = ",".join(dict.fromkeys(filter(None, [*selected_on.split(","), f"{tuning.dataset}:val"])))
            if tuning.leakage_reason:
                verdict = Verdict.of([*verdict.findings, Finding(tuning.leakage, tuning.leakage_reason)])
        predictions, sampling = _recorded(answers, trial)
        return Result(
            described,
            test,
            job.seed,
            selected_on,
            verdict.status,
            verdict.reason,
            _conditions(job, instance, time.monotonic() - started) | provenance,
            predictions,
            FIXED_FEATURES if trial.fixed and not model.traits.adapts else "",
            sampling,
        )

    def _instance(self, job: Job) -> Instance:
        key = id(job.model), job.seed
        if key not in self._kept:
            self._kept, self._answers = {}, {}
            weights = job.checkpoint or key
            if weights in self._load_errors:  # a training run that failed would only fail again
                raise self._load_errors[weights]
            try:
                self._kept[key] = load(job.model, job.seed, self._device, job.options.execution.workers, job.trial)
            except Exception as error:
                self._load_errors[weights] = error
                raise
        return self._kept[key]

    def _answer(self, job: Job, instance: Instance, label: str) -> tuple[Answers, Replay | None]:
        """A built-in method needs no replay: its version names all that it depends on."""
        episodes, fixed = job.trial.episodes, job.fixed
        key = episodes, fixed.info.digest if fixed else None
        if key not in self._answers:
            answers = Checker(instance, episodes, label, fixed).evaluate()
            self._answers[key] = answers, Replay.of(instance, episodes, fixed) if job.model.spec.origin else None
        return self._answers[key]


def _recorded(answers: Answers, trial: Trial) -> tuple[Predictions, Sampling]:
    sampling = trial.sampling
    if sampling.listed_images and trial.episodes.count > 1:
        hits = 100.0 * (answers.predicted == answers.true)
        scored = np.ones(len(hits), dtype=bool) if trial.unscored is None else ~trial.unscored
        found = variances(Draws.of(sampling.sizes, trial.episodes.batches()), hits, scored)
        sampling = replace(sampling, intervals={scope: interval(found, scope) for scope in (IMAGES, CLASSES)})
    spare = _LEAST_DESCRIPTION - len(json.dumps(asdict(sampling)))
    return Predictions.of(answers, trial.unscored, bool(sampling.listed_images), spare), sampling


def _conditions(job: Job, instance: Instance, seconds: float) -> dict[str, Any]:
    trial, training, device = job.trial, job.model.training, instance.device
    centred_on = job.model.centring.splits_for(trial.split) if job.model.centring else ()
    splits = (trial.split, *(training.splits if training else ()), *centred_on)
    skipped = [item for split in splits for item in split.skipped]
    return {
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "seconds": round(seconds, 2),
        "hardware": describe_hardware(device),
        "precision": job.model.precision,
        "preprocessing": instance.preprocessing(),
        "versions": {"python": platform.python_version()} | {name: version(name) for name in _RECORDED_PACKAGES},
        "classes": len(trial.split.data.sizes),
        "images": len(trial.split.data),
        "duplicates_left_out": trial.split.duplicates_left_out,
        "near_copies": len(copies_within_classes(trial.split.data, trial.split.kind)),
        "read_as": {split.dataset: split.reading for split in splits},
        "data_warnings": list(dict.fromkeys(f"{split.dataset}: {text}" for split in splits for text in split.warnings)),
        "skipped": list(dict.fromkeys(skipped)),
        "training": asdict(instance.report) if instance.report else None,
        "fixed_set": asdict(trial.fixed.info) if trial.fixed else None,
    }
