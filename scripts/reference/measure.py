"""The commands behind results/reference."""

import shlex
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import click
import evidence
from stored import REFERENCE

from fsbench.cli.main import main
from fsbench.core.files import write_text
from fsbench.datasets.catalogue import CATALOGUE
from fsbench.datasets.loading import DatasetLoader
from fsbench.papers.catalogue import find_suite

PHOTOS = "--dataset cifar-fs,mini-imagenet,cub,aircraft"
CLIP = "vit_base_patch16_clip_224.openai+gelu"  # as CAMeLU's and CAML's code runs it
RESNET_50 = "resnet50.a1_in1k --preprocess squash"
SMALL_BANK = "--train-on imagenet-pool --set bank_images=400 --set bank_views=3 --set bank_queries=2"
LIMITS = {"max_ways": 10, "max_support": 50, "max_queries": 5}
LIMITED = " ".join(f"--{key.replace('_', '-')} {value}" for key, value in LIMITS.items())
TRAINING = "tiny-imagenet,omniglot-md,aircraft,dtd,quickdraw"
MEMBERS = "tiny-imagenet,omniglot-md,aircraft,cub,dtd,quickdraw,vgg-flower,traffic-sign,mnist,cifar10,cifar100"
ADAPTING = f"--train-on {TRAINING} --sampler meta-dataset {LIMITED}"
FOREIGN_SETS = (
    "--protocol standard,azs-2 --fixed-from tiny-imagenet --fixed-seeds 0,1,2,3,4 --episodes 200 --no-control"
)
# What `smoke` puts in the place of each command's own.
_SMOKE = {"--episodes": "2", "--seeds": "0", "--fixed-seeds": "0", "--queries": "2"}
_SMOKE_SETTINGS = {"bank_images": "8", "steps": "2"}


@dataclass(frozen=True)
class Commands:
    data: Path
    results: Path
    preset: str
    launching: Sequence[str]

    @property
    def is_smoke(self) -> bool:
        return self.preset == "smoke"

    def run(self, folder: str, arguments: str) -> None:
        self.fsbench(f"run {arguments}", folder, self.launching)

    def reproduce(self, folder: str, table: str, arguments: str = "") -> None:
        launching = () if find_suite(table).analysis else self.launching
        self.fsbench(f"reproduce {table} --stand-ins {arguments}", folder, launching)

    def fsbench(self, command: str, folder: str = "", more: Sequence[str] = ()) -> None:
        name, *words = shlex.split(command)
        words = [*_shrunk(name, words)] if self.is_smoke else words
        words += [] if "--preset" in words else ["--preset", self.preset]
        words += ["--results", str(self.results / folder)] if folder else []
        if status := main([name, *words, "--data", str(self.data), *more], standalone_mode=False):
            raise click.exceptions.Exit(status)

    def evidence(self, name: str, rows: Iterable[str]) -> None:
        path = self.results / "evidence" / f"{name}.csv"
        if not path.exists():
            write_text(path, "\n".join(rows) + "\n")

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Beside the results, where a cluster's nodes can read it."""
        self.results.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.results.parent) as folder:
            yield Path(folder)

    @contextmanager
    def with_whole(self, name: str) -> Iterator[Self]:
        """With DATA/whole/NAME in the place of a copy that lacks most of its training images."""
        whole = self.data / "whole" / name
        replaced = whole.exists() and DatasetLoader(self.data).locate(CATALOGUE[name])
        with self.scratch() as folder:
            for path in self.data.iterdir():
                (folder / (name if path == replaced else path.name)).symlink_to(whole if path == replaced else path)
            yield replace(self, data=folder)


def _shrunk(command: str, words: Sequence[str]) -> Iterator[str]:
    for before, word in zip(["", *words], words, strict=False):
        key = word.partition("=")[0]
        is_large = before == "--set" and key in _SMOKE_SETTINGS and word != "steps=0"
        yield (
            f"{key}={_SMOKE_SETTINGS[key]}"
            if is_large
            else "smoke"
            if before == "--preset"
            else _SMOKE.get(before, word)
        )
    yield from ("--episodes", "2") if command != "train" and "--episodes" not in words else ()
    if "camelu-6" in words or ("--backbone" in words and not any("conv4" in word for word in words)):
        yield from ("--image-size", "28" if any("dinov2" in word for word in words) else "32")


