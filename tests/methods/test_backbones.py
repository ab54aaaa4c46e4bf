import os
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from torchvision import models

import fsbench
from fsbench.core.errors import InputError
from fsbench.methods.backbones.networks import Choice
from fsbench.methods.backbones.pretraining import lineage_of_timm_model
from fsbench.methods.backbones.sources import find_backbone
from fsbench.methods.toolkit.features import embed_images
from helpers import CPU, cli, cli_rows, split_of, trained

MEAN, STD = (torch.tensor([0.485, 0.456, 0.406])[:, None, None], torch.tensor([0.229, 0.224, 0.225])[:, None, None])


def features(spec, images):
    return find_backbone(Choice(spec), "quick", images.shape[-1]).extractor(CPU)(images)


def test_a_timm_name_gives_timms_features():
    images, reference = (
        torch.rand(2, 3, 64, 64),
        timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0),
    )
    torch.testing.assert_close(
        features("timm/ResNet18", images), reference.eval()((images - MEAN) / STD), atol=1e-4, rtol=1e-4
    )


@pytest.mark.sweep
def test_dinov2_gives_the_features_of_the_transformers_library():
    transformers = pytest.importorskip("transformers")
    images, reference = (torch.rand(2, 3, 56, 56), transformers.AutoModel.from_pretrained("facebook/dinov2-small"))
    expected = reference.eval()((images - MEAN) / STD).pooler_output
    torch.testing.assert_close(features("facebook/dinov2-small", images), expected, atol=1e-3, rtol=1e-3)
    torch.save(reference.state_dict(), "weights.pth")
    torch.testing.assert_close(features("weights.pth", images), expected, atol=1e-3, rtol=1e-3)
    with pytest.raises(InputError, match="multiple of its 14-pixel patches"):
        features("dinov2-small", torch.rand(1, 3, 96, 96))


@pytest.mark.parametrize(("prefix", "wrapper"), [("", None), ("m.", None), ("module.encoder.", "state_dict")])
def test_a_local_resnet_is_recognised(prefix, wrapper):
    model, images = models.resnet18(num_classes=964).eval(), torch.rand(2, 3, 32, 32)
    state = {prefix + key: value for key, value in model.state_dict().items()}
    torch.save({wrapper: state, "epoch": 3} if wrapper else state, "weights.pth")
    model.fc = torch.nn.Identity()
    torch.testing.assert_close(features("weights.pth", images), model((images - MEAN) / STD), atol=1e-4, rtol=1e-4)


def test_other_local_weights_take_their_architectures_name_and_normalisation():
    model, images = timm.create_model("test_vit").eval(), torch.rand(2, 3, 160, 160)
    save_file(model.state_dict(), "vit.safetensors")
    with pytest.raises(InputError, match="Name its timm architecture"):
        features("vit.safetensors", images)
    mean, std = (torch.tensor(model.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    expected = model.forward_head(model.forward_features((images - mean) / std), pre_logits=True)
    torch.testing.assert_close(features("test_vit:vit.safetensors", images), expected, atol=1e-4, rtol=1e-4)
    assert features("test_vit:vit.safetensors", torch.rand(1, 3, 32, 32)).shape == (1, 64)


def test_a_deeper_network_does_not_load_as_a_shallower_one():
    torch.save(models.resnet34().state_dict(), "weights.pth")
    with pytest.raises(InputError, match=r"unexpected key layer1\.2"):
        features("resnet18:weights.pth", torch.rand(1, 3, 32, 32))


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("option", ["--backbone", "--checkpoint"])
def test_a_pickle_cannot_run_code(option):
    torch.save({"state_dict": MakesAFolder()}, "weights.pth")
    result = cli("run", "--method", "camelu", option, "weights.pth")
    assert result.exit_code == 2 and "not a file of plain tensors" in result.stderr
    assert os.listdir() == ["weights.pth"]  # noqa: PTH208


@pytest.mark.sweep
def test_weights_that_cannot_be_downloaded_are_explained(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path), "FSBENCH_CACHE": str(tmp_path)}
    command = [sys.executable, "-m", "fsbench", "run", "--method", "camelu"]
    finished = subprocess.run(command, env=offline, capture_output=True, text=True)
    assert finished.returncode == 2 and "Traceback" not in finished.stderr
    assert "Cannot download" in finished.stderr and "--backbone FOLDER/model.safetensors" in finished.stderr


@pytest.mark.parametrize(
    ("name", "declared", "undeclared"),
    [
        ("resnet50.a1_in1k", ["ImageNet-1k"], False),
        ("vit_base_patch16_224.augreg_in21k_ft_in1k", ["ImageNet-1k", "ImageNet-21k"], False),
        ("resnet50.fb_swsl_ig1b_ft_in1k", ["ImageNet-1k"], True),
        ("tf_efficientnet_b0.ns_jft_in1k", ["ImageNet-1k"], True),
        ("vit_small_patch14_dinov2.lvd142m", ["ImageNet-1k"], True),
        ("vit_base_patch16_clip_224.openai", [], True),
    ],
)
def test_lineage_is_read_from_the_tag(name, declared, undeclared):
    lineage = lineage_of_timm_model(name)
    assert [source.dataset for source in lineage if source.vocabulary] == declared
    assert any(source.vocabulary is None for source in lineage) == undeclared


def test_each_distinct_image_is_embedded_once_and_a_damaged_shard_again(folder, empty_cache):
    images, seen = split_of(folder).data.images, []

    def embed(batch):
        seen.append(len(batch))
        return batch.flatten(1)

    for positions in ([3, 1, 3, 70], [1, 2, 70], [70, 3, 2, 1]):
        result = embed_images(embed, images, np.array(positions), 4, CPU, "key")
        assert torch.equal(result, torch.from_numpy(images.pixels(positions, 4)).flatten(1) / 255)
    assert seen == [3, 1]
    for shard in empty_cache.glob("features/key/*.safetensors"):
        shard.write_bytes(shard.read_bytes()[:-5])
    assert torch.equal(embed_images(embed, images, np.array(positions), 4, CPU, "key"), result)


def test_new_weights_under_an_old_name_are_not_answered_from_the_cache():
    accuracies = set()
    for seed in range(2):
        torch.manual_seed(seed)
        torch.save(models.resnet18().state_dict(), "weights.pth")
        table = fsbench.run("simpleshot", backbone="weights.pth", image_size=32, dataset="digits", shots=1, episodes=20)
        accuracies.add(table.accuracy[0])
    assert len(accuracies) == 2


@pytest.mark.sweep
@pytest.mark.parametrize("pretraining", ["supervised", "simclr"])
def test_a_backbone_pretrained_here_carries_its_lineage(pretraining):
    assert cli("train", "--method", pretraining, "--preset", "smoke", "--output", "net.safetensors").exit_code == 0
    images = torch.rand(2, 3, 28, 28)
    torch.testing.assert_close(features("net.safetensors", images), trained(pretraining).embed(images, None))
    run = ["run", "--backbone", "net.safetensors", "--dataset", "glyphs", "--shots", 1, "--episodes", 3]
    rows = cli_rows(*run, "--method", "camelu", "--preset", "smoke")
    assert [(row["leakage"], row["image_size"]) for row in rows] == [("clean", "28")] * 2
    (row,) = cli_rows(*run, "--method", "simpleshot", "--split", "train")
    assert row["leakage"] == "leaked" and "backbone pretraining on glyphs" in row["leakage_reason"]
