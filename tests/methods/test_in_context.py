"""CAMeLU and CAML."""

import pytest
import torch
from PIL import Image
from sklearn.decomposition import PCA
from torch import nn
from torch.nn import functional
from torchvision import models

import fsbench
from fsbench.methods.builtin.camelu import (
    CAMeLUSettings,
    ContextTransformer,
    MixedBank,
    MixedTasks,
    Mixer,
    elmes_table,
    paper_augmentations,
    principal_axes,
)
from fsbench.methods.toolkit.seeding import seeded
from helpers import (
    built,
    cli,
    fit_on,
    images_of,
    instance_of,
    model_of,
    picture,
    random_episode,
    same_weights,
    snapshot,
    split_of,
    trained,
)


def authors_state(feature_width=512, label_width=16, layers=2, mlp_width=32, ways=5):
    """Random weights under the key names that the authors publish."""
    width = feature_width + label_width
    shapes = {"label_elmes": (ways, label_width), "elmes_scale": (1,), "unk_emb": (1, 1, label_width)}
    shapes |= {"output_proj.weight": (ways, width), "encoder.ln.weight": (width,), "encoder.ln.bias": (width,)}
    for layer in (f"encoder.layers.encoder_layer_{number}" for number in range(layers)):
        shapes[f"{layer}.self_attention.in_proj_weight"] = (3 * width, width)
        shapes[f"{layer}.self_attention.in_proj_bias"] = (3 * width,)
        parts = {"ln_1": (width,), "ln_2": (width,), "self_attention.out_proj": (width, width)}
        for part, shape in (parts | {"mlp.0": (mlp_width, width), "mlp.3": (width, mlp_width)}).items():
            shapes |= {f"{layer}.{part}.weight": shape, f"{layer}.{part}.bias": shape[:1]}
    generator = torch.Generator().manual_seed(0)
    return {
        key: torch.randn(shape, generator=generator) * (0.05 if len(shape) == 2 else 1) for key, shape in shapes.items()
    }


def authors_logits(state, support, labels, query, heads):
    """One full sequence for each query through torchvision's encoder blocks, with features before labels."""
    width, mlp_width = state["encoder.layers.encoder_layer_0.mlp.3.weight"].shape
    tokens = torch.cat([support, state["label_elmes"][labels] * state["elmes_scale"]], dim=1)
    queries = torch.cat([query, state["unk_emb"][0].expand(len(query), -1)], dim=1)
    sequences = torch.stack([torch.cat([one[None], tokens]) for one in queries])
    for layer in sorted({key.split(".")[2] for key in state if ".layers." in key}):
        block = models.vision_transformer.EncoderBlock(heads, width, mlp_width, 0.0, 0.0).eval()
        prefix = f"encoder.layers.{layer}."
        block.load_state_dict({key: state[prefix + key] for key in block.state_dict()})
        sequences = block(sequences)
    normed = nn.functional.layer_norm(
        sequences[:, 0], (width,), state["encoder.ln.weight"], state["encoder.ln.bias"], 1e-6
    )
    return normed @ state["output_proj.weight"].T


@pytest.fixture
def authors_file(tmp_path):
    extractor = {
        f"extractor.m.{key}": value for key, value in models.resnet18().state_dict().items() if "fc" not in key
    }
    torch.save(authors_state(layers=3) | extractor, tmp_path / "best_model.pth")
    return tmp_path / "best_model.pth"


@pytest.mark.slow
def test_the_paper_preset_has_the_papers_size_and_takes_real_steps(folder, tmp_path):
    instance = instance_of("camelu", preset="paper", image_size=32, set={"steps": 1, "queries_per_task": 1})
    method = instance.method
    trainable = [parameter for parameter in method.network.parameters() if parameter.requires_grad]
    assert sum(parameter.numel() for parameter in trainable) == 283_323_649
    extractor = method.backbone.extractor(method.device)
    frozen, table, head = (
        snapshot(extractor),
        method.network.label_elmes.clone(),
        method.network.output_proj.weight.clone(),
    )

    fit_on(instance, split_of(folder).data.images, tmp_path / "run")
    assert not torch.equal(method.network.label_elmes, table)
    assert not torch.equal(method.network.output_proj.weight, head)
    assert same_weights(snapshot(extractor), frozen)


def test_the_papers_layout_has_the_authors_keys_and_shapes():
    with torch.device("meta"):
        ours = ContextTransformer(CAMeLUSettings(layers=1), 5, 2048).state_dict()
    theirs = authors_state(2048, 256, 1, 3072)
    assert {key: value.shape for key, value in ours.items()} == {key: value.shape for key, value in theirs.items()}


def test_an_authors_checkpoint_gives_the_logits_of_their_forward_pass(authors_file):
    method = trained("camelu", checkpoint=authors_file, preset=None, image_size=32)
    support, labels, query = random_episode([512])
    expected = [
        authors_logits(authors_state(layers=3), *one, heads=8) for one in zip(support, labels, query, strict=True)
    ]
    torch.testing.assert_close(method.classify(support, labels, query), torch.stack(expected), rtol=1e-4, atol=1e-4)
    stored = torch.load(authors_file)["extractor.m.conv1.weight"]
    assert torch.equal(method.backbone.extractor(method.device).network[1].conv1.weight, stored)


