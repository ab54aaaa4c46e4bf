"""What `fsbench data leakage` explains."""

from collections.abc import Iterator
from dataclasses import dataclass

from fsbench.analyses.inspection import near_copy_pairs
from fsbench.core.errors import InputError
from fsbench.core.lineage import Lineage, undeclared
from fsbench.datasets.dataset import Dataset
from fsbench.datasets.loading import Library
from fsbench.datasets.scan import require_readable
from fsbench.datasets.split import Split, SplitSource
from fsbench.leakage import Verdict, judge
from fsbench.methods.api.checkpoint import read_info
from fsbench.methods.backbones.sources import find_backbone
from fsbench.options.groups import DEFAULT_PRESET, Options
from fsbench.plan.declarations import Declarations
from fsbench.plan.planning import plan_models
from fsbench.plan.training_data import TRAINING_ROLE, TrainingData


@dataclass(frozen=True)
class Explanation:
    subject: str
    test: Split
    verdict: Verdict
    near_copies: list[str]  # within the tested classes


def explain(options: Options) -> Iterator[Explanation]:
    library = options.library()
    datasets = [library.open(spec) for spec in options.episodes.dataset]
    models = plan_models(options, library, datasets) if options.model.method else []
    named = {} if models else {"": _named_lineage(options, library, datasets[0])}
    for dataset in datasets:
        test = dataset.split(options.episodes.split)
        lineages = named or {model.name: model.lineage(model.traits.selects, test) for model in models}
        for subject, lineage in lineages.items():
            for split in (test, *(source.split for source in lineage if isinstance(source, SplitSource))):
                require_readable(split.data.images)
            yield Explanation(subject, test, judge(lineage, test), near_copy_pairs(test))


def _named_lineage(options: Options, library: Library, first: Dataset) -> Lineage:
    """That of the data and the weights named, where no method is."""
    lineage: Lineage = ()
    if options.model.backbone is not None:
        lineage += find_backbone(options.model.backbone_choice, DEFAULT_PRESET, None).lineage
    if options.model.checkpoint:
        if not options.model.checkpoint.is_file():
            raise InputError(f"The checkpoint {options.model.checkpoint} does not exist.")
        info = read_info(options.model.checkpoint)
        lineage += info.lineage if info else (undeclared(TRAINING_ROLE),)
    if options.model.train_on or not lineage:
        lineage += TrainingData.choose([library.open(spec) for spec in options.model.train_on], first).lineage
    declarations = Declarations.read(options.model.backbone_trained_on, options.model.checkpoint_trained_on, library)
    declarations.require_use([lineage])
    return declarations.apply(lineage)
