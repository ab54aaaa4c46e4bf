"""Datasets on the Hugging Face hub."""

import re
from pathlib import Path

from fsbench.core.errors import InputError, first_line

PREFIX = "hf:"
_NAME = re.compile(r"(?P<repository>[\w.-]+/[\w.-]+)(?P<part>(?:/[^/@]+)*)/?(?:@(?P<revision>.+))?")


def fetch(name: str) -> Path:
    """The folder or file that hf:OWNER/NAME[/FOLDER][@REVISION] names. Offline, an earlier download serves."""
    from huggingface_hub import snapshot_download

    found = _NAME.fullmatch(name.removeprefix(PREFIX))
    if found is None or ".." in found["part"].split("/"):
        raise InputError(f"'{name}' does not name a dataset. Write hf:OWNER/NAME, or hf:OWNER/NAME/FOLDER@REVISION.")
    repository, part = found["repository"], found["part"].lstrip("/")
    try:
        patterns = [part, f"{part}/*"] if part else None
        root = snapshot_download(repository, repo_type="dataset", revision=found["revision"], allow_patterns=patterns)
    except Exception as error:  # the hub client's errors vary with its HTTP library
        raise InputError(f"Cannot download {name}: {_cause(repository, error)}") from error
    if not Path(root, part).exists():
        raise InputError(f"{repository} has no folder or file '{part}'. See {_page(repository)}/tree/main.")
    return Path(root, part)


def _page(repository: str) -> str:
    return f"https://huggingface.co/datasets/{repository}"


def _cause(repository: str, error: Exception) -> str:
    from huggingface_hub import errors

    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    if isinstance(error, errors.GatedRepoError):
        return f"it is gated. Accept its terms at {_page(repository)}, and log in with `hf auth login` or set HF_TOKEN."
    is_unknown = isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)
    if is_unknown or getattr(response, "status_code", None) in (401, 403, 404):
        return (
            f"the hub has no such dataset, or does not give it to you. Check the spelling at {_page(repository)}; "
            "if it is private, log in with `hf auth login` or set HF_TOKEN."
        )
    return (
        f"the hub cannot be reached ({first_line(error)}). Go online, with HF_HUB_OFFLINE unset, or fetch its files on "
        "another machine and give their folder as the --dataset."
    )
