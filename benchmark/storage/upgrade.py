"""Earlier formats, as today's. Each function is pure, and is applied as a file is read.

No other module knows that there were earlier releases. Nothing here may follow today's defaults.
"""

from pathlib import PurePath
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from fsbench.config import MOST_EPISODES, Tuning
from fsbench.datasets.catalogue import ALL_SPLITS, CATALOGUE
from fsbench.datasets.dataset import PYTHON_OBJECT
from fsbench.datasets.fixed_set import NOISE
from fsbench.datasets.readers.listing import NO_LABELS
from fsbench.storage.predictions import Predictions, pack_mistakes, unpack

Document = dict[str, Any]

_SQUASH, _FLOAT32, _BFLOAT16 = "squash", "float32", "bfloat16"
# Settings that release 1 lacked, with the values that did as it did. Release 2 left out those that had them.
_IN_CONTEXT = {"centre": "training", "learn_attention": False, "components": 0, "feature_dropout": 0.0}
_UNSTATED: dict[str, Document] = {
    "camelu": _IN_CONTEXT | {"balanced_queries": False},
    "caml": _IN_CONTEXT,
    "psco": {"centre_crop": False},
    "cnaps": {"constant_embedding": False},
    "cnap-cmf": {"constant_embedding": False},
    "meta-gmvae": {"simclr_cycling": False, "on_backbone": False, "feature_scale": 1.0},
    "beclr": {"rand_augment": "torchvision", "mask_spread": 0.0, "mask_fill": "black", "recluster_every": 0.0},
    "simpleshot": {"centre_on": "nothing"},
}
_BLANK_MODEL: Document = {
    **{"preprocess": _SQUASH, "precision": _FLOAT32, "train_on": []},
    **dict.fromkeys(("backbone", "backbone_digest", "weights_key", "checkpoint", "checkpoint_digest"), ""),
    **dict.fromkeys(("train_digest", "declared", "declared_digest", "centred_on", "centre_digest"), ""),
    **dict.fromkeys(("supervised", "transductive", "frozen_backbone", "reads_class_names"), False),
}
_SAMPLER_KEYS = {"meta-dataset": ("max_ways", "max_support", "max_queries"), "any-way": ("queries",)}
_LAYOUT_KEYS = ("labels", "image_column", "label_column", "class_depth", "pixel_range")


def result(document: Document) -> Document:
    """From formats 1 and 2."""
    if document["version"] >= 3:
        return document
    old, test, provenance = document["model"], document["test"], dict(document["provenance"])
    request, tuning = provenance.pop("request", None) or {}, provenance.pop("tuning", None)
    named = [*provenance.pop("named_settings", ()), *(["image_size"] if "image_size" in request else [])]
    if old["method"] == "cnap-cmf" and old["settings"].get("gate") == "after-norm":
        named.append("gate")  # release 1's default, which `check` must ask for
    model = {"named": list(dict.fromkeys(named)), "changed": provenance.pop("changed_settings", ())}
    # Release 1 had the precision in the provenance alone. How a given checkpoint was trained is part of that file.
    training = None if old["checkpoint"] else provenance.get("training")
    if any(part and part.get("precision") == _BFLOAT16 for part in (provenance, training)):
        model["precision"] = _BFLOAT16
    model["sources"], episode_sources = _sources(request, old, test)
    if tuning:
        ranking = [{"leakage": ""} | rank for rank in tuning["ranking"]]
        tuning = tuning | {"ranking": ranking}
        old = old | {"tuning_digest": TypeAdapter(Tuning).validate_python(tuning).digest}
    has_copies = document["leakage"] == "clean" and "too few to count as a leak" in document["leakage_reason"]
    return document | {
        "model": _model(model | old),
        "test": test | {"sources": episode_sources},
        "in_domain": test["dataset"] in old["train_on"] if old.get("in_domain") is None else old["in_domain"],
        "leakage": "overlap" if has_copies else document["leakage"],
        "tuning": tuning,
        "provenance": provenance,
        "predictions": _predictions(document["predictions"], test)
        if document["version"] == 1
        else document["predictions"],
    }


def checkpoint(document: Document) -> Document:
    """From formats 1 and 2."""
    if document["version"] >= 3:
        return document
    model = {"changed": list(document.get("replaced", ())), "backbone_digest": ""}
    model["precision"] = document["report"].get("precision", _FLOAT32)
    return document | {"model": _model(document | model), "backbone_weights": document.get("backbone_digest", "")}


