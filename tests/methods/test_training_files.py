"""The files that training scripts write, with their wrappers, their several networks and their odd objects."""

import argparse
import fractions
import os
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import models, transforms

import fsbench
from fsbench.core.cache import digest, file_digest
from fsbench.core.errors import InputError
from fsbench.datasets.images import resized_by
from fsbench.methods.api.weights import read_weights
from fsbench.methods.backbones.encoders import IMAGENET_MEAN, IMAGENET_STD, Encoder
from fsbench.storage.checkpoints import read_header, write_checkpoint
from fsbench.training import load
from golden import assert_within, golden, picture, pictures, scores, weights
from helpers import CPU, built, cli, cli_rows, images_of, model_of, trained

IMAGES = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
PHOTOS = [[(Image.new("L", (2, 2), shade), 0) for shade in range(256)]]  # one dataset, which fills a batch
RUN = ["run", "--dataset", "digits", "--shots", 1, "--episodes", 5]


@cache
def resnet(seed):
    torch.manual_seed(seed)
    model = models.resnet18().eval()
    model.fc = torch.nn.Identity()
    return model


def state(seed, prefix=""):
    return {prefix + key: value for key, value in resnet(seed).state_dict().items()}


def saved(content, name="weights.pth"):
    torch.save(content, name)
    return name


def assert_is(seed, method):
    expected = resnet(seed)(transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD)(IMAGES))
    torch.testing.assert_close(method.embed(IMAGES, None), expected, atol=1e-4, rtol=1e-4)


ODDS = {
    "args": argparse.Namespace(epochs=3, output=Path("runs")),
    "best": np.float64(0.5),
    "history": np.arange(3, dtype=np.int32),
    "optimizer": {"state": {0: {"momentum_buffer": torch.zeros(3)}}},
    "dino_loss": {"center": torch.zeros(1, 8)},
}


@pytest.mark.parametrize("wrapper", ["params", "resnet_dict", "model_ema", "teacher", "net"])
def test_one_network_is_found_under_any_wrapper_with_no_warning(wrapper, caplog):
    assert_is(0, built("centroid", backbone=saved({wrapper: state(0, "encoder."), **ODDS})))
    assert not caplog.text


@pytest.mark.parametrize(
    ("content", "taken", "other"),
    [
        (lambda: {"student": state(1, "module.backbone."), "teacher": state(0, "backbone.")}, "teacher", "student"),
        (lambda: {"model": state(1), "model_ema": state(0)}, "model_ema", "model"),
        (
            lambda: {"state_dict": state(1, "module.encoder_k.") | state(0, "module.encoder_q.")},
            "encoder_q",
            "encoder_k",
        ),
        (lambda: state(1, "target_encoder.") | state(0, "online_encoder."), "online_encoder", "target_encoder"),
        (lambda: state(1, "momentum_backbone.") | state(0, "backbone."), "backbone", "momentum_backbone"),
        (
            lambda: {
                "teacher": state(1, "module.encoder."),
                "student": state(0, "module.encoder.") | {"module.pred.0.weight": torch.zeros(2, 2)},
            },
            "student",
            "teacher",
        ),
    ],
    ids=["DINO", "average", "MoCo", "BYOL", "momentum", "BECLR"],
)
def test_of_several_networks_the_evaluated_one_is_taken_and_named(content, taken, other, caplog):
    file = saved(content() | ODDS)
    caplog.set_level("INFO", "fsbench")
    assert_is(0, built("centroid", backbone=file))
    assert f"taking {taken}," in caplog.text and f"--weights-key takes {other}." in caplog.text
    assert_is(1, built("centroid", backbone=file, weights_key=other))
    assert_is(0, trained("beclr", preset="paper", checkpoint=file))
    assert_is(1, trained("beclr", preset="paper", checkpoint=file, weights_key=other))
    for method, option in (("centroid", "backbone"), ("beclr", "checkpoint")):
        first, second = (model_of(method, **{option: file}, weights_key=key).config() for key in (None, other))
        assert (first.weights_key, second.weights_key) == (taken, other)
        assert (first.backbone_digest, first.checkpoint_digest) != (second.backbone_digest, second.checkpoint_digest)


