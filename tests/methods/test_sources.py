"""Each source of weights gives its own library's features, from the same image files."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import open_clip
import pytest
import timm
import torch
import transformers
from huggingface_hub import errors
from PIL import Image
from safetensors.torch import load_file, save_file
from torchvision import models, transforms

import fsbench
from fsbench.config import ModelSources
from fsbench.datasets.loading import DatasetLoader
from fsbench.evaluate import shared_features
from fsbench.methods.api import registry
from fsbench.methods.backbones import transformers_models
from fsbench.methods.backbones.pretraining import lineage_of_repository
from fsbench.plan.resolving import open_model
from golden import golden, picture, weights
from helpers import OnFeatures, cli, cli_rows, instance_of, model_of, split_of

TINY = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
VISION, TEXT = (
    TINY | {"image_size": 32, "patch_size": 8},
    TINY | {"vocab_size": 9, "bos_token_id": 0, "eos_token_id": 1},
)
SQUARE = {"height": 32, "width": 32}
CROPPED = {"size": {"shortest_edge": 37}, "crop_size": SQUARE}


@pytest.fixture
def photos():
    """Wide, tall, square and tiny, with fine detail that any other resize would change."""
    for number, shape in enumerate([(50, 81), (77, 46), (64, 64), (20, 23)]):
        Path("photos", str(number % 2)).mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(number).integers(0, 256, (*shape, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(Path("photos", str(number % 2), f"{number}.png"))
    images = split_of("photos").data.images
    return images, [Image.open(Path("photos", name)) for name in images.names(range(4))]


def assert_gives(expected, photos, **options):
    found = shared_features(instance_of("centroid", **options), photos[0], np.arange(4))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert expected.std(dim=0).mean() > 1e-3, "these features hardly depend on the image"


@torch.no_grad()
def by_timm(model, photos):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return model.eval().forward_head(
        model.forward_features(torch.stack(list(map(transform, photos[1])))), pre_logits=True
    )


@pytest.fixture
def hub(monkeypatch, tmp_path, empty_cache):
    """A folder that stands in for the hub: hub/OWNER/NAME holds a repository's files."""

    def files(repository):
        if not (tmp_path / "hub" / repository).is_dir():
            raise errors.RepositoryNotFoundError("404", response=response(404))
        return [path.name for path in (tmp_path / "hub" / repository).iterdir()]

    monkeypatch.setattr(huggingface_hub, "list_repo_files", files)
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda repository, file: tmp_path / "hub" / repository / file
    )
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda repository, file: None)
    return tmp_path / "hub"


def response(status):
    return SimpleNamespace(status_code=status, headers={}, request=None)


def test_a_published_timm_model_runs_as_timm_runs_it_and_a_presets_is_squashed(photos):
    expected = by_timm(timm.create_model("resnet18.a1_in1k", pretrained=True), photos)
    assert_gives(expected, photos, backbone="resnet18.a1_in1k")
    assert (model_of("centroid").preprocess, model_of("centroid").image_size) == ("squash", 32)


@pytest.mark.parametrize("weights", ["model.safetensors", "pytorch_model.bin"])
def test_a_timm_repository_with_sizes_and_a_normalisation_of_its_own(weights, hub, photos):
    inputs = {"input_size": (3, 64, 64), "mean": (0.1, 0.2, 0.3), "crop_pct": 0.8, "interpolation": "bilinear"}
    model = timm.create_model("test_vit", depth=2, img_size=64, pretrained_cfg_overlay=inputs)
    (hub / "me/mine").mkdir(parents=True)
    arguments = {"model_args": {"depth": 2, "img_size": 64}, "safe_serialization": weights == "model.safetensors"}
    timm.models.save_for_hf(model, hub / "me/mine", **arguments)
    for named in ("hf-hub:me/mine", "me/mine", hub / "me/mine", hub / "me/mine" / weights):
        assert_gives(by_timm(model, photos), photos, backbone=named)


@pytest.mark.parametrize("pool", ["avg", "max"])
def test_a_saved_timm_model_keeps_its_pooling(pool, photos):
    model = timm.create_model("test_resnet", num_classes=7, global_pool=pool)
    Path("mine").mkdir()
    timm.models.save_for_hf(model, "mine", safe_serialization=True)
    assert_gives(by_timm(model, photos), photos, backbone="mine")