def leaderboard(commands: Commands) -> None:
    with commands.with_whole("cub") as whole:
        for table in ("camelu-1", "camelu-2", "camelu-3", "camelu-5", "camelu-8"):
            whole.reproduce(".", table)
    commands.run(".", f"{PHOTOS} --method camelu,caml --train-on mini-imagenet")
    commands.run(".", f"{PHOTOS} --method simpleshot,centroid,linear-probe,finetune")
    commands.run("controls", f"{PHOTOS} --method centroid --episodes 5000")
    commands.run("first-run", "--method camelu --shots 1,5 --preset quick")


def tasks(commands: Commands) -> None:
    for table in ("camelu-7", "camelu-10"):
        commands.reproduce("tasks", table, "--seeds 0,1,2")
    learned = "--set learn_attention=true --train-on mini-imagenet --seeds 0,1,2 --no-control"
    commands.run("tasks", f"{PHOTOS} --method caml {learned}")
    seeds, points, episodes = ([0], 4, 2) if commands.is_smoke else ([0, 1, 2], 60, 100)
    commands.evidence(
        "curves", evidence.curves(seeds, points, episodes=episodes, preset=commands.preset, data=commands.data)
    )
    bank = "--set bank_images=10000 --set bank_views=2 --set bank_queries=1 --set train_shots=1,1,1,2"
    with commands.with_whole("mini-imagenet") as whole:
        for made in ("--grid mix=pixel,none", "--set tasks=kmeans"):
            whole.run("large-bank", f"--method camelu --dataset cifar-fs,cub,aircraft {learned} {bank} {made}")


def extractors(commands: Commands) -> None:
    commands.reproduce("extractors", "camelu-6", "--episodes 100")
    rows = [row for row in find_suite("camelu-6").rows if row.backbone and len(row.train_on) == 1]
    for row in rows:
        settings = " ".join(
            shlex.quote(f"--set={key}={value}") for key, value in row.scaled_settings(commands.preset).items()
        )
        common = f"--dataset cifar-fs --episodes 100 --backbone {row.backbone} --preprocess {row.preprocess}"
        commands.run("extractors", f"--method camelu --train-on imagenet-pool {common} {settings}")
        commands.run("extractors", f"--method camelu-ridge {common} {SMALL_BANK}")


def backbones(commands: Commands) -> None:
    # It costs several times as much for each image, so its bank is smaller and its training shorter.
    commands.run(
        "backbones",
        "--dataset cifar-fs --method camelu --train-on imagenet-pool --backbone dinov2-small --image-size 168 "
        "--preprocess squash --set bank_images=600 --set bank_views=5 --set bank_queries=3 --set steps=700 "
        "--set label_gain=4 --set attention_gain=1 --set learning_rate=5e-5",
    )
    # A backbone trained again is another file, and would add rows beside the stored ones.
    conv4 = "conv4-mini-imagenet.safetensors"
    if not any(conv4 in path.read_text(encoding="utf-8") for path in commands.results.glob("backbones/*.json")):
        with commands.scratch() as folder:
            path = shlex.quote(str(folder / conv4))
            commands.fsbench(f"train --method supervised --train-on mini-imagenet --output {path}")
            commands.run("backbones", f"--dataset mini-imagenet --method camelu --backbone {path}")
    for name in ("resnet18.a1_in1k", "resnet50.a1_in1k", "facebook/dinov2-small", "microsoft/resnet-50", CLIP):
        commands.run("suggested", f"--method simpleshot --dataset vgg-flower,aircraft,dtd --shots 1 --backbone {name}")


def meta_dataset(commands: Commands) -> None:
    for table in ("cmf-2", "cmf-a7", "cmf-c8", "cmf-4", "cmf-3", "cmf-5"):
        commands.reproduce("meta-dataset", table, f"{LIMITED} --episodes 200")
    hurt = "omniglot-md,aircraft,quickdraw,mnist"  # where the paper's CNAPs loses most under AZS-II
    commands.run("meta-dataset", f"--method cnaps,cnap-cmf {ADAPTING} {FOREIGN_SETS} --dataset {hurt}")
    control = f"--method simpleshot --image-size 64 --sampler meta-dataset {LIMITED}"
    commands.run("meta-dataset", f"{control} --episodes 200 --dataset {MEMBERS}")
    unadapted = f"--method cnaps,cnap-cmf --set film=false {ADAPTING} --no-control"
    commands.run("no-film", f"{unadapted} --episodes 200 --dataset omniglot-md,quickdraw")


