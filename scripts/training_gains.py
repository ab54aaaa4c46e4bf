"""Print how much each reference model on Omniglot gains over its own untrained network, on the same episodes."""

from pathlib import Path

import pandas as pd

import fsbench

REFERENCE = Path(__file__).parent.parent / "results" / "reference"


def training_gains() -> pd.DataFrame:
    """For each method and number of shots: the mean paired difference, and its 95% half-width."""
    trained, untrained = (fsbench.load_results(path, level="episode") for path in (REFERENCE, REFERENCE / "untrained"))
    keys = ["method", "shots", "fingerprint", "episode"]
    pairs = trained.merge(untrained, on=keys, suffixes=("", "_untrained"), validate="many_to_one")
    cells = pairs.assign(gain=pairs.accuracy - pairs.accuracy_untrained).groupby(["method", "shots"])
    return pd.DataFrame(
        {"untrained": cells.accuracy_untrained.mean(), "gain": cells.gain.mean(), "ci95": 1.96 * cells.gain.sem()}
    )


if __name__ == "__main__":
    print(training_gains().round(2).to_string())