@pytest.mark.parametrize("named", ["./mien", "../mien", "mien/", "/mien/x", "my--models/mien"])
def test_a_missing_folder_is_named(named):
    refused = cli("run", "--method", "centroid", "--backbone", named)
    assert refused.exit_code == 2 and "mien" in refused.stderr and "folder" in refused.stderr


def one_layer_clip(hub, monkeypatch, name, patch):
    """OpenAI's repositories serve only open_clip's file."""
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda *given, **options: create(*given, **options, depth=1))
    vision, text = (
        {"layers": 1, "width": 768, "patch_size": patch},
        {"layers": 1, "width": 8, "heads": 1, "vocab_size": 9},
    )
    (hub / "timm" / name).mkdir(parents=True)
    save_file(open_clip.CLIP(512, vision, text).state_dict(), hub / "timm" / name / "open_clip_model.safetensors")
    return hub / "timm" / name / "open_clip_model.safetensors"


def test_a_timm_name_whose_repository_serves_only_open_clips_file_gets_quick_gelu(hub, photos, monkeypatch):
    name = "vit_base_patch32_clip_224.openai"
    file = one_layer_clip(hub, monkeypatch, name, 32)
    quick = name.replace("_clip_", "_clip_quickgelu_")
    for named, own, activation in ((name, quick, "QuickGELU"), (f"{name}+gelu", name, "GELU")):
        model = timm.create_model(own, pretrained=True, pretrained_cfg_overlay={"file": str(file)})
        assert_gives(by_timm(model, photos), photos, backbone=named)
        assert instance_of("centroid", backbone=named).preprocessing()["activation"] == activation
    stored = replace(model_of("centroid", backbone=f"{name}+gelu").config(), sources=ModelSources(backbone=name))
    again = open_model(registry.find("centroid"), stored, 5, DatasetLoader())
    assert again.config() == stored and again.backbone.activation == "GELU"


def test_camls_published_file_takes_clip_with_the_authors_transform(hub, monkeypatch):
    case, name = golden("caml_logits"), "vit_base_patch16_clip_224.openai"
    one_layer_clip(hub, monkeypatch, name, 16)
    torch.save(weights(case["keys"]), "model.pth")
    episode = {"dataset": "digits", "shots": 1, "queries": 1, "episodes": 1}
    row = fsbench.run("caml", checkpoint="model.pth", set={"heads": 16}, **episode).iloc[0]
    assert (row.backbone, row.image_size, row.preprocess) == (name, 224, "native")
    theirs = case["test_transform"][name]
    assert [row.pixel_mean, row.pixel_std] == [",".join(map(str, theirs[key])) for key in ("mean", "std")]
    resize = transforms.Resize(theirs["resize_shorter_side"], transforms.InterpolationMode(theirs["interpolation"]))
    image = Image.fromarray(picture(0, 90, 130))
    for backbone in (None, name):
        model = model_of("caml", preset="paper", checkpoint="model.pth", backbone=backbone, set={"heads": 16})
        found = model.resizing(image, 224)
        assert model.backbone.activation == "GELU"
        assert np.array_equal(found.transpose(1, 2, 0), transforms.CenterCrop(theirs["centre_crop"])(resize(image)))


