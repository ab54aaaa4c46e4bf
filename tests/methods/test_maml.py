"""MAML and UMTRA."""

import pytest
import torch
from torch import nn

from fsbench.methods.api.context import TaskBatch
from fsbench.methods.builtin.maml import MAML, Adaptation, MAMLNetwork, MAMLSettings, ShiftNorm, as_ink
from fsbench.methods.builtin.umtra import AugmentedTasks, drop_and_shift
from fsbench.methods.toolkit.seeding import distinct_rows, seeded
from helpers import built, model_of, random_episode


def small_network(strided=True, ways=5):
    torch.manual_seed(0)
    return MAMLNetwork(channels=1, image_size=16, blocks=4, filters=6, strided=strided, hidden=0, ways=ways).double()


def tasks():
    support, labels, query = random_episode([1, 16, 16], queries=10, count=3)
    return TaskBatch(support.double(), labels, query.double(), labels.flip(1))


@pytest.mark.parametrize("strided", [True, False])
@pytest.mark.parametrize("adapt_norms", [True, False])
@pytest.mark.parametrize("first_order", [True, False])
def test_meta_gradients_equal_learn2learns(first_order, adapt_norms, strided):
    learn2learn = pytest.importorskip("learn2learn", reason="run scripts/install-learn2learn")
    network, batch = small_network(strided), tasks()
    # learn2learn can leave a weight out of the inner loop only by freezing it.
    network.norms.requires_grad_(adapt_norms)
    weights = [parameter for parameter in network.parameters() if parameter.requires_grad]
    settings = MAMLSettings(inner_rate=0.05, first_order=first_order, adapt_norms=adapt_norms)
    ours = torch.autograd.grad(Adaptation(network, settings, 5, 3).meta_loss(batch), weights)

    reference = learn2learn.algorithms.MAML(network, lr=0.05, first_order=first_order, allow_nograd=True)
    loss = 0
    for support, labels, query, query_labels in zip(*vars(batch).values(), strict=True):
        learner = reference.clone()
        for _ in range(3):
            learner.adapt(nn.functional.cross_entropy(learner(support), labels, reduction="sum") / 2)
        loss += nn.functional.cross_entropy(learner(query), query_labels, reduction="sum") / 2 / 3
    for mine, theirs in zip(ours, torch.autograd.grad(loss, weights), strict=True):
        assert theirs.abs().max() > 1e-3
        torch.testing.assert_close(mine, theirs, atol=1e-5, rtol=0)


@pytest.mark.parametrize("norm", ["query-batch", "support"])
def test_the_meta_gradient_matches_finite_differences(norm):
    network, batch = small_network(), tasks()
    adaptation = Adaptation(network, MAMLSettings(inner_rate=0.05, norm=norm), 5, 2)
    weights = list(network.parameters())
    gradient = nn.utils.parameters_to_vector(
        part.contiguous() for part in torch.autograd.grad(adaptation.meta_loss(batch), weights)
    )
    start, direction, losses = nn.utils.parameters_to_vector(weights).detach(), torch.randn_like(gradient), []
    for sign in (1, -1):
        nn.utils.vector_to_parameters(start + sign * 1e-8 * direction, weights)
        losses.append(adaptation.meta_loss(batch).item())
    assert (losses[0] - losses[1]) / 2e-8 == pytest.approx((gradient @ direction).item(), rel=1e-4)


@pytest.mark.parametrize("name", ["maml", "umtra", "cactus-maml"])
@pytest.mark.parametrize(("norm", "transductive"), [("query-batch", True), ("support", False)])
def test_other_queries_matter_only_under_query_batch_norm(name, norm, transductive):
    method = built(name, set={"norm": norm})
    support, labels, query = random_episode([3, 28, 28])
    together, apart = (method.classify(support, labels, query)[:, :3], method.classify(support, labels, query[:, :3]))
    assert torch.allclose(together, apart, atol=1e-4) != transductive
    assert model_of(name, set={"norm": norm}).config().transductive == transductive


def test_the_norm_is_torchs_batch_norm_without_a_scale():
    norm, values = ShiftNorm(3), torch.randn(6, 3, 4, 4)
    nn.init.normal_(norm.shift)
    expected = nn.functional.batch_norm(values, None, None, torch.ones(3), norm.shift, training=True, eps=1e-3)
    torch.testing.assert_close(norm(values, None), expected)
    torch.testing.assert_close(norm(torch.cat([values, 9 + values]), 6)[:6], expected)


def test_a_wider_head_is_tested_on_its_first_logits():
    wide, narrow, batch = small_network(ways=20), small_network(), tasks()
    narrow.load_state_dict({key: value[:5] if "head" in key else value for key, value in wide.state_dict().items()})
    method, logits = MAML(), []
    method.settings = MAMLSettings()
    for network in (wide, narrow):
        method.network = network
        logits.append(method.classify(batch.support, batch.support_labels, batch.query))
    torch.testing.assert_close(*logits)


def test_each_umtra_query_derives_from_its_own_support_image():
    tasks = AugmentedTasks(lambda *shape: distinct_rows(*shape, 50).float()[..., None, None, None], lambda x: x + 0.5)
    with seeded(0):
        batch = tasks.draw(20, 5, 1, 10)
    assert all(len(task.unique()) == 5 for task in batch.support)
    assert torch.equal(batch.query.flatten(1) - 0.5, batch.support.flatten(1).gather(1, batch.query_labels))


def test_umtra_drops_half_the_ink_and_shifts_by_up_to_six_pixels():
    dots = torch.zeros(2000, 1, 28, 28)
    dots[..., 14, 14] = 1
    with seeded(0):
        positions = drop_and_shift(dots, 0.5, built("umtra", preset="paper").settings.shift).nonzero()[:, 2:]
    assert len(positions) == pytest.approx(1000, abs=70)
    assert (positions - 14).unique().tolist() == list(range(-6, 7))


def test_ink_is_light_whichever_way_it_was_stored():
    strokes = (torch.rand(4, 1, 8, 8) < 0.1).float()
    assert torch.equal(as_ink(strokes.expand(-1, 3, -1, -1)), strokes)
    assert torch.equal(as_ink(1 - strokes.expand(-1, 3, -1, -1)), strokes)


def test_on_characters_umtras_paper_preset_adapts_every_weight_as_torchs_sgd_would():
    settings = model_of("umtra", preset="paper").settings
    network, batch = small_network(), tasks()
    logits = Adaptation(network, settings, 5, settings.inner_steps)(batch.support, batch.support_labels, batch.query)

    optimiser = torch.optim.SGD(network.parameters(), lr=0.01)
    for _ in range(5):
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(batch.support[0]), batch.support_labels[0]).mul(5).backward()
        optimiser.step()
    assert all(norm.shift.any() for norm in network.norms)
    torch.testing.assert_close(logits[0], network(batch.query[0]))
