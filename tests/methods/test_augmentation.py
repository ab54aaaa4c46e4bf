"""The batched augmentations against torchvision's and timm's, which take one image at a time."""

import itertools
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from timm.data import auto_augment as timm_augment
from torch.nn import functional
from torchvision.transforms import v2

from fake_device import fake_device
from fsbench.methods.builtin import umtra
from fsbench.methods.builtin.beclr import BECLRLearner, BECLRSettings
from fsbench.methods.toolkit import image_ops, policies
from fsbench.methods.toolkit.seeding import seeded
from fsbench.methods.toolkit.settings import ViewSettings
from fsbench.methods.toolkit.views import shift, strong_view, weak_view

TIMM = timm_augment.rand_augment_transform("rand-n2-p0.5-m10-mstd0.5", {"img_mean": (124, 116, 104)})
both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.uint8], ids=["floats", "bytes"])


@pytest.fixture(autouse=True)
def fixed_draws():
    with seeded(0):
        yield


def pictures(dtype=torch.float32):
    """Not square, and large enough to be equalised: noise over two ranges, a grey picture and a flat one."""
    images = torch.rand(4, 3, 22, 30)
    images[1], images[2], images[3] = 0.2 + 0.5 * images[1] ** 2, images[2, :1].clone(), 0.4
    return v2.functional.to_dtype(images, dtype, scale=True)


def assert_same(found, expected, mean=0.1):
    """Floats agree to rounding. Bytes differ by a level at most, and by `mean` levels on average."""
    expected = torch.stack(expected)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5 if found.is_floating_point() else 1)
    assert (found.float() - expected).abs().mean() <= mean


def through_pil(transform, image):
    return torch.from_numpy(np.array(transform(Image.fromarray(image.permute(1, 2, 0).numpy())))).permute(2, 0, 1)


@both_dtypes
@pytest.mark.parametrize("name", sorted({*v2.RandAugment._AUGMENTATION_SPACE, *v2.AutoAugment._AUGMENTATION_SPACE}))
@pytest.mark.parametrize("negated", [False, True])
def test_each_step_of_a_policy_is_torchvisions(monkeypatch, name, dtype, negated):
    """The policies' shears, like these, put no source halfway between two pixels, where rounding would decide."""
    images, levels, policy = pictures(dtype), [9, 3, 7, 8], v2.AutoAugment()
    scale, signed = (v2.RandAugment._AUGMENTATION_SPACE | policy._AUGMENTATION_SPACE)[name]
    magnitudes = scale(10, 22, 30)
    magnitudes = torch.zeros(4) if magnitudes is None else magnitudes[levels] * (-1 if signed and negated else 1)
    expected = [
        policy._apply_image_or_video_transform(image.clone(), name, magnitude, policy.interpolation, policy._fill)
        for image, magnitude in zip(images, magnitudes.tolist(), strict=True)
    ]
    monkeypatch.setattr(policies, "with_chance", lambda _, chances: chances > (0 if negated else 0.5))
    policies._take_steps(images, [(name, 1.0, level) for level in levels], torch.arange(4), bins=10)
    assert_same(images, expected)


@both_dtypes
def test_hue_is_torchvisions(dtype):
    images, turns = pictures(dtype), [0.07, -0.5, 0.3, -0.1]
    assert_same(image_ops.hue(images, torch.tensor(turns)), list(map(v2.functional.adjust_hue, images, turns)))


@pytest.mark.parametrize("size", [1, 3, 23])
def test_blur_is_torchvisions(size):
    images, sigmas = pictures(), [2.0, 0.1, 0.7, 1.0]
    expected = [v2.functional.gaussian_blur(image, size, sigma) for image, sigma in zip(images, sigmas, strict=True)]
    assert_same(image_ops.blur(images, torch.tensor(sigmas), size), expected)


def test_a_resized_crop_is_torchvisions():
    """On a CPU, torchvision rounds after each axis."""
    images, boxes = pictures(torch.uint8), torch.tensor([[3, 1, 20, 19], [0, 0, 30, 22], [5, 6, 25, 16], [1, 1, 9, 9]])
    expected = [
        v2.functional.resized_crop(image, y, x, height, width, [22, 30])
        for image, (x, y, width, height) in zip(images, boxes.tolist(), strict=True)
    ]
    assert_same(image_ops.resized_crop(images, *boxes.float().split(2, dim=1)), expected, mean=0.15)