FAMILIES = {
    "resnet": lambda: (
        transformers.ResNetForImageClassification(
            transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
        ),
        transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.875, resample=3),
        lambda model, inputs: model.resnet(**inputs).pooler_output.flatten(1),
    ),
    "vit": lambda: (
        transformers.ViTForImageClassification(transformers.ViTConfig(**VISION)),
        transformers.ViTImageProcessor(size=SQUARE),
        lambda model, inputs: model.vit(**inputs).last_hidden_state[:, 0],
    ),
    "dinov2": lambda: (
        transformers.Dinov2Model(transformers.Dinov2Config(**VISION)),
        transformers.BitImageProcessor(**CROPPED),
        lambda model, inputs: model(**inputs).pooler_output,
    ),
    "dinov3": lambda: (
        transformers.DINOv3ViTModel(transformers.DINOv3ViTConfig(**VISION)),
        transformers.DINOv3ViTImageProcessor(size=SQUARE),
        lambda model, inputs: model(**inputs).pooler_output,
    ),
    "clip": lambda: (
        transformers.CLIPModel(transformers.CLIPConfig(vision_config=VISION, text_config=TEXT, projection_dim=16)),
        transformers.CLIPImageProcessor(**CROPPED),
        lambda model, inputs: model.visual_projection(model.vision_model(**inputs).pooler_output),
    ),
    "clip-vision": lambda: (
        transformers.CLIPVisionModelWithProjection(transformers.CLIPVisionConfig(**VISION, projection_dim=16)),
        transformers.CLIPImageProcessor(**CROPPED),
        lambda model, inputs: model(**inputs).image_embeds,
    ),
    "efficientnet": lambda: (
        transformers.EfficientNetModel(
            transformers.EfficientNetConfig(
                width_coefficient=0.1, depth_coefficient=0.1, hidden_dim=128, initializer_range=0.4
            )
        ),
        transformers.EfficientNetImageProcessor(size=SQUARE, include_top=True),
        lambda model, inputs: model(**inputs).pooler_output,
    ),
    "siglip": lambda: (
        transformers.SiglipModel(transformers.SiglipConfig(vision_config=VISION, text_config=TEXT)),
        transformers.SiglipImageProcessor(size=SQUARE),
        lambda model, inputs: model.vision_model(**inputs).pooler_output,
    ),
}


def saved_family(family, folder, **options):
    torch.manual_seed(0)
    model, processor, features = FAMILIES[family]()
    if family == "efficientnet":  # which loses the image until its batch norms fit
        for norm in (module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)):
            norm.momentum = 1
            torch.nn.init.ones_(norm.weight)
        model(torch.randn(16, 3, 32, 32))
    model.save_pretrained(folder, **options)
    processor.save_pretrained(folder)
    return model.eval(), processor, features


@pytest.mark.parametrize("family", FAMILIES)
def test_a_transformers_model(family, hub, photos):
    model, processor, features = saved_family(
        family, hub / "me/mine", max_shard_size="20KB" if family == "vit" else "1GB"
    )
    with torch.no_grad():
        expected = features(model, processor(photos[1], return_tensors="pt"))
    for named in ("me/mine", hub / "me/mine", type(model).from_pretrained(hub / "me/mine")):
        assert_gives(expected, photos, backbone=named)
    larger = shared_features(instance_of("centroid", backbone="me/mine", image_size=48), photos[0], np.arange(4))
    assert larger.shape == expected.shape and not torch.allclose(larger, expected, atol=1e-4)


def test_dinov2_under_native_is_its_librarys(photos):
    name = "facebook/dinov2-small"
    inputs = transformers.AutoImageProcessor.from_pretrained(name)(photos[1], return_tensors="pt")
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(name)(**inputs).pooler_output
    assert_gives(expected, photos, backbone=name, preprocess="native")


def test_weights_that_a_library_would_fill_at_random_are_refused():
    saved_family("dinov2", "mine")
    state = load_file("mine/model.safetensors")
    save_file({key: value for key, value in state.items() if key != "layernorm.weight"}, "mine/model.safetensors")
    refused = cli("run", "--method", "centroid", "--backbone", "mine")
    assert refused.exit_code == 2 and "lacks the key layernorm.weight" in refused.stderr
    Path("mine/preprocessor_config.json").unlink()
    assert "normalisation is unknown" in cli("run", "--method", "centroid", "--backbone", "mine").stderr


