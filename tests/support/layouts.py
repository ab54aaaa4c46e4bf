"""The same made-up images, written in each layout that fsbench reads."""

import gzip
import json
import pickle
import shutil
import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from scipy.io import savemat

from helpers import encode, picture

PER_CLASS = 3


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def images(names, size=32):
    """(class name, the class's place, a number that no other image has, the picture)."""
    for label, name in enumerate(names):
        for number in range(PER_CLASS):
            yield name, label, label * PER_CLASS + number + 1, picture(label, number, size)


def grey(names):
    return np.stack([np.asarray(image.convert("L")) for *_, image in images(names, 28)])


def class_folders(root, names, folder_of=str, suffix=".png"):
    for name, _, number, image in images(names):
        write(root / folder_of(name) / f"{number}{suffix}", encode(image))


def ravi(root, names):
    rows = [f"{name}{number:08}.jpg,{name}" for name, _, number, _ in images(names)]
    for name, _, number, image in images(names):
        write(root / "images" / f"{name}{number:08}.jpg", encode(image))
    write(root / "test.csv", "\n".join(["filename,label", *rows]) + "\n")


def easyfsl(root, names):
    class_folders(root, names, suffix=".JPEG")
    write(root / "test.csv", "\n".join(["class_name,image_name", *(f"{name},{n}" for name, _, n, _ in images(names))]))


def learn2learn(root, names, protocol=2):
    pixels = np.stack([image for *_, image in images(names)])
    rows = {name: list(np.arange(PER_CLASS) + label * PER_CLASS) for label, name in enumerate(names)}
    write(root / "mini-imagenet-cache-test.pkl", pickle.dumps({"image_data": pixels, "class_dict": rows}, protocol))


def cub(root, names):
    root = root / "CUB_200_2011"
    class_folders(root / "images", names, suffix=".jpg")
    write(root / "images.txt", "".join(f"{n} {name}/{n}.jpg\n" for name, _, n, _ in images(names)))
    write(root / "image_class_labels.txt", "".join(f"{n} {label + 1}\n" for _, label, n, _ in images(names)))
    write(root / "bounding_boxes.txt", "".join(f"{n} {n}.0 2.0 10.0 20.0\n" for _, _, n, _ in images(names)))
    write(root / "parts" / "parts.txt", "1 back\n")
    write(root.parent / "attributes.txt", "1 has_bill_shape::curved\n")


def aircraft(root, names):
    root = root / "fgvc-aircraft-2013b" / "data"
    for _, _, number, image in images(names):
        write(root / "images" / f"{number:07}.jpg", encode(image))
    lines = [f"{number:07} {name}\n" for name, _, number, _ in images(names)]
    for place, part in enumerate(("train", "val", "test")):
        write(root / f"images_variant_{part}.txt", "".join(lines[place::3]))
    write(root / "images_box.txt", "".join(f"{n:07} {n} 2 {n + 10} 22\n" for _, _, n, _ in images(names)))


def dtd(root, names):
    class_folders(root / "dtd" / "images", names, suffix=".jpg")
    write(root / "dtd" / "images" / names[0] / ".directory", "[Dolphin]")
    write(root / "dtd" / "labels" / "train1.txt", "")
    write(root / "dtd" / "imdb" / "imdb.mat", "")


def omniglot(root, names):
    parts = dict(zip(names, ("images_background", "images_evaluation"), strict=True))
    class_folders(root, names, lambda name: f"{parts[name]}/{'/'.join(name.rsplit('-', 1))}")


def flowers(root, names):
    for _, _, number, image in images(names):
        write(root / "jpg" / f"image_{number:05}.jpg", encode(image))
    savemat(root / "imagelabels.mat", {"labels": np.array([[int(name[:3]) for name, *_ in images(names)]], np.uint8)})


def gtsrb(root, names):
    for name, _, number, image in images(names):
        folder = root / "GTSRB" / "Final_Training" / "Images" / f"000{name[:2]}"
        write(folder / f"00000_{number:05}.ppm", encode(image, "PPM"))
        write(folder / f"GT-{folder.name}.csv", "Filename;Width\n")


def cifar_fs(root, names):
    class_folders(root / "cifar100" / "data", names)
    write(root / "cifar100" / "splits" / "bertinetto" / "test.txt", "\n".join(names))


def kaggle_imagenet(root, names):
    class_folders(root / "ILSVRC" / "Data" / "CLS-LOC" / "train", names, suffix=".JPEG")
    write(root / "ILSVRC" / "Data" / "CLS-LOC" / "val" / "ILSVRC2012_val_1.JPEG", encode(picture(9, 9)))


def torchvision_imagenet(root, names):
    class_folders(root / "train", names, suffix=".JPEG")
    for label, name in enumerate(names):
        write(root / "val" / name / "ILSVRC2012_val_1.JPEG", encode(picture(label, 9)))


