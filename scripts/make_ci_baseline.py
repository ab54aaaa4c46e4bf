"""Measure .ci/baseline afresh, with a tolerance for each trained method. Run it with OMP_NUM_THREADS=1.

Another CPU model trains to other weights, which at worst is like another seed. So a trained method may drop by
twice the standard deviation of the difference between two seeds. The frozen-feature methods get 0.1 points.
"""

import math
import shutil
import tempfile
from pathlib import Path

import fsbench
from fsbench.methods.api import registry

BASELINE = Path(__file__).parents[1] / ".ci" / "baseline"
TUNED = "finetune-backbone"  # which is slow
SEEDS = range(5)
FROZEN_TOLERANCE = 0.1
CELL = {"dataset": "glyphs", "preset": "smoke", "shots": 2, "queries": 3, "no_control": True}
# With smoke's own steps these score near chance, where no damage could show.
LONGER = {"camelu-maml.steps": 60, "psco.steps": 40, "meta-gmvae.steps": 60}

if __name__ == "__main__":
    trained = [name for name in registry.BUILT_IN if registry.find(name).trains]
    on_clip = [name for name in registry.BUILT_IN if registry.find(name).declared.needs_text_tower]  # too large for CI
    frozen = [name for name in registry.BUILT_IN if name not in (*trained, *on_clip, TUNED)]
    with tempfile.TemporaryDirectory() as folder:
        spread = fsbench.run(trained, seeds=SEEDS, episodes=100, set=LONGER, results=folder, **CELL)
    shutil.rmtree(BASELINE, ignore_errors=True)
    fsbench.run(trained, episodes=100, set=LONGER, results=BASELINE, **CELL)
    fsbench.run(frozen, episodes=500, results=BASELINE, **CELL)
    fsbench.run(TUNED, episodes=20, results=BASELINE, **CELL)
    lines = [str(FROZEN_TOLERANCE), *(f"{row.method}={2 * math.sqrt(2) * row.std:.1f}" for row in spread.itertuples())]
    (BASELINE / "tolerances.txt").write_text("\n".join(lines) + "\n")
    print(spread[["method", "accuracy", "std"]].round(2).to_string(index=False))
