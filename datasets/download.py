"""Downloading, checking and unpacking. Whatever is interrupted resumes."""

import hashlib
import http.client
import os
import shutil
import ssl
import tarfile
import time
import urllib.error
import urllib.request
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path, PureWindowsPath
from urllib.parse import quote

import numpy as np

from fsbench.core.cache import lock
from fsbench.core.errors import InputError, first_line
from fsbench.core.log import logger, progress
from fsbench.datasets.sources import Download, Source

PAUSES = (1, 2, 4, 8)  # seconds, between tries that bring nothing new
_LONGEST_PAUSE = _TIMEOUT_SECONDS = 60
_PASSING = {408, 425, 429, 500, 502, 503, 504}  # statuses after which a server may answer again
_NETWORK_ERRORS = (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError, ssl.SSLError)
_BLOCK = 2**16
_MOST_HEADER_BYTES = 4096  # of a .npy file
_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz")


class ByHandError(InputError):
    """Only a person can get it. The message has the steps."""


@dataclass(frozen=True)
class Downloader:
    """A file that lies in the `data` folder under its published name is taken from there."""

    data: Path
    mirror: str | None = None  # an address that takes the place of all others
    verifies: bool = True

    def dataset(self, sources: Sequence[Source]) -> Path:
        """From the first source that gives it."""
        failures = list[str]()
        for source in sources:
            if failures:
                logger.warning(f"{failures[-1]} Trying {source.downloads[0].file_name}.")
            try:
                return self._unpacked(source)
            except ByHandError:
                raise
            except InputError as error:
                failures.append(str(error))
        raise InputError(" ".join(failures))

    def file(self, download: Download, target: Path) -> Path:
        with _working_on(target) as work:
            if not target.exists():
                _link(self._fetch(download, work), work / "whole")
                (work / "whole").rename(target)
        return target

    def _unpacked(self, source: Source) -> Path:
        target = self.data / source.folder
        steps = (step.format(folder=target, data=self.data) for step in source.steps)
        by_hand = ByHandError(
            f"fsbench cannot download {source.folder}. To get it:"
            + "".join(f"\n  {number}. {step}" for number, step in enumerate(steps, 1))
        )
        if not (source.downloads and all(map(self._can_try, source.downloads))):
            raise by_hand
        with _working_on(target) as work:
            if not (target.exists() and any(target.iterdir())):
                try:
                    paths = [self._fetch(download, work) for download in source.downloads]
                except _AbsentError as error:
                    raise error if source.is_automatic else by_hand from None
                shutil.rmtree(work / "unpacked", ignore_errors=True)
                (work / "unpacked").mkdir()
                for path in paths:
                    _unpack(path, work / "unpacked")
                if target.exists():
                    target.rmdir()
                (work / "unpacked").rename(target)
        return target

    def _can_try(self, download: Download) -> bool:
        return bool(download.urls or self.mirror or (self.data / download.file_name).is_file())

    def _fetch(self, download: Download, folder: Path) -> Path:
        path, at_hand, failures = folder / download.file_name, self.data / download.file_name, list[InputError]()
        if path.exists():
            return path
        if at_hand.is_file():
            self._verify(download, at_hand, at_hand)
            _link(at_hand, path)
            return path
        partial = path.with_name(f"{path.name}.part")
        for url in [f"{self.mirror.rstrip('/')}/{quote(download.file_name)}"] if self.mirror else download.urls:
            if failures:
                logger.warning(f"{failures[-1]} Trying {url}.")
            try:
                _transfer_with_retries(download, url, partial)
                try:
                    self._verify(download, partial, url)
                    if download.first_rows:
                        _keep_rows(partial, download.first_rows[0], url)
                except InputError:
                    partial.unlink()
                    raise
                return partial.rename(path)
            except InputError as error:
                failures.append(error)
        raise type(failures[-1])(" ".join(map(str, failures)))

    def _verify(self, download: Download, path: Path, origin: object) -> None:
        with path.open("rb") as file:
            if file.read(512).lstrip().startswith(b"<"):
                raise _web_page(download, origin)
            file.seek(0)
            if download.checksum and self.verifies:
                found = hashlib.file_digest(file, "md5" if len(download.checksum) == 32 else "sha256").hexdigest()
                if found != download.checksum:
                    raise InputError(
                        f"{origin} has the checksum {found}, not {download.checksum}. If it is damaged, get it again. "
                        "If it is meant to be another copy, add --skip-checksums."
                    )


