"""A benchmark harness for few-shot image classification.

The names in `__all__` are the public interface. They load on first use, so importing is quick.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fsbench.api import compare, load_results, run, table, tune
    from fsbench.core.errors import FsbenchError
    from fsbench.datasets.images import Images
    from fsbench.datasets.labelled import LabelledImages
    from fsbench.episode_data import episodes
    from fsbench.methods.api.backbone import Backbone
    from fsbench.methods.api.context import FitContext, TaskBatch, TaskMaker, Tasks
    from fsbench.methods.api.method import Method, NetworkMethod
    from fsbench.methods.api.registry import register
    from fsbench.methods.api.settings import MethodSettings, TrainingSettings, Traits
    from fsbench.predict.classifier import Classifier

_NAMES = {
    "api": ("compare", "load_results", "run", "table", "tune"),
    "episode_data": ("episodes",),
    "core.errors": ("FsbenchError",),
    "datasets.images": ("Images",),
    "datasets.labelled": ("LabelledImages",),
    "methods.api.backbone": ("Backbone",),
    "methods.api.context": ("FitContext", "TaskBatch", "TaskMaker", "Tasks"),
    "methods.api.method": ("Method", "NetworkMethod"),
    "methods.api.registry": ("register",),
    "methods.api.settings": ("MethodSettings", "TrainingSettings", "Traits"),
    "predict.classifier": ("Classifier",),
}
__all__ = [
    "Backbone",
    "Classifier",
    "FitContext",
    "FsbenchError",
    "Images",
    "LabelledImages",
    "Method",
    "MethodSettings",
    "NetworkMethod",
    "TaskBatch",
    "TaskMaker",
    "Tasks",
    "TrainingSettings",
    "Traits",
    "compare",
    "episodes",
    "load_results",
    "register",
    "run",
    "table",
    "tune",
]


def __getattr__(name: str) -> Any:
    for module, names in _NAMES.items():
        if name in names:
            return getattr(importlib.import_module(f"fsbench.{module}"), name)
    raise AttributeError(f"module 'fsbench' has no attribute '{name}'")


def __dir__() -> list[str]:
    return list(__all__)
