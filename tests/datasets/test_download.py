"""`fsbench data get`, against a server on loopback."""

import hashlib
import io
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from torchvision.datasets import MNIST

import layouts
from fsbench.datasets import download
from fsbench.datasets.catalogue import CATALOGUE
from fsbench.datasets.download import Download
from helpers import cli, split_of


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if server.ranges else 0
        server.starts.append(start)
        is_gone = server.body is None or "gone/" in self.path
        if is_gone or start >= len(server.body):
            return self.send_error(404 if is_gone else 416)
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(server.body) - start)
        self.send_header("Content-Type", server.kind)
        self.end_headers()
        return self.wfile.write(server.body[start : server.breaks_at])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(ranges=True, breaks_at=None, starts=[], kind="application/octet-stream")
        server.url = f"http://127.0.0.1:{server.server_port}"

        def offer(body, name="dtd.tar.gz", checksum=None):
            server.body = body
            monkeypatch.setattr(download, "downloads", lambda _: [Download(f"{server.url}/{name}", checksum)])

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


def test_each_mirror_is_tried_in_turn(server, archive, monkeypatch):
    server.body = archive
    urls = [f"{server.url}/{place}/dtd.tar.gz" for place in ("gone", "also-gone", "here")]
    monkeypatch.setattr(download, "downloads", lambda _: [Download(urls[0], None, tuple(urls[1:]))])
    result = get()
    assert result.exit_code == 0 and result.stderr.count("answered 404") == 2 and visible() == ["dtd"]


def test_mnist_has_all_of_torchvisions_mirrors():
    for one in download.downloads("mnist"):
        assert [one.url, *one.mirrors] == [mirror + one.file_name for mirror in MNIST.mirrors]


def test_the_advice_for_meta_inat_keeps_its_relative_links(tmp_path):
    names = CATALOGUE["meta-inat"].official["classes"]["test"][:2]
    layouts.class_folders(tmp_path / "frn" / "inat2017_84x84", names)
    for image in tmp_path.glob("frn/inat2017_84x84/*/*"):
        link = tmp_path / "frn" / "meta_iNat" / "test" / image.parent.name / image.name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(Path("../../../inat2017_84x84", image.parent.name, image.name))
    Path("data").mkdir()
    *_, source, target = cli("data", "get", "meta-inat", "--data", "data").stderr.split()
    Path(target).symlink_to(tmp_path / "frn" / Path(source).name)
    assert len(split_of("meta-inat", data="data").data) == 6


def test_every_dataset_has_downloads_or_steps():
    published = {
        "cifar10": ["c58f30108f718f92721af3b95e74349a"],
        "cifar-fs": ["eb9058c3a382ffc7106e4002c42a8d85"],
        "mnist": ["9fb629c4189551a2d022fa330f9573f3", "ec29112dd5afa0611ce80d1b7f02629c"],
        "omniglot-md": ["68d2efa1b9178cc56df9314c21c6e718", "6b91aef0f799c5bb55b94e3f2daec811"],
        "vgg-flower": ["52808999861908f626f3c1f4e79d11fa", "e0620be6f572b9609742df49c70aed4d"],
    }
    assert {name: [item.checksum for item in download.downloads(name)] for name in published} == published
    for name, entry in CATALOGUE.items():
        assert entry.embedded or download.manual_steps(name) or all(item.file_name for item in download.downloads(name))
        assert download.source_of(name) in (name, *entry.stored_as), "the download would not be found"
    steps = cli("data", "get", "imagenet-964", "--data", "data")
    assert steps.exit_code == 2 and "image-net.org" in steps.stderr and "imagenet-1k/<WordNet id>" in steps.stderr
