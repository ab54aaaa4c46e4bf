"""`fsbench.Classifier`, and the work of `fsbench predict`."""

import os
from pathlib import Path
from typing import Any, Self

import pandas as pd

from fsbench.core.device import check_device_name
from fsbench.core.errors import InputError
from fsbench.core.files import require_free
from fsbench.core.log import logger, quietly
from fsbench.datasets.images import Images
from fsbench.options import Options, flag
from fsbench.predict.inputs import FIT_OPTIONS, plan_examples, require_share, unlabelled
from fsbench.predict.predictor import Predictor, columns, require_saveable
from fsbench.report.writing import RecordTable


class Classifier:
    """A method with a few labelled examples, which names the class of new images. `fit` or `load` makes one."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor

    @classmethod
    def fit(cls, examples: Any, method: Any = "simpleshot", *, seed: int | None = None, **options: Any) -> Self:
        """`examples` is any dataset that `fsbench.run` takes. Options and defaults are `fsbench predict`'s."""
        if unknown := options.keys() - set(FIT_OPTIONS):
            raise TypeError(f"Classifier.fit has no option '{min(unknown)}'. It has {', '.join(FIT_OPTIONS)}.")
        parsed = Options.parse(method=method, seeds=seed, **options)
        with quietly(parsed.quiet):
            return cls(Predictor.fit(plan_examples(parsed, examples), parsed))

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, method: Any = None, backbone: Any = None, device: str = "auto"
    ) -> Self:
        """Give `method` again if it is your own file or class, and `backbone` if it has moved or is a module."""
        return cls(Predictor.read(Path(path).expanduser(), method, backbone, check_device_name(str(device))))

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(sorted(self._predictor.header.classes))

    @property
    def leave_one_out_accuracy(self) -> float | None:
        """In percent, over the examples that are not alone in their class. None if all are."""
        return self._predictor.header.held_out.accuracy

    def predict(self, images: Any, reject: float | None = None) -> pd.DataFrame:
        """A row for each image, in order. `images` is a folder, an image, or a list of paths, PIL images or arrays.

        With `reject`, the class is missing where an image is less like every class than that share of the examples.
        """
        require_share(reject, self._predictor.facts["held_out"])
        records = self._predictor.answers(*unlabelled(images, self._predictor.pixel_range), reject)
        return pd.DataFrame(records, columns=columns(reject)).astype(
            {"confidence": float, "runner_up_confidence": float}
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """One safetensors file, which needs neither the examples nor a checkpoint. It names a frozen backbone."""
        self._predictor.write(Path(path).expanduser())

    def __repr__(self) -> str:
        return f"<Classifier: {self._predictor}>"


def predict_from_examples(
    options: Options, examples: str, images: Path | None, reject: float | None, save: Path | None, overwrite: bool
) -> RecordTable:
    """Without `images`, the table describes the classifier."""
    if save:
        require_free(save, overwrite, "--save")
    planned = plan_examples(options, examples)
    require_share(reject, int(planned.data.sizes[planned.data.sizes > 1].sum()))
    if save:
        require_saveable(planned.model)
    asked = unlabelled(images, planned.pixel_range, options.skip_unreadable) if images else None
    classifier = Predictor.fit(planned, options)
    if save:
        classifier.write(save)
        logger.info(f"Saved the classifier as {save}.")
    return _table(classifier, asked, reject)


def predict_from_file(options: Options, path: Path, images: Path | None, reject: float | None) -> RecordTable:
    method, backbone = next(iter(options.method), None), options.backbone
    classifier = Predictor.read(path.expanduser(), method, backbone, options.device)
    for keyword in ("preset", "image_size"):
        saved = getattr(classifier.instance.model, keyword)
        if getattr(options, keyword) not in (None, saved):
            raise InputError(f"{path} was made with {flag(keyword)} {saved}, which cannot be changed now.")
    require_share(reject, classifier.facts["held_out"])
    pixel_range = options.pixel_range or classifier.pixel_range
    return _table(classifier, unlabelled(images, pixel_range, options.skip_unreadable) if images else None, reject)


def _table(classifier: Predictor, asked: tuple[Images, list[str]] | None, reject: float | None) -> RecordTable:
    summary = str(classifier)
    if asked is None:
        return RecordTable([classifier.facts], [f"{summary}."])
    logger.info(f"Predicting by {summary}.")
    records = classifier.answers(*asked, reject)
    note = "Each image is taken to be of one of their classes; --reject refuses those that are like none."
    if reject:
        refused = sum(record["class"] is None for record in records)
        note = (
            f"{refused} of {len(records)} images are refused: they are less like every class than {100 * reject:g}% of "
            "the examples are. nearest is the class that they would have got."
        )
    return RecordTable(records, [f"Predicted by {summary}.", note])
