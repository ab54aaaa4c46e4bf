"""An outside method's revisions: the same code, with other files, variables or libraries to read.

The revision is part of every key, so what was stored under other inputs stays, and never answers.
"""

import copy
from dataclasses import replace
from functools import cache
from itertools import chain, count
from pathlib import Path

from fsbench.core.cache import cache_path, digest
from fsbench.core.log import logger
from fsbench.core.names import some
from fsbench.methods.api.inputs import Hashes, read_ledger
from fsbench.methods.api.registry import MethodSpec
from fsbench.storage.results import ResultStore


def revised(spec: MethodSpec, results: ResultStore) -> MethodSpec:
    """In the revision whose inputs, as the cache and the `results` folder record them, are all as they are now."""
    if spec.watcher is None or spec.revision:
        return spec
    stored, causes = _stored_inputs(spec, results), list[str]()
    for revision in chain(sorted(stored, reverse=True), count(1)):
        ledger = cache_path("inputs", f"{digest(spec.name, spec.version, revision)}.jsonl")
        records = [*stored.get(revision, ()), read_ledger(ledger)]
        outputs = {name: None for record in records for name, value in record.items() if value is None}
        distinct = {tuple((record | outputs).items()) for record in records}
        if not (changed := [name for record in distinct for name in spec.watcher.inputs.changed(dict(record))]):
            break
        causes = causes or changed
    if causes and not any(records):
        what = some(sorted(set(causes)))
        _say_once(ledger, f"{spec.name} starts afresh, because of a change in: {what}.")
    watcher = copy.copy(spec.watcher)
    watcher.inputs = inputs = copy.copy(watcher.inputs)
    known = {name: value for record in records for name, value in record.items()}
    inputs.hashes, inputs.ledger = known | inputs.hashes | outputs, ledger
    return replace(spec, revision=revision, watcher=watcher)


@cache
def _say_once(ledger: Path, message: str) -> None:
    """A run may be planned more than once."""
    logger.info(message)


def _stored_inputs(spec: MethodSpec, results: ResultStore) -> dict[int, list[Hashes]]:
    """By revision."""
    found: dict[int, list[Hashes]] = {}
    for result in results.of_method(spec.name):
        version, _, revision = result.model.method_version.rpartition(".")
        if version == spec.version and revision.isdecimal():
            found.setdefault(int(revision), []).append(result.provenance.get("inputs", {}))
    return found
