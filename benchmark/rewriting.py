"""`fsbench upgrade`: writing stored results again, with what only their datasets can add. Nothing is scored."""

from collections import Counter
from dataclasses import replace
from typing import Any

from fsbench.config import STANDARD
from fsbench.core.errors import InputError
from fsbench.core.files import require_writable, write_text
from fsbench.core.log import progress
from fsbench.datasets.dataset import PYTHON_OBJECT
from fsbench.datasets.loading import DatasetLoader
from fsbench.plan.episodes import EpisodeSet
from fsbench.plan.finding import Finder
from fsbench.report.writing import RecordTable
from fsbench.stats.cells import Cell
from fsbench.stats.selection import Folders
from fsbench.storage.results import Result
from fsbench.storage.side_files import read_names, write_side_files

_COMPLETE, _REWRITTEN, _COMPLETED = "up to date", "in today's format now", "images added"


def with_images(result: Result, episode_set: EpisodeSet) -> Result:
    """`episode_set` must have its fingerprint."""
    return (
        replace(result, sampling=episode_set.sampling_for(result.hits))
        if result.predictions and not result.sampling
        else result
    )


def rewrite(folders: Folders, data: str | None) -> tuple[RecordTable, bool]:
    """What became of each folder's results, and whether all now know their images."""
    results, finder, outcomes = folders.results(), Finder(DatasetLoader(data)), Counter[tuple[str, str]]()
    for folder in {result.file.parent for result in results if result.file}:
        require_writable(folder, "its permissions")
    for result in progress(results, "Upgrading", "results"):
        path, outcome = result.file, _COMPLETE
        assert path
        if result.predictions and not (Cell((result,)).draws and read_names(result)):
            try:
                episode_set = _same_episodes(result, finder)
                result, outcome = with_images(result, episode_set), _COMPLETED
                write_side_files(path.parent, result, episode_set.episodes)
            except InputError as error:
                outcome = f"images unknown: {error}"
        if (text := result.to_json()).encode() != path.read_bytes():
            write_text(path, text)
            outcome = _REWRITTEN if outcome == _COMPLETE else outcome
        outcomes[str(path.parent), outcome] += 1
    records: list[dict[str, Any]] = [
        {"folder": folder, "results": count, "outcome": outcome} for (folder, outcome), count in outcomes.items()
    ]
    return RecordTable(records, []), {outcome for _, outcome in outcomes} <= {_COMPLETE, _REWRITTEN, _COMPLETED}


def _same_episodes(result: Result, finder: Finder) -> EpisodeSet:
    test = result.test
    if test.sources.dataset.location == PYTHON_OBJECT:
        raise InputError(
            f"{test.dataset} was a Python object. Repeat its fsbench.run call, which scores nothing again."
        )
    # Which queries count is in the result, so no fixed set is needed.
    sources = replace(test.sources, protocols=(STANDARD,), fixed_from=())
    plain = replace(test, protocol=STANDARD, fixed_from="", fixed_seed=None, sources=sources)
    episode_set = finder.opener.open(finder.episodes(replace(result, test=plain)))
    if (episode_set.config.fingerprint, episode_set.config.dataset_digest) != (test.fingerprint, test.dataset_digest):
        raise InputError(f"{test.dataset} has changed since they were scored.")
    assert result.predictions
    return replace(episode_set, unscored=~result.predictions.scored(result.total))
