"""Where each catalogue dataset comes from."""

from dataclasses import dataclass
from urllib.parse import quote, unquote, urlsplit

from fsbench.datasets.catalogue import CATALOGUE


@dataclass(frozen=True)
class Download:
    urls: tuple[str, ...]  # tried in turn; none for a file that only a person, or their mirror, can get
    checksum: str | None = None  # MD5 or SHA-256, told apart by length
    name: str = ""  # if the address does not end in it
    first_rows: tuple[int, int] | None = None  # of a .npy file: how many are wanted, and the bytes in each

    @property
    def file_name(self) -> str:
        return self.name or unquote(urlsplit(self.urls[0]).path.rpartition("/")[2])


@dataclass(frozen=True)
class Source:
    folder: str  # within the data folder; several entries may read one
    megabytes: float | None  # roughly
    downloads: tuple[Download, ...] = ()
    steps: tuple[str, ...] = ()  # for a person; `{folder}` stands for its place, and `{data}` for the data folder
    note: str = ""

    @property
    def is_automatic(self) -> bool:
        return bool(self.downloads) and all(download.urls for download in self.downloads)


def _at(url: str, checksum: str | None = None, *mirrors: str) -> Download:
    return Download((url, *mirrors), checksum)


_LEARN2LEARN = "https://zenodo.org/record/7978538/files"
_OXFORD = "https://www.robots.ox.ac.uk/~vgg/data"
_OMNIGLOT = "https://raw.githubusercontent.com/brendenlake/omniglot/master/python"
_TORONTO = "https://www.cs.toronto.edu/~kriz"
_IMAGENET_TERMS = "Register, and accept ImageNet's terms, at https://image-net.org."
_DRAWINGS = (CATALOGUE["quickdraw"].most_per_class or 0, 28 * 28)

