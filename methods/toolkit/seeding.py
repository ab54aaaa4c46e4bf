"""Seeding the global generators that methods draw from, and drawing from them."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fsbench.core.seeds import derive_seed, draw_distinct


class GeneratorStates(NamedTuple):
    """Of the host's global generators, in a form that compares."""

    in_python: tuple[Any, ...]
    in_numpy: tuple[Any, ...]
    in_torch: bytes

    @classmethod
    def now(cls) -> Self:
        in_numpy = tuple(part.tolist() if isinstance(part, np.ndarray) else part for part in np.random.get_state())
        return cls(random.getstate(), in_numpy, torch.get_rng_state().numpy().tobytes())

    def restore(self) -> None:
        random.setstate(self.in_python)
        np.random.set_state(self.in_numpy)
        torch.set_rng_state(torch.frombuffer(bytearray(self.in_torch), dtype=torch.uint8))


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


def distinct_rows(rows: int, count: int, population: int) -> Tensor:
    """[rows,count]: in each row, distinct numbers below `population`, from torch's generator."""
    bits = torch.randint(2**62, (rows, count)).numpy().astype(np.uint64)
    return torch.from_numpy(draw_distinct(bits, population))
