"""Files from the Hugging Face hub."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fsbench.core.cache import cache_path, cached_json, digest
from fsbench.core.errors import InputError, first_line

CONFIGS = ("config.json", "preprocessor_config.json", "processor_config.json", "open_clip_config.json")
# In the order of preference.
WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "open_clip_model.safetensors",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "open_clip_pytorch_model.bin",
)


def download(repository: str, name: str, files: Sequence[str] = WEIGHTS) -> Path:
    """The first of `files` that the repository has. Only the first call needs the network."""

    def fetch() -> list[str]:
        cached = _cached(repository, files[0])
        return [cached or _download(repository, _first(files, _listing(repository, name), repository), name)]

    return Path(_remembered(digest(repository, files), fetch)[0])


def download_model(repository: str, name: str, check: Callable[[Path], object]) -> Path:
    """A folder with the repository's configuration and one set of its weights. `check` gets it before the weights."""

    def fetch() -> list[str]:
        present = _listing(repository, name)
        weights = _first(WEIGHTS, present, repository)
        paths = [_download(repository, file, name) for file in CONFIGS if file in present]
        if not paths:
            raise InputError(f"{repository} has no config.json, so its weights cannot be told apart.")
        check(Path(paths[0]).parent)
        paths.append(_download(repository, weights, name))
        return paths + [_download(repository, shard, name) for shard in shards_of(Path(paths[-1]))]

    return Path(_remembered(digest(repository, "model"), fetch)[0]).parent


def shards_of(weights: Path) -> list[str]:
    """The files that an index names; none for weights in one file."""
    return sorted(set(read_config(weights).get("weight_map", {}).values())) if weights.suffix == ".json" else []


def read_config(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}.") from error


def _remembered(key: str, fetch: Callable[[], list[str]]) -> list[str]:
    # The files may have been cleared, or lie in the home folder of a colleague who shares the cache.
    if not all(os.access(path, os.R_OK) for path in cached_json("downloads", key, fetch)):
        cache_path("downloads", f"{key}.json").unlink(missing_ok=True)
    return list(cached_json("downloads", key, fetch))


def _first(files: Sequence[str], present: Sequence[str], repository: str) -> str:
    for file in files:
        if file in present:
            return file
    raise InputError(f"{repository} has no weights for PyTorch. It would need one of {', '.join(files)}.")


def _cached(repository: str, file: str) -> str | None:
    from huggingface_hub import errors, try_to_load_from_cache

    try:
        found = try_to_load_from_cache(repository, file)
    except errors.HFValidationError:
        return None
    return found if isinstance(found, str) else None


def _listing(repository: str, name: str) -> list[str]:
    """Where the hub cannot be asked, what was downloaded earlier."""
    from huggingface_hub import list_repo_files

    try:
        return list_repo_files(repository)
    except Exception as error:  # the hub client's errors vary with its HTTP library
        cached = [file for file in (*CONFIGS, *WEIGHTS) if _cached(repository, file)]
        if set(cached) & set(WEIGHTS):
            return cached
        raise _refusal(repository, name, error) from error


def _download(repository: str, file: str, name: str) -> str:
    from huggingface_hub import hf_hub_download

    try:
        return str(hf_hub_download(repository, file))
    except Exception as error:
        raise _refusal(repository, name, error) from error


def _refusal(repository: str, name: str, error: Exception) -> InputError:
    from huggingface_hub import errors

    page = f"https://huggingface.co/{repository}"
    status = getattr(
        getattr(error.__cause__ or error, "response", getattr(error, "response", None)), "status_code", None
    )
    by_hand = (
        f"Or fetch the weights and the .json files from {page} into one folder on another machine, and pass that: "
        "--backbone FOLDER, or --backbone FOLDER/model.safetensors."
    )
    if isinstance(error, errors.GatedRepoError):
        cause = f"it is gated. Accept its terms at {page}, and log in with `hf auth login` or set HF_TOKEN. {by_hand}"
    elif isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status in (401, 403, 404):
        cause = (
            "it is no folder here, and the hub has no such model, or does not give it to you. Check the spelling at "
            f"{page}; if it is private or gated, log in with `hf auth login` or set HF_TOKEN. `fsbench list backbones` "
            "suggests others."
        )
    else:
        cause = f"the hub cannot be reached ({first_line(error)}). Go online, with HF_HUB_OFFLINE unset. {by_hand}"
    return InputError(f"Cannot download the weights of '{name}': {cause}")


def weights_in(folder: Path) -> Path | None:
    return next((folder / file for file in WEIGHTS if (folder / file).is_file()), None)
