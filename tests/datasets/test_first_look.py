"""The first look at a dataset."""

import os

import numpy as np
import pytest

import layouts
from fsbench.core import processes
from fsbench.datasets import image_info
from fsbench.datasets.catalogue import CATALOGUE
from fsbench.datasets.scan import scan
from helpers import python, split_of

COUNT_READS = """
    import collections, sys
    from fsbench.datasets.loading import DatasetLoader
    from fsbench.datasets.scan import require_readable
    from fsbench.datasets.split import for_storing

    reads = collections.Counter()
    sys.addaudithook(lambda event, about: event == "open" and reads.update([str(about[0])]))
    split = DatasetLoader(".").open(sys.argv[1]).split("test")
    require_readable(split.data.images)
    for_storing((split.as_source("training"),))
    print(sorted(collections.Counter(n for name, n in reads.items() if name.endswith((".png", ".jpg"))).items()))
"""


def test_each_file_is_read_once_and_then_only_if_it_changes(folder, tmp_path):
    assert python(COUNT_READS, folder) == "[(1, 72)]\n"
    assert python(COUNT_READS, folder) == "[]\n"
    layouts.coco(tmp_path / "mscoco", CATALOGUE["mscoco"].official["classes"]["test"][:2])
    assert python(COUNT_READS, "mscoco") == "[(1, 6)]\n"


def test_processes_see_what_one_thread_sees(folder, tmp_path, monkeypatch):
    found = []
    monkeypatch.setattr(image_info, "_LEAST_FOR_PROCESSES", 1)
    for cores in (1, 2):
        monkeypatch.setenv("FSBENCH_CACHE", str(tmp_path / f"cache{cores}"))
        monkeypatch.setattr(processes, "usable_cores", lambda cores=cores: cores)
        found.append(scan(split_of(folder).data.images))
    assert found[0].files.digest == found[1].files.digest and np.array_equal(found[0].thumbnails, found[1].thumbnails)


def test_work_in_processes_is_done_elsewhere_and_its_errors_come_back(monkeypatch):
    monkeypatch.setattr(processes, "usable_cores", lambda: 2)
    assert os.getpid() not in set(processes.in_parallel(lambda _: os.getpid(), range(9), in_processes=True))
    with pytest.raises(FileNotFoundError, match="absent"):
        list(processes.in_parallel(os.stat, [".", "absent"], in_processes=True))