def test_an_open_clip_model(hub, photos, monkeypatch):
    config = {
        "embed_dim": 16,
        "vision_cfg": {"image_size": 32, "layers": 1, "width": 64, "patch_size": 8},
        "text_cfg": {"layers": 1, "width": 8, "heads": 1, "vocab_size": 9},
    }
    inputs = {"mean": (0.5, 0.4, 0.3), "std": (0.5, 0.5, 0.5), "interpolation": "bilinear", "resize_mode": "shortest"}
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "Tiny", config)
    monkeypatch.setitem(
        open_clip.pretrained._PRETRAINED, "Tiny", {"web": inputs | {"hf_hub": "me/tiny/", "quick_gelu": True}}
    )
    (hub / "me/tiny").mkdir(parents=True)
    described = {"model_cfg": config | {"quick_gelu": True}, "preprocess_cfg": inputs}
    (hub / "me/tiny/open_clip_config.json").write_text(json.dumps(described))
    save_file(open_clip.create_model("Tiny").state_dict(), hub / "me/tiny/open_clip_model.safetensors")
    model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{hub / 'me/tiny'}")
    with torch.no_grad():
        expected = model.eval().encode_image(torch.stack(list(map(transform, photos[1]))))
    for named in ("open_clip:Tiny/web", "open_clip:hf-hub:me/tiny", "hf-hub:me/tiny", hub / "me/tiny"):
        assert_gives(expected, photos, backbone=named)
    assert "Choose from: web" in cli("run", "--method", "centroid", "--backbone", "open_clip:Tiny/wbe").stderr


def test_modules_from_python(photos):
    model = timm.create_model("test_vit")
    assert_gives(by_timm(model, photos), photos, backbone=model.train())
    assert_gives(by_timm(model, photos), photos, backbone=torch.nn.DataParallel(model).train())
    assert model.training and model.num_classes == 1000 and next(model.parameters()).requires_grad

    resnet, transform = models.resnet18(), models.ResNet18_Weights.IMAGENET1K_V1.transforms()
    body = torch.nn.Sequential(*list(resnet.eval().children())[:-1])
    with torch.no_grad():
        assert_gives(body(torch.stack(list(map(transform, photos[1])))).flatten(1), photos, backbone=resnet)
        pixels = torch.from_numpy(photos[0].pixels(range(4), 40)) / 255
        assert_gives(body(pixels).flatten(1), photos, backbone=body, image_size=40, pixel_mean=0, pixel_std=1)
        halves = {"pixel_mean": "0.5", "pixel_std": "0.5,0.5,0.5"}
        assert_gives(body(2 * pixels - 1).flatten(1), photos, backbone=body, image_size=40, **halves)
    with pytest.raises(fsbench.FsbenchError, match="--pixel-mean 0 --pixel-std 1"):
        fsbench.run("centroid", backbone=body)
    with pytest.raises(fsbench.FsbenchError, match=r"one tensor \[B, D\]"):
        fsbench.run("centroid", backbone=body[:-1], image_size=64, pixel_mean=0, pixel_std=1)


def test_a_module_is_known_by_its_weights_and_its_behaviour():
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 8), torch.nn.LeakyReLU(0.1))

    def run():
        options = {"backbone": module, "image_size": 8, "pixel_mean": 0, "pixel_std": 1}
        return fsbench.run("centroid", **options, dataset="digits", shots=1, episodes=30).iloc[0]

    rows = [run(), run()]
    module[2].negative_slope = -1.0
    rows.append(run())
    module[1].weight.data[0] = 0
    rows.append(run())
    assert len({row.backbone for row in rows}) == len(fsbench.load_results()) / 2 == 3 and rows[0].leakage == "unknown"
    assert rows[0].accuracy == rows[1].accuracy != rows[2].accuracy


def test_results_checkpoints_and_the_gate_keep_the_preprocessing():
    saved_family("clip", "mine")
    run = ["--method", "caml", "--backbone", "mine", "--preset", "smoke", "--set", "steps=2"]
    tested = ["--dataset", "digits", "--shots", 1, "--episodes", 20]
    native, control = cli_rows("run", *run, "--train-on", "glyphs", *tested)
    squashed, other_control = cli_rows("run", *run, "--train-on", "glyphs", *tested, "--preprocess", "squash")
    assert [row["preprocess"] for row in (native, control, squashed)] == ["native", "native", "squash"]
    mean, std = ([float(value) for value in native[key].split(",")] for key in ("pixel_mean", "pixel_std"))
    assert [*mean, *std] == pytest.approx([*open_clip.OPENAI_DATASET_MEAN, *open_clip.OPENAI_DATASET_STD], abs=1e-6)
    assert control["accuracy"] != other_control["accuracy"] and "SimpleShot (native)" in cli("table").stdout
    assert {row["change"] for row in cli_rows("check", "--baseline", "results")} == {"0.0000"}

    assert cli("train", *run, "--output", "caml.safetensors").exit_code == 0
    again = ["run", "--method", "caml", "--checkpoint", "caml.safetensors", *tested]
    assert [(row["accuracy"], row["preprocess"]) for row in cli_rows(*again)] == [
        (row["accuracy"], "native") for row in (native, control)
    ]
    assert "trained with --preprocess native" in cli(*again, "--preprocess", "squash").stderr


