"""Features that another program computed, as a backbone: each image's are looked up by its path."""

import zipfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fsbench.core.cache import file_digest
from fsbench.core.errors import InputError, first_line
from fsbench.core.names import some_quoted
from fsbench.datasets.images import checked_features
from fsbench.datasets.readers.files import composed
from fsbench.datasets.resizing import SQUASH, SQUASHING, Lookup
from fsbench.methods.api.backbone import Backbone
from fsbench.methods.backbones.networks import Choice
from fsbench.methods.backbones.objects import precomputed
from fsbench.methods.backbones.pretraining import undeclared_pretraining


def find(choice: Choice) -> Backbone | None:
    path = Path(choice.named).expanduser()
    if path.suffix.lower() != ".npz" or not path.is_file():
        return None
    if choice.normalisation or choice.preprocess == SQUASH:
        raise InputError(f"{path} holds features, so --preprocess, --pixel-mean and --pixel-std have no effect.")
    rows, features = _read(path)

    def look_up(wanted: Sequence[str]) -> NDArray[np.float32]:
        if lacking := [name for name in wanted if composed(name) not in rows]:
            raise InputError(
                f"{path} has no row for {len(lacking):,} images, such as {some_quoted(lacking, 2)}. Its `image` must "
                f"hold each one's path from the dataset's own folder, and has {some_quoted(rows, 2)}."
            )
        return features[[rows[composed(name)] for name in wanted]]

    lookup = Lookup(f"features {file_digest(path)}", SQUASHING.make, features=look_up, width=features.shape[1])
    lineage = undeclared_pretraining(f"the extractor of {path.name}")
    return replace(precomputed(lookup.width), name=path.name, identity=(lookup.key,), lineage=lineage, native=lookup)


def _read(path: Path) -> tuple[dict[str, int], NDArray[np.float32]]:
    """Each path's row, and the features."""
    try:
        with np.load(path, allow_pickle=False) as arrays:
            if not {"image", "features"} <= set(arrays):
                raise InputError(
                    f"As a backbone, {path} needs the arrays `image` and `features`, and has {some_quoted(arrays, 6)}. "
                    "Features with labels are a --dataset, and weights need their architecture, as ARCHITECTURE:FILE."
                )
            listed, features = arrays["image"], checked_features(arrays["features"], path)
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        if isinstance(error, InputError):
            raise
        cause = "Save the paths as np.array(paths, dtype=str)." if "pickle" in str(error) else "Save it again."
        raise InputError(f"Cannot read {path}: {first_line(error).removesuffix('.')}. {cause}") from error
    if listed.dtype.kind not in "US" or listed.size != len(features):
        raise InputError(f"The `image` of {path} must hold a path, as text, for each of its {len(features):,} rows.")
    texts = np.char.decode(listed, errors="replace") if listed.dtype.kind == "S" else listed
    names = [composed(name).replace("\\", "/").removeprefix("./") for name in texts.ravel().tolist()]
    firsts = {name: row for row, name in reversed(list(enumerate(names)))}
    for row, name in enumerate(names):
        if firsts[name] != row and not np.allclose(features[firsts[name]], features[row], rtol=1e-3, atol=1e-4):
            raise InputError(f"{path} has different features for '{name}' in rows {firsts[name]} and {row}.")
    return firsts, features
