"""Data that could be misread: each has one reading, or is refused with the option for each."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torchvision.datasets import ImageFolder

import fsbench
from fsbench.core.errors import InputError
from fsbench.datasets.class_names import in_words, words_of_classes
from fsbench.datasets.deep_images import PixelRange
from fsbench.predict.inputs import unlabelled
from helpers import Pixels, cli, cli_rows, encode, model_of, opened, picture, split_of, write_folder
from layouts import parquet_rows, photo, photo_folders, write, write_parquet

NAMES = [f"class{label}" for label in range(6)]
RUN = ["run", "--method", "centroid", "--preset", "smoke", "--shots", 1, "--episodes", 2, "--no-control"]


def sizes(dataset, split="test"):
    return sorted(dataset.split(split).data.sizes.tolist())


def table(label_of, heading="label", root="set"):
    """Five classes of eight photos, with `label_of(class, number)` in the table."""
    rows = [f"file,{heading}"]
    for label, number in np.ndindex(5, 8):
        write(Path(root, "photos", f"{label}{number}.png"), encode(picture(label, number)))
        rows.append(f"{label}{number}.png,{label_of(NAMES[label], number)}")
    return write(Path(root, "labels.csv"), "\n".join(rows)).parent


def test_splits_that_share_class_names_give_test_episodes_and_train_images():
    for first, split in enumerate(("train", "test")):
        write_folder(Path("set", split), names=list("01234"), first_label=10 * first, per_class=10)
    dataset = opened("set")
    assert (sizes(dataset), sizes(dataset, "all")) == ([10] * 5, [20] * 5) and not dataset.warnings
    (trained,) = model_of("supervised", dataset="set").training.splits
    assert not set(trained.data.images.ids) & set(dataset.split("test").data.images.ids)
    assert cli_rows(*RUN, "--dataset", "set", "--split", "all")[0]["split"] == "all"


def test_split_folders_within_the_classes_and_a_flag_for_the_split_are_splits():
    for label, number in np.ndindex(5, 4):
        write(
            Path("inner", NAMES[label], "train" if number else "test", f"{number}.png"), encode(picture(label, number))
        )
    flagged = table(lambda name, number: f"{name},{int(number > 0)}", "label,is_train")
    assert sizes(opened("inner")) == sizes(opened(flagged)) == [1] * 5


@pytest.mark.parametrize("mark", ["", "NA", "#N/A", "NaN", "NULL", "-1"])
def test_rows_with_no_label_are_left_out_and_counted(mark):
    dataset = opened(table(lambda name, number: name if number < 6 else mark))
    assert sizes(dataset) == [6] * 5 and dataset.warnings[0].startswith("Left out 10 images that have no label")


@pytest.mark.parametrize("mark", ["None", "unknown", "-"])
def test_a_label_that_may_be_missing_needs_a_choice(mark):
    root = table(lambda name, number: name if number < 6 else mark)
    with pytest.raises(InputError, match=r"--exclude.*--class-names"):
        opened(root)
    write(Path("names.csv"), "class,name\n" + "".join(f"{name},a {name}\n" for name in [*NAMES, mark]))
    assert sizes(opened(root, exclude=mark)) == [6] * 5 == sizes(opened(root, class_names="names.csv"))[:5]


def test_labels_in_two_cases_and_an_unknown_heading_are_refused():
    with pytest.raises(InputError, match="'Class0' and 'class0'"):
        opened(table(lambda name, number: name.title() if number % 2 else name))
    with pytest.raises(InputError, match="--label-column 'annotator'"):
        opened(table(lambda name, _: name, "annotator"))


def test_a_named_table_of_splits_alone_is_refused():
    root = table(lambda _, number: "test" if number else "train", "split")
    with pytest.raises(InputError, match="no label column"):
        opened(root, labels="labels.csv")


def test_label_studios_export_gives_its_choices_and_not_its_annotators():
    (table(lambda name, _: name) / "labels.csv").unlink()
    tasks = [
        {"annotations": [{"result": [{"value": {"choices": [NAMES[label]]}}]}], "updated_by": number % 2}
        | {"data": {"image": f"/data/upload/1/{label}{number}.png"}}
        for label, number in np.ndindex(5, 8)
    ]
    write(Path("set/export.json"), json.dumps(tasks))
    assert sorted(split_of("set").data.class_names) == NAMES[:5]


def test_coops_list_gives_the_classes_their_names_and_splits(folder):
    rows = [[f"{name}/{n}.png", at, f"kind {'abcde'[at]}"] for at, name in enumerate(NAMES[:5]) for n in range(12)]
    write(folder / "split_zhou_Shapes.json", json.dumps({"train": rows[::2], "test": rows[1::2]}))
    dataset = opened(folder)
    assert sorted(words_of_classes(dataset.split("test").data)) == [f"kind {letter}" for letter in "abcde"]
    assert sizes(dataset) == [6] * 5 and "12 images that no table lists" in dataset.warnings[0]


def test_a_plain_list_of_numbers_and_names_with_spaces():
    names = ["Acme 100", "Z9", "Sky Works 3", "Acme 200", "Acme 300"]
    (table(lambda name, _: name) / "labels.csv").unlink()
    write(Path("set/family_test.txt"), "".join(f"{label}{n} {names[label]}\n" for label, n in np.ndindex(5, 8)))
    dataset = opened("set", labels="family_test.txt")
    assert sizes(dataset) == [8] * 5 and set(dataset.listing.labels) == set(names)


def test_a_neighbours_images_are_never_looked_at():
    root = table(lambda name, _: name, root="all/mine")
    own = split_of(root).digest
    for label, number in np.ndindex(5, 8):
        write(Path(f"all/images/{label}{number}.png"), encode(picture(50 + number, label)))
    assert split_of(root).digest == own
    shutil.rmtree(root / "photos")
    with pytest.raises(InputError, match="are missing"):
        opened(root)


@pytest.mark.parametrize(
    ("pattern", "glob"),
    [("{}_mask.png", "*_mask.png"), ("m{}.png", "m*"), ("masks/{}.png", "masks"), ("{}.bmp", "*.bmp")],
)
def test_masks_beside_photos_are_refused_until_they_are_excluded(pattern, glob, folder):
    plain = split_of(folder).digest
    for label, number in np.ndindex(6, 12):
        mask = picture(50 + 12 * label + number, 0).convert("L").point(lambda value: 255 * (value > 128))
        write(folder / NAMES[label] / pattern.format(number), encode(mask))
    with pytest.raises(InputError, match="--exclude"):
        opened(folder)
    assert opened(folder, exclude=glob).split("test").digest == plain


def test_the_new_options_travel_with_a_result(folder):
    write(Path("names.txt"), "".join(f"{name} the {name}\n" for name in NAMES))
    options = ["--exclude", "1?.png", "--class-names", "names.txt", "--image-kind", "drawings"]
    assert cli(*RUN, "--dataset", folder, *options).exit_code == 0
    (stored,) = Path("results").glob("*.json")
    reading = json.loads(stored.read_text())["test"]["sources"]["dataset"]["reading"]
    assert reading == {"exclude": ["1?.png"], "class_names": "names.txt", "image_kind": "drawings"}
    assert cli("check", "--baseline", "results").exit_code == 0
    assert "matches no path" in cli(*RUN, "--dataset", folder, "--exclude", "*.gif").stderr


def test_drawings_get_the_recipe_for_characters(folder):
    drawn, photos = (model_of("psco", train_on=folder, image_kind=kind).settings for kind in ("drawings", None))
    assert drawn == model_of("psco").settings != photos


def test_a_photo_that_was_encoded_again_or_resized_counts_once_except_in_the_catalogue():
    plain = split_of(photo_folders(Path("data/dtd"), ["banded", "bumpy"], per_class=4)).data.digest
    for path in list(Path("data/dtd").glob("*/*")):
        image = Image.open(path)
        image.save(path.with_suffix(".jpg"), quality=60)
        image.resize((32, 32), Image.Resampling.LANCZOS).save(path.with_name(f"{path.stem}_small.png"))
    assert split_of(Path("data/dtd")).data.digest == plain
    assert len(split_of("dtd", "all", data="data").data) == 24


def test_photos_that_differ_in_a_detail_or_in_colour_are_not_copies():
    marked = photo(0, 128)
    marked.paste("white", (60, 60, 66, 66))
    for number, image in enumerate([photo(0, 128), marked, photo(0, 128).convert("L")]):
        write(Path(f"set/a/{number}.jpg"), encode(image, "JPEG", quality=95))
    assert sizes(opened("set")) == [3]


def test_no_format_is_dropped_in_silence(folder):
    write(folder / "class0" / "new.avif", encode(photo(1), "AVIF"))
    write(folder / "class0" / "no suffix", encode(photo(2)))
    write(folder / "class0" / "clip.mp4", "frames")
    assert sizes(opened(folder))[-1] == 14 and "clip.mp4" in opened(folder).warnings[0]
    write(folder / "class0" / "raw.dng", "sensor")
    with pytest.raises(InputError, match=r"raw\.dng"):
        fsbench.run(Pixels, dataset=folder, episodes=2)


def test_a_missing_shard_and_two_claims_are_refused(folder):
    write_parquet(Path("hub/test-00000-of-00002.parquet"), parquet_rows(range(6)))
    with pytest.raises(InputError, match=r"test-00001-of-00002\.parquet is missing"):
        opened("hub")
    write_parquet(folder / "all.parquet", parquet_rows(range(6)))
    with pytest.raises(InputError, match=r"both shards .* and image files"):
        opened(folder)


def test_what_datasets_saves_to_disk_is_read(folder):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=NAMES))
    whole = datasets.Dataset.from_list(parquet_rows(range(6)), features)
    whole.save_to_disk("one")
    datasets.DatasetDict(train=whole.select(range(24)), test=whole).save_to_disk("two")
    assert split_of("one").digest == split_of("two").digest == split_of(folder).digest
    assert split_of("one").data.images.open(0).size == (16, 16)


@pytest.mark.parametrize("shape", [(1, 64), (64, 1), (64, 1, 1)])
def test_features_with_spare_axes_are_features(shape, tmp_path):
    Path("set").mkdir()
    np.save("set/x.npy", np.random.default_rng(0).normal(size=(50, *shape)))
    np.save("set/labels.npy", np.arange(50) % 5)
    assert opened("set").feature_width == 64
    np.save("set/x.npy", np.random.default_rng(0).normal(size=(50, 8, 64)))
    with pytest.raises(InputError, match="images or features"):
        opened("set")


def test_an_array_past_the_limit_is_refused_from_its_header(empty_cache):
    with zipfile.ZipFile("huge.npz", "w") as archive, archive.open("images.npy", "w") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "|u1", "fortran_order": False, "shape": (10, 10**4, 10**4)}
        )
    with pytest.raises(InputError, match="limit of 80,000,000 pixels"):
        opened("huge.npz")
    assert not list(empty_cache.glob("arrays/*"))


def test_only_quickdraw_is_cut_to_its_first_rows():
    Path("data/quickdraw").mkdir(parents=True)
    for seed, name in enumerate(("train", "cat")):
        np.save(f"data/quickdraw/{name}.npy", np.random.default_rng(seed).integers(256, size=(5001, 784), dtype="u1"))
    assert sizes(opened(Path("data/quickdraw"))) == [5001] * 2
    assert sizes(opened("quickdraw", data="data"), "all") == [5000] * 2


def test_an_image_folder_has_its_paths_episodes(folder):
    assert split_of(ImageFolder(folder)).digest == split_of(folder).digest


def test_a_renamed_image_gets_its_new_name(folder):
    fsbench.run(Pixels, dataset=folder, shots=1, episodes=2)
    for path in list(folder.glob("*/*")):
        path.rename(path.with_name(f"new{path.name}"))
    fsbench.run(Pixels, dataset=folder, shots=2, episodes=2)
    assert fsbench.load_results(level="query").image.str.contains("/new").all()


def test_an_image_far_outside_the_examples_range_gets_no_prediction():
    images = [Image.fromarray(np.full((8, 8), value, np.uint16)) for value in (500, 60_000, 4200)]
    assert unlabelled(images, PixelRange(0, 4095))[1] == ["0", "2"]


def test_class_names_are_distinct_words():
    assert (
        len(
            {
                name.lower()
                for name in in_words(("n02012849", "n03126707", "n03710637", "n03710721", "n02113186", "n02963159"))
            }
        )
        == 6
    )
    assert in_words(("DryMeadow", "TVStand", "McLaren", "iPod")) == ("Dry Meadow", "TV Stand", "McLaren", "iPod")


def test_a_method_gets_the_names_that_the_user_gives_and_no_stale_result():
    class Reader(Pixels):
        reads_class_names = True

        def predict(self, support, labels, query):
            assert all(name.endswith(" tree") for name in self.class_names)
            return super().predict(support, labels, query)

    root = write_folder(Path("set"), names=list("01234"))
    write(Path("names.txt"), "oak tree\nelm tree\nash tree\nfir tree\nyew tree\n")
    assert fsbench.run(Reader, dataset=root, class_names="names.txt", shots=1, episodes=2).accuracy.item() == 100
    write(Path("names.txt"), "elm tree\noak tree\nash tree\nfir tree\nyew tree\n")
    fsbench.run(Reader, dataset=root, class_names="names.txt", shots=1, episodes=2)
    assert len(fsbench.load_results()) == 2 and fsbench.table(notes="none").count("reader") == 1


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("labels.txt", '"filename" "label"', '"{file}.png" "kind {label}"'),
        ("labels.txt", '"filename" "label"', '"{row}" "{file}.png" "kind {label}"'),
        ("labels.tsv", '"filename"\t"label"', '{row}\t"{file}.png"\t"kind {label}"'),
        ("labels.csv", "id,label", "{number},kind {label}"),
    ],
)
def test_tables_as_r_and_spreadsheets_write_them(name, header, row):
    rows = [row.format(file=f"{n:04}", number=n, row=n + 1, label="abc"[n % 3]) for n in range(12)]
    for number in range(12):
        write(Path("data/images", f"{number:04}.png"), encode(photo(number)))
    write(Path("data", name), "\n".join([header, *rows]))
    data = opened("data").split("test").data
    found = dict(zip(data.images.names(range(12)), np.array(data.class_names)[data.labels], strict=True))
    assert found == {f"images/{n:04}.png": f"kind {'abc'[n % 3]}" for n in range(12)}


def test_class_names_fit_labels_that_pandas_wrote_as_floats():
    for number in range(9):
        write(Path("data", f"{number}.png"), encode(photo(number)))
    write(Path("data/labels.csv"), "file,label\n8.png,\n" + "".join(f"{n}.png,{n % 2}.0\n" for n in range(8)))
    write(Path("names.txt"), "cat\ndog\n")
    assert opened("data", class_names="names.txt").split("test").data.given_words == {"0": "cat", "1": "dog"}
    assert "1: dog" in cli("data", "inspect", "data", "--class-names", "names.txt").stdout
