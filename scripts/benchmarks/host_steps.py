"""Train one method under `paper` with its networks stubbed, and print a step's CPU and wall seconds as JSON.

against_release_1.py runs this with either version of fsbench. Arguments: METHOD STEPS, then those of `fsbench train`.
What a GPU would do is stubbed too: today's augmentation, but not release 1's, which the host drove image by image.
The photos count as too many for memory.
"""

import json
import pkgutil
import resource
import sys
import time
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from fsbench.cli.main import main

IS_RELEASE_1 = find_spec("fsbench.methods.toolkit") is None


def module(today: str, then: str) -> Any:
    return pkgutil.resolve_name(f"fsbench.methods.{then if IS_RELEASE_1 else today}")


def nothing(network: nn.Module) -> Tensor:
    return next(weights for weights in network.parameters() if weights.requires_grad).flatten()[0] * 0


def stub_camelu() -> None:
    extractor = module("api.extractor", "backbones.extractor").FrozenExtractor
    extractor.forward = lambda self, images: torch.zeros(len(images), 2048)
    transformer = module("builtin.in_context.transformer", "networks.context_transformer").ContextTransformer
    transformer.forward = lambda self, support, labels, query: self.elmes_scale.expand(*query.shape[:2], 5)


def stub_psco() -> None:
    psco = module("builtin.psco.method", "learners.psco")

    def forward(self: Any, images: Tensor, step: int) -> Tensor:
        if IS_RELEASE_1:
            psco.strong_view(images, self.settings), psco.weak_view(images, self.settings)
        return nothing(self)

    psco.PsCoLearner.forward = forward


def stub_beclr() -> None:
    def forward(self: Any, images: Tensor, step: int) -> Tensor:
        if IS_RELEASE_1:
            self._views(images.repeat(2, 1, 1, 1))
        return nothing(self)

    module("builtin.beclr.method", "learners.beclr").BECLRLearner.forward = forward


def stub_umtra() -> None:
    module("builtin.maml.adaptation", "learners.maml").Adaptation.meta_loss = lambda self, batch: nothing(self.network)
    if not IS_RELEASE_1:
        module("builtin.maml.method", "").auto_augment_and_shift = lambda images, shift_share: images


def stub_cnaps() -> None:
    module("builtin.cnaps.method", "learners.cnaps").task_loss = lambda network, task, settings: nothing(network)


def clocks() -> tuple[float, float]:
    used = sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return used, time.perf_counter()


def time_training(steps: int) -> None:
    """Workers have ended, and so count, by the time that the loop returns."""
    training = module("toolkit.training", "runtime.training")
    train = training.train

    def timed(*arguments: Any, **options: Any) -> None:
        before = clocks()
        train(*arguments, **options)
        cpu, wall = ((end - start) / steps for start, end in zip(before, clocks(), strict=True))
        print(json.dumps({"cpu": cpu, "wall": wall}))
        sys.exit()

    training.train = timed
    training._require_finite = lambda *arguments: None  # a pass over all the weights, which is the device's work
    training.SNAPSHOT_SECONDS = float("inf")


if __name__ == "__main__":
    method, steps, *options = sys.argv[1:]
    torch.set_num_threads(1)  # idle threads spin, which would count as work
    time_training(int(steps))
    module("toolkit.pixels", "runtime.pixels")._MEMORY_BUDGET = 0
    {"camelu": stub_camelu, "psco": stub_psco, "beclr": stub_beclr, "umtra": stub_umtra, "cnaps": stub_cnaps}[method]()
    main(["train", "--method", method, "--preset", "paper", "--set", f"steps={steps}", *options])
