"""What a user says that a backbone or a checkpoint was trained on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from fsbench.core.cache import digest
from fsbench.core.errors import InputError
from fsbench.core.lineage import Lineage, Source
from fsbench.core.names import canonical
from fsbench.datasets.loading import Library
from fsbench.methods.backbones.pretraining import ROLE, declared_lineage
from fsbench.plan.training_data import TRAINING_ROLE, TrainingData

_OPTIONS = {ROLE: "--backbone-trained-on", TRAINING_ROLE: "--checkpoint-trained-on"}
_NOTHING = "nothing"


@dataclass(frozen=True)
class Declarations:
    """They stand in for undeclared data only. What fsbench knows of a model cannot be declared away."""

    by_role: dict[str, Lineage] = field(default_factory=dict)

    @classmethod
    def read(cls, backbone: Sequence[Any], checkpoint: Sequence[Any], library: Library) -> Self:
        given = {ROLE: backbone, TRAINING_ROLE: checkpoint}
        return cls({role: _sources(specs, f"declared {role}", library) for role, specs in given.items() if specs})

    def apply(self, lineage: Lineage) -> Lineage:
        roles = self.roles_in(lineage)
        known = [source for source in lineage if source.vocabulary or source.role not in roles]
        return (*known, *(source for role in roles for source in self.by_role[role]))

    def roles_in(self, lineage: Lineage) -> list[str]:
        """The declared roles that `lineage` has undeclared data for."""
        return [
            role for role in self.by_role if any(source.role == role and not source.vocabulary for source in lineage)
        ]

    def require_use(self, lineages: Sequence[Lineage]) -> None:
        if unused := self.by_role.keys() - {role for lineage in lineages for role in self.roles_in(lineage)}:
            raise InputError(
                f"{_OPTIONS[min(unused)]} has no effect: there are no such weights, or their data is known. "
                "Leave it out."
            )

    def describe(self, lineage: Lineage) -> tuple[str, str]:
        """What is declared for this lineage, in words and as a hash; both empty if nothing is."""
        declared = {role: self.by_role[role] for role in self.roles_in(lineage)}
        words = [
            f"{role} on {' + '.join(source.dataset for source in sources) or _NOTHING}"
            for role, sources in declared.items()
        ]
        contents = [(source.classes, source.packed_images) for sources in declared.values() for source in sources]
        return "; ".join(words), digest(contents) if declared else ""


def _sources(specs: Sequence[Any], role: str, library: Library) -> Lineage:
    """A name with a published class list needs no data. Anything else is opened, and its images are compared too."""
    sources: list[Source] = []
    for spec in specs:
        listed = declared_lineage([spec], role) if isinstance(spec, str) else ()
        if listed and listed[0].vocabulary:
            sources += listed
        elif not (isinstance(spec, str) and canonical(spec) == _NOTHING):
            dataset = library.open(spec)
            sources.append(TrainingData.choose([dataset], dataset).splits[0].as_source(role))
    return tuple(sources)
