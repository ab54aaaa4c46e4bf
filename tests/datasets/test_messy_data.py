"""Users' own folders and lists."""

import json
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fsbench
from fsbench.core.errors import InputError
from fsbench.datasets.dataset import ClassSplit
from fsbench.datasets.loading import DatasetLoader
from helpers import Pixels, cli, cli_rows, encode, picture, split_of, write_folder
from layouts import photo, photo_folders, write

TRAIN = ["run", "--method", "protonet", "--preset", "smoke", "--shots", 1, "--episodes", 2]


def in_another_form(grey, number):
    """The same picture, stored losslessly in one of many ways."""
    values, exif = np.asarray(grey), Image.Exif()
    exif[0x0112] = 6
    ink = np.dstack([np.zeros_like(values), 255 - values])
    return [
        ("a.PNG", encode(grey)),
        ("b c.webp", encode(grey.convert("RGB"), "WEBP", lossless=True)),
        ("é.tiff", encode(grey.convert("CMYK"), "TIFF")),
        ("more/d.BMP", encode(grey.convert("RGB"), "BMP")),
        ("e.ppm", encode(grey.convert("RGB"), "PPM")),
        ("f.png", encode(grey.convert("P"))),
        ("g.png", encode(Image.fromarray(values.astype(np.uint16) * 257))),
        ("h.png", encode(Image.fromarray(ink))),
        ("i.JPG", encode(grey.rotate(90), exif=exif)),
    ][number]


