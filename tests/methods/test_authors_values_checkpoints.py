"""CAMeLU, CAML and CNAPs, opened from files in their authors' layouts, give their authors' values."""

import re
from argparse import Namespace
from pathlib import Path
from zipfile import ZipFile

import pytest
import timm
import torch
from PIL import Image

from fsbench.core.errors import InputError
from fsbench.methods.api.context import TaskBatch
from fsbench.methods.builtin.camelu import ContextTransformer
from fsbench.methods.builtin.cnaps import task_loss
from golden import assert_within, golden, noise, picture, pictures, scores, weight, weights
from helpers import built, images_of, model_of, trained

CNAPS_FORMS = [
    "cnaps_film",
    "cnaps_film_ar",
    "cnaps_film_task_norm",
    "cnaps_film_ar_task_norm",
    "simple_cnaps_film",
    "simple_cnaps_film_ar",
]
OWN_CNAPS_NAMES = {
    "set_encoder.pre_pooling_fn.layer1.0.weight": "set_encoder.blocks.0.conv.weight",
    "classifier_adaptation_network.weight_means_processor.linear1.weight": "classifier.weights.0.weight",
    "feature_extractor.bn1.a": "backbone.bn1.a",
    "feature_adaptation_network.layers.0.shared_layer.0.weight": "generators.0.shared.0.weight",
    "feature_adaptation_network.layers.3.gamma1_regularizers.0": "generators.3.scales.0",
}


@pytest.fixture
def saved(tmp_path):
    """Writes a state dict for one test only: some take hundreds of megabytes."""
    path = tmp_path / "authors.pth"

    def save(state):
        torch.save(state, path)
        return path

    yield save
    path.unlink(missing_ok=True)


@pytest.fixture(scope="module")
def backbone_of_768(tmp_path_factory):
    """CAML's files hold no extractor. This small one is as wide as CLIP's, and its features are never used."""
    path = tmp_path_factory.mktemp("backbone") / "regnet.pth"
    torch.save(timm.create_model("regnety_008").state_dict(), path)
    return f"regnety_008:{path}"


def hollow(shapes):
    """Tensors of these shapes that store one number each."""
    return {key: torch.zeros(()).expand(shape) for key, shape in shapes.items()}


def transformer_shapes(settings, feature_width):
    with torch.device("meta"):
        network = ContextTransformer(settings, 5, feature_width)
    return {key: list(value.shape) for key, value in network.state_dict().items()}


def camelus_pictures(case):
    """Resized as the images of a dataset are."""
    originals = [Image.fromarray(picture(n, *case["picture_height_width"])) for n in range(13)]
    return torch.as_tensor(images_of(originals).pixels(range(13), case["image_size"])) / 255


def test_camelus_paper_preset_and_its_reading_of_the_full_size_file_have_the_authors_keys(saved):
    shapes = golden("camelu_keys")["best_model.pth"]
    expected = {key: shape for key, shape in shapes.items() if not key.startswith("extractor.")}
    read = model_of("camelu", preset="paper", checkpoint=saved(hollow(shapes)))
    preset = model_of("camelu", preset="paper", backbone="resnet18.a1_in1k")
    assert read.backbone.architecture == "resnet50"
    assert transformer_shapes(read.settings, 2048) == expected
    assert transformer_shapes(preset.settings, 2048) == expected


def test_camelus_extractor_file_serves_as_a_backbone(saved):
    case, shapes = golden("camelu_logits"), golden("camelu_keys")["resnet50.pth"]
    path = saved({key: weight(f"extractor.{key}", shape) for key, shape in shapes.items()})
    method = built("centroid", backbone=path, image_size=case["image_size"])
    assert_within(1e-4, method.embed(camelus_pictures(case), None)[:, :8], case["features_first8"])


def test_camelus_features_and_logits(saved):
    case = golden("camelu_logits")
    method = trained("camelu", preset="paper", checkpoint=saved(weights(case["keys"])), image_size=case["image_size"])
    images = camelus_pictures(case)
    assert method.settings.heads == case["heads"]
    assert_within(1e-4, method.embed(images, None)[:, :8], case["features_first8"])
    assert_within(1e-4, scores(method, images[case["support"]], case["labels"], images[case["query"]]), case["logits"])


def test_camelus_schedule_is_the_paper_preset_with_a_final_rate_of_zero():
    case = golden("camelu_schedule")
    settings = model_of("camelu", preset="paper", backbone="resnet18.a1_in1k", set={"final_rate": 0}).settings
    rates = [settings.learning_rate * settings.rate_share(step) for step in case["steps"]]
    assert_within(1e-8, rates, case["rate"])


