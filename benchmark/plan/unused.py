"""One rule for an option that has no effect on any of a run's cells: it is refused."""

from collections.abc import Sequence

from fsbench.core.errors import no_effect
from fsbench.datasets.resizing import NATIVE
from fsbench.methods.api.settings import MethodSettings
from fsbench.options.groups import Options
from fsbench.plan.model import Model


def require_effect(run: Options, models: Sequence[Model]) -> None:
    asked, names = run.model, ", ".join(model.name for model in models)
    if asked.backbone is not None and not any(model.backbone for model in models):
        raise no_effect("--backbone", f"on {names}")
    if asked.weights_key and not any(model.backbone or model.checkpoint_network for model in models):
        raise no_effect("--weights-key", "without a --backbone or --checkpoint file from other code")
    if run.is_part:
        return
    if asked.preprocess == NATIVE and all(model.preprocess != NATIVE for model in models):
        raise no_effect("--preprocess native", f"on {names}, whose images are squashed")
    if asked.precision and all(model.precision != asked.precision for model in models):
        raise no_effect("--precision", f"on {names}, whose networks stay in float32")
    if asked.train_on and not (run.tunes or any(model.training or model.centring for model in models)):
        raise no_effect("--train-on", f"on {names}, which {'do' if len(models) > 1 else 'does'} not train")
    for model in models:
        unused = model.settings.unused() if isinstance(model.settings, MethodSettings) else {}
        for key in unused.keys() & set(model.named) & model.replaced.keys():
            raise no_effect(f"--set {key}", unused[key])
