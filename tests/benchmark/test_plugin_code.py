"""A stored score is that of the code which its version names."""

import importlib
import os
import sys
import textwrap
from pathlib import Path

import pytest

import fsbench
from fsbench.methods.api import registry
from helpers import PIXELS_SOURCE, python

RUN = {"dataset": "digits", "shots": 1, "episodes": 20}
pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.fixture(autouse=True)
def isolated_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(Path.cwd() / "importable"), *sys.path])
    yield
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(Path.cwd())):
            del sys.modules[name]


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(textwrap.dedent(text))
    importlib.invalidate_caches()


def signed(top="", inside="pass", sign="SIGN"):
    """The nearest mean where the sign is -1, and the farthest where it is +1."""
    body = PIXELS_SOURCE.replace("import torch", f"import torch; {inside}").replace("-torch", f"{sign} * torch")
    return f"import importlib, runpy, sys\nfrom pathlib import Path\nHERE = Path(__file__).parent\n{top}\n{body}"


def signs(method, **options):
    accuracies = fsbench.run(method, **RUN | options).accuracy
    assert ((accuracies > 60) | (accuracies < 10)).all()
    return [-1 if accuracy > 60 else 1 for accuracy in accuracies]


def stored():
    return len(list(Path("results").glob("*.json")))


BY_PATH = """
import importlib.util
spec = importlib.util.spec_from_file_location("deep", HERE / "lib" / "deep.py")
deep = importlib.util.module_from_spec(spec)
spec.loader.exec_module(deep)
"""
# The plug-in, its other files, and the file that holds the sign.
ROUTES = {
    "neighbour": (signed("from utils import SIGN"), {}, "utils.py"),
    "inside a function": (signed(inside="from utils import SIGN"), {}, "utils.py"),
    "package": (signed("from kit import SIGN"), {"kit/__init__.py": "from .deep import SIGN"}, "kit/deep.py"),
    "no __init__": (signed("from kit.near import SIGN"), {"kit/near.py": "from kit.deep import SIGN"}, "kit/deep.py"),
    "no __init__, late": (
        signed(inside="from kit.near import SIGN"),
        {"kit/near.py": "from .deep import SIGN"},
        "kit/deep.py",
    ),
    "sys.path": (
        signed("sys.path.insert(0, str(HERE / '../shared' / HERE.name))\nfrom near import SIGN"),
        {"../shared/{}/near.py": "from deep import SIGN"},
        "../shared/{}/deep.py",
    ),
    "import_module": (signed("SIGN = importlib.import_module('ut' + 'ils').SIGN"), {}, "utils.py"),
    "by its path": (signed(BY_PATH, sign="deep.SIGN"), {}, "lib/deep.py"),
}


def write_plugin(folder, route, sign):
    source, others, holder = ROUTES[route]
    files = {"mine.py": source + f"    name = '{folder}'\n", **others, holder: f"SIGN = {sign:+}"}
    for name, text in files.items():
        write(os.path.normpath(f"{folder}/{name.format(folder)}"), text)
    return f"{folder}/mine.py:Pixels"


@pytest.mark.parametrize("route", ROUTES)
def test_two_plug_ins_each_run_their_own_helpers(route):
    path = list(sys.path)
    assert signs([write_plugin("a", route, -1), write_plugin("b", route, 1)], shots=[1, 2]) == [-1, -1, 1, 1]
    assert sys.path == path and not {"utils", "kit", "deep"} & sys.modules.keys()


@pytest.mark.parametrize("route", ROUTES)
def test_an_edit_to_any_helper_is_scored_and_the_same_code_is_not(route):
    for sign, files in ((-1, 1), (-1, 1), (1, 2), (-1, 2)):
        assert (signs(write_plugin("a", route, sign)), stored()) == ([sign], files)


def test_a_plug_in_does_not_take_the_callers_module_of_the_same_name():
    write("importable/utils.py", "SIGN = 1")
    callers = importlib.import_module("utils")
    assert signs(write_plugin("a", "neighbour", -1)) == [-1]
    assert sys.modules["utils"] is callers


@pytest.mark.parametrize(
    "source",
    [
        signed(inside="sys.path.append(str(HERE / 'lib')); from deep import SIGN"),
        signed(sign="importlib.import_module('lib.deep').SIGN"),
    ],
)
def test_a_module_that_shows_only_while_it_runs_is_refused(source):
    write("a/lib/deep.py", "SIGN = -1")
    write("a/mine.py", source)
    with pytest.raises(fsbench.FsbenchError, match="Import it at the top"):
        signs("a/mine.py:Pixels")
    assert not stored()


@pytest.mark.parametrize("name", ["colorsys", "tabulate", "json"])
def test_an_import_that_names_both_a_neighbour_and_a_library_is_refused(name):
    sys.modules.pop("colorsys", None)
    write(f"a/{name}.py", "raise SystemExit")
    write("a/mine.py", signed(inside=f"import {name}", sign="-1"))
    with pytest.raises(fsbench.FsbenchError, match="Rename the neighbour"):
        signs("a/mine.py:Pixels")


