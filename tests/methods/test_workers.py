"""Tasks made ahead: the same weights for any number of workers, and no process left behind."""

import multiprocessing
import os
import random
import signal

import numpy as np
import pytest
import torch
from PIL import Image, ImageChops
from torch import nn
from torchvision.transforms import functional

import fsbench
from fsbench.core.errors import FsbenchError, InputError
from fsbench.datasets.images import Images
from fsbench.datasets.resizing import SQUASHING
from fsbench.methods.api.settings import TrainingSettings
from fsbench.methods.toolkit import pixels, training
from fsbench.methods.toolkit.pil_ops import blurred, brightened, contrasted, hue_turned, squashed
from fsbench.methods.toolkit.pixels import PixelSource
from fsbench.methods.toolkit.workers import prefetch
from fsbench.training import fit
from helpers import CPU, cli, context_in, images_of, instance_of, picture, same_weights, snapshot

PARENT = os.getpid()
CASES = {
    "camelu": {"bank_images": 0, "standardise_features": False, "tasks_per_step": 1, "train_shots": (1, 1, 2)},
    "camelu-maml": {"tasks_per_step": 1, "train_queries": 1},
    "umtra": {},
    "protonet": {"train_queries": 1},
    "psco": {"batch_size": 8},
    "supervised": {"batch_size": 8},
    "matchingnet": {"train_limits": (5, 8, 1)},
    "cnaps": {"steps": 2, "tasks_per_step": 2},
}


class OnPixels(fsbench.NetworkMethod):
    image_size = 8

    def build(self):
        self.network = nn.Sequential(nn.Flatten(2), nn.Dropout(), nn.Linear(192, 4))

    def fit(self, data, context):
        tasks = context.tasks(ways=2, queries=1)
        context.train(self.network, lambda step: sum(self.network(tasks.draw(n).query).square().sum() for n in (1, 2)))

    def predict(self, support, labels, query):
        raise NotImplementedError


@pytest.mark.sweep
@pytest.mark.parametrize("method", [*CASES, OnPixels])
def test_workers_make_a_methods_images_and_leave_its_weights_alone(method, tmp_path, monkeypatch):
    reads = multiprocessing.Value("i")

    def counted(read):
        def counting(*arguments):
            reads.value += os.getpid() != PARENT
            return read(*arguments)

        return counting

    monkeypatch.setattr(Images, "open", counted(Images.open))
    monkeypatch.setattr(PixelSource, "read", counted(PixelSource.read))

    def weights(workers):
        instance = instance_of(method, set={"steps": 3} | CASES.get(method, {}))
        fit(instance, tmp_path, None, workers)
        return snapshot(instance.method.network)

    alone = weights(0)
    assert not reads.value and same_weights(alone, weights(2))
    assert reads.value and not multiprocessing.active_children()


def numbers(count):
    return os.getpid(), torch.rand(count).sum().item() + random.random() + np.random.rand()


def train(folder, workers, calls_of, steps=6):
    """What each step drew, and whether its calls were made here."""
    network, drawn, here = nn.Linear(1, 1), [], []

    def loss(step):
        for call in calls_of(step):
            process, value = prefetch(*call) if call else numbers(1)
            drawn.append(value)
            here.extend([process == PARENT] if call else [])
        return network.weight.sum()

    context_in(folder, workers=workers).train(network, loss, settings=TrainingSettings(steps=steps))
    return drawn, here


TWO, THREE = (numbers, 2), (numbers, 3)


@pytest.mark.parametrize(
    ("calls_of", "made_here"),
    [
        (lambda step: [TWO, None, THREE, None], 2),
        (lambda step: [None, TWO, TWO], 2),
        (lambda step: [THREE if step == 3 else TWO, TWO, None], 3),
        (lambda step: [None, TWO] if step % 2 else [TWO, None], 4),
        (lambda step: [TWO] * (step % 3 + 1), 7),
    ],
    ids=["draws between", "draws before", "one differs", "order changes", "more calls"],
)
def test_a_call_that_was_not_foreseen_is_served_on_the_spot_with_the_same_values(calls_of, made_here, tmp_path):
    (alone, _), (together, here) = (train(tmp_path, workers, calls_of) for workers in (0, 2))
    assert alone == together and len(set(alone)) == len(alone) and sum(here) == made_here


def test_an_interrupted_run_goes_on_with_the_same_values_under_other_workers(tmp_path, monkeypatch):
    whole, _ = train(tmp_path / "whole", 0, lambda step: [TWO, None])
    monkeypatch.setattr(training, "SNAPSHOT_SECONDS", 0)
    monkeypatch.setattr(training, "_SNAPSHOT_TIME_SHARE", np.inf)

    def until_the_fourth(step):
        if step == 3:
            raise KeyboardInterrupt
        return [TWO, None]

    with pytest.raises(KeyboardInterrupt) as kept:
        train(tmp_path, 2, until_the_fourth)
    assert kept.traceback and not multiprocessing.active_children()
    assert train(tmp_path, 1, lambda step: [TWO, None])[0] == whole[6:]


def raising():
    raise KeyError("only in a worker")


