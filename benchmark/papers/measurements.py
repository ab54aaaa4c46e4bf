"""Filling the suites that are analyses, not accuracies."""

from fsbench.config import AZS_2, STANDARD
from fsbench.options import Options
from fsbench.papers.camelu_analyses import mssim, resources
from fsbench.papers.catalogue import Suite
from fsbench.papers.cmf_analyses import cost, distances, spread
from fsbench.papers.figures import Place

_PCA_COMPONENTS = 64


def measure(suite: Suite, places: list[Place], options: Options) -> tuple[dict[Place, float | None], str]:
    """The figures at `places`, which share one model and dataset, and the conditions that only this analysis has."""
    keys = {place: suite.columns[place[1]].key for place in places}
    if suite.analysis == "spread":
        found = spread(options.changed(episodes=len(suite.rows)), len(suite.columns)).records
        by_task = [record for record in found if record["varied"] == "support"]
        return {place: by_task[place[0]][key] for place, key in keys.items()}, _episodes(options, len(suite.rows))
    if suite.analysis == "distances":
        (record,) = distances(options, _PCA_COMPONENTS).records
        return {place: record[key] for place, key in keys.items()}, f"{record['images']} images, {record['protocol']}"
    if suite.analysis == "mssim":
        found = mssim(options, [float(key) for key in keys.values()]).records
        return {
            place: record["mSSIM"] for place, record in zip(places, found, strict=True)
        }, f"{options.episode_count} queries"
    if suite.analysis == "resources":
        (record,) = resources(options).records
        return {place: record[key] for place, key in keys.items()}, f"on {record['hardware']}"

    form = "whole" if suite.rows[places[0][0]].protocol == STANDARD else "stripped"
    grid = cost(options.changed(protocol=(AZS_2,)), [form])
    by_part = {record["part"]: record for record in grid.records}
    figures = {
        place: by_part[key]["parameters"] / 1e6 if key == "all" else by_part[key]["seconds"]
        for place, key in keys.items()
    }
    return figures, f"{form}, {_episodes(options, options.episode_count)}. {grid.notes[0].removesuffix('.')}"


def _episodes(options: Options, count: int) -> str:
    return f"{count} episodes of at most {options.samplers[0].shape.most_images} images"