def test_the_original_camls_checkpoint_keeps_its_stored_table(tmp_path):
    state = authors_state()
    torch.save({f"transformer_encoder.{key}": value for key, value in state.items()}, "model.pth")
    method = trained("caml", checkpoint="model.pth", backbone="resnet18", image_size=32, set={"heads": 16})
    support, labels, query = random_episode([512], count=1)
    expected = authors_logits(state, support[0], labels[0], query[0], heads=16)
    torch.testing.assert_close(method.classify(support, labels, query)[0], expected, rtol=1e-4, atol=1e-4)


def test_an_authors_checkpoint_is_of_unknown_lineage(authors_file):
    table = fsbench.run("camelu", checkpoint=authors_file, image_size=32, dataset="digits", shots=1, episodes=2)
    assert table[["method", "leakage"]].values.tolist() == [["camelu", "unknown"], ["simpleshot", "unknown"]]


@pytest.mark.parametrize(
    "key",
    ["unk_emb", "label_elmes", "encoder.layers.encoder_layer_1.ln_2.bias", "extractor.m.layer4.1.bn2.running_var"],
)
def test_a_missing_key_is_an_error(key, authors_file):
    state = torch.load(authors_file)
    del state[key]
    torch.save(state, authors_file)
    result = cli(
        "run",
        "--method",
        "camelu",
        "--checkpoint",
        authors_file,
        "--image-size",
        32,
        "--dataset",
        "digits",
        "--episodes",
        2,
    )
    assert result.exit_code == 2 and f"lacks the key {key.removeprefix('extractor.m.')}" in result.stderr


def test_an_authors_checkpoint_for_other_ways_is_refused(authors_file):
    result = cli("run", "--method", "camelu", "--checkpoint", authors_file, "--ways", 3)
    assert result.exit_code == 2 and "5-way model, but --ways is 3" in result.stderr


def flat_colours(count=8):
    """Image i is black but for a white row i, so a mixture shows its parts and their weights."""
    pictures = [Image.new("RGB", (count, count)) for _ in range(count)]
    for row, image in enumerate(pictures):
        image.paste("white", (0, row, count, row + 1))
    return MixedTasks(images_of(pictures), count, [], 3)


def row_weights(images):
    return images.mean(dim=(-3, -1))


@pytest.mark.parametrize("banked", [False, True])
def test_a_query_is_mostly_its_own_anchor(banked):
    tasks = flat_colours()
    with seeded(0):
        if banked:
            batch = MixedBank.embed(tasks, row_weights, 8, 3, 40, 0, "rows").draw(30, 5, 2, 10)
        else:
            batch = tasks.draw(30, 5, 2, 10).embedded(lambda pixels: row_weights(pixels / 255))
    anchors = batch.support.argmax(dim=-1)
    assert torch.equal(anchors[:, ::2], anchors[:, 1::2]) and all(len(set(row.tolist())) == 5 for row in anchors)
    own_share = batch.query.gather(2, anchors[:, ::2].gather(1, batch.query_labels)[..., None])
    mix = 1 - own_share.flatten()
    assert batch.query_labels.dtype == torch.int64
    assert mix.min() > 0 or not banked  # fresh tasks are bytes, in which the smallest shares round away
    assert 0 <= mix.min() < 0.02 and 0.48 < mix.max() < 0.5 and mix.mean() == pytest.approx(0.25, abs=0.03)
    assert torch.equal((batch.query > 0).sum(dim=-1).flatten(), 1 + (mix > 0))
    assert len(own_share[0].unique()) > 5, "λ must be drawn for each query"


@pytest.mark.parametrize(("mixer", "embedded"), [(Mixer("pixel", 2, 5), 8 * 2), (Mixer("patch"), 8 * 5)])
def test_banks_share_their_views_only_where_they_are_the_same(mixer, embedded, empty_cache):
    images, sizes = images_of([picture(label, 0) for label in range(8)]), []

    def bank(mixer, key):
        tasks = MixedTasks(images, 16, paper_augmentations(16), 3, mixer)
        return MixedBank.embed(tasks, lambda made: sizes.append(len(made)) or made.flatten(1), 8, 3, 2, 0, key).features

    expected, uniform = bank(mixer, None), bank(Mixer(), "pixels")
    sizes.clear()
    assert torch.equal(bank(mixer, "pixels"), expected) and not torch.equal(uniform, expected)
    assert sum(sizes) == embedded


