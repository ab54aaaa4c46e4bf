"""Every built-in method against its recorded first steps. These show a broken loss, which accuracies may not."""

import math

import pytest
from torch.nn import functional

from first_steps import CASES, changed, entry_for, identity, measure, recorded
from fsbench.methods.api import registry
from fsbench.methods.toolkit import training

REMEDY = "If that is intended, raise the method's version and run scripts/record_first_steps.py."


def test_the_record_holds_every_case_and_no_other():
    assert set(recorded()) == set(CASES), f"The methods or their variants changed. {REMEDY}"


@pytest.mark.parametrize("case", CASES)
def test_the_first_steps_are_as_recorded(case):
    changes = changed(measure(case), recorded()[case]["figures"])
    listed = ", ".join(f"{name} by {size:.1e}" for name, size in changes.items())
    assert not changes, f"{case} changed: {listed}. {REMEDY}"
    assert identity(case) == recorded()[case]["identity"], "Run scripts/record_first_steps.py."


def test_moved_figures_are_recorded_only_under_a_new_version(monkeypatch):
    earlier = recorded()["centroid"]
    assert entry_for("centroid", earlier) == earlier
    method = registry.find("centroid").load()
    classify = method.classify
    monkeypatch.setattr(method, "classify", lambda *episode: 2 * classify(*episode))
    with pytest.raises(ValueError, match="Raise the version"):
        entry_for("centroid", earlier)
    monkeypatch.setattr(registry.find("centroid").declared, "version", 2)
    assert entry_for("centroid", earlier)["figures"] != earlier["figures"]


def test_a_flipped_gradient_shows_though_the_loss_and_the_norm_are_the_same(monkeypatch):
    cross_entropy = functional.cross_entropy

    def flipped(*inputs):
        loss = cross_entropy(*inputs)
        return 2 * loss.detach() - loss

    monkeypatch.setattr(functional, "cross_entropy", flipped)
    assert next(iter(changed(measure("caml"), recorded()["caml"]["figures"]))) == "stage 1 step 1 gradient"


def test_dropped_weight_decay_shows(monkeypatch):
    optimiser_for = training.optimiser_for

    def without_decay(network, settings):
        optimiser = optimiser_for(network, settings)
        optimiser.param_groups[0]["weight_decay"] = 0.0
        return optimiser

    monkeypatch.setattr(training, "optimiser_for", without_decay)
    assert "stage 1 update" in changed(measure("simclr"), recorded()["simclr"]["figures"])


@pytest.mark.parametrize("found", [{}, {"loss": [math.nan]}, {"loss": [1.0], "new": [1.0]}])
def test_a_missing_undefined_or_unrecorded_figure_is_a_change(found):
    assert changed(found, {"loss": [1.0]})
