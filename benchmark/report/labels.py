"""The fewest words that tell similar rows, or similar columns, apart."""

from collections.abc import Sequence

from fsbench.results.cells import Cell
from fsbench.results.record import AZS_1, AZS_2, STANDARD, Test

# Facts that a reader understands, and hashes to fall back on where those are all equal.
Facts = tuple[dict[str, str], dict[str, str]]


def model_facts(cell: Cell) -> Facts:
    model, test = cell.model, cell.test
    readable = {
        "trained on": " + ".join(model.train_on),
        "protocol": {STANDARD: "", AZS_1: AZS_1}.get(test.protocol, f"{test.protocol} from {test.fixed_from}"),
        "preset": model.preset,
        "backbone": model.backbone,
        "checkpoint": model.checkpoint,
        "declared": model.declared and f"declared {model.declared}",
        "image size": f"{model.image_size} px",
    }
    if test.protocol != STANDARD:
        readable |= {"fixed seed": f"set {test.fixed_seed}", "fixed size": f"{test.fixed_size} fixed images"}
    readable |= {f"set {key}": f"{key}={value}" for key, value in model.settings.items()}
    hashes = {
        "version": f"version {model.method_version}",
        "backbone weights": f"backbone {model.backbone_digest[:6]}",
        "checkpoint weights": f"checkpoint {model.checkpoint_digest[:6]}",
        "training data": f"data {model.train_digest[:6]}",
        "declared data": f"declared data {model.declared_digest[:6]}",
        "fixed set": f"fixed set {test.fixed_digest[:6]}" * (test.protocol == AZS_2),
    }
    return readable, hashes


def test_facts(test: Test) -> Facts:
    readable = {
        "split": test.split,
        "sampler": f"{test.sampler} sampler",
        "variant": test.variant,
        "queries": f"{test.queries} queries" * bool(test.queries),
        "limits": f"limits {'/'.join(map(str, test.limits))}" * bool(test.limits),
        "unscored": f"{test.unscored_queries} unscored" * bool(test.unscored_queries),
        "episodes": f"{test.episodes} episodes",
        "episode seed": f"episode seed {test.episode_seed}",
    }
    return readable, {
        "data": f"data {test.dataset_digest[:6]}",
        "unscored": test.unscored_digest[:6],
        "episodes": test.fingerprint[:6],
    }


def distinguish(items: Sequence[Facts]) -> list[list[str]]:
    """For each item, the readable facts on which the items differ, and hashes where those do not suffice."""
    readable = [facts for facts, _ in items]
    details = []
    for own, own_hashes in items:
        # A preset stands for its settings, so these are compared only within one.
        same_preset = [other for other in readable if other.get("preset") == own.get("preset")]
        twins = [hashes for other, hashes in items if other == own]
        details.append(
            [value for key, value in own.items() if _varies(key, same_preset if key.startswith("set ") else readable)]
            + [value for key, value in own_hashes.items() if _varies(key, twins)]
        )
    return [[detail for detail in own if detail] for own in details]


def _varies(key: str, items: Sequence[dict[str, str]]) -> bool:
    return len({facts[key] for facts in items if key in facts}) > 1
