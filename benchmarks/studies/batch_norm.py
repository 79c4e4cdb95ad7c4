"""BatchNorm under each penalty: its statistics held after task 1, or free.

The figures are average accuracies on MNIST's validation split, after five tasks.
"""

from itertools import product
from statistics import fmean

import torch
from torch import nn

from benchmarks.mnist import accuracy, naive, permuted, split_mnist, tensors
from benchmarks.runs import VALIDATION_SEEDS, parse, save_lines
from rwalk_avalanche import (
    ExemplarReplayPlugin,
    InMemoryPlugin,
    LossMaskPlugin,
    RWalkPlugin,
    average_accuracy,
    rwalk_metrics,
)

STEPS = 150  # a task
BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d
PENALTIES = {
    "none": {"ewc_lambda": 0},
    "diagonal": {},
    "kronecker": {"fisher": "kronecker", "fisher_samples": 500},
}
args = parse(__doc__, VALIDATION_SEEDS)


def train(model, stream, rwalk, is_held, others=(), metrics=()):
    held = [
        name for name, item in model.named_modules() if isinstance(item, BATCH_NORMS)
    ]
    strategy = naive(model, [rwalk, *others, InMemoryPlugin(steps=STEPS)], metrics)
    for experience in stream:
        strategy.train(experience, reset_optimizer_state=True)
        # There is no option for this.
        rwalk._regulariser.held_layers = set(held if is_held else ())
    return strategy


def permuted_tasks(rwalk, is_held, seed):
    layers = []
    for width in 784, 100:
        layers += [nn.Linear(width, 100), nn.BatchNorm1d(100), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Linear(100, 10))
    known, test = tensors(args, validation=True)
    stream, tests = zip(*permuted([part[:10_000] for part in known], test, 5, seed))
    train(model, stream, rwalk, is_held)
    return fmean(accuracy(model.eval(), *item) for item in tests)


def split_tasks(rwalk, is_held, head, *others):
    layers = []
    for inputs, outputs in (1, 8), (8, 16):
        layers += [nn.Conv2d(inputs, outputs, 3, 2), nn.BatchNorm2d(outputs), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(576, 10))
    (metric,) = rwalk_metrics(head=head)
    plugins = [LossMaskPlugin(head), *others]
    strategy = train(model, SPLIT.train_stream, rwalk, is_held, plugins, [metric])
    strategy.eval(SPLIT.test_stream)
    return average_accuracy(metric.matrix())


SPLIT = split_mnist(args, validation=True)
PROTOCOLS = {
    "permuted": permuted_tasks,
    "multi-head": lambda rwalk, is_held, _: split_tasks(rwalk, is_held, "multi"),
    "exemplars": lambda rwalk, is_held, _: split_tasks(
        rwalk, is_held, "single", ExemplarReplayPlugin(10)
    ),
}
lines = []
for penalty, (name, run) in product(PENALTIES, PROTOCOLS.items()):
    for seed in map(int, args.seeds):
        lines.append({"penalty": penalty, "protocol": name, "seed": seed})
        for column, is_held in ("held", True), ("free", False):
            torch.manual_seed(seed)
            lines[-1][column] = run(RWalkPlugin(**PENALTIES[penalty]), is_held, seed)
save_lines(args, "batch_norm_mnist", lines)
