"""The other ways of making CAMeLU's tasks."""

import numpy as np
import pytest
import torch
from scipy import stats

from fsbench.methods.learners import in_context
from fsbench.methods.toolkit.task_settings import MixSettings
from fsbench.methods.toolkit.tasks.mixed import Mixer
from helpers import built, context_in, images_of, picture, random_episode, recipe_of, write_folder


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
    task = MixSettings(0, mix).mixed_tasks(images_of([picture(n, n) for n in range(8)]), 16).draw(1, 5, 1, 10)
    assert torch.equal(task.query[0], task.support[0, task.query_labels[0]]) == (mix == "none")


def tasks_of(name, monkeypatch, tmp_path, count, **options):
    drawn = []
    monkeypatch.setattr(in_context, "fit_transformer", lambda network, draw, *_: drawn.append(draw(count, 5, 1, 5)))
    recipe, method = recipe_of(name, **options), built(name, **options)
    torch.manual_seed(0)
    method.fit(recipe.training.view(recipe.configuration)[0], context_in(tmp_path / "run"))
    return method, recipe.training.splits, drawn[0]


@pytest.mark.parametrize(("name", "settings"), [("caml", {}), ("camelu", {"augmentations_per_view": 0})])
def test_each_task_comes_from_one_dataset_and_a_small_one_is_as_likely(name, settings, monkeypatch, tmp_path):
    small = write_folder(tmp_path / "small", per_class=4)
    method, splits, tasks = tasks_of(name, monkeypatch, tmp_path, 200, train_on=["glyphs", small], set=settings)
    distances = torch.cdist(tasks.support, method._features(splits[1].data.images)[None]).amin(dim=2)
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
    features = method._features(split.data.images)[None]
    support, query = (
        split.data.labels[torch.cdist(part, features).argmin(dim=2)] for part in (tasks.support, tasks.query)
    )
    same_label = (tasks.support_labels[:, :, None] == tasks.query_labels[:, None]).numpy()
    assert np.array_equal(support[:, :, None] == query[:, None], same_label)


def test_the_outputs_that_t_sne_shows_give_the_models_own_logits():
    network, episode = built("camelu").network, random_episode([512])
    outputs = network.encoder.every_output(*network.tokens(*episode))
    assert outputs.shape[:3] == (2, 7, 11) and torch.allclose(
        network.output_proj(outputs[:, :, 0]), network(*episode), atol=1e-4
    )
