"""The command that gives a stored cell, for a reader to copy."""

import json
import shlex
from collections.abc import Iterator
from typing import Any

from fsbench.config import STANDARD, holds_objects
from fsbench.core.device import FULL_PRECISION
from fsbench.core.names import canonical
from fsbench.datasets.dataset import DatasetSource
from fsbench.datasets.samplers.fixed import FixedSampler
from fsbench.methods.backbones.objects import PRECOMPUTED
from fsbench.stats.cells import Cell


def command_for(cell: Cell) -> str:
    """Empty if no command can give it. Paths are as they were typed, and the data folder is $FSBENCH_DATA."""
    if cell.model.is_imported or holds_objects(cell.model, cell.test):
        return ""
    words = ["fsbench", "run"]
    for keyword, value in _options(cell):
        if value is True:
            words.append(f"--{canonical(keyword)}")
        elif value not in (None, "", (), []):
            words += [f"--{canonical(keyword)}", _typed(value)]
    return shlex.join([*words, "--results", "again"])  # or a tuned score would come back as a row of its own


def _options(cell: Cell) -> Iterator[tuple[str, Any]]:
    model, test = cell.model, cell.test
    found, drawn = model.sources, test.sources
    yield from (("method", found.method or model.method), ("dataset", drawn.dataset))
    yield "split", test.split if test.split != "test" else None
    if drawn.episode_file:
        yield "episodes_from", drawn.episode_file
    else:
        yield "sampler", test.sampler if test.sampler != FixedSampler.name else None
        yield from ((key, value) for key, value in drawn.sampler.items() if key != "seed")
        yield from (("episodes", test.episodes), ("episode_seed", test.episode_seed or None))
    if drawn.protocols != (STANDARD,):  # all of them, since together they decide which queries count
        sizes, seeds = zip(*drawn.fixed_draws, strict=True) if drawn.fixed_draws else ((), ())
        yield "protocol", drawn.protocols
        yield from (
            ()
            if drawn.stripped_set
            else (("fixed_from", drawn.fixed_from), ("fixed_size", sizes[:1]), ("fixed_seeds", seeds))
        )
    if found.checkpoint:
        yield "checkpoint", found.checkpoint
    else:
        runs = [run.seed for run in cell.runs]
        yield from (("preset", model.preset), ("train_on", found.train_on), ("seeds", runs if runs != [0] else None))
    # Named, a backbone would run as its publishers run it, and not as a preset does.
    is_sized = model.image_size and (found.backbone or found.checkpoint or "image_size" in model.named)
    yield "backbone", found.backbone if found.backbone != PRECOMPUTED else None
    yield "preprocess", model.preprocess if model.image_size and (found.backbone or found.checkpoint) else None
    yield "image_size", model.image_size if is_sized else None
    yield from ((key, getattr(model, key)) for key in ("weights_key", "pixel_mean", "pixel_std"))
    yield "precision", model.precision if model.precision != FULL_PRECISION else None
    yield from ((key, getattr(found, key)) for key in ("backbone_trained_on", "checkpoint_trained_on"))
    chosen = [key for key in model.changed if key in model.named or not found.checkpoint]
    yield from (("set", f"{key}={_setting(model.settings[key])}") for key in chosen if key in model.settings)
    readings = {key: value for one in (*found.train_on, drawn.dataset) for key, value in one.reading.items()}
    yield from ((key, one) for key, value in readings.items() for one in (value if key == "exclude" else [value]))


def _typed(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(_typed, value))
    return str(value.location if isinstance(value, DatasetSource) else value)


def _setting(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
