"""Print, as CSV, the validation accuracy of CAMeLU and CAML while their attention is learned from a random start."""

from itertools import product

from fsbench.options import Options
from fsbench.papers.curves import follow
from fsbench.plan.planning import plan_run

_POINTS = 60
_EPISODES = {"dataset": "mini-imagenet,cifar-fs,dtd", "split": "val", "shots": 1, "episodes": 100}

if __name__ == "__main__":
    print("method,dataset,seed,step,accuracy,ci95")
    for method, seed in product(("camelu", "caml"), range(3)):
        model = {"method": method, "preset": "small", "set": {"learn_attention": True}, "train_on": "mini-imagenet"}
        (planned,), episode_sets = plan_run(Options.parse(seeds=seed, no_control=True, **model, **_EPISODES))
        for step, scores in follow(planned, episode_sets, "cpu", _POINTS):
            for episode_set, (accuracy, interval) in zip(episode_sets, scores, strict=True):
                print(f"{method},{episode_set.split.dataset},{seed},{step},{accuracy:.2f},{interval:.2f}")
