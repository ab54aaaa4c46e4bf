"""Small datasets, methods and shortcuts that several test modules use."""

import csv
import io
import json
import subprocess
import sys
import textwrap
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from safetensors.torch import save_file

import fsbench
from fsbench.cli.main import main
from fsbench.datasets.catalogue import CATALOGUE
from fsbench.datasets.image_info import content_id
from fsbench.datasets.images import Images
from fsbench.datasets.labelled import LabelledImages
from fsbench.datasets.loading import DatasetLoader
from fsbench.loaded import LoadedModel
from fsbench.methods.api import registry
from fsbench.methods.toolkit.seeding import seeded
from fsbench.options import Options
from fsbench.plan.planning import plan_run
from fsbench.training import TrainingContext, load

CPU = torch.device("cpu")
REPOSITORY = Path(__file__).parents[2]
ON_ANY_BACKBONE = [name for name in registry.BUILT_IN if not registry.find(name).paper_traits().needs_text_tower]
# These heads take hundreds of steps in each episode, and a few show the same behaviour.
FEW_ROUNDS = {name: {"tuning_steps": 20} for name in ("tim", "alpha-tim", "finetune")} | {"pt-map": {"rounds": 1}}
FIXTURES = REPOSITORY / "tests" / "fixtures"
TINY_BACKBONE = FIXTURES / "release-1" / "checkpoints" / "simclr.safetensors"  # a Conv4
SHARED_DATA = REPOSITORY.parent / "shared" / "data"
needs_shared_data = pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="the real images in ../shared/data are absent")

PIXELS_SOURCE = """
import fsbench

class Pixels(fsbench.Method):
    image_size = 8

    def predict(self, support, labels, query):
        import torch
        means = torch.stack([support[labels == c].mean(0) for c in range(int(labels.max()) + 1)])
        return -torch.cdist(query.flatten(1), means.flatten(1))
"""
# The nearest class mean, which never answers the first `wrong` classes, nor one more at `side` shots.
KNOB_SOURCE = """
from dataclasses import dataclass

import fsbench

class Knob(fsbench.Method):
    image_size = 8
    pretrained_on = ()

    @dataclass(frozen=True)
    class Settings:
        wrong: int = 0
        side: int = 0

    def predict(self, support, labels, query):
        import torch
        assert self.settings.wrong >= 0
        ways = int(labels.max()) + 1
        means = torch.stack([support[labels == c].mean(0) for c in range(ways)])
        scores = -torch.cdist(query.flatten(1), means.flatten(1))
        scores[:, : self.settings.wrong + (len(labels) == ways * self.settings.side)] -= 1e6
        return scores
"""


class Pixels(fsbench.Method):
    """The nearest class mean of raw pixels."""

    image_size = 8
    pretrained_on = ()

    def predict(self, support, labels, query):
        means = torch.stack([support[labels == label].mean(0) for label in range(int(labels.max()) + 1)])
        return -torch.cdist(query.flatten(1), means.flatten(1))


class OnFeatures(Pixels):
    frozen_backbone = True


def on_tiny_backbone(method):
    """Options for a test that is not about the backbone."""
    return {"backbone": TINY_BACKBONE} if registry.find(method).runs_on_backbone else {}


def sweep(cases, but=(), slow=()):
    """Parameters that run only under --sweeps, and some only under --slow."""
    marks = {False: pytest.mark.sweep, True: pytest.mark.slow}
    return [case if case in but else pytest.param(case, marks=marks[case in slow]) for case in cases]


def encode(image, kind="PNG", **options):
    stored = io.BytesIO()
    image.save(stored, kind, **options)
    return stored.getvalue()


