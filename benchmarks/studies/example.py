"""The Split MNIST example: its rate and λ on validation data, then five test seeds."""

import runpy
from itertools import product
from pathlib import Path
from statistics import fmean

from avalanche.benchmarks import SplitMNIST

from benchmarks.mnist import split_mnist
from benchmarks.runs import parse, save_lines

train = runpy.run_path(Path(__file__).parents[2] / "docs/examples/split_mnist.py")[
    "train"
]
args, lines = parse(__doc__, seeds=["20", "21", "22", "23", "24"]), []


def score(split, benchmark, seeds, rate, strength):
    found = [train(benchmark, seed, rate=rate, strength=strength) for seed in seeds]
    settings = {"split": split, "lr": rate, "lambda": strength}
    lines.extend(
        {**settings, "seed": s, "average_accuracy": a} for s, a in zip(seeds, found)
    )
    return fmean(found)


held_out = split_mnist(args, validation=True)
best = max(
    product((0.001, 0.002), (0.03, 0.1)),
    key=lambda setting: score("validation", held_out, (100, 101), *setting),
)
benchmark = SplitMNIST(5, shuffle=False, dataset_root=args.data_root.expanduser())
score("test", benchmark, [*map(int, args.seeds)], *best)
save_lines(args, "example_mnist", lines)