def classifier(document: Document) -> Document:
    """From format 1, which left to a checkpoint inside it whatever that has."""
    if document["version"] >= 2:
        return document
    recipe = document["recipe"]
    backbone = PYTHON_OBJECT if recipe["backbone"] == "a torch.nn.Module" else recipe["backbone"]
    model = {key: recipe[key] or "" for key in ("preprocess", "weights_key")} | {
        "image_size": recipe["image_size"] or 0
    }
    model |= {"backbone": "", "sources": {"method": recipe["origin"] or recipe["method"], "backbone": backbone}}
    return document | {"model": _model(recipe | model) | {"settings": recipe["settings"]}, "seed": recipe["seed"]}


def has_checksum(checkpoint: Document) -> bool:
    """Formats 1 and 2 need not."""
    return "checksum" in checkpoint or checkpoint["version"] >= 3


def earlier_training_choices(choices: Document) -> list[Document]:
    """As releases 2 and 1 hashed them, to name a cached model. Release 1 left out any precision."""
    unstated = _UNSTATED.get(choices["method"], {})
    settings = {key: value for key, value in choices["settings"].items() if (key, value) not in unstated.items()}
    first = {key: value for key, value in choices.items() if key != "precision"} | {"settings": settings}
    return [first] if choices["precision"] == _FLOAT32 else [first | {"precision": choices["precision"]}, first]


def possible_readings(reading: Document, split: str) -> list[tuple[Document, str]]:
    """Of a result's dataset. Releases 1 and 2 merged splits that divide images, and preferred folders to a table."""
    return [
        (options, name) for options in (reading, {"labels": (NO_LABELS,)} | reading) for name in (split, ALL_SPLITS)
    ]


def _model(old: Document) -> Document:
    unstated = {key: value for key, value in _UNSTATED.get(old["method"], {}).items() if key not in old["settings"]}
    return _BLANK_MODEL | {"title": old["method"]} | old | {"settings": old["settings"] | unstated}


def _predictions(old: Document | None, test: Document) -> Document | None:
    """Format 1 has every predicted label, in arrays that name no type."""
    if old is None:
        return None
    typed = {key: f"u2:{text}" for key, text in old.items() if text}
    episodes = TypeAdapter(Annotated[int, Field(ge=1, le=MOST_EPISODES)]).validate_python(test["episodes"])
    total = int(Predictions(typed["queries_per_episode"], "").counts(episodes).sum())
    return typed | {"mistakes": pack_mistakes(*(unpack(typed[key], total, "queries") for key in ("predicted", "true")))}


def _sources(request: Document, model: Document, test: Document) -> tuple[Document, Document]:
    """From the keywords of `fsbench.run` that gave the result. There are none if it ran on Python objects."""
    everyone = [*request.get("dataset", ()), *request.get("train_on", ()), *request.get("fixed_from", ())]
    has_own = any(location not in (*CATALOGUE, NOISE) for location in everyone)

    def dataset(location: str, name: str = "") -> Document:
        is_own = (name or location) not in CATALOGUE
        keys = [*(_LAYOUT_KEYS if is_own or not has_own else ()), "skip_unreadable"]
        reading = {key: request[key] for key in (*keys, "class_split", "class_split_seed") if key in request}
        if tables := [table for table in reading.get("labels", ()) if PurePath(table).is_relative_to(location)]:
            reading["labels"] = tables
        return {"name": name, "location": location, "reading": reading}

    names = model["train_on"] or [""] * len(request.get("train_on", ()))
    of_model = {
        "method": request.get("method", PYTHON_OBJECT),
        "backbone": request.get("backbone") or (None if model["checkpoint"] else model["backbone"] or None),
        "checkpoint": request.get("checkpoint"),
        "train_on": list(map(dataset, request.get("train_on", ()), names)),
        **{key: list(map(dataset, request.get(key, ()))) for key in ("backbone_trained_on", "checkpoint_trained_on")},
    }
    keys = _SAMPLER_KEYS.get(test["sampler"], ("ways", "shots", "queries"))
    protocols = request.get("protocol") or [test["protocol"]]
    of_episodes = {
        "dataset": dataset(request.get("dataset", [PYTHON_OBJECT])[0], test["dataset"]),
        "episode_file": request.get("episodes_from"),
        "sampler": {key: request[key] for key in keys if key in request} | {"seed": test["episode_seed"]},
        "protocols": protocols,
        "fixed_from": list(map(dataset, request.get("fixed_from", ()))),
        "fixed_draws": [(request.get("fixed_size", 25), seed) for seed in request.get("fixed_seeds", [0])],
    }
    return of_model, of_episodes
