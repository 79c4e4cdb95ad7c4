"""Permuted MNIST with one head and no stored samples: RWalk-K beside RWalk.

The diagonal gets at least as many validation trials, over λ and the rate. It is then
tested at its best, and the Kronecker penalty at its default λ. Lines already in the
output are not run again.
"""

import csv
from functools import cache
from statistics import fmean, stdev

import torch
from avalanche.training.plugins import LRSchedulerPlugin

from benchmarks.mnist import accuracy, mlp, naive, permuted, tensors
from benchmarks.runs import parse
from rwalk_avalanche import InMemoryPlugin, RWalkPlugin

BATCH, DEFAULT_LAMBDA, VALIDATION_SEED = 256, 0.1, 100
STEPS = {10: 1170, 50: 470}  # a task, by the number of tasks: five epochs, and two
TRIALS = {  # λ and the rate
    (10, "kronecker"): [
        (0.1, 0.01),
        (0.03, 0.01),
        (0.3, 0.01),
        (0.01, 0.01),
        (0.1, 0.02),
    ],
    (10, "online"): [
        *((own, 0.003) for own in (0.03, 0.1, 0.3, 1.0)),
        (0.3, 0.001),
        (0.1, 0.01),
    ],
    (50, "kronecker"): [(0.1, 0.01), (0.03, 0.01), (0.1, 0.005)],
    (50, "online"): [(0.3, 0.003), (0.1, 0.003), (1.0, 0.003), (0.3, 0.01)],
}
COLUMNS = "tasks", "fisher", "lambda", "lr", "split", "seed", "accuracy"

args = parse(__doc__, seeds=["10", "11", "12"])
output = args.out / "permuted_mnist.csv"


@cache
def data(split):
    return [list(part) for part in tensors(args, validation=split == "validation")]


def train(tasks, fisher, strength, rate, split, seed):
    torch.manual_seed(seed)
    model, tests = mlp(100), []
    plugins = [RWalkPlugin(strength, fisher=fisher), InMemoryPlugin(steps=STEPS[tasks])]
    strategy = naive(model, plugins, train_mb_size=BATCH)
    strategy.optimizer.param_groups[0]["lr"] = rate
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(
        strategy.optimizer, STEPS[tasks]
    )
    strategy.plugins.append(LRSchedulerPlugin(cosine, step_granularity="iteration"))
    for experience, test in permuted(*data(split), tasks, seed):
        strategy.train(experience, reset_optimizer_state=True)
        tests.append(test)
    return 100 * fmean(accuracy(model.eval(), *test) for test in tests)


def result(*settings):
    """The average accuracy after the last task, in percent."""
    if not output.exists():
        output.write_text(",".join(COLUMNS) + "\n")
    for *known, value in csv.reader(output.read_text().splitlines()):
        if known == list(map(str, settings)):
            return float(value)
    value = round(train(*settings), 2)
    with output.open("a") as file:
        print(*settings, value, sep=",", file=file)
    return value


torch.set_num_threads(1)
for (tasks, fisher), trials in TRIALS.items():
    scores = {
        own: result(tasks, fisher, *own, "validation", VALIDATION_SEED)
        for own in trials
    }
    allowed = [own for own in trials if fisher == "online" or own[0] == DEFAULT_LAMBDA]
    best = max(allowed, key=scores.get)
    found = [result(tasks, fisher, *best, "test", int(seed)) for seed in args.seeds]
    print(f"{tasks} tasks, {fisher}, {best}: {fmean(found):.1f} ± {stdev(found):.1f}")