def picture(label, number, size=16):
    """Noise around a pattern that the label decides."""
    pattern = np.random.default_rng(label).integers(0, 156, (4, 4, 3)).repeat(size // 4, 0).repeat(size // 4, 1)
    noise = np.random.default_rng([label, number]).integers(0, 100, (size, size, 3))
    return Image.fromarray((pattern + noise).astype(np.uint8))


@cache
def _picture_file(label, number):
    return encode(picture(label, number))


def write_folder(root, classes=6, per_class=12, names=None, first_label=0):
    for label, name in enumerate(names or [f"class{first_label + i}" for i in range(classes)], first_label):
        (root / name).mkdir(parents=True)
        for number in range(per_class):
            (root / name / f"{number}.png").write_bytes(_picture_file(label, number))
    return root


def write_catalogue_folders(*names, classes, per_class):
    """In `data`, made-up images under some of each dataset's official train and test classes."""
    for number, name in enumerate(names):
        listed = CATALOGUE[name].official["classes"]
        chosen = [label.replace("/", "_") for split in ("train", "test") for label in listed[split][:classes]]
        write_folder(Path("data", name), names=chosen, per_class=per_class, first_label=100 * number)


class MemoryStore:
    def __init__(self, files):
        self.files = files

    def read(self, row):
        return self.files[row]

    def name(self, row):
        return str(row)

    def describe(self, row):
        return f"image {row}"


def images_of(pictures):
    files = [encode(image) for image in pictures]
    return Images.from_store(MemoryStore(files), [content_id(stored) for stored in files])


def classes_of(sizes, names=None, groups=None):
    """Without images."""
    names = tuple(names or map(str, range(len(sizes))))
    return LabelledImages(Images.from_store(None, np.arange(sum(sizes))), names, np.array(sizes), groups)


def tiny_clip(folder):
    """An open_clip model's folder, with random weights."""
    import open_clip  # slow to import

    vision, text = {"image_size": 32, "layers": 1, "width": 64, "patch_size": 8}, {"layers": 1, "width": 8, "heads": 1}
    config = {"embed_dim": 16, "vision_cfg": vision, "text_cfg": text}
    folder.mkdir()
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    with seeded("clip"):
        save_file(open_clip.CLIP(**config).state_dict(), folder / "open_clip_model.safetensors")
    return folder


def split_of(spec, name="test", data=None):
    return DatasetLoader(data).open(spec).split(name)


def opened(spec, **options):
    """With `fsbench.run`'s options for data."""
    return Options.parse(dataset=[spec], **options).loader().open(spec)


def cli(*arguments):
    return CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)


def cli_rows(*arguments):
    result = cli(*arguments, "--format", "csv")
    assert result.exit_code == 0, result.stderr
    return list(csv.DictReader(io.StringIO(result.stdout)))


def python(source, *arguments):
    """Run in a new process, and return what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def model_of(method, **options):
    options = {"dataset": "glyphs", "preset": "smoke", "no_control": True, "shots": 1} | options
    return plan_run(Options.parse(method=method, **options))[0][0]


def instance_of(method, **options):
    """Before any training."""
    return LoadedModel.build(model_of(method, **options), 0, CPU)


def built(method, **options):
    return instance_of(method, **options).method


def trained(method, seed=0, **options):
    return load(model_of(method, **options), seed, CPU).method


def context_in(folder, validate=None, **fields):
    """Without `fields` it serves only `train`. `validate` gives an accuracy, or one for each validation set."""

    def validate_each(step, selects):
        return np.atleast_1d(validate()).tolist()

    folder.mkdir(exist_ok=True)
    unused = dict.fromkeys(["data", "settings", "preset", "ways", "image_size", "frozen_backbone", "draws_by_dataset"])
    return TrainingContext(0, CPU, folder, validate_each=validate_each, **unused | fields)


def fit_on(instance, data, folder):
    """Call `fit` with other data than the model's own."""
    model = instance.model
    context = context_in(
        folder,
        data=data,
        settings=model.settings,
        preset=model.preset,
        ways=model.ways,
        image_size=model.image_size,
        frozen_backbone=instance.backbone if model.spec.declared.frozen_backbone else None,
        draws_by_dataset=model.traits.draws_by_dataset,
    )
    instance.method.fit(data, context)


def snapshot(module):
    return {key: value.clone() for key, value in module.state_dict().items()}


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def random_episode(shape, ways=5, shots=2, queries=7, count=2, seed=0):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.stack([torch.randperm(ways * shots, generator=generator) % ways for _ in range(count)])
    support = torch.rand(count, ways * shots, *shape, generator=generator)
    return support, labels, torch.rand(count, queries, *shape, generator=generator)
