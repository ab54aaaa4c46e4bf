"""A file's every tensor is used, or is a known head, or the file is refused. Nothing about its inputs is guessed."""

from dataclasses import replace
from pathlib import Path

import pytest
import timm
import torch

import fsbench
from fsbench.config import ModelSources
from fsbench.core.cache import digest, file_digest
from fsbench.core.errors import InputError
from fsbench.datasets.loading import DatasetLoader
from fsbench.methods.api import registry
from fsbench.methods.api.backbone import IMAGENET
from fsbench.methods.backbones.networks import Choice
from fsbench.methods.backbones.recorded import find_again
from fsbench.plan.resolving import open_model
from helpers import built, cli, cli_rows, model_of

ROW = torch.ones(4, 64)
TOLD = {"pixel_mean": IMAGENET.mean, "pixel_std": IMAGENET.std}


@pytest.fixture
def shallow(monkeypatch, empty_cache):
    """Published architectures, with one block."""
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda *given, **options: create(*given, **options, depth=1))


def vit(prefix="", name="test_vit", **options):
    return {prefix + key: value for key, value in timm.create_model(name, **options).state_dict().items()}


def saved(content, name="own.pth"):
    torch.save(content, name)
    return name


def assert_runs_as(model, named):
    size, config = model.patch_embed.img_size[0], model.pretrained_cfg
    images = torch.rand(1, 3, size, size)
    inputs = (images - torch.tensor(config["mean"])[:, None, None]) / torch.tensor(config["std"])[:, None, None]
    expected = model.eval().forward_head(model.forward_features(inputs), pre_logits=True)
    torch.testing.assert_close(built("centroid", backbone=named).embed(images, None), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("content", "stray"),
    [
        (lambda: vit() | {"register_tokens": ROW}, "register_tokens"),
        (lambda: vit() | {"blocks.0.attn.qkv.lora_A.weight": ROW}, "lora_A"),
        (lambda: vit() | {"blocks.0.side.fc1.weight": ROW}, "side"),
        (lambda: vit() | {"fc_norm.weight": ROW}, "fc_norm"),
        (lambda: vit("backbone.") | {"prompt_embeddings": ROW}, "prompt_embeddings"),
        (lambda: vit("backbone.") | {"normalize.mean": ROW}, "normalize"),
        (lambda: {"model": vit(), "lora": {"0.A": ROW}}, "lora"),
        (lambda: {"model": vit(), "film": {"0.weight": ROW}}, "film"),
    ],
)
def test_a_tensor_that_would_be_left_out_is_named(content, stray):
    refused = cli("run", "--method", "centroid", "--backbone", f"test_vit:{saved(content())}")
    assert refused.exit_code == 2 and stray in refused.stderr and not Path("results").exists()


@pytest.mark.parametrize(
    "content",
    [
        lambda: vit() | dict.fromkeys(["mask_token", "decoder_norm.weight", "decoder_blocks.0.mlp.fc1.weight"], ROW),
        lambda: vit("module.backbone.") | dict.fromkeys(["module.projection_head.0.weight", "module.queue"], ROW),
        lambda: vit("0.") | {"1.weight": ROW},
        lambda: {"model": vit(), "classifier": {"weight": ROW}, "rng_state": ROW, "history": {"accuracy": ROW}},
    ],
)
def test_heads_and_the_state_of_training_need_no_option(content, caplog):
    assert built("centroid", backbone=f"test_vit:{saved(content())}").backbone.width == 64 and not caplog.text


def test_naming_the_network_excuses_an_unknown_head_and_no_adapter():
    named = f"test_vit:{saved(vit('body.') | {'out.weight': ROW})}"
    with pytest.raises(InputError, match="add --weights-key body"):
        model_of("centroid", backbone=named)
    record = model_of("centroid", backbone=named, weights_key="body").config()
    assert open_model(registry.find("centroid"), record, 5, DatasetLoader()).config() == record
    with pytest.raises(InputError, match="holds an adapter"):
        model_of("centroid", backbone=f"test_vit:{saved(vit('body.') | {'lora.A': ROW})}", weights_key="body")


def test_an_authors_resnet_checkpoint_with_more_than_heads_is_refused():
    file = saved(vit(name="resnet18") | {"attention.weight": ROW})
    with pytest.raises(InputError, match=r"unexpected key attention\.weight"):
        model_of("simclr", preset="paper", checkpoint=file)


def test_dinov2s_registers_are_used_or_refused(shallow):
    state = vit(name="vit_small_patch14_dinov2") | {"mask_token": ROW, "register_tokens": torch.randn(1, 4, 384)}
    name, file = "vit_small_patch14_reg4_dinov2", saved(state)
    with pytest.raises(InputError, match="register_tokens"):
        model_of("centroid", backbone=f"vit_small_patch14_dinov2:{file}")
    assert_runs_as(timm.create_model(name, pretrained=True, pretrained_cfg_overlay={"file": file}), f"{name}:{file}")
    with pytest.raises(InputError, match="extra_tokens"):
        model_of("centroid", backbone=f"{name}:{saved(state | {'extra_tokens': ROW})}")