@pytest.mark.parametrize(("size", "width"), [("CAML_CLIP", 768), ("CAML_Laion2b", 1280), ("CAML_ResNet34", 512)])
def test_camls_published_sizes_are_read_into_networks_with_the_authors_keys(size, width, saved, backbone_of_768):
    shapes = golden("caml_keys")[size]
    model = model_of("caml", preset="paper", checkpoint=saved(hollow(shapes)), backbone=backbone_of_768)
    own = transformer_shapes(model.settings, width)
    assert {f"transformer_encoder.{key}": shape for key, shape in own.items()} == shapes


def test_camls_logits(saved, backbone_of_768):
    case = golden("caml_logits")
    options = {"preset": "paper", "checkpoint": saved(weights(case["keys"])), "backbone": backbone_of_768}
    with pytest.raises(InputError, match="--set heads=N"):  # it is none of the authors' sizes
        trained("caml", **options)
    method = trained("caml", set={"heads": case["heads"]}, **options)
    support, query = noise("features", case["features_shape"])[None].split([10, 3], dim=1)
    assert_within(1e-4, method.classify(support, torch.tensor([case["labels"]]), query)[0], case["logits"])


@pytest.mark.parametrize(("mlp", "heads"), [(1024, 8), (4096, 16)])
def test_camls_sizes_have_their_own_heads_and_may_hold_the_extractor(mlp, heads, saved, backbone_of_768):
    shapes = {
        key: [mlp if size == 64 else size for size in shape] for key, shape in golden("caml_logits")["keys"].items()
    }
    file = saved(hollow(shapes | {"feature_extractor.cls_token": [1, 1, 768]}))
    assert trained("caml", checkpoint=file, backbone=backbone_of_768).settings.heads == heads


@pytest.mark.parametrize("path_class", ["pathlib._local\nPosixPath", "pathlib\nWindowsPath"])
def test_pscos_file_from_several_gpus_and_another_system_is_read(path_class, tmp_path):
    state = {f"module.{key}": value for key, value in weights(golden("psco")["photos"]["keys"]).items()}
    torch.save({"model": state, "args": Namespace(logdir=Path("logs"))}, tmp_path / "own.pth")
    with ZipFile(tmp_path / "own.pth") as own, ZipFile(tmp_path / "last.pth", "w") as other:
        for name in own.namelist():
            other.writestr(name, re.sub(rb"pathlib(\._local)?\n\w+Path", path_class.encode(), own.read(name)))
    network = trained("psco", preset="paper", checkpoint=tmp_path / "last.pth").network
    assert network.state_dict()["heads.projector.0.weight"].equal(state["module.projector.0.weight"])


@pytest.fixture(scope="module", params=CNAPS_FORMS)
def cnaps(request, tmp_path_factory):
    """The authors' values, the method, and the episode's support and queries."""
    case, path = golden(request.param), tmp_path_factory.mktemp("cnaps") / "authors.pt"
    state = weights(case["keys"])
    if request.param.startswith("simple"):
        # In that code a block's four R vectors share one storage, so all hold the values loaded last: beta2's.
        state = {key: state[re.sub(r"(gamma|beta)\d_regularizers", "beta2_regularizers", key)] for key in state}
    torch.save(state, path)
    yield (
        case,
        trained("cnaps", preset="paper", checkpoint=path, set={"stem": "cnaps"}),
        *(pictures(case[k], 84) for k in ("support", "query")),
    )
    path.unlink()


def test_cnaps_set_embedding_and_logits(cnaps):
    case, method, support, query = cnaps
    method.network.eval()
    assert_within(1e-4, method.network.set_encoder(support), case["set_embedding"])
    assert_within(1e-3, scores(method, support, case["labels"], query), case["logits"])


def test_cnaps_regulariser_loss_and_gradient_norms(cnaps):
    case, method, support, query = cnaps
    network = method.network.train()
    task = TaskBatch(support[None], torch.tensor([case["labels"]]), query[None], torch.tensor([case["query_labels"]]))
    loss = task_loss(network, task, method.settings)
    loss.backward()
    norms = {key: network.get_parameter(OWN_CNAPS_NAMES[key]).grad.norm().item() for key in case["gradient_norms"]}
    assert_within(1e-4, network.penalty(), case["regulariser"])
    assert_within(1e-4, loss, case["loss"])
    assert norms == pytest.approx(case["gradient_norms"], rel=0.03)