def tiny_imagenet(root, names):
    class_folders(root / "tiny-imagenet-200" / "train", names, lambda name: f"{name}/images")
    write(root / "tiny-imagenet-200" / "val" / "images" / "val_0.JPEG", encode(picture(9, 9)))
    write(root / "tiny-imagenet-200" / "wnids.txt", "\n".join(names))


def frn(root, names, *repeats):
    """FRN's scripts repeat the test images, once as resized copies."""
    for folder in ("test", *repeats):
        class_folders(root / folder, names)
    for name, _, number, image in images(names):
        write(root / "test_pre" / name / f"{number}.png", encode(image.resize((8, 8))))


def meta_inat(root, names):
    frn(root, names, "refr", "query")


def annotations(entries, category_of):
    """entries: (file name, class name, box)."""
    files = list(dict.fromkeys(file for file, _, _ in entries))
    return json.dumps(
        {
            "images": [{"id": place, "file_name": file} for place, file in enumerate(files)],
            "categories": [dict(zip(("id", "name"), category_of(name), strict=True)) for _, name, _ in entries],
            "annotations": [
                {"id": place, "image_id": files.index(file), "category_id": category_of(name)[0], **box}
                for place, (file, name, box) in enumerate(entries)
            ],
        }
    )


def fungi(root, names):
    entries = [(f"images/{name[:4]}_x/{number}.JPG", name, {}) for name, _, number, _ in images(names)]
    for (file, _, _), (*_, image) in zip(entries, images(names), strict=True):
        write(root / file, encode(image))
    for name, part in (("train.json", entries[1:]), ("val.json", entries[:1])):
        write(root / name, annotations(part, lambda name: (int(name[:4]), "renamed by a mirror")))


def coco(root, names):
    """Each image has a large box of its class, and a small one of the other class."""
    entries = []
    for name, label, number, image in images(names):
        write(root / "train2017" / f"{number:012}.jpg", encode(image))
        entries.append((f"{number:012}.jpg", name, {"bbox": [6.2, 1.2, 20, 30], "segmentation": [[1, 2]]}))
        entries.append((f"{number:012}.jpg", names[1 - label], {"bbox": [10.7, 10.7, 5, 5]}))
    write(
        root / "annotations" / "instances_train2017.json", annotations(entries, lambda name: (names.index(name), name))
    )


def quickdraw(root, names):
    root.mkdir(parents=True)
    for name, rows in zip(names, grey(names).reshape(len(names), PER_CLASS, -1), strict=True):
        np.save(root / f"{name}.npy", rows)


def mnist(root, names, compressed=True):
    pixels, labels = grey(names), bytes(int(name) for name, *_ in images(names))
    for part, content in (("t10k", pixels), ("train", 255 - pixels)):
        files = {
            f"{part}-images-idx3-ubyte": struct.pack(">4i", 2051, *content.shape) + content.tobytes(),
            f"{part}-labels-idx1-ubyte": struct.pack(">2i", 2049, len(labels)) + labels,
        }
        for name, stored in files.items():
            write(
                root / "raw" / (f"{name}.gz" if compressed else name), gzip.compress(stored) if compressed else stored
            )


def cifar(root, names, fine=True):
    """Keys are bytes, as Python 2 wrote them. The training part holds other pixels."""
    data = np.stack([np.asarray(image).transpose(2, 0, 1).ravel() for *_, image in images(names)])
    prefix, labels = b"fine_" if fine else b"", [label for _, label, _, _ in images(names)]
    root = root / ("cifar-100-python" if fine else "cifar-10-batches-py")
    train, test, meta = ("train", "test", "meta") if fine else ("data_batch_1", "test_batch", "batches.meta")
    for file, pixels in ((train, 255 - data), (test, data)):
        write(root / file, pickle.dumps({b"data": pixels, prefix + b"labels": labels}, 2))
    write(root / meta, pickle.dumps({prefix + b"label_names": [name.encode() for name in names]}, 2))


def photo(seed, size=64):
    """Smooth, like a photograph, so that it survives resizing."""
    coarse = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((size, size), Image.Resampling.BICUBIC)


def photo_folders(root, names, first_seed=0, per_class=10):
    for label, name in enumerate(names):
        for number in range(per_class):
            write(root / name / f"{number}.png", encode(photo(first_seed + 100 * label + number)))
    return root


def write_parquet(path, rows, names=None, column="label"):
    table = pa.Table.from_pylist(rows)
    if names:
        features = {"info": {"features": {column: {"names": names}}}}
        table = table.replace_schema_metadata({"huggingface": json.dumps(features)})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, row_group_size=7)
    return path


def parquet_rows(labels, numbers=range(12), **extra):
    return [
        {"image": {"bytes": encode(picture(label, number)), "path": None}, "label": label, **extra}
        for label in labels
        for number in numbers
    ]


def packed(folder, path):
    """An archive of what `folder` holds, of the kind that its name says."""
    kind = "zip" if str(path).endswith(".zip") else "tar" if str(path).endswith(".tar") else "gztar"
    return Path(shutil.move(shutil.make_archive(f"{folder}-packed", kind, folder), path))