def test_a_student_and_a_larger_teacher_are_not_told_apart_by_size():
    file = saved({"student": state(0), "teacher": models.resnet34().state_dict()})
    with pytest.raises(InputError, match="several networks: student, teacher"):
        model_of("centroid", backbone=file)
    assert_is(0, built("centroid", backbone=file, weights_key="student"))


@pytest.mark.parametrize("key", ["bn1.bias", "bn1.running_var"])
def test_weights_with_nan_are_refused_for_that(key):
    file = saved(state(0) | {key: torch.full([64], torch.nan)})
    refused = cli(*RUN, "--method", "centroid", "--backbone", file)
    assert refused.exit_code == 2 and "its weights have NaN" in refused.stderr


def test_compare_pairs_the_networks_of_one_file():
    for seed in (0, 1):
        file = saved({"student": state(seed), "teacher": state(1 - seed)}, f"{seed}.pth")
        for key in ("student", "teacher"):
            cli(*RUN, "--method", "simpleshot", "--backbone", file, "--weights-key", key, "--image-size", 32)
    assert len(cli_rows("compare", "simpleshot:weights_key=teacher", "simpleshot:weights_key=student")) == 2


def test_where_nothing_says_which_the_user_must():
    file = saved({"left": state(0), "right": state(1)})
    for key, cause in (([], "several networks: left, right"), (["--weights-key", "middle"], "It has: left, right")):
        refused = cli(*RUN, "--method", "centroid", "--backbone", file, *key)
        assert refused.exit_code == 2 and cause in refused.stderr
    assert "is not" in cli(*RUN, "--method", "centroid", "--weights-key", "left").stderr


def test_a_release_1_checkpoint_keeps_the_student_that_it_was_trained_on():
    file = saved({"student": state(1, "module.backbone."), "teacher": state(0, "backbone.")})
    options = ["--method", "caml", "--backbone", file, "--image-size", 32, "--preset", "smoke", "--set", "steps=1"]
    cli("train", *options, "--weights-key", "student", "--output", "new.safetensors")
    info = read_header(Path("new.safetensors"))
    assert info.backbone_weights == digest("resnet18", "module.backbone.", file_digest(Path(file))), (
        "as release 1 had it"
    )
    assert model_of("caml", checkpoint="new.safetensors").config().weights_key == "student"
    with pytest.raises(InputError, match=r"\(student\), and weights.pth \(teacher\) has other"):
        model_of("caml", checkpoint="new.safetensors", weights_key="teacher")
    old = replace(info, model=replace(info.model, weights_key=""))
    write_checkpoint(Path("old.safetensors"), read_weights(Path("new.safetensors")), old)
    assert_is(1, trained("caml", checkpoint="old.safetensors"))


def test_a_refused_object_is_named():
    refused = cli(*RUN, "--method", "centroid", "--backbone", saved({"model": state(0), "rate": fractions.Fraction(1)}))
    assert refused.exit_code == 2 and "the Python object fractions.Fraction" in refused.stderr
    objects = saved({"model": state(0), "odd": np.array([print], dtype=object)}, "objects.pth")
    assert "not a file of plain tensors" in cli(*RUN, "--method", "centroid", "--backbone", objects).stderr
    assert argparse.Namespace not in torch.serialization.get_safe_globals()


def test_a_small_stem_is_refused_for_that():
    with pytest.raises(InputError, match="3×3 stem"):
        model_of("centroid", backbone=saved({"params": state(0) | {"conv1.weight": torch.zeros(64, 3, 3, 3)}}))


def test_a_simple_cnaps_resnet_must_be_told_its_range():
    encoder = Encoder("resnet18-cnaps", 32).eval()
    file = saved({"resnet_dict": encoder.body.state_dict()})
    for preprocess in (None, "native"):
        with pytest.raises(InputError, match=r"--pixel-mean 0\.5 --pixel-std 0\.5.*--pixel-mean 0 --pixel-std 1"):
            model_of("centroid", backbone=file, preprocess=preprocess)
    for mean, std, inputs in ((0.5, 0.5, 2 * IMAGES - 1), (0, 1, IMAGES)):
        found = built("centroid", backbone=file, pixel_mean=mean, pixel_std=std).embed(IMAGES, None)
        torch.testing.assert_close(found, encoder.body(inputs), atol=1e-4, rtol=1e-4)
    adapted = built("cnaps", preset="paper", backbone=file, pixel_mean=0, pixel_std=1, set={"stem": "simple-cnaps"})
    torch.testing.assert_close(adapted.embed(IMAGES, None), encoder.body(IMAGES), atol=1e-4, rtol=1e-4)
    with pytest.raises(InputError, match="stem runs with"):
        model_of("cnaps", preset="paper", backbone=file, pixel_mean=0.4, pixel_std=0.3)