def readings(commands: Commands) -> None:
    options = {"train_on": TRAINING, "preset": commands.preset, "data": commands.data, **LIMITS}
    for method, *changed in (
        ["cnaps"],
        ["cnap-cmf"],
        ["cnap-cmf", "gate=after-norm"],
        ["cnaps", "constant_embedding=true"],
    ):
        for setting in changed:  # on the datasets where a foreign set hurts CNAPs here
            commands.run(
                "readings", f"--method {method} --set {setting} {ADAPTING} {FOREIGN_SETS} --dataset omniglot-md,mnist"
            )
        rows = evidence.inside_cnaps(MEMBERS, 2 if commands.is_smoke else 200, method=method, set=changed, **options)
        commands.evidence("_".join([method, *changed]), rows)


def validation(commands: Commands) -> None:
    voters = f"{ADAPTING} --split val --dataset tiny-imagenet,omniglot-md,dtd,quickdraw --episodes 100 --no-control"
    voters += " --protocol standard,azs-2 --fixed-from tiny-imagenet"
    commands.run("validation", f"--method cnaps {voters} --grid constant_embedding=false,true")
    commands.run("validation", f"--method cnap-cmf {voters} --grid gate=after-norm,no-norm")
    learned = "--method camelu --set learn_attention=true --train-on imagenet-pool --seeds 0,1,2 --no-control"
    learned += (
        " --split val --dataset cifar-fs,mini-imagenet,dtd --episodes 300" + " --set bank_views=5" * commands.is_smoke
    )
    commands.run("validation", learned)
    for change in ("train_shots=1", "train_shots=1,5", "feature_dropout=0", "centre=training"):
        commands.run("validation", f"{learned} --set {change}")
    on_cifar = "--split val --dataset cifar-fs --episodes 300"
    short = f"--method camelu {SMALL_BANK} --set steps=300 --set train_shots=1,1,1,3 {on_cifar}"
    clip = {"label_gain": 6, "learning_rate": 1.2e-4, "centre": "shrunk"}
    for change in (
        {},
        {"label_gain": 4},
        {"attention_gain": 0.7},
        {"feature_dropout": 0.5},
        {"centre": "training"},
        {"centre": "support"},
    ):
        settings = " ".join(f"--set {key}={value}" for key, value in (clip | change).items())
        commands.run("validation", f"{short} --backbone {CLIP} {settings}")
    resnet = "--set centre=shrunk --set learning_rate=2.5e-5 --set label_gain=8 --set attention_gain=0.7"
    commands.run("validation", f"{short} --backbone {RESNET_50} {resnet} --set tasks_per_step=32")
    commands.run(
        "validation", f"--method meta-gmvae --set on_backbone=true {on_cifar} --grid feature_scale=0.3,1,3 --no-control"
    )


def omniglot(commands: Commands) -> None:
    baselines = "umtra,cactus,psco,meta-gmvae,beclr,simclr,swav,maml,protonet,supervised"
    arguments = f"--dataset omniglot --method {baselines} --episodes 1000 --set classifier=knn"
    commands.run(".", arguments)
    commands.run("untrained", f"{arguments} --set steps=0")


def tuning(commands: Commands) -> None:
    search = "tune --method finetune-backbone --image-size 64 --dataset traffic-sign --grid learning_rate=0,1e-4,1e-3"
    search += " --shots 5 --queries 15 --episodes 20" + " --set steps=1" * commands.is_smoke
    for chooser in ("quickdraw", "cifar-fs"):
        commands.fsbench(f"{search} --tune-on {chooser}", f"tuned-on-{chooser}")


def timings(commands: Commands) -> None:
    """Run nothing else beside these."""
    for table in ("camelu-9", "camelu-11"):
        commands.reproduce(".", table)
    commands.reproduce("meta-dataset", "cmf-6", f"{LIMITED} --episodes 200")


PARTS = {
    part.__name__: part
    for part in (
        leaderboard,
        tasks,
        extractors,
        backbones,
        meta_dataset,
        readings,
        validation,
        omniglot,
        tuning,
        timings,
    )
}


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("data", type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path))
@click.argument("launching", nargs=-1, type=click.UNPROCESSED)
@click.option("--part", type=click.Choice(list(PARTS)), multiple=True, help="Only these; may be repeated.")
@click.option(
    "--smoke", type=click.Path(path_type=Path), metavar="DIR", help="Try it all with `smoke`, into this folder."
)
def measure(data: Path, launching: Sequence[str], part: Sequence[str], smoke: Path | None) -> None:
    """Measure what results/reference lacks. Further options, such as --jobs 8, go to `run` and `reproduce`."""
    commands = Commands(data, smoke.absolute() if smoke else REFERENCE, "smoke" if smoke else "small", launching)
    for name in part or PARTS:
        PARTS[name](commands)


if __name__ == "__main__":
    measure()
