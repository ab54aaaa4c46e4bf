"""Every option, declared once. The flags, a study file's keys and the keywords of `fsbench.run` derive from these."""

import math
import os
import re
import shutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError
from pydantic.fields import FieldInfo

from fsbench.config import AZS_1, AZS_2, MOST_EPISODES, PROTOCOLS, STANDARD
from fsbench.core import distributed
from fsbench.core.cache import decoded_limit
from fsbench.core.device import FULL_PRECISION, PRECISIONS, check_device_name, chosen_precision, default_precision
from fsbench.core.errors import InputError, no_effect
from fsbench.core.log import logger
from fsbench.core.names import canonical, choose
from fsbench.datasets.catalogue import ALL_SPLITS, IMAGE_KINDS, SPLITS
from fsbench.datasets.deep_images import PixelRange
from fsbench.datasets.loading import DatasetLoader
from fsbench.datasets.readers.files import DEEPEST_FOLDER
from fsbench.datasets.readers.listing import NO_LABELS, split_named
from fsbench.datasets.resizing import PREPROCESSING
from fsbench.datasets.samplers import OFFERED, SAMPLERS
from fsbench.datasets.samplers.all_way import AllWaySampler
from fsbench.datasets.samplers.base import Sampler
from fsbench.datasets.samplers.fixed import DEFAULT_SHOTS, FixedSampler
from fsbench.datasets.samplers.meta_dataset import MetaDatasetSampler
from fsbench.methods.api.settings import PRESETS
from fsbench.storage.episode_files import EpisodeFile

DEFAULT_PRESET = "quick"
_DEFAULT_FIXED_SIZE = 25


LOCAL, SLURM = "local", "slurm"
DEFAULT_SLURM_MINUTES = 240
# These decide how many processes a job has, or where its outcome goes.
_RESERVED = ("array", "error", "nodes", "ntasks", "ntasks-per-gpu", "ntasks-per-node", "output", "signal", "wrap")
_SLURM_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")


@dataclass(frozen=True)
class Flag:
    """How an option is typed."""

    metavar: str  # empty for a switch
    help: str
    otherwise: Any = None  # for the help: what applies where there is no default
    repeatable: bool = False
    names_files: bool = False  # which may then lie beside a study file
    unit: str = ""  # of its upper bound


def option(
    metavar: str, help: str, default: Any = None, *, ge: int | None = None, le: int | None = None, **flag: Any
) -> Any:
    field = Field(default, ge=ge, le=le, validate_default=True)
    field.metadata.append(Flag(metavar, help, **flag))
    return field


def flag_of(field: FieldInfo) -> Flag:
    return next(one for one in field.metadata if isinstance(one, Flag))


def flag(keyword: str) -> str:
    return f"--{canonical(keyword)}"


def read_by(parser: Callable[[Any, str], Any]) -> BeforeValidator:
    """`parser` gets the value as it was given, and the flag to name in an error."""
    return BeforeValidator(lambda value, info: None if value is None else parser(value, flag(info.field_name)))


def one_of(
    kind: str, known: Iterable[str], spellings: Callable[[Any], str | None] = lambda name: None
) -> BeforeValidator:
    return read_by(lambda name, flag: spellings(name) or choose(kind, name, known))


def items(value: Any, flag: str) -> tuple[Any, ...]:
    """One value, a list of them, or text with commas. An existing path keeps its commas."""
    if value is None or (isinstance(value, tuple) and not value):
        return ()
    found: list[Any] = []
    for item in value if isinstance(value, list | tuple | range) and not _is_records(value) else [value]:
        if isinstance(item, str) and not os.path.exists(item):  # noqa: PTH110 (Path raises on a long list)
            found += [part.strip() for part in item.split(",") if part.strip()]
        else:
            found.append(item)
    if not found:
        raise InputError(f"{flag} is empty.")
    return tuple(found)


def _is_records(values: Any) -> bool:
    """A list of dicts is one dataset. A `DatasetDict` is a dict too, but of datasets."""
    return bool(values) and isinstance(values[0], Mapping) and not hasattr(values[0], "with_format")


def _values(given: Any, flag: str) -> tuple[Any, ...]:
    return items(list(given) if isinstance(given, Iterable) and not isinstance(given, str | tuple) else given, flag)


