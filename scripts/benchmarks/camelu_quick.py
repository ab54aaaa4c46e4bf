"""CAMeLU under `quick`, and the alternatives to its settings, on validation classes.

Usage: python scripts/benchmarks/camelu_quick.py DATA
"""

import sys
import tempfile

import fsbench

VALIDATED_ON = {"glyphs": "glyphs,quickdraw", "imagenet-pool": "cifar-fs,dtd"}
CHANGES = [
    {},
    {"centre": "training"},
    {"centre": "support"},
    {"learning_rate": 5e-5},
    {"learning_rate": 2e-4, "steps": 200},
    {"learning_rate": 5e-5, "steps": 700, "bank_images": 2000},
]

if __name__ == "__main__":
    for train_on, datasets in VALIDATED_ON.items():
        for changes in CHANGES:
            with tempfile.TemporaryDirectory() as folder:
                options = {"dataset": datasets, "split": "val", "data": sys.argv[1], "results": folder, "quiet": True}
                table = fsbench.run("camelu", train_on=train_on, set=changes, **options)
            print(f"Trained on {train_on}, with {changes or 'no change'}")
            print(table.pivot_table("accuracy", "method", ["dataset", "shots"]).round(2), flush=True)
