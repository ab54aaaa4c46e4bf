"""`fsbench audit`: the checker's findings, for a model that is trained twice from an empty cache."""

from collections.abc import Iterator

from fsbench.core.cache import empty_cache
from fsbench.core.device import deterministic_kernels, select_device
from fsbench.core.errors import InputError, MethodFaultError
from fsbench.options.groups import Options
from fsbench.plan.applicability import why_not_applicable
from fsbench.plan.model import Model
from fsbench.plan.planning import plan_run
from fsbench.plan.trials import Trial
from fsbench.report.record_table import RecordTable
from fsbench.scoring.briefing import brief
from fsbench.scoring.checker import FAULT, PASS, Checker, Finding
from fsbench.scoring.instance import Instance
from fsbench.scoring.loading import load
from fsbench.scoring.replay import Replay

_EPISODES = 8
_NOTE = (
    "Changes are shares of the scores' spread. A method's rows end at its first fault. A pass is evidence, not proof."
)


def audit(options: Options) -> RecordTable:
    models, trials = plan_run(options.changed(episodes=_EPISODES))
    if len(trials) > 1:
        raise InputError("An audit takes one dataset and one number of shots.")
    records, faults = [], []
    for model in models:
        try:
            for name, found in _findings(model, trials[0], options.execution.device):
                records.append({"method": model.name, "property": name, **vars(found)})
        except MethodFaultError as error:
            faults.append(str(error))
    return RecordTable(records, [*faults, _NOTE])


def _findings(model: Model, trial: Trial, device: str) -> Iterator[tuple[str, Finding]]:
    if reason := why_not_applicable(model, trial):
        yield "every property", Finding("not tested", reason)
        return

    def trained() -> Instance:
        with deterministic_kernels(chosen := select_device(device)):
            instance = load(model, model.seeds[0], chosen, trial=trial)
        brief(instance, trial.split)
        return instance

    with empty_cache():
        try:
            instance = trained()
        except MethodFaultError as error:
            yield "keeps what fit learns", Finding(FAULT, str(error))
            raise
        checker = Checker(instance, trial.episodes, model.name)
        try:
            checker.evaluate()
        except MethodFaultError:
            yield from checker.findings.items()
            raise
        first = Replay.of(instance, trial.episodes, None)
    yield from checker.findings.items()
    with empty_cache():
        repeats = first.agrees_with(Replay.of(trained(), trial.episodes, None), model.precision)
    evidence = f"{'no' if repeats else 'a'} change from training and scoring again with the same seed"
    is_exact = instance.device.type == "cpu"  # elsewhere, some operations have no deterministic kernel
    yield "deterministic", Finding(PASS if repeats else FAULT if is_exact else "not tested", evidence)
