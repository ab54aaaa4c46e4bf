"""CAMeLU under `quick`, with each value of `centre`, on validation classes.

Usage: python scripts/benchmarks/centring.py DATA
"""

import sys
import tempfile

import fsbench

VALIDATED_ON = {"glyphs": "glyphs,quickdraw", "imagenet-pool": "cifar-fs,dtd"}

if __name__ == "__main__":
    for train_on, datasets in VALIDATED_ON.items():
        for centre in ("training", "support", "shrunk"):
            with tempfile.TemporaryDirectory() as folder:
                options = {"dataset": datasets, "split": "val", "data": sys.argv[1], "results": folder, "quiet": True}
                table = fsbench.run("camelu", train_on=train_on, set={"centre": centre}, **options)
            print(f"Trained on {train_on}, centre={centre}")
            print(table.pivot_table("accuracy", "method", ["dataset", "shots"]).round(2), flush=True)
