import os

import pytest

from fsbench.core.cache import cached_json, file_digest
from fsbench.core.files import atomic_path


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    target = tmp_path / "result"
    target.write_text("old")
    with pytest.raises(OSError), atomic_path(target) as partial:
        partial.write_text("half")
        raise OSError("disk full")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_an_edit_that_keeps_size_and_mtime_changes_the_digest(tmp_path):
    path = tmp_path / "weights"
    path.write_text("one")
    before, status = file_digest(path), path.stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:
        path.write_text("two")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert file_digest(path) != before


def test_a_damaged_cache_entry_is_computed_again(empty_cache):
    assert cached_json("kind", "key", lambda: 1) == cached_json("kind", "key", lambda: 2) == 1
    (empty_cache / "kind" / "key.json").write_text("{")
    assert cached_json("kind", "key", lambda: 3) == 3
