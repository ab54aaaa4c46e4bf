"""Label tables in many shapes. The oracle is the same files in class folders."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from fsbench.core.errors import InputError
from helpers import cli, encode, opened, picture, split_of
from layouts import write

NAMES = [f"class{label}" for label in range(6)]
# Each image's file name without a suffix, its class, and its class's number.
ROWS = [(f"im{label * 12 + n:03}", name, label) for label, name in enumerate(NAMES) for n in range(12)]


@pytest.fixture
def flat(folder, tmp_path):
    for place, (stem, name, _) in enumerate(ROWS):
        write(tmp_path / "flat" / "images" / f"{stem}.png", (folder / name / f"{place % 12}.png").read_bytes())
    return tmp_path / "flat"


def lines(header, template, rows=ROWS):
    filled = [
        template.format(stem=stem, name=name, number=n, place=at, half=at % 2)
        for at, (stem, name, n) in enumerate(rows)
    ]
    return "\n".join([header, *filled]).strip() + "\n"


def one_hot(true, false):
    rows = [",".join([stem, *(true if name == other else false for other in NAMES), false]) for stem, name, _ in ROWS]
    return "\n".join([",".join(["image", *NAMES, "UNK"]), *rows])


FRAME = pd.DataFrame([{"file_name": f"{stem}.png", "label": name} for stem, name, _ in ROWS])
TABLES = {
    "labels.csv": lines("file,label", "{stem}.png,{name}"),
    "no suffix.csv": lines("id,breed", "{stem},{name}"),
    "other case.csv": lines("file,label", "images/{stem}.PNG,{name}"),
    "no header.csv": lines("", "{stem}.png,{name}"),
    "no header or suffix.csv": lines("", "{stem},{name}"),
    "title.csv": lines("Survey of 2024,,\n\npicture,taxon,weight", "{stem}.png,{name},0.{place}"),
    "decimal commas.csv": lines("Bild;Label;Masse", "{stem}.png;{name};1,{place}"),
    "constant.csv": lines("label,photo,species,source", "x,{stem}.png,{name},web"),
    "number and name.tsv": lines("path\tclass_id\tcategory", "{stem}.png\t{number}\t{name}"),
    "index and sizes.csv": lines(",name,width,kind", "{place},{stem}.png,{half},{name}"),
    "another machine.csv": lines("path,label", "C:\\Users\\me\\set\\images\\{stem}.png,{name}"),
    "meta/train_labels.csv": lines("image_id,target", "{stem},{name}"),
    "annotations/v2/all.csv": lines("file,label", "images/{stem}.png,{name}"),
    "labels.txt": lines("", "images/{stem}.png {name}"),
    "one hot.csv": one_hot("1.0", "0.0"),
    "flags.csv": one_hot("TRUE", ""),
    "metadata.jsonl": FRAME.to_json(orient="records", lines=True),
    "lines.json": FRAME.to_json(orient="records", lines=True),
    **{
        f"{orient}.json": FRAME.to_json(orient=orient, indent=1) for orient in ("records", "columns", "split", "values")
    },
    "index.json": FRAME.set_index("file_name").to_json(orient="index"),
    "lists.json": json.dumps(FRAME.to_dict("list")),
    "by file.json": json.dumps({f"{stem}.png": name for stem, name, _ in ROWS}),
    "by class.json": json.dumps({name: [row[0] for row in ROWS if row[1] == name] for name in NAMES}),
    "wrapped.json": json.dumps({"classes": NAMES, "items": [{"image": stem, "labels": n} for stem, _, n in ROWS]}),
    "nested.json": json.dumps({"classes": NAMES, "labels": {stem: n for stem, _, n in ROWS}}),
    "one of a list.jsonl": lines("", '{{"image": {{"path": "{stem}.png"}}, "labels": ["{name}"]}}'),
    "coco.json": json.dumps(
        {
            "images": [{"id": stem, "file_name": f"{stem}.png"} for stem, _, _ in ROWS],
            "annotations": [{"image_id": stem, "category_id": n} for stem, _, n in ROWS],
            "categories": [{"id": n, "name": name} for n, name in enumerate(NAMES)],
        }
    ),
    "paths.parquet": FRAME.to_parquet(),
    "structs.parquet": FRAME.assign(file_name=[{"bytes": None, "path": n} for n in FRAME.file_name]).to_parquet(),
}


@pytest.mark.parametrize("name", TABLES)
def test_each_shape_of_table_gives_the_class_folders_dataset(name, flat, folder):
    path = write(flat / name, TABLES[name])
    found, named = opened(flat), opened(flat, labels=path)
    assert found.split("test").digest == named.split("test").digest == split_of(folder).digest


def test_images_may_be_scattered_over_folders(flat, folder):
    for place, path in enumerate(sorted((flat / "images").iterdir())):
        write(flat / f"batch {'abc'[place % 3]}" / "raw" / path.name, path.read_bytes())
    shutil.rmtree(flat / "images")
    write(flat / "labels.csv", TABLES["labels.csv"])
    with pytest.raises(InputError, match=r"--labels labels\.csv.*--labels none"):
        opened(flat)
    assert opened(flat, labels="labels.csv").split("test").digest == split_of(folder).digest


def test_masks_with_the_images_names_are_not_taken_for_them(flat, folder):
    (flat / "images").rename(flat / "scans")
    for stem, _, _ in ROWS:
        write(flat / "masks" / f"{stem}.png", encode(picture(50, int(stem[2:]))))
    table = write(flat / "labels.csv", TABLES["labels.csv"])
    with pytest.raises(InputError, match=r"several files: masks/.*scans/.*--exclude"):
        opened(flat)
    assert opened(flat, exclude="masks").split("test").digest == split_of(folder).digest
    assert opened(flat / "scans", labels=table).split("test").digest == split_of(folder).digest

    write(table, lines("scan,mask,label", "scans/{stem}.png,masks/{stem}.png,{name}"))
    with pytest.raises(InputError, match=r"scan, mask.*--image-column"):
        opened(flat)
    assert opened(flat, image_column="Scan").split("test").digest == split_of(folder).digest


def test_a_missing_file_is_not_replaced_by_its_namesake_in_another_class(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "set" / "pics")
    rows = [f"/gone/{name}/{n}.png,{name}" for name in NAMES for n in range(12)]
    table = write(tmp_path / "set" / "list.csv", "\n".join(["path,label", *rows]))
    assert split_of(table).digest == split_of(folder).digest
    (tmp_path / "set" / "pics" / "class1" / "3.png").unlink()
    with pytest.raises(InputError, match=r"pics/class1/3\.png is listed or linked, but missing"):
        opened(table)


@pytest.mark.parametrize("header", ["file,species,site", "file,label,class"])
def test_two_equally_good_columns_need_a_choice(header, flat, folder):
    write(flat / "labels.csv", lines(header, "{stem}.png,{name},s{half}"))
    first, second = header.split(",")[1:]
    with pytest.raises(InputError, match=f"{first}, {second}. Choose one with --label-column"):
        opened(flat)
    assert opened(flat, label_column=first.upper()).split("test").digest == split_of(folder).digest
    assert sorted(opened(flat, label_column=second).split("test").data.class_names) == ["s0", "s1"]
    with pytest.raises(InputError, match=f"Did you mean '{first}'"):
        opened(flat, label_column=first[:-1])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("who.csv", "file,author\n" + "".join(f"{name}/{n}.png,p{n % 2}\n" for name in NAMES for n in range(12))),
        (
            "odd.json",
            json.dumps({"a": {"b": {"c": [[[f"{name}/{n}.png"]] for name in NAMES for n in range(12)]}}, "d": 1}),
        ),
        (
            "fixed.csv",
            "file,label\n" + "".join(f"{c}/{n}.png,{c if n else 'class0'}\n" for c in NAMES for n in range(12)),
        ),
    ],
)
def test_a_table_of_the_images_that_is_not_understood_stops_the_run(name, content, folder):
    plain = split_of(folder).digest
    write(folder / name, content)
    with pytest.raises(InputError, match=f"{name}.*--labels none"):
        opened(folder)
    assert opened(folder, labels="None").split("test").digest == plain


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("sizes.csv", "class,count\n" + "".join(f"{name},12\n" for name in NAMES)),
        ("sizes.csv", "file,a,b\n" + "".join(f"{name}/{n}.png,{n % 2},{n % 3}\n" for name in NAMES for n in range(12))),
        ("info.csv", "file,width,height\n" + "".join(f"{n}.png,{n % 2},16\n" for _ in NAMES for n in range(12))),
        ("notes.csv", "file,caption\n" + "".join(f"{name}/{n}.png,{name} {n}\n" for name in NAMES for n in range(12))),
        ("results.csv", "epoch,loss\n" + "".join(f"{n},0.{n}\n" for n in range(12))),
        ("test.json", json.dumps({"accuracy": 0.9})),
        ("names.json", json.dumps({"class0": "Zero", "class1": "One"})),
        ("class0/0.json", json.dumps({"imagePath": "0.png", "shapes": []})),
        ("empty.csv", ""),
    ],
)
def test_a_stray_table_changes_nothing_and_is_not_warned_of(name, content, folder):
    plain = split_of(folder).digest
    write(folder / name, content)
    dataset = opened(folder)
    assert dataset.split("test").digest == plain and not dataset.warnings


def test_a_table_of_some_of_the_class_folders_images_is_read_only_on_request(folder):
    write(folder / "kept.csv", "file,label\n" + "".join(f"{c}/{n}.png,{c}\n" for c in NAMES for n in range(8)))
    with pytest.raises(InputError, match=r"--labels kept\.csv.*--labels none"):
        opened(folder)
    assert len(opened(folder, labels="kept.csv").split("test").data) == 48


def test_tables_that_disagree_need_a_choice(flat, folder):
    write(flat / "new.csv", TABLES["labels.csv"])
    write(flat / "copy.json", TABLES["records.json"])
    assert split_of(flat).digest == split_of(folder).digest and not split_of(flat).duplicates_left_out
    write(flat / "old.csv", lines("file,label", "{stem}.png,s{half}"))
    with pytest.raises(InputError, match=r"old\.csv give images/im000\.png different classes.*--labels"):
        opened(flat)
    assert opened(flat, labels="new.csv").split("test").digest == split_of(folder).digest


@pytest.mark.parametrize(
    "unlabelled", [("file", "{stem}.png"), ("file,label", "{stem}.png,-1"), ("file,label", "{stem}.png,")]
)
def test_a_competitions_unlabelled_test_images_are_left_out(unlabelled, flat):
    write(flat / "train_list.csv", lines("file,label", "{stem}.png,{name}", ROWS[:60]))
    write(flat / "test_list.csv", lines(*unlabelled, ROWS[60:]))
    write(flat / "sample_submission.csv", lines("file,label", "{stem}.png,class0", ROWS[60:]))
    dataset = opened(flat)
    assert (
        dataset.split("test").data.sizes.tolist() == [12] * 5 and "12 images that have no label" in dataset.warnings[0]
    )


@pytest.mark.parametrize(
    "tables",
    [
        {"split.csv": "class,set\n" + "".join(f"{name},{'base' if name < 'class4' else 'novel'}\n" for name in NAMES)},
        {"split.json": json.dumps({"meta-train": NAMES[:4], "meta-test": NAMES[4:]})},
        {"splits/train.txt": "\n".join(NAMES[:4]), "splits/test.txt": "\n".join(NAMES[4:])},
        {
            f"{split}.txt": "".join(f"{name}/{n}.png\n" for name in names for n in range(12))
            for split, names in (("train", NAMES[:4]), ("test", NAMES[4:]))
        },
    ],
)
def test_a_table_may_divide_class_folders_into_splits(tables, folder):
    for name, content in tables.items():
        write(folder / name, content)
    assert sorted(split_of(folder).data.class_names) == NAMES[4:] and len(split_of(folder, "train").data) == 48


def test_a_table_in_one_dataset_is_not_applied_to_another_with_the_same_file_names(folder):
    shutil.copytree(folder, "other")
    write(folder / "halves.csv", "file,label\n" + "".join(f"{c}/{n}.png,h{n % 5}\n" for c in NAMES for n in range(12)))
    run = [
        "run",
        "--method",
        "centroid",
        "--preset",
        "smoke",
        "--shots",
        1,
        "--episodes",
        2,
        "--dataset",
        "shapes,other",
    ]
    stderr = cli(*run, "--labels", Path("shapes/halves.csv")).stderr
    assert "Read shapes as the labels in halves.csv" in stderr and "Read other as class folders" in stderr


def test_one_damaged_table_of_several_stops_the_run(flat):
    write(flat / "a.csv", lines("file,label", "{stem}.png,{name}", ROWS[:36]))
    write(flat / "b.csv", lines("file,label", "{stem}.png,{name}", ROWS[36:]).encode("utf-16"))
    with pytest.raises(InputError, match=r"b\.csv is not UTF-8"):
        opened(flat)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (one_hot("1", "0").replace("im000,1", "im000,#N/A"), "'class0' of .* holds '#N/A'"),
        (
            lines("file,taxon,set", "{stem}.png,{name},test").replace("test", "tset", 1),
            "im000.png has the split 'tset'",
        ),
    ],
    ids=["one-hot", "split"],
)
def test_one_bad_cell_is_named_and_does_not_hide_its_column(content, message, flat):
    write(flat / "labels.csv", content)
    with pytest.raises(InputError, match=message):
        opened(flat)


def test_numbered_batches_are_no_classes_though_a_column_agrees_with_them(flat, folder):
    for place, (stem, _, _) in enumerate(ROWS):
        write(flat / f"HAM_images_part_{place % 2}" / f"{stem}.png", (flat / "images" / f"{stem}.png").read_bytes())
    shutil.rmtree(flat / "images")
    write(flat / "facts.csv", lines("image_id,dx,site", "{stem},{name},s{half}"))
    with pytest.raises(InputError, match="dx, site"):
        opened(flat)
    for half in "01":
        (flat / f"HAM_images_part_{half}").rename(flat / f"s{half}")
    with pytest.raises(InputError, match="dx, site"):
        opened(flat)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (lines("", "{stem},{number}"), {"label_column": "2"}),
        (lines("", "{stem},{name}").replace("class3", "target"), {}),
        (lines("file,label", "{stem}.png,{number}").replace("1.png,1", "1.png,1.0"), {}),
    ],
    ids=["a column's number", "a heading's name", "a float"],
)
def test_a_class_that_looks_like_something_else_loses_no_row(content, options, flat, folder):
    write(flat / "labels.csv", content)
    assert opened(flat, **options).split("test").data.digest == split_of(folder).data.digest


@pytest.mark.parametrize(
    ("rows", "message"), [([20], "Line 22 .* never closed"), ([20, 30], "Line 32 .* holds other rows")]
)
def test_a_stray_quote_does_not_swallow_rows(rows, message, flat):
    content = lines("file,label,notes", "{stem}.png,{name},n{place}.")
    for row in rows:
        content = content.replace(f",n{row}.", ',"big')
    write(flat / "labels.csv", content)
    with pytest.raises(InputError, match=message):
        opened(flat)


def test_a_table_of_other_facts_beside_the_labels_needs_a_choice(flat, folder):
    write(flat / "GroundTruth.csv", TABLES["one hot.csv"])
    write(flat / "Metadata.csv", lines("image,sex,site", "{stem},s{half},k{number}"))
    with pytest.raises(InputError, match=r"Metadata\.csv.*--labels FILE"):
        opened(flat)
    assert opened(flat, labels="GroundTruth.csv").split("test").digest == split_of(folder).digest
    assert len(opened(flat, label_column="sex").split("test").data.sizes) == 2


@pytest.mark.parametrize("name", ["labels.csv", "labels.xlsx"])
def test_a_file_of_labels_that_cannot_be_used_stops_the_run(name, folder):
    write(folder / name, "id,label\n700,a\n800,b")
    with pytest.raises(InputError, match=f"{name}.*--labels none"):
        opened(folder)


def test_a_first_row_of_equal_cells_is_no_header(flat, folder):
    for place, (stem, _, _) in enumerate(ROWS):
        (flat / "images" / f"{stem}.png").rename(flat / "images" / f"{place}.png")
    write(flat / "labels.csv", lines("", "{place},{number}"))
    assert split_of(flat).data.digest == split_of(folder).data.digest
