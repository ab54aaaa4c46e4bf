"""`fsbench.Classifier`."""

import os
from pathlib import Path
from typing import Any, Self

import pandas as pd

from fsbench.core.device import check_device_name
from fsbench.core.log import quietly
from fsbench.options.groups import Options
from fsbench.prediction.inputs import FIT_OPTIONS, plan_examples, require_share, unlabelled
from fsbench.prediction.predictor import Predictor, columns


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
        with quietly(parsed.execution.quiet):
            return cls(Predictor.fit(plan_examples(parsed, examples), parsed))

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, method: Any = None, backbone: Any = None, device: str = "auto"
    ) -> Self:
        """Give `method` again if it is your own file or class, and `backbone` if it has moved or is a module."""
        return cls(Predictor.read(Path(path).expanduser(), method, backbone, check_device_name(str(device))))

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(sorted(self._predictor.description.classes))

    @property
    def leave_one_out_accuracy(self) -> float | None:
        """In percent, over the examples that are not alone in their class. None if all are."""
        return self._predictor.description.held_out.accuracy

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