class _AbsentError(InputError):
    """The server has no such file."""


@contextmanager
def _working_on(target: Path) -> Iterator[Path]:
    """Finished and partial downloads wait in a hidden folder beside `target`, until all is done."""
    work = target.with_name(f".{target.name}.download")
    try:
        with lock(target):
            work.mkdir(parents=True, exist_ok=True)
            yield work
            shutil.rmtree(work)
    except OSError as error:
        raise InputError(f"Cannot write to {target.parent}: {error.strerror}. The same command resumes.") from error


def _transfer_with_retries(download: Download, url: str, partial: Path) -> None:
    partial.touch()
    pauses, furthest = iter(PAUSES), partial.stat().st_size
    while True:
        try:
            return _transfer(download, url, partial)
        except urllib.error.HTTPError as error:
            if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # nothing is left to fetch
                return None
            cause, asked = f"answered {error.code} {error.reason}", error.headers.get("Retry-After", "")
            if error.code not in _PASSING:
                raise _AbsentError(f"{url} {cause}.") from error
        except _NETWORK_ERRORS as error:
            cause, asked = f"failed: {first_line(error)}", ""
        if partial.stat().st_size > furthest:
            pauses, furthest = iter(PAUSES), partial.stat().st_size
        if (pause := next(pauses, None)) is None:
            raise InputError(f"{url} {cause}. The same command resumes, also with --mirror.")
        pause = min(int(asked), _LONGEST_PAUSE) if asked.isdecimal() else pause
        logger.info(f"{url} {cause}. Trying again in {pause} s.")
        time.sleep(pause)


def _transfer(download: Download, url: str, partial: Path) -> None:
    start = partial.stat().st_size
    end = download.first_rows and _MOST_HEADER_BYTES + download.first_rows[0] * download.first_rows[1]
    if end and start >= end:
        return
    headers = {"User-Agent": "fsbench"} | ({"Range": f"bytes={start}-{end - 1 if end else ''}"} if start or end else {})
    with urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=_TIMEOUT_SECONDS) as reply:
        if reply.headers.get_content_type() == "text/html":  # refused now, so that it replaces no partial download
            raise _web_page(download, url)
        if reply.status != HTTPStatus.PARTIAL_CONTENT:
            start = 0
        length = reply.headers.get("Content-Length")
        total = min(filter(None, [length and start + int(length), end]), default=None)
        with (
            partial.open("ab" if start else "wb") as file,
            progress(None, download.file_name, "B", initial=start, total=total, unit_scale=True) as bar,
        ):
            while not (total and file.tell() >= total) and (block := reply.read(_BLOCK)):
                bar.update(file.write(block))
            if length and total and file.tell() < total:
                raise ConnectionError("the connection closed early")


def _keep_rows(path: Path, count: int, url: str) -> None:
    """Makes the start of a .npy file into a whole one."""
    try:
        with path.open("rb") as file:
            np.lib.format.read_magic(file)
            (rows, width), _, kind = np.lib.format.read_array_header_1_0(file)
            kept = np.fromfile(file, kind, min(rows, count) * width).reshape(min(rows, count), width)
    except ValueError as error:
        raise InputError(f"{url} gave no array of drawings: {first_line(error)}.") from error
    with path.open("wb") as file:
        np.save(file, kept)


def _web_page(download: Download, origin: object) -> InputError:
    return InputError(
        f"{origin} gave a web page in place of {download.file_name}. If a browser gets the file from there, put it in "
        "the data folder, and run the command again."
    )


def _link(path: Path, target: Path) -> None:
    target.unlink(missing_ok=True)
    try:
        os.link(path.resolve(), target)
    except OSError:  # the file system has no hard links
        shutil.copyfile(path, target)


def _unpack(path: Path, folder: Path) -> None:
    if not path.name.endswith((".zip", *_TAR_SUFFIXES)):
        _link(path, folder / path.name)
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
        raise InputError(f"{path.name} is damaged or unsafe: {first_line(error)}. Get it again.") from error