def test_a_messy_folder_gives_the_clean_ones_predictions(tmp_path):
    renamed = {}
    for label, number in np.ndindex(5, 9):
        grey = photo(100 * label + number, 16).convert("L")
        write(tmp_path / "clean" / f"c{label}" / f"{number}.png", encode(grey.convert("RGB")))
        name, stored = in_another_form(grey, number)
        write(tmp_path / "messy" / "wrapper" / f"c{label}" / name, stored)
        renamed[f"c{label}/{number}.png"] = f"c{label}/{name}"
    messy = tmp_path / "messy" / "wrapper"
    for name in (".DS_Store", "c0/._a.PNG", "c0/Thumbs.db", "../__MACOSX/c0/._a.png", ".git/x.png", "c1/notes.txt"):
        write(messy / name, "clutter")
    (messy / "c4").rename(tmp_path / "elsewhere")
    (messy / "c4").symlink_to(tmp_path / "elsewhere")

    lines = cli("episodes", "export", "--dataset", "clean", "--shots", 2, "--episodes", 20).stdout.splitlines()
    rows = [line.split(",") for line in lines]
    Path("e.csv").write_text("\n".join(",".join(renamed.get(value, value) for value in row) for row in rows))
    fsbench.run(Pixels, dataset="clean", shots=2, episodes=20, results="a")
    fsbench.run(Pixels, dataset="messy", episodes_from="e.csv", results="b")
    first, second = (fsbench.load_results(name, level="query").predicted for name in "ab")
    assert first.equals(second) and first.nunique() == 5


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(",", ";"),
        lambda text: text.replace(",", "\t"),
        lambda text: text.replace("filename,label", "File Name, LABEL "),
        lambda text: "My images,\n\nExported, today\n" + text.replace("\n", "\n,\n\n"),
        lambda text: text.replace("/", "\\"),
        lambda text: "\n".join(f'"{line.split(",")[1]}",x,"{line.split(",")[0]}",' for line in text.splitlines()),
    ],
)
def test_lists_as_people_save_them_give_the_same_dataset(change, folder, tmp_path):
    rows = [f"{path.relative_to(folder)},{path.parent.name}\n" for path in folder.glob("*/*")]
    listed = shutil.copytree(folder, tmp_path / "listed" / "images").parent
    write(listed / "Test.csv", change("filename,label\n" + "".join(rows)))
    assert split_of(listed).digest == split_of(listed / "Test.csv").digest == split_of(folder).digest


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("filename\nclass0/0.png\n", "no label column"),
        ("filename,label\n", "no rows"),
        ("filename,label\nclass0/0.png,class0\n,class0\n", "Line 3 .* no file name"),
        ("filename,label\nclass0/0.png,a,b\n", "Line 2 .* more values"),
        ("filename,label,Label\nclass0/0.png,a,b\nclass0/1.png,a,c\nclass0/2.png,d,c", "several columns"),
        ("filename,label\nclass0/0.png,a\nclass0/gone.png,a\n", r"gone\.png is listed or linked, but missing"),
        ("filename,label\ngone.png,a\n", "lists are missing"),
        ("filename,label\né,a".encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_a_bad_list_is_explained(text, message, folder):
    with pytest.raises(InputError, match=message):
        DatasetLoader().open(write(folder / "list.csv", text))


def test_a_list_finds_files_whose_accents_are_spelled_another_way(tmp_path):
    write_folder(tmp_path, names=["\u00e9", "o\u0308"], per_class=1)
    listed = write(tmp_path / "list.csv", "filename,label\ne\u0301/0.png,e\u0301\n\u00f6/0.png,\u00f6\n")
    assert sorted(split_of(listed).data.class_names) == ["\u00e9", "\u00f6"]


def test_folders_named_like_an_archives_files_are_only_folders(tmp_path):
    write_folder(tmp_path / "mine", names=["meta", "train", "test"])
    assert sorted(split_of(tmp_path / "mine").data.class_names) == ["meta", "test", "train"]


def huge_png():
    """A header that claims 10,000 × 9,000 pixels."""
    stored = bytearray(encode(picture(0, 0)))
    stored[16:24] = struct.pack(">II", 10_000, 9000)
    stored[29:33] = struct.pack(">I", zlib.crc32(stored[12:29]))
    return bytes(stored)


FAULTS = {
    "corrupt": (lambda folder: write(folder / "class1/bad.png", "<html>"), "bad.png is not an image"),
    "truncated": (lambda folder: write(folder / "class1/bad.jpg", encode(photo(0, 256), "JPEG")[:3000]), "bad.jpg"),
    "huge": (lambda folder: write(folder / "class1/bad.png", huge_png()), "limit of 80,000,000 pixels"),
    "empty class": (lambda folder: (folder / "bad").mkdir(), "bad has no images"),
    "broken link": (lambda folder: (folder / "class1/bad.png").symlink_to("nowhere"), "bad.png is listed or linked"),
}


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("role", ["--dataset", "--train-on"])
def test_a_fault_is_named_before_training_or_skipped_and_recorded(fault, role, folder, tmp_path):
    clean = shutil.copytree(folder, tmp_path / "clean" / "shapes")
    damage, message = FAULTS[fault]
    damage(folder)
    run = [*TRAIN, "--train-on" if role == "--dataset" else "--dataset", "glyphs"]
    refused = cli(*run, role, folder)
    assert refused.exit_code == 2 and message in refused.stderr and "--skip-unreadable" in refused.stderr
    assert "Training" not in refused.stderr and not Path("results").exists()

    (row,) = cli_rows(*run, role, folder, "--skip-unreadable")
    (stored,) = Path("results").glob("*.json")
    assert row["skipped"] == "1" and message in json.loads(stored.read_text())["provenance"]["skipped"][0]
    assert "were skipped" in " ".join(cli("table").stdout.split())
    (expected,) = cli_rows(*run, role, clean, "--results", "other")
    assert (row["accuracy"], row["fingerprint"]) == (expected["accuracy"], expected["fingerprint"])


def test_a_mended_image_is_read_again(folder):
    bad = write(folder / "class1" / "bad.png", "not an image")
    with pytest.raises(InputError, match=r"bad\.png"):
        fsbench.run(Pixels, dataset=folder, episodes=2)
    write(bad, encode(picture(1, 99)))
    assert len(fsbench.run(Pixels, dataset=folder, episodes=2)) == 2


def test_a_flat_folder_trains_unsupervised_methods_alike_and_is_never_clean(tmp_path):
    sorted_ = write_folder(tmp_path / "sorted", classes=8, per_class=10)
    for number, path in enumerate(sorted_.glob("*/*")):
        write(tmp_path / "flat" / f"{number}.png", path.read_bytes())
    options = {"dataset": "digits", "preset": "smoke", "shots": 1, "episodes": 20}
    flat, labelled = (fsbench.run("simclr", train_on=name, **options).iloc[0] for name in ("flat", "sorted"))
    assert flat.accuracy == labelled.accuracy and "not sorted into classes" in flat.leakage_reason
    with pytest.raises(InputError, match="supervised training needs classes"):
        fsbench.run("protonet", train_on="flat", **options)


def test_a_seeded_class_split(tmp_path):
    names = [f"class{number}" for number in range(11)]
    first, other = (ClassSplit((60, 20, 20), seed).assign(names, "d") for seed in (0, 1))
    assert [list(first.values()).count(split) for split in ("train", "val", "test")] == [7, 2, 2] and first != other
    assert [name for name, split in first.items() if split == "test"] == ["class5", "class9"]

    folder = write_folder(tmp_path / "mine", classes=12)
    assert "--class-split" in cli(*TRAIN, "--dataset", folder).stderr
    (row,) = cli_rows(*TRAIN, "--dataset", folder, "--class-split", "50/0/50")
    assert (row["leakage"], row["variant"]) == ("clean", "classes split 50/0/50 with seed 0")
    for arguments, message in (
        ([folder, "1,2"], "shares of"),
        ([folder, "98,1,1"], "no val class"),
        (["glyphs", "1,1,1"], "no split"),
    ):
        assert message in cli(*TRAIN, "--dataset", arguments[0], "--class-split", arguments[1]).stderr


def test_subsets_and_resized_copies_are_marked(tmp_path):
    photo_folders(tmp_path / "dtd", ["banded", "bumpy"])
    run = [
        "run",
        "--method",
        "centroid",
        "--preset",
        "smoke",
        "--dataset",
        "dtd",
        "--data",
        tmp_path,
        "--ways",
        2,
        "--episodes",
        2,
    ]
    assert {(row["subset"], row["resized"]) for row in cli_rows(*run)} == {("true", "true")}
    for name in ("text", "markdown", "latex"):
        shown = " ".join(cli("table", "--format", name, "--notes", "all").stdout.split())
        assert "not the official number" in shown and "resized or cropped copy (about 64 pixels long)" in shown


def test_inspect_counts_and_names_what_is_wrong(tmp_path):
    root = photo_folders(tmp_path / "dtd", ["banded", "bumpy", "blotchy"])
    write(root / "banded" / "bad.png", "junk")
    shutil.copy(root / "bumpy" / "0.png", root / "blotchy" / "copy.png")
    write(root / "banded" / "small.jpg", encode(photo(3).resize((40, 40)), "JPEG"))
    result = cli("data", "inspect", "dtd", "--data", tmp_path, "--sheet", "sheet.png")
    assert result.exit_code == 1 and Image.open("sheet.png").width > 500
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert lines[3:5] == ["train 1 33 11 3,960 11 11 64×64 yes yes", "test 2 7 21 840 10 11 64×64 yes yes"]
    assert "blotchy/copy.png (blotchy, train) = bumpy/0.png (bumpy, test)" in lines
    assert {"banded/3.png ≈ banded/small.jpg", "banded/small.jpg ≈ banded/3.png"} & set(lines)
    assert "bad.png" in lines[lines.index("Unreadable or missing: 1") + 1]
    assert "Official classes that are absent: 44" in lines and cli("data", "inspect", "glyphs").exit_code == 0
