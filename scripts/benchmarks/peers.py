"""Time fsbench and its peers on the same work in one process, and check that their accuracies agree.

Usage: python scripts/benchmarks/peers.py DATA_FOLDER [WORK ...]
WORK is centroid, finetune, transductive, files, embedding, maml or camelu. It needs the `test` extra,
scripts/install-learn2learn, and CUB, miniImageNet and Omniglot in the data folder.
The exit status is 1 if any accuracies disagree.
"""

import sys
import tempfile
from pathlib import Path

import against_easyfsl
import against_plain_loops
import torch
from timing import Race

from fsbench.core.device import describe_hardware
from fsbench.core.processes import reuse_freed_memory
from fsbench.report.writing import RecordTable

RACES = {
    "centroid": against_easyfsl.centroid,
    "finetune": against_easyfsl.finetune,
    "transductive": against_easyfsl.transductive,
    "files": against_easyfsl.from_files,
    "embedding": against_easyfsl.embedding,
    "maml": against_plain_loops.maml,
    "camelu": against_plain_loops.camelu,
}

if __name__ == "__main__":
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= RACES.keys():
        sys.exit(__doc__)
    reuse_freed_memory()  # as the command line does; the peers gain from it too
    races: list[Race] = []
    for name in sys.argv[2:] or RACES:
        with tempfile.TemporaryDirectory() as work:
            races += RACES[name](sys.argv[1], Path(work))
    notes = [f"{describe_hardware(torch.device('cpu'))}; torch {torch.__version__}."]
    print(RecordTable([race.record() for race in races], notes).render("text"))
    sys.exit(not all(race.agrees for race in races))
