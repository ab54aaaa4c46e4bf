import re

import pytest

import fsbench
from fsbench.core.cache import KINDS
from helpers import REPOSITORY, cli, cli_rows
from staged import Learner, events


def files_by_kind():
    return {row["kind"]: int(row["files"]) for row in cli_rows("cache")}


def test_clearing_removes_the_named_kinds_and_none_of_the_users_files(empty_cache):
    fsbench.run(Learner, dataset="glyphs", episodes=2, shots=1)
    mine = empty_cache / "checkpoints" / "thesis.safetensors"
    mine.write_text("years of work")
    (checkpoint,) = set(empty_cache.glob("checkpoints/*.safetensors")) - {mine}
    (shown,) = cli_rows("cache", "show", "checkpoints")
    assert (shown["files"], float(shown["MB"])) == ("1", pytest.approx(checkpoint.stat().st_size / 1e6, abs=1e-4))

    assert cli("cache", "clear", "indexes").exit_code == 0
    assert files_by_kind()["indexes"] == 0 and checkpoint.exists()
    for kinds in ([], ["checkpoints"], ["features", "checkpoints"]):
        refused = cli("cache", "clear", *kinds)
        assert refused.exit_code == 2 and "--yes" in refused.stderr and checkpoint.exists()
    assert cli("cache", "clear", "--yes").exit_code == 0
    assert [path for path in empty_cache.rglob("*") if path.is_file()] == [mine]

    fsbench.run(Learner, dataset="glyphs", episodes=2, shots=1)  # results are not in the cache
    assert events().count("seed 0 step 0") == 1


def test_an_unknown_kind_clears_nothing(empty_cache):
    fsbench.run(Learner, dataset="glyphs", episodes=2, shots=1)
    result = cli("cache", "clear", "checkpoints", "featurs")
    assert result.exit_code == 2 and "Did you mean 'features'" in result.stderr and files_by_kind()["checkpoints"] == 1


def test_every_folder_that_the_code_caches_in_has_a_kind():
    sources = [
        path
        for package in ("benchmark", "core", "datasets", "methods")
        for path in (REPOSITORY / package).rglob("*.py")
    ]
    used = re.findall(
        r'\b(?:cache_path|cached_json|cached_tensor|cached_info|stored_array)\(\s*"(\w+)"',
        "".join(path.read_text() for path in sources),
    )
    assert set(used) == {"inputs", *(folder for folders, _ in KINDS.values() for folder in folders)}
