"""Hugging Face's forms of data. The hub is a stand-in on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pandas as pd
import pytest
from PIL import Image

import fsbench
from fsbench.core.errors import InputError
from helpers import Pixels, opened, split_of
from layouts import parquet_rows, write, write_parquet

NAMES = [f"class{label}" for label in range(6)]
COMMIT = "c" * 40


class Hub(BaseHTTPRequestHandler):
    """Serves the folder `server.root` as the dataset me/shapes."""

    def do_GET(self):
        path, root = unquote(urlsplit(self.path).path), self.server.root
        files = {file.relative_to(root).as_posix(): file.read_bytes() for file in root.rglob("*") if file.is_file()}
        tags = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        status, headers, body = 200, {"X-Repo-Commit": COMMIT}, b""
        self.server.asked.append(path)
        if "absent-branch" in path:
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        elif path.startswith("/api/datasets/me/shapes/tree/"):
            listed = [{"type": "file", "path": name, "size": len(files[name]), "oid": tags[name]} for name in files]
            body = json.dumps(listed).encode()
        elif path.startswith("/api/datasets/me/shapes"):
            body = json.dumps(
                {"id": "me/shapes", "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
            ).encode()
        elif path.startswith("/datasets/me/shapes/resolve/"):
            name = path.split("/", 6)[6]
            body, headers["ETag"] = files[name], f'"{tags[name]}"'
        else:
            status, headers = 401, {"X-Error-Code": "GatedRepo" if "gated" in path else "RepoNotFound"}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def export(tmp_path, monkeypatch, new_cache):
    """Runs `episodes export`. Its `asked` lists the paths that the hub was asked for."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.asked = tmp_path / "repository", []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        plain = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        environment = plain | {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "hf"), "no_proxy": "127.0.0.1"}

        def run(dataset, **more):
            """In a new process, since the hub's client reads its address when it is imported."""
            command = [sys.executable, "-m", "fsbench", "episodes", "export", "--episodes", "3", "--dataset", dataset]
            return subprocess.run(command, env=environment | more, capture_output=True, text=True).stderr

        run.asked = server.asked
        yield run
        server.shutdown()


def test_a_dataset_on_the_hub_gives_its_folders_episodes_and_then_serves_offline(export, folder, tmp_path):
    write_parquet(tmp_path / "repository" / "data" / "train-00000-of-00001.parquet", parquet_rows(range(6)), NAMES)
    fingerprint = export("shapes").split()[-1]
    fetched = export("hf:me/shapes")
    assert "Read hf:me/shapes as Hugging Face parquet" in fetched and fetched.split()[-1] == fingerprint
    export.asked.clear()
    assert export("hf:me/shapes").split()[-1] == fingerprint and not export.asked
    assert export("hf:me/shapes@main", HF_HUB_OFFLINE="1").split()[-1] == fingerprint


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("shapes.py", "hf:me/shapes@refs/convert/parquet"),
        ("data/train-0000.tar", "hf:me/shapes@refs/convert/parquet"),
        ("default/partial-train/0000.parquet", "only the first 5 GB"),
    ],
)
def test_what_cannot_be_read_whole_is_refused_before_its_download(file, message, export, tmp_path):
    write(tmp_path / "repository" / file, "x")
    assert message in export("hf:me/shapes") and not any("/resolve/" in path for path in export.asked)


def test_further_splits_are_neither_downloaded_nor_read(export, tmp_path):
    for split, numbers in (("train", range(12)), ("test", range(12, 24)), ("motion_blur", range(24, 36))):
        path = tmp_path / "repository" / "data" / f"{split}-00000-of-00001.parquet"
        write_parquet(path, parquet_rows(range(6), numbers), NAMES)
    told = export("hf:me/shapes")
    assert "6 test classes (72 images)" in told and "motion_blur" in told and not list(tmp_path.glob("hf/**/motion*"))
    assert "motion_blur" in opened("repository").warnings[0] and len(split_of("repository").data) == 72


def test_the_hubs_imagenet_is_read_by_the_order_of_its_classes():
    words = ["tench, Tinca tinca", "goldfish, Carassius auratus", *["crane"] * 998]
    rows = parquet_rows([0, 1, 999], range(2))
    for row, name in zip(rows, ["a", "b", "n01443537_1194_n01443537.JPEG", "d", "e", "f"], strict=True):
        row["image"]["path"] = name
    write_parquet(Path("data/imagenet-1k/data/train-00000-of-00001.parquet"), rows, words)
    classes = split_of("imagenet-1k", "train", "data").data
    assert dict(zip(classes.class_names, classes.sizes, strict=True)) == {
        "n01440764": 2,
        "n01443537": 2,
        "n15075141": 2,
    }
    assert len(split_of("imagenet-md", "all", "data").data) == 5  # less one that Caltech has too


