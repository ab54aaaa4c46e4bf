"""What a user has said of their data's layout, where it cannot be told from the files."""

from dataclasses import dataclass

from fsbench.core.errors import InputError
from fsbench.datasets.deep_images import PixelRange

NO_LABELS = "none"


@dataclass(frozen=True)
class Hints:
    """Each field is the option of its name."""

    labels: tuple[str, ...] | None = None
    image_column: str | None = None
    label_column: str | None = None
    class_depth: int | None = None
    pixel_range: PixelRange | None = None

    @property
    def ignores_tables(self) -> bool:
        return self.labels == (NO_LABELS,)

    @property
    def tables(self) -> tuple[str, ...]:
        return () if self.ignores_tables else self.labels or ()

    def given(self, *keywords: str) -> frozenset[str]:
        """The options that the user set: among `keywords`, or with none among all."""
        return frozenset(key for key in keywords or vars(self) if getattr(self, key) is not None)


class UnfitHintError(InputError):
    """A hint does not suit this dataset. It may be meant for another of the run's."""

    def __init__(self, keyword: str, message: str) -> None:
        super().__init__(message)
        self.keyword = keyword
