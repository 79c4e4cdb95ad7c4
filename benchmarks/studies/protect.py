"""An MLP that knows MNIST learns five permuted tasks, with and without protect().

The strengths are compared on validation data. The default then runs on the test set.
"""

from copy import deepcopy
from statistics import fmean

import torch
from avalanche.benchmarks import benchmark_from_datasets

from benchmarks.mnist import accuracy, dataset, mlp, naive, permuted, tensors
from benchmarks.runs import parse, save_lines
from rwalk_avalanche import InMemoryPlugin, RWalkPlugin

STEPS = 300  # a task
args, lines = parse(__doc__, seeds=["0", "1", "2"]), []


def study(split, seed, choices):
    train, test = tensors(args, split == "validation")
    torch.manual_seed(seed)
    pretrained, known = mlp(), dataset(*train)
    naive(pretrained, [InMemoryPlugin(steps=2000)]).train(
        benchmark_from_datasets(train=[known]).train_stream
    )
    for name, options in choices.items():
        model, rwalk, tests = deepcopy(pretrained), RWalkPlugin(0.3), []
        if options is not None:
            rwalk.protect(model, known, **options)
        strategy = naive(model, [rwalk, InMemoryPlugin(steps=STEPS)])
        for experience, own_test in permuted(
            [t[:20_000] for t in train], test, 5, seed
        ):
            strategy.train(experience, reset_optimizer_state=True)
            tests.append(own_test)
        lines.append(
            {
                **{"split": split, "seed": seed, "strength": name},
                "old_before": accuracy(pretrained, *test),
                "old_after": accuracy(model, *test),
                "new_tasks": fmean(accuracy(model, *test_set) for test_set in tests),
            }
        )


study("validation", 100, {"none": None, **{s: {"strength": s} for s in (1, 3, 10, 30)}})
for seed in args.seeds:
    study("test", int(seed), {"none": None, "default": {}})
save_lines(args, "protect_mnist", lines)
