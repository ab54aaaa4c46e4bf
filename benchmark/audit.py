"""`fsbench audit`: the checker's findings, for a model that is trained twice from an empty cache."""

from collections.abc import Iterator

from fsbench.checks.checker import FAULT, PASS, Checker, Observation
from fsbench.checks.repeating import Replay
from fsbench.core.cache import empty_cache
from fsbench.core.device import deterministic_kernels, select_device
from fsbench.core.errors import InputError, MethodFaultError
from fsbench.evaluate import configure
from fsbench.loaded import LoadedModel
from fsbench.options import Options
from fsbench.plan.applicability import why_not_applicable
from fsbench.plan.episodes import EpisodeSet
from fsbench.plan.model import Model
from fsbench.plan.planning import plan_run
from fsbench.report.writing import RecordTable
from fsbench.training import load

_EPISODES = 8
_NOTE = (
    "Changes are shares of the scores' spread. A method's rows end at its first fault. A pass is evidence, not proof."
)


def audit(options: Options) -> RecordTable:
    models, episode_sets = plan_run(options.changed(episodes=_EPISODES))
    if len(episode_sets) > 1:
        raise InputError("An audit takes one dataset and one number of shots.")
    records, faults = [], []
    for model in models:
        try:
            for name, found in _findings(model, episode_sets[0], options.device):
                records.append({"method": model.name, "property": name, **vars(found)})
        except MethodFaultError as error:
            faults.append(str(error))
    return RecordTable(records, [*faults, _NOTE])


def _findings(model: Model, episode_set: EpisodeSet, device: str) -> Iterator[tuple[str, Observation]]:
    if reason := why_not_applicable(model, episode_set):
        yield "every property", Observation("not tested", reason)
        return

    def trained() -> LoadedModel:
        with deterministic_kernels(chosen := select_device(device)):
            instance = load(model, model.seeds[0], chosen, episode_set=episode_set)
        configure(instance, episode_set.split)
        return instance

    with empty_cache():
        try:
            instance = trained()
        except MethodFaultError as error:
            yield "keeps what fit learns", Observation(FAULT, str(error))
            raise
        checker = Checker(instance, episode_set.episodes, model.name)
        try:
            checker.evaluate()
        except MethodFaultError:
            yield from checker.findings.items()
            raise
        first = Replay.of(instance, episode_set.episodes, None)
    yield from checker.findings.items()
    with empty_cache():
        repeats = first.agrees_with(Replay.of(trained(), episode_set.episodes, None), model.precision)
    evidence = f"{'no' if repeats else 'a'} change from training and scoring again with the same seed"
    is_exact = instance.device.type == "cpu"  # elsewhere, some operations have no deterministic kernel
    yield "deterministic", Observation(PASS if repeats else FAULT if is_exact else "not tested", evidence)
