"""Where each catalogue dataset comes from, and downloading it."""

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
from dataclasses import dataclass, replace
from http import HTTPStatus
from pathlib import Path, PureWindowsPath
from urllib.parse import quote, unquote, urlsplit

from fsbench.core.cache import lock
from fsbench.core.errors import InputError, first_line
from fsbench.core.log import logger, progress
from fsbench.datasets.catalogue import CATALOGUE

# Entries that read another entry's download.
_SHARED = {
    "cifar-fs": "cifar100",
    "omniglot-md": "omniglot",
    "aircraft-md": "aircraft",
    "mscoco-whole": "mscoco",
    **dict.fromkeys(("cub-chen", "cub-frn", "cub-frn-cropped"), "cub"),
    **dict.fromkeys(("imagenet-964", "imagenet-md"), "imagenet-1k"),
}

_IMAGENET_TERMS = "ImageNet's terms allow no automatic download. Register and accept them at https://image-net.org."
_STEPS = {
    "imagenet-1k": (
        _IMAGENET_TERMS,
        "Download ILSVRC2012_img_train.tar (MD5 1d675b47d978889d74fa0da5fadfb00e).",
        "Unpack it, and unpack each class's archive, into {folder}/<WordNet id>/. Kaggle's ILSVRC folder works too.",
    ),
    "mini-imagenet": (
        _IMAGENET_TERMS,
        "miniImageNet has no official archive. Get a copy: Ravi's images/ with train.csv, val.csv and test.csv; "
        "learn2learn's three mini-imagenet-cache files; or a folder for each WordNet id.",
        "Put it in {folder}.",
    ),
    "tiny-imagenet": (_IMAGENET_TERMS, "Download Tiny ImageNet there, and unpack it into {folder}."),
    "imagenet-pool": (_IMAGENET_TERMS, "Put any sample of ImageNet-1k in {folder}/<WordNet id>/."),
    "fungi": (
        "The terms of FGVCx Fungi 2018 forbid redistribution. Accept them at https://github.com/visipedia/fgvcx_fungi_comp.",
        "Get fungi_train_val.tgz and train_val_annotations.tgz. The links on that page are dead (they have "
        "answered 403 since 2025), so ask its organisers, or a colleague who has a copy.",
        "Unpack both into {folder}, which then holds images/, train.json and val.json.",
    ),
    "meta-inat": (
        "Accept iNaturalist 2017's terms at https://github.com/visipedia/inat_comp, and download "
        "train_val_images.tar.gz and train_2017_bboxes.zip.",
        "Make the 84-pixel images with the scripts at https://github.com/Tsingularity/FRN.",
        "They write meta_iNat/, whose images are relative links into inat2017_84x84/ beside it, so moving it breaks "
        "them. Leave both where they are, and link to it: ln -s /full/path/to/meta_iNat {folder}",
    ),
    "omniglot-runs": (
        "Download all_runs.zip from python/one-shot-classification at https://github.com/brendenlake/omniglot.",
        "Unpack it into {folder}, which then holds run01/ to run20/.",
    ),
}


@dataclass(frozen=True)
class Download:
    url: str
    checksum: str | None  # MD5 or SHA-256, told apart by length
    mirrors: tuple[str, ...] = ()  # further addresses of the same file, tried in turn

    @property
    def file_name(self) -> str:
        return unquote(urlsplit(self.url).path.rpartition("/")[2])


def source_of(name: str) -> str:
    """The entry whose folder holds this entry's data."""
    return _SHARED.get(name, name)


def manual_steps(name: str) -> tuple[str, ...]:
    """Empty for a dataset that can be downloaded. `{folder}` stands for its place."""
    return _STEPS.get(source_of(name), ())


def downloads(name: str) -> list[Download]:
    name = source_of(name)
    if name == "cub":
        url = "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz?download=1"
        return [Download(url, "97eceeb196236b17998738112f37df78")]
    if name == "traffic-sign":  # torchvision's GTSRB is another archive, with a third fewer images
        folder = "https://sid.erda.dk/public/archives/daaeac0d7ce1152aea9b61d9f1e19370"
        return [Download(f"{folder}/GTSRB_Final_Training_Images.zip", None)]
    if name == "quickdraw":
        folder = "https://storage.googleapis.com/quickdraw_dataset/full/numpy_bitmap"
        return [Download(f"{folder}/{quote(drawn)}.npy", None) for drawn in CATALOGUE[name].split_of_class]
    if name == "mscoco":
        return [
            Download(
                "http://images.cocodataset.org/zips/train2017.zip",
                "69a8bb58ea5f8f99d24875f21416de2e9ded3178e903f1f7603e283b9e06d929",
            ),
            Download(
                "http://images.cocodataset.org/annotations/annotations_trainval2017.zip",
                "113a836d90195ee1f884e704da6304dfaaecff1f023f49b6ca93c4aaae470268",
            ),
        ]
    return _from_torchvision(name)


def _from_torchvision(name: str) -> list[Download]:
    """Only the addresses and checksums, since torchvision's own downloads do not resume."""
    from torchvision.datasets import CIFAR10, CIFAR100, DTD, MNIST, FGVCAircraft, Flowers102, Omniglot

    flowers = [Flowers102._file_dict[part] for part in ("image", "label")]
    return {
        "cifar10": [Download(CIFAR10.url, CIFAR10.tgz_md5)],
        "cifar100": [Download(CIFAR100.url, CIFAR100.tgz_md5)],
        "mnist": [
            Download(MNIST.mirrors[0] + file, md5, tuple(mirror + file for mirror in MNIST.mirrors[1:]))
            for file, md5 in MNIST.resources
            if file.startswith("t10k")
        ],
        "omniglot": [
            Download(f"{Omniglot.download_url_prefix}/{part}.zip", md5) for part, md5 in Omniglot.zips_md5.items()
        ],
        "dtd": [Download(DTD._URL, DTD._MD5)],
        "aircraft": [Download(FGVCAircraft._URL, "d4acdd33327262359767eeaa97a4f732")],
        "vgg-flower": [Download(Flowers102._download_url_prefix + file, md5) for file, md5 in flowers],
    }[name]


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
