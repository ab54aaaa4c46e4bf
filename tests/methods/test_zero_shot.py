import json
import string
from pathlib import Path

import numpy as np
import open_clip
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

import fsbench
from fake_device import fake_device
from fsbench.audit import audit
from fsbench.datasets.class_names import are_numbered, in_words
from fsbench.methods.backbones import timm_models
from fsbench.options import Options
from helpers import Pixels, cli, cli_rows, tiny_clip, write_folder

NAMES = ["sea_lion", "oak", "tulip", "fire truck", "moon"]
EPISODES = {"shots": 1, "queries": 2, "episodes": 3, "no_control": True}


@pytest.fixture
def named():
    return write_folder(Path("named"), classes=5, per_class=3, names=NAMES)


def assert_scores(backbone, logits_of, named, prompt="a photo of a {}."):
    """Every episode holds all five classes, so a query's answer is the same in each."""
    fsbench.run("zero-shot", dataset=named, backbone=backbone, set={"prompt": prompt}, results="found", **EPISODES)
    found = fsbench.load_results("found", level="query")
    with torch.no_grad():
        texts = [prompt.format(name.replace("_", " ")) for name in NAMES]
        best = logits_of([Image.open(named / name) for name in found.image], texts).softmax(-1).max(-1)
    assert found.predicted_class.tolist() == [NAMES[number] for number in best.indices]
    assert np.allclose(found.confidence, best.values, atol=0.01)


def by_open_clip(model, transform):
    def logits_of(images, texts):
        return model.eval().get_logits(torch.stack([*map(transform, images)]), open_clip.tokenize(texts))[0]

    return logits_of


def test_open_clips_own_logits(named):
    folder = tiny_clip(Path("clip"))
    model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{folder}")
    assert_scores(folder, by_open_clip(model, transform), named, "itap of my {}, drawn")
    classifier = fsbench.Classifier.fit(named, "zero-shot", backbone=folder, set={"prompt": "itap of my {}, drawn"})
    found = fsbench.load_results("found", level="query")
    assert (
        classifier.predict([named / name for name in found.image])["class"].tolist() == found.predicted_class.tolist()
    )


def test_timms_image_tower_gets_the_projection_and_the_text_tower_in_its_file(named, monkeypatch, empty_cache):
    config = {
        "embed_dim": 16,
        "vision_cfg": {"layers": 1, "width": 768, "patch_size": 32},
        "text_cfg": {"layers": 1, "width": 8, "heads": 1},
    }
    create, model = timm_models.create, open_clip.CLIP(**config, quick_gelu=True)
    save_file(model.state_dict(), "open_clip_model.safetensors")
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "ViT-B-32", config)
    monkeypatch.setattr("fsbench.methods.backbones.hub.download", lambda *_: Path("open_clip_model.safetensors"))
    monkeypatch.setattr("fsbench.methods.backbones.timm_models.create", lambda *a, **k: create(*a, **k, depth=1))
    name = "vit_base_patch32_clip_224.openai"
    transform = timm.data.create_transform(**timm.data.resolve_data_config(vars(timm.get_pretrained_cfg(name))))
    assert_scores(name, by_open_clip(model, transform), named)


def test_transformers_own_logits_if_the_folder_has_its_vocabulary(named):
    letters = [*string.ascii_lowercase, "."]
    words = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": len(words), "bos_token_id": len(words) - 2, "eos_token_id": len(words) - 1}
    config = transformers.CLIPConfig(text_config=text, vision_config=sizes | {"image_size": 32, "patch_size": 8})
    model, images = transformers.CLIPModel(config).eval(), transformers.CLIPImageProcessor(size=32, crop_size=32)
    model.save_pretrained("mine"), images.save_pretrained("mine")
    assert "needs a CLIP's text tower" in cli("run", "--method", "zero-shot", "--backbone", "mine").stderr
    Path("mine/vocab.json").write_text(json.dumps({word: number for number, word in enumerate(words)}))
    Path("mine/merges.txt").write_text("#version: 0.2\n")
    tokenizer = transformers.CLIPTokenizer.from_pretrained("mine")

    def logits_of(pictures, texts):
        inputs = tokenizer(texts, padding=True, return_tensors="pt") | images(pictures, return_tensors="pt")
        return model(**inputs).logits_per_image

    assert_scores("mine", logits_of, named)


def test_it_passes_audit_and_scores_alike_on_a_device(named):
    options = {"dataset": named, "backbone": tiny_clip(Path("clip"))} | EPISODES
    assert {record["outcome"] for record in audit(Options.parse(method="zero-shot", **options)).records} == {"pass"}
    expected = fsbench.run("zero-shot", **options).accuracy[0]
    with fake_device("mps"):
        assert fsbench.run("zero-shot", device="mps", results="there", **options).accuracy[0] == expected


def test_numbered_classes_and_plain_backbones_are_not_applicable(named):
    run = "run", "--method", "zero-shot,simpleshot", "--shots", 1, "--queries", 2, "--episodes", 3
    rows = cli_rows(*run, "--dataset", f"{named},digits", "--backbone", tiny_clip(Path("clip")))
    assert [bool(row["accuracy"]) for row in rows] == [True, False, True, True] and "numbered" in rows[1]["note"]
    table = cli("table", "--notes", "all").stdout
    assert "Zero-shot (reads class names)" in table and "Reads class names: it is given" in table
    assert "text tower" in cli_rows(*run, "--dataset", named, "--preset", "smoke")[0]["note"]
    assert "needs {}" in cli(*run, "--set", "prompt=a photo").stderr


def test_names_reach_only_a_method_that_declares_it(named):
    seen = []

    class Silent(Pixels):
        def predict(self, *episode):
            seen.append(vars(self).get("class_names"))
            return super().predict(*episode)

    class Reads(Silent):
        reads_class_names = True

    assert not fsbench.run(Silent, dataset=named, **EPISODES).reads_class_names[0] and set(seen) == {None}
    assert fsbench.run(Reads, dataset=named, **EPISODES).reads_class_names[0]
    assert sorted(seen[-1]) == ["fire truck", "moon", "oak", "sea lion", "tulip"]


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (("001.Black_footed_Albatross", "002.Laysan_Albatross"), ("Black footed Albatross", "Laysan Albatross")),
        (("n01440764", "n01443537"), ("tench", "goldfish")),
        (("n02085620-Chihuahua", "n02086240-Shih-Tzu"), ("Chihuahua", "Shih-Tzu")),
        (("737-400", "A340-200", "Cessna 208", "Hawk T1"),) * 2,
        (("20 km/h", "30 km/h", "50 km/h"),) * 2,
        (("猫", "犬"),) * 2,
    ],
)
def test_names_become_words(names, words):
    assert in_words(names) == words and not are_numbered(names)


@pytest.mark.parametrize("pattern", ["{}", "{}.0", "{:05}", "class_{}", "Greek-character{:02}", "n9999999{}", "c({})"])
def test_numbered_classes_are_seen(pattern):
    assert are_numbered(["other", *map(pattern.format, range(5))])
