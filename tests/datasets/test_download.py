"""`fsbench data get`, against a server on loopback."""

import hashlib
import io
import ssl
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from torchvision import datasets

import layouts
from fsbench.datasets import download
from fsbench.datasets.catalogue import CATALOGUE
from fsbench.datasets.sources import SOURCES, Download, Source, sources_of
from helpers import cli, split_of


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        first, _, last = self.headers.get("Range", "bytes=0-")[6:].partition("-") if server.ranges else ("0", "", "")
        start, end = int(first), int(last) + 1 if last else None
        server.starts.append(start)
        if server.statuses:
            return self.send_error(server.statuses.pop(0))
        is_gone = server.body is None or "gone/" in self.path
        if is_gone or start >= len(server.body):
            return self.send_error(404 if is_gone else 416)
        self.send_response(206 if start or end else 200)
        self.send_header("Content-Length", len(server.body[start:end]))
        self.send_header("Content-Type", server.kind)
        self.end_headers()
        server.sent += len(server.body[start:end])
        return self.wfile.write(server.body[start : server.breaks_at or end])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(
            ranges=True, breaks_at=None, starts=[], kind="application/octet-stream", statuses=[], sent=0
        )
        server.url, server.pauses = f"http://127.0.0.1:{server.server_port}", []
        monkeypatch.setattr(download, "time", SimpleNamespace(sleep=server.pauses.append))

        def offer(body, name="dtd.tar.gz", checksum=None, places=("here",), folder="dtd", **more):
            server.body, urls = body, tuple(f"{server.url}/{place}/{name}" for place in places)
            monkeypatch.setitem(SOURCES, folder, Source(folder, 625, (Download(urls, checksum, **more),)))

        server.offer = offer
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def archive(tmp_path):
    layouts.dtd(tmp_path / "source", ["banded", "bumpy"])
    stored = io.BytesIO()
    with tarfile.open(fileobj=stored, mode="w:gz") as tar:
        tar.add(tmp_path / "source" / "dtd", "dtd")
    return stored.getvalue()


def get(*arguments):
    return cli("data", "get", "dtd", "--data", "data", *arguments)


def visible():
    return [path.name for path in Path("data").iterdir() if not path.name.startswith(".")]


@pytest.mark.parametrize("algorithm", ["md5", "sha256"])
def test_a_download_is_checked_unpacked_and_not_repeated(algorithm, server, archive):
    server.offer(archive, checksum=hashlib.new(algorithm, archive).hexdigest())
    assert get().exit_code == 0 and len(split_of("dtd", data="data").data) == 6
    assert "there already" in get().stderr and server.starts == [0] and not list(Path("data").glob("*.download"))


@pytest.mark.parametrize("ranges", [True, False])
def test_a_broken_download_resumes_where_the_server_can(ranges, server, archive):
    server.offer(archive, checksum=hashlib.md5(archive).hexdigest())
    server.breaks_at, server.ranges = 5000, ranges
    broken = get()
    assert broken.exit_code == 2 and "resumes" in broken.stderr and visible() == []
    server.breaks_at = None
    assert get().exit_code == 0 and server.starts[-1] == 5000 * ranges and visible() == ["dtd"]


def zip_of(name):
    stored = io.BytesIO()
    with zipfile.ZipFile(stored, "w") as archive:
        archive.writestr(name, "x")
    return stored.getvalue()


def tar_of(name, link=None):
    stored, member = io.BytesIO(), tarfile.TarInfo(name)
    if link:
        member.type, member.linkname = tarfile.SYMTYPE, link
    with tarfile.open(fileobj=stored, mode="w:gz") as tar:
        tar.addfile(member)
    return stored.getvalue()


@pytest.mark.parametrize(
    ("offer", "message"),
    [
        ({"body": b"other bytes", "checksum": "0" * 32}, "has the checksum"),
        ({"body": b"\n<!DOCTYPE html><title>Quota exceeded</title>"}, "web page"),
        ({"body": None}, "404"),
        ({"body": b"no archive"}, "damaged or unsafe"),
        ({"body": tar_of("../../../escaped")}, "damaged or unsafe"),
        ({"body": tar_of("link", "../../..")}, "damaged or unsafe"),
        ({"body": zip_of("../../../escaped"), "name": "dtd.zip"}, "outside the folder"),
    ],
)
def test_a_bad_download_is_named_and_leaves_nothing_in_the_way(offer, message, server, archive):
    server.offer(**offer)
    result = get()
    assert result.exit_code == 2 and message in result.stderr
    assert visible() == [] and not list(Path().rglob("escaped"))
    server.offer(archive)
    assert get().exit_code == 0 and len(split_of("dtd", data="data").data) == 6


def test_a_mirror_is_held_to_the_official_checksum(server, archive):
    server.body = archive
    result = get("--mirror", f"{server.url}/copies/")
    assert "dtd-r1.0.1.tar.gz" in result.stderr and "not fff73e5086ae6bdbea199a49dfb8a4c1" in result.stderr
    assert get("--mirror", server.url, "--skip-checksums").exit_code == 0 and visible() == ["dtd"]


