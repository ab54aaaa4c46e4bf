import gc
import os

import pytest
from hypothesis import settings
from remembering import remember
from torch import nn

from fsbench.methods.api.backbone import Backbone
from fsbench.methods.api.extractor import freeze
from fsbench.methods.toolkit.seeding import seeded
from helpers import write_folder

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    """The libraries' million objects would otherwise be searched for garbage again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """Tests never touch the user's cache or data, and share one cache so that smoke models train once."""
    root = tmp_path_factory.getbasetemp()
    os.environ["FSBENCH_CACHE"] = str((root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "cache")
    os.environ.pop("FSBENCH_DATA", None)
    os.environ["COLUMNS"] = "100"  # text wraps alike in every terminal


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def remembered_work(request, monkeypatch):
    if request.path.parent.name != "datasets":  # these test the reading of images itself
        remember(monkeypatch)


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FSBENCH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def light_backbone(monkeypatch):
    """For tests of methods, and not of backbones: `embed` is one random layer. It has cache keys of its own."""

    def load():
        with seeded("light backbone"):
            return nn.Sequential(
                nn.AdaptiveAvgPool2d(8), nn.Flatten(), nn.LayerNorm(192), nn.Linear(192, 512), nn.ReLU()
            )

    def loaded(self, device):
        if str(device) not in self._shared:
            self._shared[str(device)] = freeze(load, self.image_size, self.name).to(device)
        return self._shared[str(device)]

    digest = Backbone.digest.fget
    monkeypatch.setattr(Backbone, "_loaded", loaded)
    monkeypatch.setattr(Backbone, "digest", property(lambda self: digest(self)[::-1]))


@pytest.fixture
def folder(tmp_path):
    """Six classes of twelve images."""
    return write_folder(tmp_path / "shapes")