@pytest.mark.parametrize("operation", TIMM.ops, ids=lambda operation: operation.name)
def test_each_of_timms_operations_is_pils(monkeypatch, operation):
    cases = list(itertools.product([1.0, 0.93, 0.71], [1, -1], [False, True]))
    images, expected = pictures(torch.uint8), []
    for level, sign, cubic in cases:
        monkeypatch.setattr(timm_augment, "_randomly_negate", lambda value, sign=sign: sign * value)
        amounts = operation.level_fn(10 * level, operation.hparams) if operation.level_fn else ()
        options = operation.kwargs | {"resample": Image.BICUBIC if cubic else Image.BILINEAR}
        expected += [through_pil(lambda x, a=amounts, o=options: operation.aug_fn(x, *a, **o), one) for one in images]
    views = images.repeat(len(cases), 1, 1, 1)
    draws = (torch.tensor(values).repeat_interleave(len(images)) for values in zip(*cases, strict=True))
    policies._operate(views, np.full(len(views), operation.name.removesuffix("Rel")), *draws)
    assert_same(views, expected, mean=0.01)


def test_a_shift_cuts_each_image_from_its_padded_self():
    images = pictures()
    with seeded(1):
        corners = torch.randint(7, (4, 2)).tolist()
    with seeded(1):
        views = shift(images, 3)
    for view, padded, (y, x) in zip(views, functional.pad(images, [3] * 4), corners, strict=True):
        assert torch.equal(view, padded[:, y : y + 22, x : x + 30])


def test_without_colour_a_strong_view_draws_only_its_two_chances():
    images, settings = pictures(), ViewSettings(jitter_chance=0, grey_chance=0)
    with seeded(1):
        expected = weak_view(images, settings), [torch.rand(4) for _ in range(3)][-1]
    with seeded(1):
        assert all(map(torch.equal, (strong_view(images, settings), torch.rand(4)), expected))


def test_jitter_takes_the_24_orders_equally_often(monkeypatch):
    for digit, name in enumerate(["brightness", "contrast", "saturation", "hue"], start=1):
        monkeypatch.setattr(image_ops, name, lambda images, _, digit=digit: 10 * images + digit)
    orders, counts = policies.colour_jitter(torch.zeros(4800, 1, 1, 1), [0.1] * 4, 1.0).unique(return_counts=True)
    assert [str(int(order)) for order in orders] == list(map("".join, itertools.permutations("1234")))
    assert stats.chisquare(counts).pvalue > 0.001


def test_crop_boxes_are_drawn_as_torchvision_draws_them():
    crop, image = v2.RandomResizedCrop(32, scale=(0.64, 1.0)), torch.zeros(3, 32, 32)
    boxes = [crop.make_params([image]) for _ in range(2000)]
    expected = torch.tensor([[box[key] for key in ("left", "top", "width", "height")] for box in boxes])
    assert agreement(torch.cat(umtra._crop_boxes(8000, 32), dim=1), expected) > 0.001


def beclr_views(images, **changes):
    return BECLRLearner._views(SimpleNamespace(settings=BECLRSettings(**changes)), images)


def one_by_one(*transforms):
    return lambda images: torch.stack([v2.Compose(transforms)(image) for image in images])


def timm_one(image):
    return through_pil(TIMM, (255 * image).round().byte()) / 255


def plain_beclr(rand_augment):
    colours = v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8), v2.RandomGrayscale(0.2)
    heavy = v2.RandomApply([v2.GaussianBlur(3, (0.1, 2.0))], 0.5), rand_augment, v2.RandomVerticalFlip()
    return lambda images: one_by_one(*colours, *heavy)(weak_view(images, ViewSettings()))


def plain_umtra(images):
    views = one_by_one(
        v2.ToDtype(torch.uint8, scale=True),
        v2.AutoAugment(v2.AutoAugmentPolicy.CIFAR10),
        v2.RandomHorizontalFlip(),
        v2.RandomResizedCrop(images.shape[-1], scale=(0.64, 1.0)),
        v2.RandomRotation(15),
        v2.ColorJitter(0.2, 0.2, 0.2, 0.05),
        v2.ToDtype(torch.float32, scale=True),
    )(images)
    return shift(views, 1)


# The batched pipeline and its per-image equivalent.
PIPELINES = {
    "jitter": (
        partial(policies.colour_jitter, strengths=(0.4, 0.3, 0.2, 0.1), chance=0.8),
        one_by_one(v2.RandomApply([v2.ColorJitter(0.4, 0.3, 0.2, 0.1)], 0.8)),
    ),
    "RandAugment": (policies.rand_augment, one_by_one(v2.RandAugment(2, 10))),
    "AutoAugment": (policies.auto_augment, one_by_one(v2.AutoAugment(v2.AutoAugmentPolicy.CIFAR10))),
    "timm": (policies.timm_rand_augment, one_by_one(timm_one)),
    "beclr": (partial(beclr_views, rand_augment="timm"), plain_beclr(timm_one)),
    "umtra": (partial(umtra.auto_augment_and_shift, shift_share=0.05), plain_umtra),
}


