"""Images in arrays. The oracle is the same pixels as a Python dataset."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import fsbench
from fsbench.core.errors import InputError
from helpers import opened, picture, split_of
from layouts import write

X = np.stack([picture(label, number) for label in range(6) for number in range(12)])
Y = np.arange(6).repeat(12)


def save(files):
    for name, content in files.items():
        path = Path("set", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".npz":
            np.savez_compressed(path, **content)
        elif path.suffix == ".npy":
            np.save(path, content)
        else:
            write(path, content if isinstance(content, str) else pickle.dumps(content))


FORMS = {
    "x and y": {"all.npz": {"x": X, "y": Y}},
    "unnamed": {"all.npz": {"arr_0": X, "arr_1": Y}},
    "channels first": {"all.npz": {"images": X.transpose(0, 3, 1, 2), "labels": Y[:, None]}},
    "floats and one-hot": {"all.npz": {"data": X / 255, "targets": np.eye(6)[Y]}},
    "text": {"all.npz": {"imgs": X.astype(int), "label": Y.astype(str), "ids": np.arange(72)}},
    "features that are images": {"all.npz": {"features": X, "targets": Y}},
    "with masks": {"all.npz": {"images": X, "masks": X[..., 0] // 2, "labels": Y}},
    "a file of masks": {"images.npz": {"arr_0": X}, "labels.npz": {"arr_0": Y}, "masks.npz": {"arr_0": X[..., 0] // 2}},
    "keras": {"all.npz": {"x_train": X[::2], "y_train": Y[::2], "x_test": X[1::2], "y_test": Y[1::2]}},
    "by class": {"all.npy": X.reshape(6, 12, 16, 16, 3)},
    "tuple": {"all.pkl": (list(X), Y.tolist())},
    "dict of classes": {"all.pkl": {f"k{label}": X[label == Y] for label in range(6)}},
    "nested": {"all.pkl": {"train": {"data": X[::2], "labels": Y[::2]}, "test": {"data": X[1::2], "labels": Y[1::2]}}},
    "npy sibling": {"X.npy": X, "y.npy": Y},
    "npz sibling": {"k-train-imgs.npz": {"arr_0": X}, "k-train-labels.npz": {"arr_0": Y}},
    "pickled sibling": {"images.npz": {"images": X}, "labels.pkl": {"label_specific": Y, "label_general": Y // 2}},
    "csv sibling": {"images.npy": X, "labels.csv": "Label\n" + "\n".join(map(str, Y))},
    "bare csv sibling": {"images.npy": X, "labels.csv": "\n".join(map(str, Y))},
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_images_and_classes(form):
    save(FORMS[form])
    expected = split_of(list(zip(X, Y, strict=True))).data.digest
    whole, by_file = (split_of(path, "all").data for path in ("set", Path("set", next(iter(FORMS[form])))))
    assert whole.digest == by_file.digest == expected and len(set(whole.images.names(range(72)))) == 72


def test_two_unnamed_lists_of_labels_need_a_choice_and_get_it():
    save({"data.npz": {"arr_0": X, "arr_1": Y, "arr_2": Y // 2}})
    with pytest.raises(InputError, match=r"arr_1.*arr_2.*--label-column"):
        split_of("set")
    chosen = [opened("set", label_column=name).split("test").data for name in ("arr_1", "arr_2")]
    assert [len(data.sizes) for data in chosen] == [6, 3]


def test_an_unnamed_array_of_images_can_be_chosen_whatever_its_folder_is_called():
    Path("data").mkdir()
    np.savez("data/pets.npz", X, X[..., 0] // 2, Y)
    expected = split_of(list(zip(X, Y, strict=True))).data.digest
    assert opened("data/pets.npz", image_column="arr_0").split("test").data.digest == expected


def test_splits_that_each_number_their_classes_are_kept_apart_and_never_clean():
    for split, rows in (("train", slice(0, 48)), ("test", slice(48, 72))):
        save({f"{split}_images.npz": {"images": X[rows]}, f"{split}_labels.pkl": {"labels": Y[rows] - Y[rows][0]}})
    assert sorted(split_of("set").data.class_names) == ["test/0", "test/1"]
    table = fsbench.run("supervised", dataset="set", preset="smoke", ways=2, shots=1, episodes=2)
    assert table.leakage.item() == "unknown"


def test_a_rare_class_that_one_split_lacks_is_not_taken_for_other_numbers():
    save({"all.npz": {"x_train": X[:61:2], "y_train": Y[:61:2], "x_test": X[1:60:2], "y_test": Y[1:60:2]}})
    assert sorted(split_of("set").data.class_names) == list("01234") and len(split_of("set", "all").data.sizes) == 6


@pytest.mark.parametrize(
    ("files", "message", "options"),
    [
        ({"a.npz": {"x": X, "colour": Y, "shape": Y % 2}}, "colour, shape.*--label-column", {"label_column": "colour"}),
        ({"a.npz": {"left": X, "right": 255 - X, "y": Y}}, "left, right.*--image-column", {"image_column": "left"}),
        ({"a.npz": {"x": X}, "../kinds.npy": Y}, "72 images and no labels.*--labels", {"labels": "kinds.npy"}),
        ({"a.npz": {"x": X, "y": Y[1:]}}, "72 images and 71 labels", None),
        ({"a.npz": {"x": X, "y": Y.astype(object)}}, "Python objects", None),
    ],
)
def test_what_is_unclear_is_refused_with_the_option_that_settles_it(files, message, options):
    save(files)
    with pytest.raises(InputError, match=message):
        opened("set/a.npz")
    if options:
        assert (
            opened("set/a.npz", **options).split("test").data.digest
            == split_of(list(zip(X, Y, strict=True))).data.digest
        )


def test_a_damaged_copy_in_the_cache_is_unpacked_again(empty_cache):
    save(FORMS["x and y"])
    before = split_of("set").data.images.pixels(range(72), 16)
    (copy,) = empty_cache.glob("arrays/*.npy")
    copy.write_bytes(copy.read_bytes()[:-5000] + bytes(5000))
    assert np.array_equal(split_of("set").data.images.pixels(range(72), 16), before)


def test_labels_that_number_their_rows_in_another_order_are_refused():
    save({"images.npy": X, "labels.csv": "index,label\n" + "".join(f"{row},{Y[row]}\n" for row in reversed(range(72)))})
    with pytest.raises(InputError, match="Sort it by that column"):
        opened("set")
