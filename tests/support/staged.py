"""Methods that fail or wait on cue, and a way to run fsbench as a process of its own.

The methods log what they do, and take their cues, through files in the working folder.
"""

import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch

import fsbench
from fsbench.methods.toolkit import training


def log(event):
    with Path("events").open("a") as file:
        file.write(f"{event}\n")


def events():
    return Path("events").read_text().splitlines() if Path("events").exists() else []


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain; events: {events()}"
        time.sleep(0.05)


def pause_on_cue(cue):
    if Path(f"pause {cue}").exists():
        Path("pid").write_text(str(os.getpid()))
        log(f"paused {cue}")
        wait_until(lambda: not Path(f"pause {cue}").exists())


@dataclass(frozen=True)
class Steps(fsbench.TrainingSettings):
    steps: int = 6
    learning_rate: float = 0.1


class Learner(fsbench.NetworkMethod):
    """A linear map of pixels, trained on noise by the shared loop, with a snapshot after every step."""

    image_size = 8
    pretrained_on = ()
    Settings = Steps

    def build(self):
        self.network = torch.nn.Linear(192, 64)

    def fit(self, data, context):
        def loss_at(step):
            pause_on_cue(f"step {step}")
            log(f"seed {context.seed} step {step}")
            return (self.network(torch.randn(4, 192)) - 1).square().mean()

        usual = training.SNAPSHOT_SECONDS, training._SNAPSHOT_TIME_SHARE
        training.SNAPSHOT_SECONDS, training._SNAPSHOT_TIME_SHARE = 0, 1e9
        try:
            context.train(self.network, loss_at)
        finally:
            training.SNAPSHOT_SECONDS, training._SNAPSHOT_TIME_SHARE = usual

    def classify(self, support, labels, query):
        pause_on_cue(f"{support.shape[1] // 5} shots")
        log(f"scored {support.shape[1] // 5} shots")
        support, query = self.network(support.flatten(2)), self.network(query.flatten(2))
        return (query @ support.mT).softmax(-1) @ torch.nn.functional.one_hot(labels).float()


class FailsToTrain(Learner):
    def fit(self, data, context):
        log("failed to train")
        raise RuntimeError("out of luck")


class FailsAtOneShot(fsbench.Method):
    image_size = 8

    def predict(self, support, labels, query):
        if len(support) == 5:
            raise ZeroDivisionError("no variance in one image")
        return torch.rand(len(query), 5)


class Dies(FailsAtOneShot):
    def predict(self, support, labels, query):
        os.kill(os.getpid(), signal.SIGKILL)


def run_of(*classes, results="results"):
    """The arguments of a short `fsbench run`."""
    methods = ",".join(f"{__file__}:{name}" for name in classes)
    return ["run", "--method", methods, "--dataset", "glyphs", "--episodes", "20", "--results", results]


def start(*arguments):
    """In a process group of its own, like a command in a terminal."""
    return subprocess.Popen(
        [sys.executable, "-m", "fsbench", *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def predictions_in(folder):
    from fsbench.storage.results import ResultStore

    return {result.file.name: result.predictions.mistakes for result in ResultStore(Path(folder)).read_all()}


def serial_predictions(*classes, options=()):
    """From a run that nothing disturbs, with a cache of its own."""
    from fsbench.core.cache import empty_cache
    from helpers import cli

    with empty_cache():
        cli(*run_of(*classes, results="serial"), *options)
    return predictions_in("serial")
