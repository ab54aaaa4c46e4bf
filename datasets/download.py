"""Fetching and unpacking archives. A dataset's folder appears whole or not at all."""

import hashlib
import http.client
import os
import shutil
import tarfile
import urllib.error
import urllib.request
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path, PureWindowsPath

from fsbench.core.cache import lock
from fsbench.core.errors import InputError, first_line
from fsbench.core.log import logger, progress
from fsbench.datasets.sources import Download

_TRIES_WITHOUT_PROGRESS = 3
_TIMEOUT_SECONDS = 60
_BLOCK = 2**16
_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")


def fetch_dataset(downloads: Sequence[Download], target: Path) -> None:
    """Finished and partial downloads wait in a hidden folder beside `target`, until all are unpacked."""
    work = target.with_name(f".{target.name}.download")
    try:
        with lock(target):
            if target.exists():
                return
            unpacked = work / "unpacked"
            shutil.rmtree(unpacked, ignore_errors=True)
            unpacked.mkdir(parents=True)
            for path in [_fetch(download, work) for download in downloads]:
                _unpack(path, unpacked)
            unpacked.rename(target)
            shutil.rmtree(work)
    except OSError as error:
        raise InputError(f"Cannot write to {target.parent}: {error.strerror}. The same command resumes.") from error


def _fetch(download: Download, folder: Path) -> Path:
    path, failures = folder / download.file_name, list[str]()
    for url in (download.url, *download.mirrors):
        if failures:
            logger.warning(f"{failures[-1]} Trying {url}.")
        try:
            _fetch_from(replace(download, url=url), path)
        except InputError as error:
            failures.append(str(error))
        else:
            return path
    raise InputError(" ".join(failures))


def _fetch_from(download: Download, path: Path) -> None:
    partial = path.with_name(f"{path.name}.part")
    if not path.exists():
        partial.touch()
        _transfer_with_retries(download, partial)
        try:
            _verify(download, partial)
        except InputError:
            partial.unlink()
            raise
        partial.rename(path)


def _transfer_with_retries(download: Download, partial: Path) -> None:
    failures, furthest = 0, partial.stat().st_size
    while True:
        try:
            return _transfer(download, partial)
        except urllib.error.HTTPError as error:
            if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # nothing is left to fetch
                return None
            raise InputError(
                f"{download.url} answered {error.code} {error.reason}. Try later, or use --mirror."
            ) from error
        except (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError) as error:
            failures = 0 if partial.stat().st_size > furthest else failures + 1
            furthest = max(furthest, partial.stat().st_size)
            if failures == _TRIES_WITHOUT_PROGRESS:
                raise InputError(
                    f"Cannot download {download.url}: {first_line(error)}. The same command resumes."
                ) from error


def _transfer(download: Download, partial: Path) -> None:
    start = partial.stat().st_size
    headers = {"User-Agent": "fsbench"} | ({"Range": f"bytes={start}-"} if start else {})
    with urllib.request.urlopen(
        urllib.request.Request(download.url, headers=headers), timeout=_TIMEOUT_SECONDS
    ) as reply:
        if reply.headers.get_content_type() == "text/html":  # refused now, so that it replaces no partial download
            raise _web_page(download)
        if reply.status != HTTPStatus.PARTIAL_CONTENT:
            start = 0
        length = reply.headers.get("Content-Length")
        total = start + int(length) if length else None
        with (
            partial.open("ab" if start else "wb") as file,
            progress(None, download.file_name, "B", initial=start, total=total, unit_scale=True) as bar,
        ):
            while block := reply.read(_BLOCK):
                bar.update(file.write(block))
            if total and file.tell() < total:
                raise ConnectionError("the connection closed early")


def _verify(download: Download, path: Path) -> None:
    with path.open("rb") as file:
        if file.read(512).lstrip().startswith(b"<"):
            raise _web_page(download)
        file.seek(0)
        if download.checksum:
            found = hashlib.file_digest(file, "md5" if len(download.checksum) == 32 else "sha256").hexdigest()
            if found != download.checksum:
                raise InputError(
                    f"{download.file_name} has the checksum {found}, not {download.checksum}. It was discarded; try "
                    "again, or use --mirror."
                )


def _web_page(download: Download) -> InputError:
    return InputError(f"{download.url} gave a web page, probably an error page, in place of {download.file_name}.")


def _unpack(path: Path, folder: Path) -> None:
    if not path.name.endswith((".zip", *_TAR_SUFFIXES)):
        try:
            os.link(path, folder / path.name)
        except OSError:  # the file system has no hard links
            shutil.copyfile(path, folder / path.name)
        return
    logger.info(f"Unpacking {path.name}.")
    try:
        if path.suffix == ".zip":
            with zipfile.ZipFile(path) as archive:
                for name in map(PureWindowsPath, archive.namelist()):  # it knows both kinds of slash
                    if name.anchor or ".." in name.parts:
                        raise zipfile.BadZipFile(f"{name.as_posix()} would land outside the folder")
                archive.extractall(folder)
        else:
            with tarfile.open(path) as tar:
                tar.extractall(folder, filter="data")
    except (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error) as error:
        path.unlink()
        raise InputError(f"{path.name} is damaged or unsafe, and was discarded: {first_line(error)}.") from error