def test_each_mirror_is_tried_in_turn(server, archive):
    server.offer(archive, places=("gone", "also-gone", "here"))
    result = get()
    assert result.exit_code == 0 and result.stderr.count("answered 404") == 2 and visible() == ["dtd"]


def test_a_busy_server_is_asked_again_after_growing_pauses(server, archive):
    server.offer(archive)
    server.statuses = [503] * 5
    assert "answered 503" in get().stderr and server.pauses == [1, 2, 4, 8]
    server.statuses = [503, 429]
    assert get().exit_code == 0 and server.pauses[4:] == [1, 2]


def test_a_tls_error_in_mid_stream_is_the_networks_and_not_the_disks(server, archive, monkeypatch):
    server.offer(archive)

    def fail(*_):
        raise ssl.SSLError("bad record mac")

    monkeypatch.setattr("http.client.HTTPResponse.read", fail)
    assert "bad record mac" in get().stderr and server.pauses == [1, 2, 4, 8]


def test_the_size_comes_first_and_an_empty_folder_is_no_dataset(server, archive):
    server.offer(archive)
    Path("data/dtd").mkdir(parents=True)
    told = get().stderr
    assert told.index("625 MB") < told.index("Unpacking") and len(split_of("dtd", data="data").data) == 6


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("rows", [3, 200])
def test_only_the_first_drawings_of_a_class_are_fetched(ranges, rows, server):
    drawings, stored = np.random.default_rng(0).integers(0, 256, (rows, 784), dtype=np.uint8), io.BytesIO()
    np.save(stored, drawings)
    server.offer(stored.getvalue(), "cat.npy", folder="quickdraw", first_rows=(5, 784))
    server.ranges = ranges
    assert cli("data", "get", "quickdraw", "--data", "data").exit_code == 0
    assert np.array_equal(np.load("data/quickdraw/cat.npy"), drawings[:5]) and (server.sent < 10_000 or not ranges)


def test_cifar_fs_has_a_second_source_in_another_layout(server, tmp_path):
    layouts.cifar_fs(tmp_path / "source", ["baby", "bed"])
    server.offer(None, "cifar-100-python.tar.gz", places=["gone"], folder="cifar100")
    server.offer(layouts.packed(tmp_path / "source", "cifar100.zip").read_bytes(), "cifar100.zip", folder="cifar-fs")
    assert cli("data", "get", "cifar-fs", "--data", "data").exit_code == 0
    assert len(split_of("cifar-fs", data="data").data) == 6


def test_the_steps_for_meta_inat_end_in_the_dataset(tmp_path):
    layouts.meta_inat(tmp_path / "frn" / "meta_iNat", CATALOGUE["meta-inat"].official["classes"]["test"][:2])
    command = ["data", "get", "meta-inat", "--data", "data"]
    assert "Put it in" in cli(*command).stderr
    Path("data").mkdir(exist_ok=True)
    layouts.packed(tmp_path / "frn", "data/meta_inat.tar")
    assert "not 335e4818995a615b0b5b7b2fc7665e24" in cli(*command).stderr
    assert cli(*command, "--skip-checksums").exit_code == 0 and Path("data/meta_inat.tar").exists()
    assert len(split_of("meta-inat", data="data").data) == 6


def test_addresses_and_checksums_are_torchvisions_where_it_has_the_archive():
    flowers, omniglot, mnist = datasets.Flowers102, datasets.Omniglot, datasets.MNIST
    theirs = {
        "cifar10": [(datasets.CIFAR10.url, datasets.CIFAR10.tgz_md5)],
        "cifar100": [(datasets.CIFAR100.url, datasets.CIFAR100.tgz_md5)],
        "mnist": [(mnist.mirrors[0] + file, md5) for file, md5 in mnist.resources if file.startswith("t10k")],
        "omniglot": [(f"{omniglot.download_url_prefix}/{part}.zip", md5) for part, md5 in omniglot.zips_md5.items()],
        "dtd": [(datasets.DTD._URL, datasets.DTD._MD5)],
        "vgg-flower": [(flowers._download_url_prefix + file, md5) for file, md5 in [*flowers._file_dict.values()][:2]],
    }
    assert {name: [(one.urls[0], one.checksum) for one in SOURCES[name].downloads] for name in theirs} == theirs


def test_every_dataset_has_downloads_or_steps():
    for name, entry in CATALOGUE.items():
        for source in () if entry.embedded else sources_of(name):
            assert source.is_automatic != bool(source.steps)
            assert source.folder in (name, *entry.stored_as), "the download would not be found"
    steps = cli("data", "get", "imagenet-964", "--data", "data")
    assert steps.exit_code == 2 and "hf download" in steps.stderr and "imagenet-1k/<WordNet id>" in steps.stderr