def _tables(given: Any, flag: str) -> tuple[str, ...]:
    names = tuple(map(os.fspath, items(given, flag)))
    return (NO_LABELS,) if [canonical(name) for name in names] == [NO_LABELS] else names


def _value_range(given: Any, flag: str) -> PixelRange:
    try:
        low, high = map(float, re.split(r",|\.\.|:", given) if isinstance(given, str) else given)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise InputError(f"{flag} takes the values of black and of white, such as 0,4095, not {given!r}.")
    return PixelRange(low, high)


def _shares(given: Any, flag: str) -> tuple[float, ...]:
    parts = re.split(r"[,/:]", given.replace("%", "")) if isinstance(given, str) else given
    try:
        found = tuple(map(float, parts))
    except (TypeError, ValueError):
        found = ()
    if len(found) != len(SPLITS) or not (all(0 <= share < math.inf for share in found) and any(found)):
        raise InputError(f"{flag} takes the shares of train, val and test, such as 60,20,20, not {given!r}.")
    return found


def assignments(given: Mapping[str, Any] | Iterable[str] | str | None, flag: str) -> dict[str, Any]:
    if given is None or isinstance(given, Mapping):
        return dict(given or {})
    settings: dict[str, Any] = {}
    for assignment in [given] if isinstance(given, str) else given:
        key, equals, value = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f"{flag} takes key=value, not '{assignment}'.")
        for earlier in [other for other in settings if canonical(other) == canonical(key)]:
            if (dropped := settings.pop(earlier)) != value:
                both = "" if flag == "--slurm" else f" For both, run and tune take --grid {earlier}={dropped},{value}."
                logger.warning(f"{flag} gives {earlier} twice, and only the last, {value}, counts.{both}")
        settings[key.strip()] = value
    return settings


def _sbatch_options(given: Any, flag: str) -> dict[str, str]:
    return {canonical(key).lstrip("-"): str(value) for key, value in assignments(given, flag).items()}


_Item = TypeVar("_Item")
Several = Annotated[tuple[_Item, ...], read_by(_values), AfterValidator(lambda values: tuple(dict.fromkeys(values)))]
Named = Annotated[tuple[Any, ...], read_by(items)]
UserPath = Annotated[Path, AfterValidator(Path.expanduser)]
Text = Annotated[str, read_by(lambda value, flag: str(value).strip())]
Seed = Annotated[int, Field(ge=0, le=2**63 - 1)]
Count = Annotated[int, Field(ge=1, le=2**63 - 1)]
Ways = Annotated[int, Field(ge=2, le=2**63 - 1)]
ProtocolName = Annotated[
    str, one_of("protocol", PROTOCOLS, lambda name: {"azs-i": AZS_1, "azs-ii": AZS_2}.get(canonical(name)))
]