def test_a_simple_cnaps_checkpoint_must_be_told_its_range():
    shapes = golden("simple_cnaps_film")["keys"]
    file = saved({key: torch.zeros(()).expand(shape) for key, shape in shapes.items()})
    with pytest.raises(InputError, match="--pixel-mean 0 --pixel-std 1"):
        model_of("cnaps", preset="paper", checkpoint=file)
    for told in ({"pixel_mean": 0, "pixel_std": 1}, {"set": {"stem": "simple-cnaps"}}):
        assert model_of("cnaps", preset="paper", checkpoint=file, **told).settings.stem == "simple-cnaps"


@pytest.mark.parametrize("film", [{}, {"film": True}])
def test_cnaps_without_adaptation_is_its_plain_backbone(film):
    stored = weights(golden("cnaps_no_adaptation")["keys"])
    instance = load(model_of("cnaps", preset="paper", checkpoint=saved(stored), set=film), 0, CPU)
    plain, images = Encoder("resnet18-cnaps", 84).eval(), pictures(range(4), 84)
    plain.body.load_state_dict(
        {key[18:]: value for key, value in stored.items() if key.startswith("feature_extractor.")}
    )
    torch.testing.assert_close(instance.embed(instance.adapt(images), images), plain(images), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", ["photos", "characters"])
def test_pscos_last_pth_gives_the_authors_cosines(kind):
    case = golden("psco")[kind]
    file = saved({"model": weights(case["keys"]), "epoch": 400, **ODDS}, "last.pth")
    method = trained("psco", preset="paper", checkpoint=file, set={"adaptation": "never"})
    images = pictures(range(16), case["image_size"])[:, [0, 0, 0] if kind == "characters" else [0, 1, 2]]
    assert method.image_size == case["image_size"]
    assert_within(1e-5, scores(method, images[case["support"]], case["labels"], images[case["query"]]), case["cosines"])


@pytest.mark.parametrize(
    ("method", "options", "steps"),
    [
        ("psco", lambda: {"train_on": PHOTOS}, [transforms.Resize(84, Image.BICUBIC), transforms.CenterCrop(84)]),
        ("psco", lambda: {"train_on": PHOTOS, "preprocess": "squash"}, [transforms.Resize((84, 84))]),
        ("beclr", lambda: {"checkpoint": saved(state(0))}, [transforms.Resize(256), transforms.CenterCrop(224)]),
    ],
)
def test_test_images_get_the_authors_resize_and_crop(method, options, steps):
    originals = [Image.fromarray(picture(number, *shape)) for number, shape in enumerate([(90, 131), (301, 260)])]
    model = model_of(method, preset="paper", dataset="digits", **options())
    found = resized_by(images_of(originals), model.resizing).pixels([0, 1], model.image_size)
    expected = [transforms.Compose([*steps, transforms.PILToTensor()])(image) for image in originals]
    assert torch.equal(torch.from_numpy(found), torch.stack(expected))


def test_camelus_paper_preset_has_five_queries_in_each_class():
    method = built("camelu", preset="paper", backbone="resnet18.a1_in1k", image_size=32, set={"layers": 1})
    task = method.pseudo_task(images_of([Image.fromarray(picture(n, 32, 32)) for n in range(9)]), 1, 25)
    assert task.query_labels[0].bincount().tolist() == [5] * 5


def test_what_is_cached_or_stored_follows_the_umask(new_cache):
    before = os.umask(0o002)
    try:
        fsbench.run("camelu", preset="smoke", set={"steps": 1}, dataset="glyphs", shots=1, episodes=2)
    finally:
        os.umask(before)
    files = [path for root in (new_cache, Path("results")) for path in root.rglob("*") if path.is_file()]
    assert {path.stat().st_mode & 0o777 for path in files} == {0o664}
    assert {"checkpoints", "features", "banks"} <= {part for path in files for part in path.parts}