def test_configurations_with_their_own_numbers_are_not_merged_and_one_can_be_chosen(export, tmp_path):
    for name, numbers in (("birds", range(12)), ("cars", range(20, 31))):
        write_parquet(tmp_path / "repository" / name / "train-0.parquet", parquet_rows(range(6), numbers))
    assert "6 test classes (66 images)" in export("hf:me/shapes/cars")
    assert not list(tmp_path.glob("hf/**/birds"))
    assert "2 configurations: birds, cars" in export("hf:me/shapes")


def test_what_the_hub_refuses_is_explained(export, tmp_path):
    assert "no such dataset" in export("hf:me/absent") and "it is gated" in export("hf:me/gated")
    assert "cannot be reached" in export("hf:me/shapes", HF_HUB_OFFLINE="1")
    assert "no branch, tag or commit 'absent-branch'" in export("hf:me/shapes@absent-branch")
    write(tmp_path / "repository" / "train.parquet", "x")
    assert "cannot be written" in export("hf:me/shapes", HF_HOME=str(write(tmp_path / "a-file", "x")))
    with pytest.raises(InputError, match="hf:OWNER/NAME"):
        opened("hf:shapes")


@pytest.mark.parametrize(
    ("files", "are_merged"),
    [
        (("birds-train", "cars-train"), False),
        (("one/train/0000", "two/train/0000"), False),
        (("part_a", "part_b"), True),
        (("train-00000-of-00002-8f3a", "train-00001-of-00002-dcbe"), True),
        (("default/train/0000", "default/test/0000"), True),
    ],
)
def test_shards_are_told_from_configurations(files, are_merged):
    for place, name in enumerate(files):
        write_parquet(Path("hub", f"{name}.parquet"), parquet_rows(range(6), range(12)[place::2]))
    if are_merged:
        assert split_of("hub", "all").data.sizes.tolist() == [12] * 6
    else:
        with pytest.raises(InputError, match="2 configurations"):
            opened("hub")


@pytest.mark.parametrize("names", [NAMES, None])
def test_withheld_labels_are_left_out(names, folder):
    withheld = [row | {"label": -1} for row in parquet_rows([9])]
    write_parquet(Path("hub/train-0.parquet"), parquet_rows(range(6)) + withheld[:2], names)
    write_parquet(Path("hub/test-0.parquet"), withheld[2:], names)
    assert split_of("hub").data.digest == split_of(folder).data.digest
    assert "12 images that have no label" in opened("hub").warnings[0]


@pytest.mark.parametrize("name", ["cifar-fs", "cifar100"])
def test_the_hubs_cifar_100_may_misspell_crab(name):
    rows = [{"img": row["image"], "fine_label": row["label"], "coarse_label": 0} for row in parquet_rows(range(2))]
    write_parquet(Path("data/cifar100/cifar100/test-00000-of-00001.parquet"), rows, ["cra", "baby"], "fine_label")
    assert set(opened(name, data="data").listing.labels) == {"crab", "baby"}


def records(folder, image):
    return [{"image": image(path), "label": path.parent.name, "id": path.name} for path in sorted(folder.glob("*/*"))]


@pytest.mark.parametrize("image", [str, Path.read_bytes, lambda path: {"bytes": None, "path": str(path)}])
def test_a_list_of_dicts_is_one_dataset_with_its_folders_episodes(image, folder):
    table = fsbench.run(Pixels, dataset=records(folder, image), shots=1, episodes=5)
    assert table.fingerprint.item() == fsbench.run(Pixels, dataset=folder, shots=1, episodes=5).fingerprint.item()


def test_a_list_of_dicts_may_hold_pictures(folder):
    pictures = records(folder, Image.open)
    assert split_of(pictures).digest == split_of([(row["image"], row["label"]) for row in pictures]).digest
    assert fsbench.run(Pixels, dataset=pictures, shots=1, episodes=5).accuracy.item() == 100


def test_hugging_faces_objects_have_their_files_episodes(folder):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=NAMES)})
    rows = [{"image": row["image"], "label": NAMES.index(row["label"])} for row in records(folder, str)]
    whole = datasets.Dataset.from_list(rows, features).shuffle(seed=0)
    assert split_of(whole).digest == split_of(whole.with_format("torch")).digest == split_of(folder).digest

    parts = {"train": whole.filter(lambda row: row["label"] < 4), "test": whole.filter(lambda row: row["label"] >= 4)}
    table = fsbench.run(Pixels, dataset=[datasets.DatasetDict(parts), whole], ways=2, shots=1, episodes=5)
    assert table.accuracy.tolist() == [100, 100]
    assert sorted(split_of(datasets.DatasetDict(parts)).data.class_names) == NAMES[4:]
    with pytest.raises(InputError, match="not a dataset"):
        opened(whole.to_iterable_dataset())


def test_a_data_frame_is_a_list_of_dicts(folder):
    frame = pd.DataFrame(records(folder, str))
    assert split_of(frame).digest == split_of(folder).digest
    assert fsbench.run(Pixels, dataset=frame, shots=1, episodes=5).accuracy.item() == 100