class OptionGroup(BaseModel, frozen=True, arbitrary_types_allowed=True, defer_build=True):
    """A field's name is its keyword."""

    @classmethod
    def read(cls, given: Mapping[str, Any]) -> Self:
        """None stands for an option's default."""
        if unknown := given.keys() - cls.model_fields.keys():
            raise TypeError(f"There is no option '{min(unknown)}'.")
        try:
            return cls.model_validate({keyword: value for keyword, value in given.items() if value is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            keyword, value, limits = str(problem["loc"][0]), problem["input"], problem.get("ctx", {})
            if "error" in limits:
                raise InputError(str(limits["error"])) from None
            declared = flag_of(cls.model_fields[keyword])
            rule = (
                f"takes {'whole numbers' if problem['type'].startswith('int') else declared.metavar or 'true or false'}"
            )
            if "ge" in limits or "le" in limits:
                rule = (
                    f"must be at least {limits['ge']}"
                    if "ge" in limits
                    else f"must be at most {limits['le']:,} {declared.unit}"
                )
                raise InputError(f"{flag(keyword)} {rule.strip()}, not {int(value):,}.") from None
            raise InputError(f"{flag(keyword)} {rule}, not {value!r}.") from None

    def changed(self, **values: Any) -> Self:
        """`values` have their fields' types already."""
        return self.model_copy(update=values)


class DataOptions(OptionGroup, frozen=True):
    data: UserPath | None = option("DIR", "Where catalogue datasets are.", otherwise="$FSBENCH_DATA", names_files=True)
    class_split: Annotated[tuple[float, ...] | None, read_by(_shares)] = option(
        "T,V,T", "Divide a folder's classes into train, val and test, as in 60,20,20."
    )
    class_split_seed: Seed = option("S", "Chooses that division.", 0)
    skip_unreadable: bool = option("", "Go on without broken and missing files.", False)
    labels: Annotated[tuple[str, ...] | None, read_by(_tables)] = option(
        "FILE,FILE", "The tables of your images' classes, or `none` to ignore any.", names_files=True
    )
    image_column: Text | None = option("NAME", "The column of the images, where that is unclear.")
    label_column: Text | None = option("NAME", "Likewise of the classes; or several one-hot columns.")
    class_depth: int | None = option(
        "N", "How deep the class folders lie; 0 for unlabelled images.", ge=0, le=DEEPEST_FOLDER
    )
    pixel_range: Annotated[PixelRange | None, read_by(_value_range)] = option(
        "LOW,HIGH", "Black and white in 16-bit and float images.", otherwise="found from the data"
    )
    exclude: Annotated[tuple[str, ...] | None, read_by(lambda given, flag: items(given, flag) or None)] = option(
        "GLOB", "Leave out the files, folders and classes that match, as in '*_mask.png'.", repeatable=True
    )
    class_names: Annotated[str | None, read_by(lambda name, flag: os.fspath(name))] = option(
        "FILE", "A table of each class and its name in words.", names_files=True
    )
    image_kind: Annotated[str | None, one_of("image kind", IMAGE_KINDS)] = option(
        "NAME", "photos or drawings, which chooses the presets' recipe.", otherwise="photos"
    )


class EpisodeOptions(OptionGroup, frozen=True):
    dataset: Named = option(
        "A,B", "Catalogue names, paths, or hf:OWNER/NAME.", "glyphs,digits", repeatable=True, names_files=True
    )
    split: Annotated[str, one_of("split", (*SPLITS, ALL_SPLITS), split_named)] = option(
        "NAME", "train, val or test; or all, which merges them.", "test"
    )
    ways: Ways | None = option("N", "Classes in an episode.", otherwise=FixedSampler.ways)
    shots: Several[Count] = option(
        "K,K",
        "Support images a class.",
        (),
        otherwise=f"{','.join(map(str, DEFAULT_SHOTS))}; 1,2,4,8,16 under all-way",
        repeatable=True,
    )
    queries: Count | None = option("N", "Queries a class; under dirichlet, on average.", otherwise=FixedSampler.queries)
    episodes: int | None = option(
        "N",
        "Episodes a cell.",
        otherwise=f"{Sampler.usual_episodes}; {AllWaySampler.usual_episodes} under all-way",
        ge=1,
        le=MOST_EPISODES,
        unit="episodes",
    )
    episodes_from: UserPath | None = option("FILE", "Score the episodes in this CSV file.", names_files=True)
    episode_seed: Seed = option("S", "Chooses the episodes.", 0)
    sampler: Annotated[str, one_of("sampler", OFFERED)] = option(
        "NAME", f"How episodes are drawn: {', '.join(OFFERED)}.", FixedSampler.name
    )
    max_ways: Count | None = option("N", "The meta-dataset sampler's most ways.", otherwise=MetaDatasetSampler.max_ways)
    max_support: Count | None = option("N", "Its most support images.", otherwise=MetaDatasetSampler.max_support)
    max_queries: Count | None = option("N", "Its most queries a class.", otherwise=MetaDatasetSampler.max_queries)
    protocol: Several[ProtocolName] = option(
        "A,B", "standard, azs-1 or azs-2.", (), otherwise=STANDARD, repeatable=True
    )
    fixed_from: Named = option(
        "DATASET|noise",
        "The source of azs-2's fixed set.",
        (),
        otherwise="the first training dataset",
        repeatable=True,
        names_files=True,
    )
    fixed_size: int | None = option(
        "N", "Images in a fixed set.", otherwise=_DEFAULT_FIXED_SIZE, ge=1, le=10_000, unit="images"
    )
    fixed_seeds: Several[Seed] = option("S,S", "A fixed set is drawn for each.", (), otherwise=0, repeatable=True)

    @cached_property
    def episode_file(self) -> EpisodeFile | None:
        return EpisodeFile.read(self.episodes_from) if self.episodes_from else None

    @property
    def samplers(self) -> list[Sampler]:
        """None where an episode file takes their place."""
        kind = SAMPLERS[self.sampler]
        return [] if self.episodes_from else kind.from_options(seed=self.episode_seed, **self._given_to(kind))

    @property
    def ways_to_build(self) -> int:
        return max(self.episode_file.ways) if self.episode_file else self.samplers[0].shape.ways or FixedSampler.ways

    @property
    def episode_count(self) -> int:
        return self.episodes or SAMPLERS[self.sampler].usual_episodes

    @property
    def fixed_draws(self) -> tuple[tuple[int, int], ...]:
        """The size and the seed of each fixed set."""
        return tuple((self.fixed_size or _DEFAULT_FIXED_SIZE, seed) for seed in self.fixed_seeds or (0,))

    def require_sampler_effect(self) -> None:
        given = self._given_to(*SAMPLERS.values())
        if self.episode_file:
            given |= {"episodes": self.episodes} if self.episodes else {}
            held, where = self.episode_file.shape, "on an episode file that says otherwise"
            unused = [key for key, value in given.items() if {*(value if key == "shots" else [value])} != held.get(key)]
        else:
            unused, where = (
                [key for key in given if key not in vars(self.samplers[0])],
                f"on the {self.sampler} sampler",
            )
        if unused:
            raise no_effect(flag(unused[0]), where)

    def _given_to(self, *samplers: type[Sampler]) -> dict[str, Any]:
        keys = [field.name for sampler in samplers for field in fields(sampler)]
        return {key: getattr(self, key) for key in keys if getattr(self, key, None)}


class ModelOptions(OptionGroup, frozen=True):
    method: Named = option("A,B", "Names, `all`, or file.py:Class.", (), repeatable=True, names_files=True)
    seeds: Several[Seed] = option(
        "S,S", "Training runs, all scored on the same episodes.", (), otherwise=0, repeatable=True
    )
    train_on: Named = option(
        "A,B", "Training data.", (), otherwise="the first dataset's train classes", repeatable=True, names_files=True
    )
    tune_on: Named = option(
        "DATASET",
        "For tune: choose on this dataset's val classes, or on all of a plain folder's.",
        (),
        otherwise="the tested dataset's",
        names_files=True,
    )
    preset: Annotated[str | None, one_of("preset", PRESETS)] = option(
        "NAME", "smoke, quick, small or paper.", otherwise=DEFAULT_PRESET
    )
    backbone: Annotated[
        Any, read_by(lambda named, flag: os.fspath(named) if isinstance(named, os.PathLike) else named)
    ] = option("NAME|FILE", "The frozen extractor; see `fsbench list backbones`.", names_files=True)
    weights_key: Text | None = option("KEY", "Which network, where a --backbone or --checkpoint file has several.")
    preprocess: Annotated[str | None, one_of("preprocessing", PREPROCESSING)] = option(
        "NAME", "squash, or native for the weights' own resize and crop.", otherwise="the source's"
    )
    image_size: int | None = option(
        "N", "The side of the square that images are resized to.", ge=1, le=2048, unit="pixels"
    )
    pixel_mean: Annotated[tuple[float, ...], read_by(_values)] = option(
        "M[,M,M]", "The mean that a --backbone's pixels, in 0..1, lose.", (), otherwise="its publishers'"
    )
    pixel_std: Annotated[tuple[float, ...], read_by(_values)] = option(
        "S[,S,S]", "The deviation that they are then divided by.", (), otherwise="its publishers'"
    )
    precision: Annotated[str | None, one_of("precision", PRECISIONS)] = option(
        "NAME",
        "float32, or bfloat16 in the large networks.",
        otherwise="$FSBENCH_PRECISION, or bfloat16 on a GPU that has it",
    )
    checkpoint: UserPath | None = option("FILE", "Use these weights and train nothing.", names_files=True)
    set: Annotated[dict[str, Any], read_by(assignments)] = option(
        "KEY=VALUE", "Change a setting; METHOD.KEY changes it for one method.", (), repeatable=True
    )
    no_control: bool = option("", "Do not add SimpleShot beside frozen-backbone methods.", False)
    backbone_trained_on: Named = option(
        "A,B",
        "Declare your backbone's training data: names, paths or `nothing`.",
        (),
        repeatable=True,
        names_files=True,
    )
    checkpoint_trained_on: Named = option(
        "A,B", "Likewise for a checkpoint from other code.", (), repeatable=True, names_files=True
    )


class ExecutionOptions(OptionGroup, frozen=True):
    """Where jobs are run and stored. These change no score."""

    results: UserPath = option("DIR", "The folder of result files.", "results")
    device: Annotated[str, read_by(lambda name, flag: check_device_name(str(name)))] = option(
        "NAME", "auto, cpu, cuda, cuda:N or mps.", "auto"
    )
    jobs: Count | None = option("N", "Processes at a time.", otherwise="1 here, and no limit under Slurm")
    workers: int | None = option(
        "N",
        "Processes that make training tasks ahead.",
        otherwise="0, or on CUDA the spare cores up to 8",
        ge=0,
        le=128,
        unit="workers",
    )
    launcher: Annotated[str, one_of("launcher", (LOCAL, SLURM))] = option("NAME", "local or slurm.", LOCAL)
    slurm: Annotated[dict[str, str], read_by(_sbatch_options)] = option(
        "KEY=VALUE", "An option of sbatch, such as partition=gpu.", (), repeatable=True
    )
    quiet: bool = option("", "Show warnings and errors, but no progress.", False)

    @property
    def is_serial(self) -> bool:
        return self.launcher == LOCAL and (self.jobs or 1) == 1

    @property
    def slurm_minutes(self) -> int:
        text = self.slurm.get("time", str(DEFAULT_SLURM_MINUTES))
        match = _SLURM_TIME.fullmatch(text)
        if match is None:
            raise InputError(f"--slurm time takes minutes, H:M:S or D-H:M:S, not '{text}'.")
        days, first, second, third = match.groups()
        starts_with_hours = days is not None or third is not None
        return 1440 * int(days or 0) + (60 * int(first) + int(second or 0) if starts_with_hours else int(first))

    def require_launcher(self) -> None:
        if self.launcher == SLURM and not all(map(shutil.which, ("sbatch", "squeue", "srun"))):
            raise InputError("--launcher slurm needs sbatch, squeue and srun on the PATH. Here, use --jobs N.")

    def require_consistent_launch(self) -> None:
        if self.slurm and self.launcher != SLURM:
            raise InputError("--slurm has no effect without --launcher slurm.")
        if distributed.under_torchrun() and not self.is_serial:
            raise InputError("torchrun starts the processes itself. Leave out --jobs and --launcher.")
        for key, value in self.slurm.items():
            if not re.fullmatch(r"[a-z][a-z-]+", key) or not value.isprintable():
                raise InputError(f"--slurm takes a long option of sbatch and one line of text, not {key!r}={value!r}.")
            if key in _RESERVED:
                raise InputError(f"fsbench sets sbatch's --{key} itself. Leave it out of --slurm.")
        if self.slurm_minutes < 2:
            raise InputError("--slurm time must be 2 minutes or more, since a job is requeued before its time is up.")


class Options(ExecutionOptions, ModelOptions, EpisodeOptions, DataOptions, frozen=True):
    @classmethod
    def parse(cls, **given: Any) -> Self:
        chosen_precision(), decoded_limit()  # a misspelt variable is refused now
        options = cls.read(given)
        options.require_consistent_launch()
        if options.episodes_from and len(options.dataset) > 1:
            raise InputError("--episodes-from needs the one --dataset that its images are in.")
        if not (options.is_serial or isinstance(options.backbone, str | None)):
            raise InputError("A module cannot be the backbone of other processes. Leave out `jobs` and `launcher`.")
        return options

    @property
    def run_precision(self) -> str:
        """With the default spelled out, so that other processes and machines name the same results."""
        has_no_gpu = self.launcher == SLURM and self.device == "auto"  # none is asked of Slurm then
        return (
            self.precision or chosen_precision() or (FULL_PRECISION if has_no_gpu else default_precision(self.device))
        )

    def loader(self) -> DatasetLoader:
        reading = {keyword: getattr(self, keyword) for keyword in DataOptions.model_fields if keyword != "data"}
        return DatasetLoader(
            self.data, named=(*self.dataset, *self.train_on, *self.tune_on, *self.fixed_from), **reading
        )
