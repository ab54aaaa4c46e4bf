import csv
import io
from contextlib import nullcontext
from pathlib import Path

import pytest

from fsbench import audit
from helpers import FEW_ROUNDS, ON_ANY_BACKBONE, PIXELS_SOURCE, cli

PLANTED = {
    "independent of other queries": "return plain(support, labels, query - query.mean(0) + support.mean(0))",
    "independent of query order": "return plain(support, labels, query) * torch.linspace(1, 1.1, len(query))[:, None]",
    "independent of class numbering": "return plain(support, labels, query) + 0.05 * torch.arange(5)",
    "no state between episodes": (
        "self.seen = 0.5 * getattr(self, 'seen', 0) + support[:1]; return plain(support + self.seen, labels, query)"
    ),
    "deterministic": "return plain(support, labels, query) + torch.tensor(numpy.random.default_rng().random(5))",
}


def faults(body, declarations=""):
    source = f"import numpy, torch\nSEEN = []\n{PIXELS_SOURCE}\nclass Planted(Pixels):\n    {declarations}\n"
    Path("planted.py").write_text(
        f"{source}    def predict(self, support, labels, query):\n        plain = super().predict; {body}\n"
    )
    result = cli("audit", "--method", "planted.py:Planted", "--format", "csv")
    found = [row["property"] for row in csv.DictReader(io.StringIO(result.stdout)) if row["outcome"] == "FAULT"]
    assert result.exit_code == bool(found)
    return found


@pytest.mark.parametrize("fault", PLANTED)
def test_each_planted_fault_is_caught_and_named_alone(fault):
    assert faults(PLANTED[fault]) == [fault]


def test_state_kept_in_a_module_is_not_taken_for_chance():
    body = "SEEN.append(0); return plain(support, labels, query) * len(SEEN)"
    assert faults(body) == ["no state between episodes"]


def test_declarations_and_seeded_sampling_are_no_faults():
    assert faults(PLANTED["independent of other queries"], "transductive = True") == []
    assert faults(PLANTED["independent of class numbering"], "fixed_ways = True") == []
    assert faults("return plain(support, labels, query) + 0.1 * torch.randn(len(query), 5)") == []


@pytest.mark.usefixtures("light_backbone")
@pytest.mark.parametrize("name", ON_ANY_BACKBONE)
def test_every_built_in_method_is_as_declared(name, monkeypatch):
    # That training repeats is tested with resuming, so the suite's own checkpoints serve here.
    monkeypatch.setattr(audit, "empty_cache", nullcontext)
    result = cli(
        "audit", "--method", name, *(f"--set={key}={value}" for key, value in FEW_ROUNDS.get(name, {}).items())
    )
    assert result.exit_code == 0 and "not tested" not in result.stdout, result.stdout
    assert ("declared: transductive" in result.stdout) == (name in TRANSDUCTIVE)


TRANSDUCTIVE = {"camelu-maml", "umtra", "cactus-maml", "meta-gmvae", "beclr", "maml"}
TRANSDUCTIVE |= {"bd-cspn", "laplacianshot", "tim", "alpha-tim", "pt-map"}
