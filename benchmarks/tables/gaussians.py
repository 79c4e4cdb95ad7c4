"""Gaussian replay at its default arguments, on Avalanche's SplitMNIST, single-head.

Each has five epochs a task of Adam at 0.001 with cosine decay, and no augmentation.
"""

from functools import partial

import torch
from avalanche.benchmarks import SplitMNIST
from avalanche.training.plugins import LRSchedulerPlugin

import rwalk_avalanche as rw
from benchmarks.mnist import mlp, naive
from benchmarks.runs import parse

# The Gaussians of a class are 8 × 18 vectors of float32: the bytes of 576 raw images.
EXEMPLARS = partial(rw.ExemplarReplayPlugin, 8 * 18 * 4)


def make(*plugins):
    strategy = naive(
        mlp(), [*(p() for p in plugins), rw.InMemoryPlugin()], train_epochs=5
    )
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(strategy.optimizer, 5)
    strategy.plugins.insert(0, LRSchedulerPlugin(cosine))
    return strategy


if __name__ == "__main__":
    args = parse(__doc__, seeds=["20", "21", "22", "23", "24"])
    benchmark = SplitMNIST(5, shuffle=False, dataset_root=args.data_root.expanduser())
    methods = {
        "Gaussians": partial(make, rw.GaussianReplayPlugin),
        "Gaussians and RWalk": partial(make, rw.GaussianReplayPlugin, rw.RWalkPlugin),
        "Exemplars of the same bytes": partial(make, EXEMPLARS),
    }
    options = dict(seeds=[*map(int, args.seeds)], jobs=args.jobs, dataset="Split MNIST")
    options.update(out=args.out / "runs/gaussians", head="single", resume=True)
    results = rw.compare(methods, benchmark, **options)
    joint = SplitMNIST(1, shuffle=False, dataset_root=args.data_root.expanduser())
    results += rw.compare({"Joint training": make}, joint, **options)
    print(results)
