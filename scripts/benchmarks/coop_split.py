"""Divide class folders as CoOp divides Flowers: half of each class to train, a fifth to val and the rest to test.

Usage: python scripts/benchmarks/coop_split.py FOLDER NAMES.json

It writes FOLDER/split_zhou_Own.json. Class folders may lie at any depth, and NAMES.json maps each to its name.
"""

import json
import random
import sys
from pathlib import Path

from fsbench.core.names import group_by

folder, names = Path(sys.argv[1]), json.loads(Path(sys.argv[2]).read_text(encoding="utf-8"))
generator, splits = random.Random(0), {"train": [], "val": [], "test": []}
by_class = group_by(sorted(folder.rglob("*.jpg")), lambda path: path.parent.name)
for label, (name, paths) in enumerate(sorted(by_class.items())):
    generator.shuffle(paths)
    train, val = round(len(paths) / 2), round(len(paths) / 5)
    for rows, part in zip(
        splits.values(), (paths[:train], paths[train : train + val], paths[train + val :]), strict=True
    ):
        rows += [[path.relative_to(folder).as_posix(), label, names[name]] for path in part]
(folder / "split_zhou_Own.json").write_text(json.dumps(splits), encoding="utf-8")
