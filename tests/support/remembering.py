"""Pure work that each test with an empty cache would repeat, done once in a process."""

import copy
import hashlib
from functools import lru_cache
from pathlib import Path

import timm
from huggingface_hub import constants

from fsbench.core.cache import file_stamp
from fsbench.datasets import images, looks

_SMALL_FILE = 4096  # bytes; the embedded datasets' images are smaller
_create_model, _file_digest, _look, _decode = timm.create_model, hashlib.file_digest, looks.look, images.decode
_remembered_look, _remembered_decode = lru_cache(20_000)(_look), lru_cache(20_000)(_decode)
_models, _digests = {}, {}


def _is_downloaded(file):
    return Path(str(file)).is_relative_to(constants.HF_HUB_CACHE)


def create_model(name, **options):
    """Most of the time goes to random weights, which the downloaded ones replace."""
    if not _is_downloaded(options.get("pretrained_cfg_overlay", {}).get("file")):
        return _create_model(name, **options)
    key = name, repr(options)
    if key not in _models:
        _models[key] = _create_model(name, **options)
    return copy.deepcopy(_models[key])


def file_digest(file, algorithm):
    if not _is_downloaded(getattr(file, "name", "")):
        return _file_digest(file, algorithm)
    key = file_stamp(Path(file.name)), algorithm
    if key not in _digests:
        _digests[key] = _file_digest(file, algorithm)
    return _digests[key]


def look(stored, boxes=()):
    return _look(stored, boxes) if boxes or len(stored) > _SMALL_FILE else _remembered_look(stored)


def decode(stored, *arguments):
    return _decode(stored, *arguments) if len(stored) > _SMALL_FILE else _remembered_decode(stored, *arguments).copy()


def remember(monkeypatch):
    monkeypatch.setattr(timm, "create_model", create_model)
    monkeypatch.setattr(hashlib, "file_digest", file_digest)
    monkeypatch.setattr(looks, "look", look)
    monkeypatch.setattr(images, "decode", decode)