_SOURCES = (
    Source(
        "mini-imagenet",
        1800,
        tuple(_at(f"{_LEARN2LEARN}/mini-imagenet-cache-{split}.pkl") for split in ("train", "validation", "test")),
        note="This is learn2learn's copy, at 84 pixels, under ImageNet's terms. The CAMeLU paper has full-size images.",
    ),
    Source("cifar100", 169, (_at(f"{_TORONTO}/cifar-100-python.tar.gz", "eb9058c3a382ffc7106e4002c42a8d85"),)),
    Source("cifar-fs", 170, (_at(f"{_LEARN2LEARN}/cifar100.zip"),)),
    Source("cifar10", 170, (_at(f"{_TORONTO}/cifar-10-python.tar.gz", "c58f30108f718f92721af3b95e74349a"),)),
    Source(
        "cub",
        1150,
        (
            _at(
                "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz?download=1",
                "97eceeb196236b17998738112f37df78",
                "https://zenodo.org/record/8000562/files/CUB_200_2011.tgz",
            ),
        ),
    ),
    Source(
        "aircraft",
        2750,
        (_at(f"{_OXFORD}/fgvc-aircraft/archives/fgvc-aircraft-2013b.tar.gz", "d4acdd33327262359767eeaa97a4f732"),),
    ),
    Source(
        "meta-inat",
        3500,
        (Download((), "335e4818995a615b0b5b7b2fc7665e24", "meta_inat.tar"),),
        (
            "Accept iNaturalist 2017's terms at https://github.com/visipedia/inat_comp.",
            "Download meta_inat.tar from the link in https://github.com/Tsingularity/FRN/issues/19.",
            "Put it in {data}, and run `fsbench data get meta-inat --data {data}`, which checks and unpacks it.",
        ),
    ),
    Source(
        "imagenet-1k",
        148_000,
        steps=(
            "Accept ImageNet's terms at https://huggingface.co/datasets/ILSVRC/imagenet-1k, and run `hf auth login`.",
            "Run `hf download ILSVRC/imagenet-1k --repo-type dataset --include 'data/train-*' --local-dir {folder}`.",
            "Or unpack ILSVRC2012_img_train.tar from https://image-net.org, and then each class's archive, into "
            "{folder}/<WordNet id>/. Kaggle's ILSVRC folder works too.",
        ),
    ),
    Source("imagenet-pool", None, steps=(_IMAGENET_TERMS, "Put any sample of ImageNet-1k in {folder}/<WordNet id>/.")),
    Source("tiny-imagenet", 250, steps=(_IMAGENET_TERMS, "Download Tiny ImageNet there, and unpack it into {folder}.")),
    Source(
        "omniglot",
        16,
        (
            _at(f"{_OMNIGLOT}/images_background.zip", "68d2efa1b9178cc56df9314c21c6e718"),
            _at(f"{_OMNIGLOT}/images_evaluation.zip", "6b91aef0f799c5bb55b94e3f2daec811"),
        ),
    ),
    Source(
        "omniglot-runs",
        1,
        (_at(f"{_OMNIGLOT}/one-shot-classification/all_runs.zip", "e8996daecdf12afeeb4a53a179f06b19"),),
    ),
    Source("dtd", 625, (_at(f"{_OXFORD}/dtd/download/dtd-r1.0.1.tar.gz", "fff73e5086ae6bdbea199a49dfb8a4c1"),)),
    Source(
        "quickdraw",
        1350,
        tuple(
            Download(
                (f"https://storage.googleapis.com/quickdraw_dataset/full/numpy_bitmap/{quote(drawn)}.npy",),
                first_rows=_DRAWINGS,
            )
            for drawn in CATALOGUE["quickdraw"].split_of_class
        ),
    ),
    Source(
        "fungi",
        13_000,
        (Download((), name="fungi_train_val.tgz"), Download((), name="train_val_annotations.tgz")),
        (
            "Accept the terms of FGVCx Fungi 2018 at https://github.com/visipedia/fgvcx_fungi_comp.",
            "Ask its organisers for fungi_train_val.tgz and train_val_annotations.tgz. The links on that page are "
            "dead, and the terms forbid passing the images on.",
            "Put both in {data}, and run `fsbench data get fungi --data {data}`, which unpacks them.",
        ),
    ),
    Source(
        "vgg-flower",
        345,
        (
            _at(f"{_OXFORD}/flowers/102/102flowers.tgz", "52808999861908f626f3c1f4e79d11fa"),
            _at(f"{_OXFORD}/flowers/102/imagelabels.mat", "e0620be6f572b9609742df49c70aed4d"),
        ),
    ),
    Source(
        "traffic-sign",  # torchvision's GTSRB is another archive, with a third fewer images
        276,
        (
            _at(
                "https://sid.erda.dk/public/archives/daaeac0d7ce1152aea9b61d9f1e19370/GTSRB_Final_Training_Images.zip",
                "f33fd80ac59bff73c82d25ab499e03a3",
            ),
        ),
    ),
    Source(
        "mscoco",
        19_600,
        (
            _at(
                "http://images.cocodataset.org/zips/train2017.zip",
                "69a8bb58ea5f8f99d24875f21416de2e9ded3178e903f1f7603e283b9e06d929",
            ),
            _at(
                "http://images.cocodataset.org/annotations/annotations_trainval2017.zip",
                "113a836d90195ee1f884e704da6304dfaaecff1f023f49b6ca93c4aaae470268",
            ),
        ),
    ),
    Source(
        "mnist",
        2,
        tuple(
            _at(
                f"https://ossci-datasets.s3.amazonaws.com/mnist/{file}", md5, f"http://yann.lecun.com/exdb/mnist/{file}"
            )
            for file, md5 in (
                ("t10k-images-idx3-ubyte.gz", "9fb629c4189551a2d022fa330f9573f3"),
                ("t10k-labels-idx1-ubyte.gz", "ec29112dd5afa0611ce80d1b7f02629c"),
            )
        ),
    ),
)
SOURCES = {source.folder: source for source in _SOURCES}
# Entries that read another's folder, or that have a choice.
_FOLDERS = {
    "cifar-fs": ("cifar100", "cifar-fs"),
    "omniglot-md": ("omniglot",),
    "aircraft-md": ("aircraft",),
    "mscoco-whole": ("mscoco",),
    **dict.fromkeys(("cub-chen", "cub-frn", "cub-frn-cropped"), ("cub",)),
    **dict.fromkeys(("imagenet-964", "imagenet-md"), ("imagenet-1k",)),
}


def sources_of(name: str) -> list[Source]:
    """Of a catalogue entry that is not embedded, in the order in which they are tried."""
    return [SOURCES[folder] for folder in _FOLDERS.get(name, (name,))]


def size_text(megabytes: float | None) -> str:
    return "any" if megabytes is None else f"{megabytes / 1000:.3g} GB" if megabytes >= 1000 else f"{megabytes:.0f} MB"