def test_a_library_gets_the_library_whatever_lies_beside_the_method():
    sys.modules.pop("colorsys", None)
    write("a/colorsys.py", "raise SystemExit")
    write("a/site-packages/painter.py", "import colorsys")
    write("a/mine.py", signed("sys.path.append(str(HERE / 'site-packages')); import painter", sign="-1"))
    assert signs("a/mine.py:Pixels") == [-1]


def test_a_helper_edited_during_a_run_does_not_reach_it():
    write("a/utils.py", "SIGN = -1")
    write("a/mine.py", signed(inside="(HERE / 'utils.py').write_text('SIGN = +1'); from utils import SIGN"))
    assert signs("a/mine.py:Pixels") == [-1]
    assert signs("a/mine.py:Pixels") == [1]


def test_swapping_two_helpers_is_an_edit():
    write("mine.py", signed("import one, two", sign="one.SIGN"))
    for sign in (-1, 1):
        write("one.py", f"SIGN = {sign}")
        write("two.py", f"SIGN = {-sign}")
        assert signs("mine.py:Pixels") == [sign]


def imported(source):
    write("importable/mine.py", source)
    return importlib.import_module("mine")


@pytest.mark.parametrize(
    ("top", "sign", "change"),
    [
        ("", "self.sign", "Pixels.sign = {}"),
        ("", "self.sign", "import torch; Pixels.sign = torch.tensor({}.)"),
        ("SIGN = 0", "SIGN", "SIGN = {}"),
        ("OPTIONS = {}", "OPTIONS['sign']", "OPTIONS['sign'] = {}"),
        ("import config", "config.SIGN", "config.SIGN = {}"),
        ("import argparse; ARGS = argparse.Namespace()", "ARGS.sign", "ARGS.sign = {}"),
        ("", "self.sign()", "Pixels.sign = staticmethod(lambda: {})"),
    ],
)
def test_a_change_in_memory_between_two_calls_is_scored(top, sign, change):
    write("importable/config.py", "")
    module = imported(signed(top, sign=sign))
    for value, files in ((-1, 1), (1, 2), (-1, 2)):
        exec(change.format(value), vars(module))
        assert (signs(module.Pixels), stored()) == ([value], files)


def test_what_a_method_counts_does_not_make_it_another():
    module = imported(signed("CALLS = []", inside="CALLS.append(1)", sign="-1"))
    signs(module.Pixels)
    signs(module.Pixels)
    assert module.CALLS and stored() == 1


def in_a_new_process():
    source = f"""
        import sys; sys.path.insert(0, "importable"); sys.dont_write_bytecode = True
        import fsbench, mine
        print(fsbench.run(mine.Pixels, **{RUN}).accuracy[0])
    """
    return float(python(source))


def test_a_file_edited_after_import_does_not_get_the_old_codes_score(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    module = imported(signed(sign="-1"))
    write("importable/mine.py", signed(sign="+1"))
    assert signs(module.Pixels) == [-1]
    assert signs("importable/mine.py:Pixels") == [1]
    assert in_a_new_process() < 10 and stored() == 3
    assert signs(importlib.reload(module).Pixels) == [1] and stored() == 3  # the other process's result


@pytest.mark.sweep
def test_a_worker_refuses_a_class_that_it_cannot_import_as_it_is():
    module = imported(signed("SIGN = -1"))
    assert signs(module.Pixels, jobs=2) == [-1]
    module.SIGN = 1
    with pytest.raises(fsbench.FsbenchError, match="has changed since the import"):
        signs(module.Pixels, jobs=2)
    assert stored() == 1


def test_an_entry_points_class_is_named_by_its_files_until_it_is_changed():
    write("importable/mine.py", signed("SIGN = -1  # of an entry point"))
    write("importable/extra-1.0.dist-info/METADATA", "Name: extra\nVersion: 1.0\n")
    write("importable/extra-1.0.dist-info/entry_points.txt", "[fsbench.methods]\nraw = mine:Pixels\n")
    assert registry.find("raw").version == registry.resolve("importable/mine.py:Pixels")[0].version
    assert signs("raw") == [-1]
    sys.modules["mine"].SIGN = 1
    assert signs("raw") == [1]


def test_a_half_imported_library_does_not_break_plug_ins(monkeypatch):
    Path("site/half/part").mkdir(parents=True)
    monkeypatch.syspath_prepend("site")
    monkeypatch.setitem(sys.modules, "half.part", importlib.import_module("half.part"))
    del sys.modules["half"]  # as when its import has failed
    Path("pixels.py").write_text(PIXELS_SOURCE)
    assert len(fsbench.run("pixels.py:Pixels", dataset="digits", shots=1, episodes=2)) == 1
