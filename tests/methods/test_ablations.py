"""The other ways of making CAMeLU's tasks."""

import numpy as np
import pytest
import torch
from scipy import stats

from fsbench.methods.builtin.camelu import MixedTasks, Mixer
from fsbench.methods.toolkit.features import backbone_features
from fsbench.methods.toolkit.settings import MixSettings
from fsbench.training import TrainingContext, fit
from helpers import built, images_of, instance_of, picture, random_episode, write_folder


@pytest.mark.parametrize(("alpha", "beta"), [(1, 1), (0.1, 0.1), (2, 5), (5, 5)])
def test_the_share_follows_a_beta_cut_off_at_one_half(alpha, beta):
    torch.manual_seed(0)
    shares = [float(Mixer("pixel", alpha, beta).share()) for _ in range(1500)]
    by_rejection = stats.beta(alpha, beta).rvs(20_000, random_state=0)
    assert max(shares) <= 0.5 and stats.ks_2samp(shares, by_rejection[by_rejection < 0.5]).pvalue > 0.01


def test_a_patch_is_one_square_of_the_shares_area():
    mixed = Mixer("patch").mix(torch.zeros(3, 20, 20), torch.ones(3, 20, 20), torch.tensor(0.49))
    rows, columns = mixed[0].nonzero().T
    assert mixed.mean() == pytest.approx(0.49) and np.ptp(rows.numpy()) == np.ptp(columns.numpy()) == 13


@pytest.mark.parametrize("mix", ["none", "pixel", "patch"])
def test_only_without_mixing_is_a_query_a_plain_view(mix):
    torch.manual_seed(0)
    task = MixedTasks.of(images_of([picture(n, n) for n in range(8)]), 16, MixSettings(0, mix)).draw(1, 5, 1, 10)
    assert torch.equal(task.query[0], task.support[0, task.query_labels[0]]) == (mix == "none")


def tasks_of(name, monkeypatch, tmp_path, count, **options):
    """From the maker that the method hands to its context."""
    instance, drawn = instance_of(name, **options), []
    monkeypatch.setattr(TrainingContext, "tasks", lambda self, *, maker, **_: drawn.append(maker.draw(count, 5, 1, 5)))
    monkeypatch.setattr(TrainingContext, "train", lambda *_, **__: None)
    fit(instance, tmp_path, None)
    return instance.method, instance.model.training.splits, drawn[0]


@pytest.mark.parametrize(("name", "settings"), [("caml", {}), ("camelu", {"augmentations_per_view": 0})])
def test_each_task_comes_from_one_dataset_and_a_small_one_is_as_likely(name, settings, monkeypatch, tmp_path):
    small = write_folder(tmp_path / "small", per_class=4)
    method, splits, tasks = tasks_of(name, monkeypatch, tmp_path, 200, train_on=["glyphs", small], set=settings)
    distances = torch.cdist(tasks.support, backbone_features(method.backbone, splits[1].data.images)[None]).amin(dim=2)
    share_from_small = (distances < 0.1).float().mean(dim=1)
    assert set(share_from_small.tolist()) == {0, 1} and share_from_small.mean() == pytest.approx(0.5, abs=0.1)


def test_k_means_tasks_recover_well_separated_classes(monkeypatch, tmp_path):
    folder = tmp_path / "colours"
    for label, number in np.ndindex(6, 12):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        image = picture(label, 0)
        image.putpixel((0, 0), (number, 0, 0))
        image.save(folder / str(label) / f"{number}.png")
    method, (split,), tasks = tasks_of("camelu", monkeypatch, tmp_path, 20, train_on=folder, set={"tasks": "kmeans"})
    features = backbone_features(method.backbone, split.data.images)[None]
    support, query = (
        split.data.labels[torch.cdist(part, features).argmin(dim=2)] for part in (tasks.support, tasks.query)
    )
    same_label = (tasks.support_labels[:, :, None] == tasks.query_labels[:, None]).numpy()
    assert np.array_equal(support[:, :, None] == query[:, None], same_label)


@pytest.mark.parametrize("learn_attention", [False, True])
def test_the_outputs_that_t_sne_shows_give_the_models_own_logits(learn_attention):
    method, episode = built("camelu", set={"learn_attention": learn_attention}), random_episode([512])
    network, outputs = method.network, method.transformer_outputs(*episode)
    assert outputs.shape[:3] == (2, 7, 11) and torch.allclose(
        network.output_proj(outputs[:, :, 0]), method.classify(*episode), atol=1e-4
    )
