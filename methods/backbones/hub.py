"""Files from the Hugging Face hub."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fsbench.core.cache import cache_path, cached_json, digest
from fsbench.core.errors import InputError, first_line
from fsbench.methods.api.backbone import COMMIT
from fsbench.methods.backbones.networks import require_no_adapter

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
# The presets' backbones, so that a preset means the same every year, and needs the network only once.
PINNED = {
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
}
_answers: list[dict[str, list[str]]] = []


@contextmanager
def asking_once() -> Iterator[None]:
    """Inside the block, each model keeps the revision that it first had."""
    _answers.append({})
    try:
        yield
    finally:
        _answers.pop()


def download(
    repository: str,
    name: str,
    revision: str = "",
    files: Sequence[str] = WEIGHTS,
    check: Callable[[Path], object] | None = None,
) -> Path:
    """The first of `files` that the repository has, with any shards. `check` gets the folder of its `CONFIGS` first.

    Only a commit's files are remembered. A branch is asked for each time; offline, it is as it was last downloaded.
    """
    if not revision and repository in PINNED:
        with suppress(InputError):  # a mirror may have only the main branch
            return download(repository, name, PINNED[repository], files, check)

    def fetch() -> list[str]:
        present, get = _open(repository, name, revision, files)
        require_no_adapter(name, present)
        weights = next((file for file in files if file in present), None)
        if weights is None:
            raise InputError(f"{repository} has no weights for PyTorch. It would need one of {', '.join(files)}.")
        configs = [get(file) for file in CONFIGS if check and file in present]
        if check and not configs:
            raise InputError(f"{repository} has no config.json, so its weights cannot be told apart.")
        if check:
            check(Path(configs[0]).parent)
        path = get(weights)
        return [path, *configs, *map(get, shards_of(Path(path)))]

    key = digest(repository, revision, files, bool(check))
    if not COMMIT.fullmatch(revision):
        known = _answers[0] if _answers else {}
        known[key] = known.get(key) or fetch()
        return Path(known[key][0])
    # The files may have been cleared, or lie in the home folder of a colleague who shares the cache.
    if not all(os.access(path, os.R_OK) for path in cached_json("downloads", key, fetch)):
        cache_path("downloads", f"{key}.json").unlink(missing_ok=True)
    return Path(cached_json("downloads", key, fetch)[0])


def is_downloaded(repository: str) -> bool:
    """Without asking the hub."""
    from huggingface_hub import try_to_load_from_cache

    revisions = {"main", PINNED.get(repository, "main")}
    paths = (try_to_load_from_cache(repository, file, revision=revision) for file in WEIGHTS for revision in revisions)
    return any(isinstance(path, str) for path in paths)


def _open(repository: str, name: str, revision: str, wanted: Sequence[str]) -> tuple[list[str], Callable[[str], str]]:
    """Its files, and what gives the path of each."""
    from huggingface_hub import errors, hf_hub_download, list_repo_files, try_to_load_from_cache

    at: dict[str, Any] = {"revision": revision} if revision else {}

    def get(file: str) -> str:
        try:
            return str(hf_hub_download(repository, file, **at))
        except Exception as error:  # the hub client's errors vary with its HTTP library
            raise _refusal(repository, name, error) from error

    try:
        return list_repo_files(repository, **at), get
    except Exception as error:
        with suppress(errors.HFValidationError, StopIteration):
            paths = (try_to_load_from_cache(repository, file, **at) for file in wanted)
            folder = Path(next(path for path in paths if isinstance(path, str))).parent
            return [path.name for path in folder.iterdir()], lambda file: str(folder / file)
        raise _refusal(repository, name, error) from error


def shards_of(weights: Path) -> list[str]:
    """The files that an index names; none for weights in one file."""
    return sorted(set(read_config(weights).get("weight_map", {}).values())) if weights.suffix == ".json" else []


def read_config(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}.") from error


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
            "it is no folder here, and the hub has no such model or revision, or does not give it to you. Check the "
            f"spelling at {page}; if it is private or gated, log in with `hf auth login` or set HF_TOKEN. "
            "`fsbench list backbones` suggests others."
        )
    else:
        cause = f"the hub cannot be reached ({first_line(error)}). Go online, with HF_HUB_OFFLINE unset. {by_hand}"
    return InputError(f"Cannot download the weights of '{name}': {cause}")


def weights_in(folder: Path) -> Path | None:
    return next((folder / file for file in WEIGHTS if (folder / file).is_file()), None)
