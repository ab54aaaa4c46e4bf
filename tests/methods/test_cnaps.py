from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from scipy.spatial.distance import mahalanobis
from torch import nn
from torch.nn import functional

from fsbench.core.errors import InputError
from fsbench.methods.api.context import TaskBatch
from fsbench.methods.builtin.cnaps import (
    AdaptedLinear,
    CMFSettings,
    CNAPsNetwork,
    CNAPsSettings,
    MahalanobisHead,
    PlainGenerator,
    SetEncoder,
    StrippedNetwork,
    task_loss,
)
from fsbench.methods.toolkit.film_resnet import NO_MOMENTS, FilmBlock, FrozenNorm, TaskNorm
from fsbench.methods.toolkit.tasks.drawn import VariableTasks
from fsbench.papers.cmf_analyses import relative_spread
from helpers import built, fit_on, instance_of, model_of

VARIANTS = {"basic": {}, "task-norm": {"norm": "task-norm"}, "auto-regressive": {"autoregressive": True}}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def network_with(scale_std=0.1, **changes):
    """The paper's network, but for `changes`."""
    return CNAPsNetwork((CMFSettings if "gate" in changes else CNAPsSettings)(scale_std=scale_std, **changes))


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def images(number):
    return torch.rand(number, 3, 32, 32) * torch.rand(number, 3, 1, 1)


def task():
    return TaskBatch(images(5)[None], torch.tensor([[0, 1, 1, 2, 0]]), images(3)[None], torch.tensor([[2, 0, 1]]))


def test_the_parameter_counts_are_the_papers():
    plain, gated = network_with(), network_with(gate="after-norm")
    parts = {name: count(nn.ModuleList(modules)) for name, modules in plain.parts().items()}
    assert parts == {"backbone": 11_171_904, "set encoder": 150_144, "generators": 8_448_960, "classifier": 788_485}
    assert [count(generator) for generator in plain.generators] == [104_512, 405_632, 1_597_696, 6_341_120]
    assert (count(plain), count(gated)) == (20_559_493, 20_568_005)
    stripped = StrippedNetwork(gated, gated.adapt(images(2)))
    assert (count(stripped), stripped.film.numel()) == (11_960_389, 7680)
    assert count(network_with(autoregressive=True).generators) == 13_244_608


