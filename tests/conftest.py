import gc
import os
import shutil

import pytest
from hypothesis import settings

import fsbench
from fsbench.core import cache
from helpers import write_folder

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--sweeps", action="store_true", help="Also run the slow sweeps over methods, devices and pages.")
    parser.addoption("--slow", action="store_true", help="Run the sweeps, and what is too slow even for CI.")


def pytest_collection_modifyitems(config, items):
    left_out = set() if config.getoption("--slow") else {"slow"} if config.getoption("--sweeps") else {"slow", "sweep"}
    is_run = {item: left_out.isdisjoint(mark.name for mark in item.iter_markers()) for item in items}
    config.hook.pytest_deselected(items=[item for item in items if not is_run[item]])
    items[:] = filter(is_run.get, items)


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


@pytest.fixture(scope="session")
def indexed_cache(tmp_path_factory):
    """A cache in which the embedded datasets and the presets' backbone have been read once."""
    root = tmp_path_factory.mktemp("indexed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FSBENCH_CACHE", str(root / "cache"))
        fsbench.run("centroid", preset="smoke", shots=1, episodes=1, results=root / "results", quiet=True)
        cache.clear(set(cache.KINDS) - {"indexes"})
    return root / "cache"


@pytest.fixture
def new_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FSBENCH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def empty_cache(indexed_cache, new_cache):
    """With no model and no features."""
    return shutil.copytree(indexed_cache, new_cache)


@pytest.fixture
def folder(tmp_path):
    """Six classes of twelve images."""
    return write_folder(tmp_path / "shapes")
