"""The work of `fsbench predict`."""

from pathlib import Path

from fsbench.core.errors import InputError
from fsbench.core.files import require_free
from fsbench.core.log import logger
from fsbench.datasets.images import Images
from fsbench.options.fields import flag
from fsbench.options.groups import Options
from fsbench.plan.prediction import plan_examples, require_share, unlabelled
from fsbench.prediction.classifier import Classifier, answers, choices_of, facts_of, fitted, pixel_range_of, summary_of
from fsbench.prediction.recipes import require_saveable
from fsbench.report.grid import Grid


def predict_from_examples(
    options: Options, examples: str, images: Path | None, reject: float | None, save: Path | None, overwrite: bool
) -> Grid:
    """Without `images`, the table describes the classifier."""
    if save:
        require_free(save, overwrite, "--save")
    planned = plan_examples(options, examples)
    require_share(reject, int(planned.data.sizes[planned.data.sizes > 1].sum()))
    if save:
        require_saveable(planned.model)
    asked = unlabelled(images, planned.pixel_range, options.data.skip_unreadable) if images else None
    classifier = Classifier(*fitted(planned, options))
    if save:
        classifier.save(save)
        logger.info(f"Saved the classifier as {save}.")
    return _table(classifier, asked, reject)


def predict_from_file(options: Options, path: Path, images: Path | None, reject: float | None) -> Grid:
    method, backbone = next(iter(options.model.method), None), options.model.backbone
    classifier = Classifier.load(path, method=method, backbone=backbone, device=options.execution.device)
    for keyword, saved in choices_of(classifier).items():
        if getattr(options.model, keyword) not in (None, saved):
            raise InputError(f"{path} was made with {flag(keyword)} {saved}, which cannot be changed now.")
    require_share(reject, facts_of(classifier)["held_out"])
    pixel_range = options.data.pixel_range or pixel_range_of(classifier)
    return _table(classifier, unlabelled(images, pixel_range, options.data.skip_unreadable) if images else None, reject)


def _table(classifier: Classifier, asked: tuple[Images, list[str]] | None, reject: float | None) -> Grid:
    summary = summary_of(classifier)
    if asked is None:
        return Grid([facts_of(classifier)], [f"{summary}."])
    logger.info(f"Predicting by {summary}.")
    records = answers(classifier, *asked, reject)
    note = "Each image is taken to be of one of their classes; --reject refuses those that are like none."
    if reject:
        refused = sum(record["class"] is None for record in records)
        note = (
            f"{refused} of {len(records)} images are refused: they are less like every class than {100 * reject:g}% of "
            "the examples are. nearest is the class that they would have got."
        )
    return Grid(records, [f"Predicted by {summary}.", note])