@pytest.mark.parametrize("autoregressive", [False, True])
def test_with_every_r_zero_the_features_are_timms_and_the_penalty_is_zero(autoregressive):
    method = built("cnaps", set={"scale_std": 0, "autoregressive": autoregressive})
    model, batch = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval(), images(4)
    mean, std = (torch.tensor(model.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    assert torch.allclose(method.embed(batch, method.adapt(images(3))), model((batch - mean) / std), atol=1e-4)
    assert method.network.penalty() == 0


def test_film_follows_each_norm_and_skips_the_shortcut():
    block, maps, film = FilmBlock(4, 8, FrozenNorm).eval(), torch.randn(2, 4, 6, 6), torch.randn(2, 2, 8)
    for norm in (block.bn1, block.bn2, block.downsample[1]):
        for values in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            values.data.uniform_(0.5, 1.5)
    (gamma1, beta1), (gamma2, beta2) = film[..., None, None]
    hidden = (gamma1 * block.bn1(block.conv1(maps)) + beta1).relu()
    expected = (gamma2 * block.bn2(block.conv2(hidden)) + beta2 + nn.Sequential(*block.downsample)(maps)).relu()
    assert torch.allclose(block.train()(maps, film, NO_MOMENTS)[0], expected, atol=1e-5)


def test_a_generator_gives_one_plus_r_g_and_r_g_and_is_penalised_on_r():
    generator, summary = PlainGenerator(64, 6, 0.5), torch.randn(64)
    film, hidden = generator(summary, None), generator.shared[0](summary).relu()
    for number, (head, scale) in enumerate(zip(generator.heads, generator.scales, strict=True)):
        value = hidden + head[0].linear(hidden)
        for layer in (head[2], head[4]):
            value = value.relu() + layer.linear(value.relu())
        assert torch.allclose(film.view(8, 6)[number], (number % 2 == 0) + scale * value, atol=1e-6)
    assert generator.penalty().item() == pytest.approx(sum(float(r.detach() @ r.detach()) for r in generator.scales))


def test_an_auto_regressive_stage_depends_on_the_stages_before_it():
    support = images(3)
    for autoregressive in (False, True):
        network = network_with(autoregressive=autoregressive)
        before = network.adapt(support).film[3]
        network.generators[0].scales[0].data += 1
        assert torch.equal(network.adapt(support).film[3], before) != autoregressive


@pytest.mark.parametrize("gate", [None, "after-norm", "before-norm", "input", "no-norm"])
@pytest.mark.parametrize("task_norm", [False, True])
def test_the_order_of_the_support_does_not_change_z(gate, task_norm):
    encoder, support = SetEncoder(task_norm, gate), images(6)
    assert torch.allclose(encoder(support), encoder(support.flip(0)), atol=1e-4)


@pytest.mark.parametrize(("gate", "factor"), [("after-norm", 2), ("before-norm", 1), ("input", 1)])
def test_doubling_the_last_gate_doubles_z_unless_a_norm_cancels_it(gate, factor):
    encoder, support = SetEncoder(False, gate), images(6)
    encoder.blocks[-1].norm.eps = 1e-12
    before = encoder(support)
    encoder.blocks[-1].gate.register_forward_hook(lambda module, inputs, weights: 2 * weights)
    assert before.norm() > 0.1 and torch.allclose(encoder(support), factor * before, atol=1e-3)


@pytest.mark.parametrize("gate", [None, "after-norm"])
def test_with_frozen_statistics_only_a_gate_lets_one_image_change_the_others(gate):
    encoder, support = SetEncoder(False, gate), images(3)
    for block in encoder.blocks:
        block.norm = nn.BatchNorm2d(64).eval()
    replaced = torch.cat([support[:2], 10 * images(1)])
    assert torch.equal(encoder.encodings(support)[:2], encoder.encodings(replaced)[:2]) == (gate is None)


def test_without_norms_a_gate_scales_what_the_kernels_give_and_not_the_bias():
    encoder, maps = SetEncoder(False, "no-norm"), torch.rand(3, 64, 4, 4)
    block = encoder.blocks[1]
    convolved = block.conv(maps) - block.conv.bias[:, None, None]
    expected = functional.max_pool2d((block.gate(maps) * convolved + block.conv.bias[:, None, None]).relu(), 2)
    assert torch.allclose(block(maps), expected, atol=1e-6) and encoder.blocks[0].gate is None
    assert not any(isinstance(module, nn.BatchNorm2d) for module in encoder.modules())


@pytest.mark.parametrize(("gate", "least", "most"), [(None, 0.02, 1), ("after-norm", 0.02, 1), ("no-norm", 0, 1e-3)])
def test_only_the_reading_without_norms_starts_nearly_constant(gate, least, most):
    sets = [images(6), 0.1 * images(6), images(6).round(), torch.rand(6, 3, 1, 1).expand(6, 3, 32, 32)]
    encoder = SetEncoder(False, gate)
    assert least < relative_spread(torch.stack([encoder(one) for one in sets]).detach().numpy()) < most


def test_a_constant_embedding_is_learned_and_gives_every_set_the_same_features():
    network, batch = network_with(constant_embedding=True), task()
    features = [network.features(batch.query[0], network.adapt(images(size))) for size in (2, 5)]
    assert torch.equal(*features)
    assert torch.equal(features[0], network.features(batch.query[0], network.default_adaptation()))
    assert not torch.allclose(features[0], network.features(batch.query[0], network.adapt(images(2), film=False)))
    task_loss(network, batch, CNAPsSettings()).backward()
    assert network.set_encoder.embedding.grad.abs().max() > 0


@pytest.mark.parametrize(
    ("method", "change"), [("cnap-cmf", {}), ("cnaps", {"autoregressive": True}), ("cnaps", {"norm": "task-norm"})]
)
def test_a_constant_embedding_is_refused_where_it_would_be_no_control(method, change):
    with pytest.raises(InputError, match="constant_embedding"):
        model_of(method, set={"constant_embedding": True} | change)


def test_task_norm_pools_the_supports_moments_with_each_images_own():
    norm, support, query = TaskNorm(3), torch.randn(4, 3, 5, 5) + 2, 3 * torch.randn(2, 3, 5, 5)
    norm.a.data.fill_(0.3), norm.b.data.fill_(-0.5)
    found = norm.normalise(query, None, norm.normalise(support, None, None)[1])[0]
    alpha = 1 / (1 + np.exp(-(0.3 * 4 - 0.5)))
    for image, channel in np.ndindex(2, 3):
        batch, own = support[:, channel].numpy(), query[image, channel].numpy()
        mean = alpha * batch.mean() + (1 - alpha) * own.mean()
        spread = [values.var(ddof=1) + (values.mean() - mean) ** 2 for values in (batch, own)]
        expected = (own - mean) / np.sqrt(alpha * spread[0] + (1 - alpha) * spread[1] + 1e-5)
        assert found[image, channel].detach().numpy() == pytest.approx(expected, abs=1e-5)


def test_task_norms_gradient_is_the_numerical_one():
    norm, maps = TaskNorm(2).double(), torch.randn(3, 2, 4, 4, dtype=torch.double, requires_grad=True)
    assert torch.autograd.gradcheck(norm, maps)


@pytest.mark.parametrize("variant", VARIANTS)
@torch.no_grad()
def test_a_query_scores_the_same_alone_and_after_any_episode(variant):
    network, support, query = network_with(**VARIANTS[variant]), images(4), images(3)
    together = network.features(query, network.adapt(support))
    other = network.features(query, network.adapt(1 - images(2)))
    assert not torch.allclose(other, together, atol=1e-4)
    assert torch.allclose(network.features(query[:1], network.adapt(support)), together[:1], atol=1e-4)
    # Training's single pass over the support is the same function as testing's two.
    assert torch.allclose(
        network.read_support(support)[1], network.features(support, network.adapt(support)), atol=1e-4
    )


def test_the_linear_classifier_is_made_from_the_class_means():
    head, support, query = AdaptedLinear(6), torch.randn(5, 6), torch.randn(3, 6)
    labels = torch.tensor([1, 0, 1, 1, 0])
    logits = head(support[None], labels[None], query[None])[0]
    for label in (0, 1):
        mean = support[labels == label].mean(0)
        weight, bias = (
            mlp[4](functional.elu(mlp[2](functional.elu(mlp[0](mean))))) for mlp in (head.weights, head.biases)
        )
        assert torch.allclose(logits[:, label], query @ (mean + weight) + bias, atol=1e-5)


def test_the_mahalanobis_head_agrees_with_scipy():
    support, query, labels = torch.randn(7, 4), torch.randn(2, 4), torch.tensor([0, 0, 1, 0, 2, 1, 0])
    logits = MahalanobisHead()(support[None], labels[None], query[None])[0]
    for row, label in np.ndindex(2, 3):
        members = support[labels == label].numpy()
        share, own = len(members) / (len(members) + 1), np.cov(members.T) if len(members) > 1 else 0
        inverse = np.linalg.inv(share * own + (1 - share) * np.cov(support.numpy().T) + np.eye(4))
        assert logits[row, label].item() == pytest.approx(
            -(mahalanobis(query[row], members.mean(0), inverse) ** 2), 1e-4
        )


@pytest.mark.parametrize("variant", VARIANTS)
def test_recomputing_large_tasks_changes_no_gradient(variant, monkeypatch):
    network, batch, gradients = network_with(**VARIANTS[variant], gate="after-norm"), task(), []
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    for limit in (10**9, 0):
        monkeypatch.setattr("fsbench.methods.toolkit.film_resnet._MOST_PIXELS_KEPT", limit)
        gradients.append(torch.autograd.grad(task_loss(network, batch, CNAPsSettings()), trained))
    assert all(torch.allclose(*pair, atol=1e-6) for pair in zip(*gradients, strict=True))


def test_a_step_sums_its_tasks_losses_and_trains_no_backbone_weight(tmp_path, monkeypatch):
    network, batches = network_with(norm="task-norm"), [task(), task(), task()]
    expected = 0
    for batch in batches:
        adaptation = network.adapt(batch.support[0])
        support, query = (network.features(part[0], adaptation)[None] for part in (batch.support, batch.query))
        logits = network.classifier(support, batch.support_labels, query)[0]
        expected += -logits.log_softmax(1)[range(3), batch.query_labels[0]].sum() / 16 + 0.001 * network.penalty()
    watched = network.generators[3].scales[0]
    (gradient,), seen = torch.autograd.grad(expected, watched), []
    monkeypatch.setattr(torch.optim.Adam, "step", lambda self: seen.append(watched.grad.clone()))
    tasks = SimpleNamespace(draw_share=lambda count: batches)
    monkeypatch.setattr(VariableTasks, "of", lambda *_: tasks)
    instance = instance_of("cnaps", set={"steps": 1, "tasks_per_step": 3, "penalty": 0.001, "logit_scale": 1})
    instance.method.network = network
    fit_on(instance, instance.model.training_view()[0], tmp_path)
    assert torch.allclose(seen[0], gradient, rtol=1e-3, atol=1e-4)
    learned = {name.rpartition(".")[2] for name, value in network.backbone.named_parameters() if value.requires_grad}
    assert learned == {"a", "b"}
