"""Datasets on the Hugging Face hub."""

import errno
import os
import re
from glob import escape
from pathlib import Path

from fsbench.core.cache import cache_path, cached_json, digest
from fsbench.core.errors import InputError, first_line
from fsbench.core.log import logger
from fsbench.datasets.readers.files import is_image
from fsbench.datasets.readers.shards import whole_splits

PREFIX = "hf:"
_NAME = re.compile(r"(?P<repository>[\w.-]+/[\w.-]+)(?P<part>(?:/[^/@]+)*)/?(?:@(?P<revision>.+))?")
_CONVERTED = "refs/convert/parquet"
_READ = (".parquet", ".arrow", ".pkl", ".npy", ".npz", ".safetensors")
_UNWRITABLE = {errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENOTDIR, errno.EEXIST}


def fetch(name: str) -> Path:
    """The folder or file that hf:OWNER/NAME[/FOLDER][@REVISION] names. Once it is whole, the hub is not asked again."""
    found = _NAME.fullmatch(name.removeprefix(PREFIX))
    if found is None or ".." in found["part"].split("/"):
        raise InputError(f"'{name}' does not name a dataset. Write hf:OWNER/NAME, or hf:OWNER/NAME/FOLDER@REVISION.")
    repository, part, key = found["repository"], found["part"].lstrip("/"), digest("dataset", name)

    def download() -> list[str]:
        try:
            return _download(repository, part, found["revision"])
        except InputError:
            raise
        except Exception as error:  # the hub client's errors vary with its HTTP library
            raise InputError(f"Cannot download {name}: {_cause(repository, found['revision'], error)}") from error

    # The files may have been cleared, or lie in the home folder of a colleague who shares the cache.
    root, *files = cached_json("downloads", key, download)
    if not all(os.access(Path(root, file), os.R_OK) for file in files):
        cache_path("downloads", f"{key}.json").unlink(missing_ok=True)
        root, *_ = cached_json("downloads", key, download)
    return Path(root, part)


def _download(repository: str, part: str, revision: str | None) -> list[str]:
    """Their folder, and then the files. What cannot be read is refused from the list alone."""
    from huggingface_hub import errors, list_repo_files, snapshot_download

    try:
        listed = list_repo_files(repository, repo_type="dataset", revision=revision)
    except errors.OfflineModeIsEnabled:  # another program may have downloaded it
        root = Path(snapshot_download(repository, repo_type="dataset", revision=revision))
        return [str(root), part]
    files = [file for file in listed if not part or f"{file}/".startswith(f"{part}/")]
    if not files:
        raise InputError(f"{repository} has no folder or file '{part}'. See {_page(repository)}/tree/main.")
    is_packed = any(file.lower().endswith((".py", ".zip", ".tar", ".gz", ".tgz")) for file in files)
    if is_packed and sum(map(is_image, files)) < 10 and not any(file.lower().endswith(_READ) for file in files):
        raise InputError(
            f"{repository} holds a loading script or archives, which fsbench does not run or unpack. The hub converts "
            f"most such datasets: use {PREFIX}{repository}@{_CONVERTED}."
        )
    inner = {file.removeprefix(part).lstrip("/"): file for file in files}
    wanted, warnings = whole_splits(list(inner), f"{PREFIX}{repository}/{part}".rstrip("/"))
    for warning in warnings:
        logger.warning(f"{PREFIX}{repository}: {warning}")
    files, further = [inner.pop(name) for name in wanted], list(map(escape, inner.values()))
    patterns = [escape(part), f"{escape(part)}/*"] if part else None
    folder = snapshot_download(
        repository, repo_type="dataset", revision=revision, allow_patterns=patterns, ignore_patterns=further
    )
    return [str(folder), *files]


def _page(repository: str) -> str:
    return f"https://huggingface.co/datasets/{repository}"


def _cause(repository: str, revision: str | None, error: Exception) -> str:
    from huggingface_hub import constants, errors

    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    if isinstance(error, errors.GatedRepoError):
        return f"it is gated. Accept its terms at {_page(repository)}, and log in with `hf auth login` or set HF_TOKEN."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"it has no branch, tag or commit '{revision}'. See {_page(repository)}/tree/main."
    if isinstance(error, errors.RepositoryNotFoundError) or getattr(response, "status_code", None) in (401, 403, 404):
        return (
            f"the hub has no such dataset, or does not give it to you. Check the spelling at {_page(repository)}; "
            "if it is private, log in with `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, OSError) and error.errno in _UNWRITABLE:
        return f"{constants.HF_HUB_CACHE} cannot be written ({error.strerror}). Set HF_HOME to a folder that can."
    return (
        f"the hub cannot be reached ({first_line(error)}). Go online, with HF_HUB_OFFLINE unset, or fetch its files on "
        "another machine and give their folder as the --dataset."
    )
