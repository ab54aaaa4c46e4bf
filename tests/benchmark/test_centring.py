"""Whose mean a head centres on, and what its result says of that."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import fsbench
from fsbench.evaluate import configure
from fsbench.methods.toolkit.features import backbone_features
from fsbench.options import Options
from fsbench.plan.planning import plan_run
from fsbench.training import load
from helpers import CPU, cli, split_of, write_folder

QUICK = {"preset": "smoke", "shots": 1, "episodes": 20, "no_control": True}


@pytest.fixture
def divided():
    write_folder(Path("divided/train"), classes=3, first_label=50)
    write_folder(Path("divided/test"), first_label=20)
    return "divided"


def means_given(**options):
    (model,), episode_sets = plan_run(Options.parse(method="bd-cspn", **QUICK, **options))
    instance = load(model, 0, CPU)
    return [
        configure(instance, episode_set.split) or instance.method.training_mean for episode_set in episode_sets
    ], instance.backbone


def test_each_dataset_gives_its_own_train_classes_unless_train_on_is_named(folder, divided):
    (none, own), backbone = means_given(dataset=[folder, divided])
    train, whole = (backbone_features(backbone, s.data.images) for s in (split_of(divided, "train"), split_of(folder)))
    assert none is None and torch.allclose(own, train.mean(0), atol=1e-5)
    for mean in means_given(dataset=[folder, divided], train_on=[divided, folder])[0]:
        assert torch.allclose(mean, torch.cat([train, whole]).mean(0), atol=1e-5)


def test_results_say_what_they_were_centred_on(folder, divided):
    usual = fsbench.run("bd-cspn", dataset=[folder, divided], **QUICK)
    assert usual.centred_on.tolist() == ["support", "own train classes"]
    named = fsbench.run("bd-cspn", dataset=folder, train_on=folder, **QUICK)
    assert (named.centred_on[0], named.leakage[0]) == ("shapes", "leaked")
    table = cli("table").stdout
    assert sum("BD-CSPN" in line and "±" in line for line in table.splitlines()) == 2 and "centred on shapes" in table
    assert "on shapes: centred on each episode's support mean, a departure" in " ".join(table.split())
    assert cli("check", "--baseline", "results").exit_code == 0


def test_other_training_images_give_another_result(divided):
    fsbench.run("bd-cspn", dataset=divided, **QUICK)
    shutil.rmtree(next(Path("divided/train").iterdir()))
    fsbench.run("bd-cspn", dataset=divided, **QUICK)
    assert len(fsbench.load_results("results")) == 2


def test_a_saved_classifier_keeps_its_mean(folder, divided):
    options = {"preset": "smoke", "set": {"centre_on": "training"}}
    classifier = fsbench.Classifier.fit(folder, train_on=divided, **options)
    classifier.save("saved")
    shutil.rmtree("divided/train")
    expected = classifier.predict("divided/test")
    pd.testing.assert_frame_equal(fsbench.Classifier.load("saved").predict("divided/test"), expected)
    without = fsbench.Classifier.fit(folder, **options).predict("divided/test")
    assert not np.allclose(without.confidence, expected.confidence)
