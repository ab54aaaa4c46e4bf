import numpy as np
import pytest
import torch
from scipy import stats

import fsbench
from fsbench.datasets.images import Images
from fsbench.datasets.labelled import LabelledImages
from helpers import PIXELS_SOURCE, Pixels, python, write_folder


def run(method, **options):
    return fsbench.run(method, **{"dataset": "digits", "shots": 1, "episodes": 20} | options).iloc[0]


@pytest.mark.parametrize(
    "guess",
    [
        lambda labels, count: torch.arange(count) // 5,
        lambda labels, count: torch.arange(count) % 5,
        lambda labels, count: labels.repeat(5),
        lambda labels, count: labels.repeat_interleave(5),
    ],
)
def test_guessing_from_position_scores_chance(guess):
    class Position(fsbench.Method):
        image_size = 1

        def predict(self, support, labels, query):
            return torch.eye(5)[guess(labels, len(query))]

    row = run(Position, episodes=2000)
    assert row.accuracy == pytest.approx(20, abs=0.6) and row.ci95 < 0.4


def test_methods_in_separate_processes_get_the_same_episodes(tmp_path):
    (tmp_path / "pixels.py").write_text(PIXELS_SOURCE)
    source = (
        "import fsbench, sys; print(fsbench.run(sys.argv[1], dataset='digits', shots=1, episodes=20).fingerprint[0])"
    )
    assert python(source, "pixels.py:Pixels").strip() == run("centroid", preset="smoke").fingerprint


def test_a_method_sees_unit_range_images_and_never_a_support_image_as_a_query(folder):
    episodes = []

    class Spy(Pixels):
        def predict(self, support, labels, query):
            episodes.append((support, labels, query))
            return super().predict(support, labels, query)

    assert run(Spy, dataset=folder, ways=3, shots=4, queries=8).accuracy == 100
    assert len(episodes) > 20
    for support, labels, query in episodes:
        assert (support.shape, query.shape, labels.dtype) == ((12, 3, 8, 8), (24, 3, 8, 8), torch.int64)
        assert len(torch.cat([support, query]).unique(dim=0)) == 36
        assert support.min() >= 0 and 0.5 < support.max() <= 1


def test_each_episode_is_embedded_under_its_own_adaptation():
    class Centred(Pixels):
        def adapt(self, images):
            return images.mean(dim=0)

        def embed(self, images, state):
            return (images - state).flatten(1)

        def predict(self, support, labels, query):
            assert support.mean(dim=0).abs().max() < 1e-6 < query.mean(dim=0).abs().max()
            return super().predict(support, labels, query)

    assert run(Centred).accuracy == run(Pixels).accuracy


def test_a_method_may_take_gradient_steps_and_return_numpy():
    class Tuned(Pixels):
        def predict(self, support, labels, query):
            weights = torch.zeros(support[0].numel(), 5, requires_grad=True)
            torch.nn.functional.cross_entropy((support - support.mean(0)).flatten(1) @ weights, labels).backward()
            return (-(query - support.mean(0)).flatten(1) @ weights.grad).numpy()

    assert run(Tuned).accuracy > 55


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        (torch.zeros(25), r"shape \[1, 25\], not \[1, 25, 5\]"),
        (torch.zeros(25, 6), "shape"),
        (torch.full((25, 5), torch.nan), "NaN"),
        (torch.full((25, 5), -torch.inf), "infinite"),
    ],
)
def test_unusable_scores_never_become_a_number(scores, message, tmp_path):
    class Broken(Pixels):
        def predict(self, support, labels, query):
            return scores

    with pytest.raises(fsbench.FsbenchError, match=message):
        run(Broken)
    assert not (tmp_path / "results").exists()


@pytest.mark.parametrize(("is_supervised", "expected"), [(False, Images), (True, LabelledImages)])
def test_only_a_supervised_fit_receives_labels(is_supervised, expected, folder):
    received = []

    class Learner(Pixels):
        supervised = is_supervised

        def fit(self, data, context):
            received.append(data)

    run(Learner, train_on=folder)
    (data,) = received
    assert type(data) is expected and len(data) == 72
    if not is_supervised:
        assert (data.ids[1:] > data.ids[:-1]).all(), "their order must not follow the classes"


def test_calling_validate_is_recorded():
    class Selecting(Pixels):
        def fit(self, data, context):
            assert 60 < context.validate() <= 100

    assert run(Selecting, dataset="glyphs").selected_on == "glyphs:val"


def test_training_leaves_out_small_classes_and_records_them(folder, tmp_path):
    write_folder(folder, names=["rare"], per_class=2, first_label=9)
    run("protonet", preset="smoke", train_on=folder)
    assert '"rare"' in next((tmp_path / "results").glob("*.json")).read_text().partition("classes_left_out")[2]


def test_seeds_are_scored_on_the_same_episodes_and_summarised_as_stated():
    class Noisy(Pixels):
        def predict(self, support, labels, query):
            return super().predict(support, labels, query) + torch.randn(25, 5) + torch.tensor(np.random.rand(25, 5))

    row = run(Noisy, seeds=[0, 1, 2])
    queries = fsbench.load_results(level="query")
    assert queries.groupby(["episode", "query"]).true.nunique().max() == 1
    scores = 100 * (queries.predicted == queries.true).groupby([queries.seed, queries.episode]).mean().unstack()
    assert (row.seeds, row.episodes) == (3, 20)
    assert row.accuracy == pytest.approx(scores.mean(axis=None))
    assert row.ci95 == pytest.approx(stats.t.ppf(0.975, 19) * scores.mean(axis=0).sem(), rel=1e-4)
    assert row["std"] == pytest.approx(scores.mean(axis=1).std()) and row["std"] > 0
    assert fsbench.load_results(level="episode").accuracy.tolist() == pytest.approx(scores.values.ravel().tolist())
    assert run(Noisy, seeds=[0, 1, 2]).accuracy == row.accuracy