def test_a_view_chains_three_different_augmentations_of_the_seven():
    used = []
    recorders = [
        lambda image, number=number: used.append(number) or image for number in range(len(paper_augmentations(8)))
    ]
    tasks = MixedTasks(flat_colours().images, 8, recorders, CAMeLUSettings().augmentations_per_view)
    with seeded(0):
        tasks.draw(2, 5, 5, 5)
    assert len(used) == 3 * 60 and set(used) == set(range(7))
    assert all(len(set(used[start : start + 3])) == 3 for start in range(0, len(used), 3))


@pytest.mark.parametrize("ways", [2, 5, 20])
def test_elmes_rows_are_unit_vectors_at_equal_maximal_angles(ways):
    table = elmes_table(ways, 64)
    expected = torch.full((ways, ways), -1 / (ways - 1)).fill_diagonal_(1)
    torch.testing.assert_close(table @ table.T, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("table", "frozen"), [("elmes", True), ("learned", False)])
def test_training_moves_only_a_learned_table(table, frozen):
    before, after = (make("caml", set={"class_table": table}).network for make in (built, trained))
    assert torch.equal(before.label_elmes, after.label_elmes) == frozen
    assert not torch.equal(before.elmes_scale, after.elmes_scale) and not torch.equal(before.unk_emb, after.unk_emb)


@pytest.mark.parametrize("name", ["camelu", "caml"])
def test_the_skill_comes_from_training_not_from_the_start_values(name):
    options = {"dataset": "glyphs", "preset": "smoke", "shots": 5, "episodes": 60, "no_control": True}
    assert fsbench.run(name, set={"steps": 0}, **options).accuracy[0] < 35
    assert fsbench.run(name, **options).accuracy[0] > 45


def test_centring_on_the_support_ignores_a_shift_of_domain_and_uses_no_other_query():
    support, labels, query = random_episode((512,))
    usual, centred = (trained("camelu", set={"centre": centre}) for centre in ("training", "support"))
    assert same_weights(snapshot(usual.network), snapshot(centred.network))
    scores, mean = centred.classify(support, labels, query), support.mean(dim=1, keepdim=True)
    assert torch.allclose(centred.classify(support + 3, labels, query[:, :2] + 3), scores[:, :2], atol=1e-3)
    assert not torch.allclose(usual.classify(support, labels, query), scores, atol=0.1)
    usual.network.feature_mean.zero_()
    assert torch.allclose(usual.classify(support - mean, labels, query - mean), scores, atol=1e-3)


def test_a_shrunk_centre_follows_the_support_only_as_far_as_its_mean_stands_out_from_noise():
    support, labels, query = random_episode((512,))
    support = support - support.mean(dim=1, keepdim=True)
    methods = {centre: trained("camelu", set={"centre": centre}) for centre in ("training", "support", "shrunk")}
    noise = support.var(dim=1, keepdim=True).sqrt() / support.shape[1] ** 0.5
    for offset, like in ((0.9 * noise, "training"), (300 * noise, "support")):
        mean = methods[like].network.feature_mean + offset
        shrunk, expected = (methods[name].classify(support + mean, labels, query + mean) for name in ("shrunk", like))
        assert torch.allclose(shrunk, expected, atol=0.05)


def test_the_principal_axes_are_scikit_learns():
    rows = functional.normalize(torch.randn(200, 6, generator=torch.Generator().manual_seed(0)).cumsum(1), dim=1)
    rows = torch.cat([rows, -rows])  # unit directions whose mean is zero, so that both see the same matrix
    found = principal_axes([3 * rows.unflatten(0, (100, 4)) + 1], torch.ones(6), 3)
    torch.testing.assert_close(
        found.T.float(), torch.from_numpy(PCA(3).fit(rows.numpy()).components_), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("method", ["camelu", "caml"])
def test_learn_attention_is_one_changed_setting_that_starts_attention_at_random(method):
    model = model_of(method, set={"learn_attention": "true"})
    assert list(model.changed) == ["learn_attention"] and model.settings.components
    learned = built(method, set={"learn_attention": True, "attention_gain": 1}).network
    for network, is_random in ((learned, True), (built(method).network, False)):
        asks, keys, _ = network.encoder.layers["encoder_layer_0"].self_attention.in_proj_weight.chunk(3)
        assert torch.equal(asks, keys) != is_random


def test_a_training_task_loses_the_same_features_throughout_and_a_test_task_none(monkeypatch, tmp_path):
    instance, seen = instance_of("camelu", set={"learn_attention": True, "steps": 1, "feature_dropout": 0.25}), []
    network = instance.method.network
    from_reduced = network.from_reduced
    monkeypatch.setattr(network, "from_reduced", lambda *parts: seen.append(parts) or from_reduced(*parts))
    fit_on(instance, split_of("glyphs").data.images.select(range(48)), tmp_path)
    instance.method.classify(*random_episode([512]))
    trained_on, tested = (torch.cat([support, query], dim=1) == 0 for support, _, query in seen)
    assert (trained_on == trained_on[:, :1]).all() and len(trained_on[:, 0].unique(dim=0)) == len(trained_on)
    assert trained_on.float().mean() == pytest.approx(0.25, abs=0.05) and not tested.any()
