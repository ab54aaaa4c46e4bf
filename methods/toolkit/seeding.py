"""Seeding the global generators that methods draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from fsbench.core.seeds import derive_seed


@contextmanager
def seeded(*parts: int | str) -> Iterator[None]:
    """Inside the block, Python's, NumPy's and torch's draws depend on `parts` alone. Outside, none is used up."""
    seed = derive_seed(*parts)
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(devices=list(gpus)):
        random.seed(seed)
        np.random.seed(seed % 2**32)
        if torch.accelerator.is_available():
            torch.manual_seed(seed)
        else:
            # torch.manual_seed would queue a call for every absent accelerator, a millisecond each time.
            torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
