"""The work of `fsbench predict`."""

from pathlib import Path

from fsbench.core.errors import InputError
from fsbench.core.files import require_free
from fsbench.core.log import logger
from fsbench.datasets.images import Images
from fsbench.options.fields import flag
from fsbench.options.groups import Options
from fsbench.prediction.inputs import plan_examples, require_share, unlabelled
from fsbench.prediction.predictor import Predictor
from fsbench.prediction.recipes import require_saveable
from fsbench.report.record_table import RecordTable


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
    asked = unlabelled(images, planned.pixel_range, options.data.skip_unreadable) if images else None
    classifier = Predictor.fit(planned, options)
    if save:
        classifier.write(save)
        logger.info(f"Saved the classifier as {save}.")
    return _table(classifier, asked, reject)


def predict_from_file(options: Options, path: Path, images: Path | None, reject: float | None) -> RecordTable:
    method, backbone = next(iter(options.model.method), None), options.model.backbone
    classifier = Predictor.read(path.expanduser(), method, backbone, options.execution.device)
    for keyword in ("preset", "image_size"):
        saved = getattr(classifier.instance.model, keyword)
        if getattr(options.model, keyword) not in (None, saved):
            raise InputError(f"{path} was made with {flag(keyword)} {saved}, which cannot be changed now.")
    require_share(reject, classifier.facts["held_out"])
    pixel_range = options.data.pixel_range or classifier.pixel_range
    return _table(classifier, unlabelled(images, pixel_range, options.data.skip_unreadable) if images else None, reject)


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
