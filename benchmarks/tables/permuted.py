"""Permuted MNIST with one head and no stored samples: RWalk-K beside RWalk.

The diagonal gets at least as many validation trials, over λ and the rate. It is then
tested at its best, and the Kronecker penalty at its default λ. Lines already in the
output are not run again.
"""

from collections.abc import Callable
from functools import cache, partial
from statistics import fmean, stdev
from typing import NamedTuple

import torch
from avalanche.training.plugins import LRSchedulerPlugin
from torch import nn

from benchmarks.mnist import accuracy, mlp, naive, permuted, tensors
from benchmarks.runs import Lines, parse
from rwalk_avalanche import InMemoryPlugin, RWalkPlugin

BATCH, DEFAULT_LAMBDA, VALIDATION_SEED = 256, 0.1, 100
ROWS, ROW_LENGTH, WIDTH = 7, 112, 64  # an image as a sequence, and the networks' width


class LSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(ROW_LENGTH, WIDTH, batch_first=True)
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, x):
        states, _ = self.lstm(x.view(-1, ROWS, ROW_LENGTH))
        return self.head(states[:, -1])


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Linear(ROW_LENGTH, WIDTH)
        self.positions = nn.Parameter(0.02 * torch.randn(ROWS, WIDTH))
        block = partial(nn.TransformerEncoderLayer, dropout=0, batch_first=True)
        self.blocks = nn.Sequential(*(block(WIDTH, 4, 2 * WIDTH) for _ in range(2)))
        self.head = nn.Linear(WIDTH, 10)

    def forward(self, x):
        tokens = self.embedding(x.view(-1, ROWS, ROW_LENGTH)) + self.positions
        return self.head(self.blocks(tokens).mean(1))


class Protocol(NamedTuple):
    make_model: Callable[[], nn.Module]
    tasks: int
    steps: int  # a task
    is_standardised: bool  # or else the pixels are in [0, 1]


PROTOCOLS = {
    "lstm": Protocol(LSTM, 5, 300, True),
    "transformer": Protocol(Transformer, 5, 300, True),
    "mlp-10": Protocol(partial(mlp, 100), 10, 1170, False),  # five epochs a task
    "mlp-50": Protocol(partial(mlp, 100), 50, 470, False),  # and two
}
SEQUENCES = {
    "kronecker": [(0.1, 0.003), (0.03, 0.003), (0.3, 0.003), (0.1, 0.006)],
    "online": [(1.0, 0.003), (0.1, 0.003), (10.0, 0.003), (1.0, 0.006)],
}
TRIALS = {  # λ and the rate
    "lstm": SEQUENCES,
    "transformer": SEQUENCES,
    "mlp-10": {
        "kronecker": [(0.1, 0.01), (0.1, 0.005), (0.03, 0.01), (0.3, 0.01)],
        "online": [
            *((strength, 0.003) for strength in (0.03, 0.1, 0.3, 1.0)),
            (0.3, 0.001),
            (0.1, 0.01),
        ],
    },
    "mlp-50": {
        "kronecker": [(0.1, 0.005), (0.03, 0.005), (0.3, 0.005)],
        "online": [(0.3, 0.003), (0.1, 0.003), (1.0, 0.003), (0.3, 0.01)],
    },
}

args = parse(__doc__, seeds=["20", "21", "22"])
settings = "protocol", "fisher", "lambda", "lr", "split", "seed"
lines = Lines(args.out / "permuted_mnist.csv", settings, ["accuracy"])


@cache
def data(split, is_standardised):
    parts = tensors(args, validation=split == "validation")
    return [((x - 0.1307) / 0.3081 if is_standardised else x, y) for x, y in parts]


def train(protocol, fisher, strength, rate, split, seed):
    """Measure the average accuracy after the last task, in percent."""
    make_model, tasks, steps, is_standardised = PROTOCOLS[protocol]
    torch.manual_seed(seed)
    model, tests = make_model(), []
    plugins = [RWalkPlugin(strength, fisher=fisher), InMemoryPlugin(steps=steps)]
    strategy = naive(model, plugins, train_mb_size=BATCH)
    strategy.optimizer.param_groups[0]["lr"] = rate
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(strategy.optimizer, steps)
    strategy.plugins.append(LRSchedulerPlugin(cosine, step_granularity="iteration"))
    for experience, test in permuted(*data(split, is_standardised), tasks, seed):
        strategy.train(experience, reset_optimizer_state=True)
        tests.append(test)
    return [100 * fmean(accuracy(model.eval(), *test) for test in tests)]


def result(*settings):
    return lines.result(train, *settings)["accuracy"]


torch.set_num_threads(1)
for protocol, by_fisher in TRIALS.items():
    for fisher, trials in by_fisher.items():
        run = partial(result, protocol, fisher)
        scores = {trial: run(*trial, "validation", VALIDATION_SEED) for trial in trials}
        allowed = [t for t in trials if fisher == "online" or t[0] == DEFAULT_LAMBDA]
        best = max(allowed, key=scores.get)
        found = [run(*best, "test", int(seed)) for seed in args.seeds]
        print(f"{protocol}, {fisher}, {best}: {fmean(found):.1f} ± {stdev(found):.1f}")