def test_training_images_are_resized_as_the_test_images_are(photos):
    seen = []

    class Looking(OnFeatures):
        def fit(self, data, context):
            seen.append(self.backbone.embed(torch.from_numpy(data.pixels(range(4), self.image_size)) / 255))

    saved_family("clip", "mine")
    fsbench.run(Looking, backbone="mine", train_on="photos", dataset="digits", shots=1, episodes=1, no_control=True)
    in_order = photos[0].in_content_order()
    torch.testing.assert_close(
        seen[0], shared_features(instance_of("centroid", backbone="mine"), in_order, np.arange(4))
    )


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        (errors.GatedRepoError("403", response=response(403)), "Accept its terms"),
        (errors.HfHubHTTPError("403", response=response(403)), "Check the spelling"),
        (errors.OfflineModeIsEnabled("offline"), "Go online"),
    ],
)
def test_a_model_that_cannot_be_had_has_its_remedy(error, remedy, hub, monkeypatch):
    def refuse(repository, file):
        raise error

    saved_family("vit", hub / "me/mine")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    for named, expected in (("me/mine", remedy), ("me/mien", "Check the spelling")):
        refused = cli("run", "--method", "centroid", "--backbone", named)
        assert refused.exit_code == 2 and expected in refused.stderr


@pytest.mark.parametrize(
    ("named", "module", "command"),
    [
        ("me/mine", "transformers", "pip install transformers"),
        ("open_clip:RN50/openai", "open_clip", "open_clip_torch"),
    ],
)
def test_a_missing_extra_is_named_before_any_weights_are_fetched(named, module, command, hub, monkeypatch):
    saved_family("vit", hub / "me/mine")
    fetched, download = [], huggingface_hub.hf_hub_download
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *file: fetched.append(file[1]) or download(*file))
    monkeypatch.setitem(sys.modules, module, None)
    refused = cli("run", "--method", "centroid", "--backbone", named)
    assert refused.exit_code == 2 and command in refused.stderr and "model.safetensors" not in fetched


def test_a_changed_configuration_is_not_answered_from_the_cache():
    saved_family("vit", "mine")
    shutil.copytree("mine", "other")
    config = json.loads(Path("other/preprocessor_config.json").read_text())
    Path("other/preprocessor_config.json").write_text(json.dumps(config | {"image_mean": [0, 0, 0]}))
    assert len({model_of("centroid", backbone=name).backbone.features_key for name in ("mine", "other")}) == 2


@pytest.mark.parametrize(
    ("repository", "declared", "undeclared"),
    [
        ("microsoft/resnet-50", ["ImageNet-1k"], False),
        ("google/vit-base-patch16-224", ["ImageNet-1k", "ImageNet-21k"], False),
        ("google/vit-base-patch16-224-in21k", ["ImageNet-21k"], False),
        ("facebook/dinov3-vits16-pretrain-lvd1689m", ["ImageNet-1k"], True),
        ("timm/vit_small_patch16_224.dino", ["ImageNet-1k"], False),
        ("timm/vit_base_patch16_224.mae", ["ImageNet-1k"], False),
        ("timm/convnextv2_nano.fcmae_ft_in1k", ["ImageNet-1k"], False),
        ("someone/resnet18.a1_in1k", [], True),
        ("openai/clip-vit-base-patch16", [], True),
    ],
)
def test_lineage_is_known_only_of_the_publishers_repositories(repository, declared, undeclared):
    lineage = lineage_of_repository(repository)
    assert [source.dataset for source in lineage if source.vocabulary] == declared
    assert any(source.vocabulary is None for source in lineage) == undeclared


