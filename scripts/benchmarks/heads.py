"""Every head on frozen features, with balanced queries and with Dirichlet shares.

Usage: python scripts/benchmarks/heads.py DATA
"""

import sys
import tempfile

import pandas as pd

import fsbench

HEADS = "simpleshot,ridge,logistic,mahalanobis,bd-cspn,laplacianshot,tim,alpha-tim,pt-map"

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        options = {"dataset": "cifar-fs", "queries": 15, "data": sys.argv[1], "results": folder, "quiet": True}
        table = pd.concat(fsbench.run(HEADS, sampler=sampler, **options) for sampler in ("fixed", "dirichlet"))
        weights = {"support_weight": 1, "conditional_weight": 1}
        reweighted = fsbench.run("tim", sampler="dirichlet", set=weights, no_control=True, **options)
    print(f"TIM under dirichlet with {weights}:", reweighted.accuracy.round(2).tolist())
    for figure in ("accuracy", "ci95"):
        print(table.pivot_table(figure, "method", ["sampler", "shots"], sort=False).round(2))