@pytest.mark.parametrize("options", [{"global_pool": "avg", "num_classes": 7}, {"img_size": 64}])
def test_a_vit_that_pools_by_the_mean_or_has_another_size_loads(options):
    model = timm.create_model("test_vit", **options)
    assert_runs_as(model, f"test_vit:{saved({'model': model.state_dict(), 'epoch': 9})}")


@pytest.mark.parametrize("kind", ["vit_small_patch16_224", "vit_tiny_patch16_224"])  # timm has no tiny DINO
def test_a_vit_must_be_told_its_normalisation_whatever_its_file_is_called(kind, shallow):
    file = saved({"teacher": vit(name=kind)}, "dino.pth")
    with pytest.raises(InputError, match=r"--pixel-mean 0\.5 --pixel-std 0\.5.*--pixel-mean 0\.485"):
        model_of("centroid", backbone=f"{kind}:{file}")
    images = torch.rand(1, 3, 224, 224)
    told, tagged = (
        built("centroid", backbone=f"{kind}:{file}", **TOLD),
        built("centroid", backbone=f"{kind}.dino:{file}"),
    )
    assert torch.equal(told.embed(images, None), tagged.embed(images, None))
    for recorded in (
        tagged.backbone,
        model_of("centroid", backbone=f"{kind}:{file}", pixel_mean=0.5, pixel_std=0.5).backbone,
    ):
        again = find_again(Choice(f"{kind}:{file}", "native"), "smoke", None, recorded.digest)
        assert (again.digest, again.normalisation) == (recorded.digest, recorded.normalisation)


def test_a_clip_file_must_be_told_its_activation(shallow):
    kind = "vit_base_patch32_clip_224"
    file = saved(vit(name=kind))
    with pytest.raises(InputError, match=r"quickgelu_224:own\.pth.*224:own\.pth\+gelu"):
        model_of("centroid", backbone=f"{kind}:{file}")
    assert model_of("centroid", backbone=f"{kind}.openai:{file}").backbone.activation == "QuickGELU"
    with pytest.raises(InputError, match=r"\+gelu has no effect"):
        model_of("centroid", backbone="resnet18.a1_in1k+gelu")


def test_a_stored_model_keeps_a_reading_that_is_now_refused(caplog):
    named = f"test_vit:{saved(vit() | {'register_tokens': ROW})}"
    recorded = digest("test_vit", "", file_digest(Path("own.pth")))
    assert find_again(Choice(named, "squash"), "smoke", 32, recorded).width == 64
    assert "runs without its register_tokens" in caplog.text
    with pytest.raises(InputError, match="register_tokens"):
        model_of("centroid", backbone=named, preprocess="squash", image_size=32)


def test_a_normalisation_is_hashed_recorded_and_kept():
    named = f"test_vit:{saved(vit())}"
    own, same, other = (
        model_of("centroid", backbone=named, **told).config()
        for told in ({}, {"pixel_mean": 0.5, "pixel_std": 0.5}, TOLD)
    )
    assert own == same != other
    assert (
        open_model(
            registry.find("centroid"), replace(other, sources=ModelSources(backbone=named)), 5, DatasetLoader()
        ).config()
        == other
    )

    model = ["--method", "caml", "--backbone", named]
    trained = ["--preset", "smoke", "--set", "steps=1", "--image-size", 32, "--pixel-mean", 0.25, "--pixel-std", 0.75]
    assert cli("train", *model, *trained, "--output", "caml.safetensors").exit_code == 0
    again = ["run", *model, "--checkpoint", "caml.safetensors", "--dataset", "digits", "--shots", 1, "--episodes", 2]
    assert {row["pixel_mean"] for row in cli_rows(*again)} == {"0.25,0.25,0.25"}
    assert "trained with --pixel-mean 0.25" in cli(*again, "--pixel-mean", 0, "--pixel-std", 1).stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"pixel_mean": 0.5}, "go together"),
        ({"pixel_mean": "0.5,0.5", "pixel_std": 1}, "or three"),
        ({"pixel_mean": "nan", "pixel_std": 1}, "finite"),
        ({"pixel_mean": 0, "pixel_std": 0}, "above 0"),
        ({"pixel_mean": 123.7, "pixel_std": 58.4}, "by 255"),
        ({"pixel_mean": 0, "pixel_std": 1, "method": "protonet"}, "no effect"),
    ],
)
def test_a_normalisation_that_cannot_be_meant_is_refused(options, cause):
    with pytest.raises(fsbench.FsbenchError, match=cause):
        model_of(**{"method": "centroid"} | options)