def test_a_new_revision_is_used_at_once_and_a_record_keeps_its_own(hub, monkeypatch):
    old, new = "a" * 40, "b" * 40
    main = [old]
    for commit, family in ((old, "vit"), (new, "dinov2")):
        saved_family(family, hub / "snapshots" / commit)

    def folder(revision=None):
        return hub / "snapshots" / (revision or main[0])

    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda _, **at: [x.name for x in folder(**at).iterdir()])
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, file, **at: folder(**at) / file)
    first = model_of("centroid", backbone="me/mine").config()
    main[0] = new
    second = model_of("centroid", backbone="me/mine").config()
    assert (first.backbone_revision, second.backbone_revision) == (old, new) and first != second
    assert model_of("centroid", backbone=f"me/mine@{old}").config() == first
    assert open_model(registry.find("centroid"), first, 5, DatasetLoader()).config() == first


def test_pixels_that_differ_from_the_librarys_are_refused(monkeypatch, empty_cache):
    saved_family("vit", "mine")
    resized = transformers_models._resized
    monkeypatch.setattr(transformers_models, "_resized", lambda *given: resized(*given)[::-1])
    with pytest.raises(fsbench.FsbenchError, match="does not get the pixels that its library does"):
        model_of("centroid", backbone="mine")


@pytest.mark.parametrize("where", ["inside", "beside", "alone"])
def test_an_adapter_is_never_left_out(where, hub):
    folder = hub / "me/mine"
    saved_family("vit", folder)
    updates = {"vit.encoder.layer.0.attention.attention.query.lora_A.weight": torch.ones(4, 32)}
    if where == "inside":
        save_file(load_file(folder / "model.safetensors") | updates, folder / "model.safetensors")
    else:
        for path in list(folder.iterdir()) if where == "alone" else ():
            path.unlink()
        (folder / "adapter_config.json").write_text("{}")
        save_file(updates, folder / "adapter_model.safetensors")
    for named in (folder, "me/mine", *folder.glob("adapter_model.*")):
        refused = cli("run", "--method", "centroid", "--backbone", named)
        assert refused.exit_code == 2 and "holds an adapter" in refused.stderr and "Merge it" in refused.stderr


def test_an_open_clip_file_runs_as_its_architectures_tags_do(photos, monkeypatch, empty_cache):
    vision = {"image_size": 160, "timm_model_name": "test_vit", "timm_pool": "token", "timm_proj": "linear"}
    config = {"embed_dim": 16, "vision_cfg": vision, "text_cfg": {"layers": 1, "width": 8, "heads": 1, "vocab_size": 9}}
    inputs = {"mean": (0.5,) * 3, "std": (0.5,) * 3, "interpolation": "bicubic", "resize_mode": "squash"}
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "Tiny", config)
    monkeypatch.setitem(open_clip.pretrained._PRETRAINED, "Tiny", {"web": inputs})
    model = open_clip.create_model("Tiny").eval()
    torch.save({"epoch": 3, "state_dict": model.state_dict(), "best": np.float64(0.5)}, "own.pt")
    transform = open_clip.image_transform(160, is_train=False, **inputs)
    with torch.no_grad():
        expected = model.encode_image(torch.stack(list(map(transform, photos[1]))))
    assert_gives(expected, photos, backbone="open_clip:Tiny/own.pt")
    assert instance_of("centroid", backbone="open_clip:Tiny/own.pt", image_size=32).backbone.width == 16

    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "Twofold", config)
    tags = {"web": inputs, "first": inputs | {"quick_gelu": True}}
    monkeypatch.setitem(open_clip.pretrained._PRETRAINED, "Twofold", tags)
    with pytest.raises(fsbench.FsbenchError, match=r"Twofold-quickgelu/own\.pt.*Twofold/own\.pt\+gelu"):
        model_of("centroid", backbone="open_clip:Twofold/own.pt")
    assert_gives(expected, photos, backbone="open_clip:Twofold/own.pt+gelu")