@pytest.mark.parametrize(
    ("crash", "error", "message"),
    [
        (raising, KeyError, "only in a worker"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), RuntimeError, "killed|exited unexpectedly"),
    ],
)
def test_a_worker_that_crashes_gives_its_error_and_leaves_no_process(crash, error, message, tmp_path):
    def make():
        return numbers(1) if os.getpid() == PARENT else crash()

    with pytest.raises(error, match=message) as kept:
        train(tmp_path, 2, lambda step: [(make,)])
    assert kept.traceback and not multiprocessing.active_children()


def test_bad_input_in_a_worker_has_its_plain_message(tmp_path):
    first, _ = train(tmp_path, 0, lambda step: [TWO], steps=1)

    def make():
        if (made := numbers(2))[1] != first[0]:
            raise InputError("Cannot read cat.jpg.")
        return made

    with pytest.raises(FsbenchError, match=r"^Cannot read cat\.jpg\.$"):
        train(tmp_path, 1, lambda step: [(make,)])


def test_the_command_line_hands_its_workers_on_and_refuses_too_many(empty_cache, monkeypatch):
    seen = []
    monkeypatch.setattr(training, "train", lambda *arguments: seen.append(arguments[-1]) or [])
    model = "--method", "protonet", "--preset", "smoke"
    cli("train", *model, "--workers", 3)
    cli("run", *model, "--dataset", "glyphs", "--episodes", 1, "--seeds", 1, "--workers", 2)
    cli("train", *model, "--seed", 2)
    assert seen == [3, 2, 0] and cli("train", *model, "--workers", 1000).exit_code == 2


@pytest.fixture
def large(empty_cache, monkeypatch):
    """Images that count as too many for memory, and the positions that get decoded."""
    images, decoded, decode = images_of([picture(n, n) for n in range(12)]), [], Images._decode
    expected = torch.from_numpy(images.pixels(np.arange(12), 8))
    monkeypatch.setattr(pixels, "_MEMORY_BUDGET", 0)
    monkeypatch.setattr(Images, "_decode", lambda self, at, stored: decoded.append(at) or decode(self, at, stored))

    def read(positions, size=8):
        decoded.clear()
        found = PixelSource.for_training(images, size, CPU).read(positions)
        assert size != 8 or torch.equal(found, expected[torch.tensor(positions)])
        return sorted(decoded)

    return read


def test_a_large_set_is_decoded_once_for_each_size(large):
    assert large([[3, 1], [3, 11]]) == [1, 3, 11] and large([1, 2, 11]) == [2] and large([1], size=4) == [1]


def test_damaged_and_missing_rows_of_the_store_are_decoded_again(large, empty_cache):
    large(list(range(12)))
    (path,) = (empty_cache / "pixels").iterdir()
    rows = np.frombuffer(path.read_bytes(), np.uint8).reshape(12, -1).copy()
    rows[2, 100] ^= 1
    rows[5] = rows[4]
    path.write_bytes(rows[:10].tobytes())
    assert large(list(range(12))) == [2, 5, 10, 11] and large(list(range(12))) == []


def test_there_is_no_store_where_its_file_would_take_its_whole_length(large, empty_cache, monkeypatch):
    monkeypatch.setattr("fsbench.core.files.size_on_disk", lambda path: path.stat().st_size)  # as on Windows
    assert large([0, 1]) == large([0, 1]) == [0, 1]
    assert not list(empty_cache.glob("pixels/*.rows"))


def test_the_store_keeps_to_its_limit(large, monkeypatch):
    monkeypatch.setenv("FSBENCH_DECODED_GB", "0")
    assert large([1]) == large([1]) == [1]
    monkeypatch.setenv("FSBENCH_DECODED_GB", "20GB")
    assert "takes a number" in cli("train", "--method", "psco").stderr


NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 30, 3), dtype=np.uint8))


@pytest.mark.parametrize("sigma", [0.1, 0.6, 2.0])
def test_camelus_blur_is_torchvisions(sigma):
    for image in (NOISE, NOISE.convert("L")):
        difference = ImageChops.difference(blurred(image, sigma), functional.gaussian_blur(image, 3, sigma))
        assert np.asarray(difference).max() < 2


@pytest.mark.parametrize("factor", [0.8, 0.937, 1.2])
def test_camelus_brightness_and_contrast_are_torchvisions(factor):
    assert brightened(NOISE, factor) == functional.adjust_brightness(NOISE, factor)
    assert contrasted(NOISE, factor) == functional.adjust_contrast(NOISE, factor)


def test_camelus_views_are_squashed_as_test_images_are():
    assert np.abs(squashed(NOISE, 11).numpy().astype(int) - SQUASHING(NOISE, 11)).max() < 2


@pytest.mark.parametrize("turns", [-0.2, -0.01, 0, 0.13, 0.5])
def test_camelus_hue_is_torchvisions(turns):
    expected = 255 * functional.adjust_hue(functional.to_tensor(NOISE), turns)
    assert (functional.pil_to_tensor(hue_turned(NOISE, turns)) - expected).abs().max() < 0.51