def figures_of(pipeline, count):
    """[count,F]: colours, layout, roughness and black of the views of one picture, in quarters of a byte's level."""
    with seeded("picture"):
        ramp = torch.linspace(0, 1, 20)
        picture = torch.stack(
            [0.4 + 0.4 * ramp.expand(20, 20), 0.2 + 0.4 * ramp.expand(20, 20).T, ramp.outer(ramp) / 3]
        )
        picture = (255 * (picture + 0.15 * torch.rand(3, 20, 20))).round() / 255
    views = pipeline(picture.repeat(count, 1, 1, 1))
    parts = [
        functional.avg_pool2d(views, 10),
        views.std(dim=(2, 3)),
        views.std(dim=1).mean(dim=(1, 2)),
        *(views.diff(dim=axis).abs().mean(dim=(1, 2, 3)) for axis in (2, 3)),
        (views == 0).float().mean(dim=(1, 2, 3)),
    ]
    return (1020 * torch.cat([part.reshape(count, -1) for part in parts], dim=1)).round()


def agreement(found, expected):
    """The least p-value of the columns' Kolmogorov-Smirnov tests, with Bonferroni's correction."""
    return found.shape[1] * stats.ks_2samp(found, expected, method="asymp").pvalue.min()


def test_timms_draws_have_its_operations_and_chances(monkeypatch):
    """Finer than a comparison of views, in which one operation of 15, or the resampling, counts for little."""
    layers = []
    monkeypatch.setattr(policies, "_operate", lambda _, *draws, **more: layers.append([*draws, *more.values()]))
    policies.timm_rand_augment(torch.zeros(9000, 3, 1, 1))
    assert len(layers) == TIMM.num_layers
    names, levels, signs, cubic = map(np.concatenate, zip(*layers, strict=True))
    shares = {operation.name.removesuffix("Rel"): operation.prob / len(TIMM.ops) for operation in TIMM.ops}
    assert {name: (names == name).mean() for name in shares} == pytest.approx(shares, abs=0.005)
    assert (layers[0][0] == layers[1][0]).mean() == pytest.approx(1 / 4 + 1 / 60, abs=0.02)
    assert [signs.mean(), cubic.mean(), (levels == 1).mean()] == pytest.approx([0, 0.5, 0.5], abs=0.025)
    assert stats.kstest(10 - 10 * levels[levels < 1], stats.halfnorm(scale=0.5).cdf).pvalue > 0.001


@pytest.mark.parametrize("name", PIPELINES)
def test_a_pipeline_has_the_per_image_distribution_and_a_wrong_one_shows(name):
    batched, plain = PIPELINES[name]
    expected = figures_of(plain, 500)
    assert agreement(figures_of(batched, 1500), expected) > 0.001

    def skipping_a_quarter(images):
        return torch.cat([batched(images[:900].clone()), images[900:]])

    assert agreement(figures_of(skipping_a_quarter, 1200), expected) < 0.001


ON_DEVICE = {
    "strong": partial(strong_view, settings=ViewSettings(distortion=1.0)),
    "beclr": beclr_views,
    "beclr-timm": PIPELINES["beclr"][0],
    "umtra": PIPELINES["umtra"][0],
    "ink": partial(umtra.drop_and_shift, drop_chance=0.5, shift_share=0.2),
}


@pytest.mark.parametrize("name", ON_DEVICE)
def test_a_device_makes_the_cpus_views_without_a_sync_or_more_calls_for_more_images(monkeypatch, name):
    """The batches are large enough that every operation is drawn. Only the CPU works in pieces."""
    monkeypatch.setattr(image_ops, "_CPU_PIECE", 100 * 3 * 4 * 4)
    counts = []
    for count in (3000, 1500):
        images = torch.rand(count, 3, 4, 4)
        with seeded(1), fake_device("mps") as device:
            there = images.to("mps")
            views = ON_DEVICE[name](there)
            counts.append(device.counts.copy())
            assert views.device.type == "mps" and torch.equal(there.cpu(), images)
    assert counts[0] == counts[1] and counts[0]["sync"] == 0
    with seeded(1):
        assert ((ON_DEVICE[name](images) - views).abs() > 1e-5).float().mean() < 1e-3
