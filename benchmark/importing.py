"""`fsbench import`: another program's answers on fsbench's episodes become a result."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from statistics import mode

import numpy as np

from fsbench.config import IMPORTED, EpisodeSources, ModelConfig, ModelSources
from fsbench.core.cache import file_digest
from fsbench.core.errors import InputError
from fsbench.core.files import require_writable
from fsbench.core.lineage import undeclared
from fsbench.core.names import canonical
from fsbench.datasets.catalogue import ALL_SPLITS
from fsbench.datasets.dataset import Dataset
from fsbench.datasets.episodes import Episodes
from fsbench.datasets.samplers import OFFERED, SAMPLERS
from fsbench.datasets.samplers.base import Sampler
from fsbench.datasets.split import Split
from fsbench.leakage import judge
from fsbench.methods.api.registry import BUILT_IN
from fsbench.options import Options
from fsbench.plan.episodes import EpisodeSet, draw_episodes, split_for, under_protocols
from fsbench.plan.planning import declared_options
from fsbench.plan.training_data import Declarations
from fsbench.storage.episode_files import EpisodeFile
from fsbench.storage.predictions import Predictions, pack, pack_mistakes
from fsbench.storage.results import Result, ResultStore
from fsbench.storage.side_files import write_side_files


def import_answers(path: Path, name: str, options: Options, *, transductive: bool, overwrite: bool) -> Result:
    if not canonical(name) or canonical(name) in BUILT_IN:
        raise InputError(f"--name must not be empty, nor a built-in method's. Write it as in 'their {name}'.")
    if len(options.dataset) > 1 or len(options.shots) > 1:
        raise InputError("An episode file holds one dataset and one number of shots. Import each by itself.")
    require_writable(options.results, "--results")
    file, loader, store = EpisodeFile.read(path), options.loader(), ResultStore(options.results)
    dataset = loader.open(options.dataset[0])
    loader.require_options_used(class_split=False)
    episodes = _episodes_of(file, dataset, options, store)
    sampler = {} if options.episodes_from else dict(vars(episodes.sampler))
    sources = EpisodeSources(dataset=dataset.source, episode_file=options.episodes_from, sampler=sampler)
    (episode_set,) = under_protocols(options.split, episodes, sources, loader)
    predicted = file.answers(episode_set.split, episodes)

    declared = ModelSources(**declared_options(options, loader))
    declarations = Declarations.read(declared, loader)
    unknown = tuple(map(undeclared, declarations.by_role or ["training"]))
    verdict, words = judge(declarations.apply(unknown), episode_set.split), declarations.describe(unknown)
    model = ModelConfig.imported(name.strip(), transductive, *words, declared)
    counts, true = _labels(episodes)
    sampling = episode_set.sampling_for(predicted == true)
    predictions = Predictions(
        pack(counts), pack_mistakes(predicted, true), pack(true) if sampling.listed_images else ""
    )
    provenance = {"created": datetime.now(UTC).isoformat(timespec="seconds"), IMPORTED: [path.name, file_digest(path)]}
    facts = options.seeds[0] if options.seeds else 0, False, "undeclared", verdict.status, verdict.reason, provenance
    return _stored(
        Result(model, episode_set.config, *facts, predictions, sampling=sampling), episode_set, store, overwrite
    )


def _labels(episodes: Episodes) -> tuple[list[int], np.ndarray]:
    """The queries in each episode, and all their labels."""
    rows = [batch.query_labels[0] for batch in episodes.batches(1)]
    return list(map(len, rows)), np.concatenate(rows).astype(np.uint16)


def _stored(result: Result, episode_set: EpisodeSet, store: ResultStore, overwrite: bool) -> Result:
    """Importing the same answers again, with other declarations, replaces the result."""
    earlier = [
        one for one in store.of_method(result.model.method) if (one.test, one.seed) == (result.test, result.seed)
    ]
    for one in earlier:
        if not one.model.is_imported:
            raise InputError(f"{one.file} is a measured result of that name. Give another --name.")
        if not (overwrite or one.answers_as(result)):
            raise InputError(
                f"{one.file} holds other answers of that name on these episodes. Add --overwrite, or for another "
                "training run --seed N."
            )
    write_side_files(store.folder, result, episode_set.episodes)
    path = store.add(result)
    for one in earlier:
        if one.file and one.file != path:
            one.file.unlink()
    return replace(result, file=path)


def _episodes_of(file: EpisodeFile, dataset: Dataset, options: Options, store: ResultStore) -> Episodes:
    """Those that `run` draws, whose first is most like the file's. `answers` then holds every row to them."""
    if options.episode_file:
        return draw_episodes(dataset, options.split, options.episode_file, 0)[0]
    stored = [one.test for one in store.read_all() if one.test.dataset == dataset.name] if store.has_results else []
    known = [SAMPLERS[test.sampler](**test.sources.sampler) for test in stored if test.sampler in OFFERED]
    likeness, refusals = dict[Sampler, float](), list[InputError]()
    for sampler in dict.fromkeys([*_guesses(file, options), *known]):
        try:
            split = split_for(dataset, options.split, sampler)
            sampler.check(split.data, str(split))
            likeness[sampler.fitted(split.data)] = _likeness(file, split, sampler.fitted(split.data))
        except InputError as error:
            refusals.append(error)
    best = max(likeness, key=likeness.__getitem__, default=None)
    if best is None:
        raise refusals[0]
    if likeness[best] < 0.75:
        file.require_images_of(dataset.split(ALL_SPLITS))
        raise InputError(
            f"The episodes in {file.path} are not those that fsbench draws on {dataset.name}. Repeat their "
            "export's options, such as --split and --episode-seed. For episodes of your own, add --episodes-from FILE."
        )
    counts = {test.episodes for test in stored if test.sources.sampler == vars(best) and test.sampler == best.name}
    count = options.episodes or len(file.episodes)
    if not options.episodes and count not in counts and (longer := [one for one in counts if one > count]):
        raise InputError(
            f"{file.path} has {count} episodes, and the results in {store.folder} have {min(longer)}. Add the missing "
            f"ones, or say that it is whole with --episodes {count}."
        )
    return draw_episodes(dataset, options.split, [best], count)[0]


def _guesses(file: EpisodeFile, options: Options) -> Iterator[Sampler]:
    """Each sampler, with the user's options and otherwise the commonest shape, which a lost row does not change."""
    shapes = []
    for lines in file.episodes.values():
        roles, ways = Counter(line.role for line in lines), len({line.class_name for line in lines})
        shapes.append((max(2, ways), max(1, round(roles["support"] / ways)), max(1, round(roles["query"] / ways))))
    ways, shots, queries = map(mode, zip(*shapes, strict=True))
    guessed = {"ways": options.ways or ways, "shots": options.shots or (shots,), "queries": options.queries or queries}
    for name in dict.fromkeys([options.sampler, *OFFERED]):
        yield from options.changed(sampler=name, **guessed).samplers


def _likeness(file: EpisodeFile, split: Split, sampler: Sampler) -> float:
    """Of the first episodes: the share of their images, each in its role, that both have."""
    batch = next(sampler.batches(split.data, 1, 1))
    shares = []
    for role in ("support", "query"):
        ours, theirs = set(getattr(batch, role)[0].tolist()), file.first_images(split, role)
        shares.append(len(ours & theirs) / len(ours | theirs))
    return sum(shares) / 2
