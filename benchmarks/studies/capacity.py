"""Does PenaltyCost follow the real cost of the penalty, over 30 permuted tasks?

The real cost is the test accuracy of a copy that trains the whole task with no penalty,
less that of the network itself.
"""

from copy import deepcopy
from itertools import product

import pandas as pd
import torch

from benchmarks.mnist import accuracy, mlp, naive, permuted, tensors
from benchmarks.runs import parse, save_lines
from rwalk_avalanche import InMemoryPlugin, RWalkPlugin, capacity_metrics, plot_capacity

STEPS = 150  # a task
args, lines = parse(__doc__, seeds=None), []
train, test = (
    [t[:size] for t in part]
    for part, size in zip(tensors(args, False), (10_000, 5_000))
)
for width, strength in product((32, 96, 256), (0.1, 1, 10)):
    torch.manual_seed(0)
    model, rwalk = mlp(width), RWalkPlugin(strength)
    (metric,) = capacity_metrics(rwalk)
    strategy = naive(model, [rwalk, InMemoryPlugin(steps=STEPS)], [metric])
    for k, (experience, own_test) in enumerate(permuted(train, test, 30, seed=0), 1):
        free = deepcopy(model)
        naive(free, [InMemoryPlugin(steps=STEPS)]).train(experience)
        strategy.train(experience, reset_optimizer_state=True)
        real = accuracy(free, *own_test) - accuracy(model, *own_test)
        lines.append(
            {
                "width": width,
                "lambda": strength,
                "task": k,
                "signal": metric.costs[-1],
                "real_cost": real,
            }
        )
    if (width, strength) == (96, 1):
        args.out.mkdir(parents=True, exist_ok=True)
        plot_capacity(metric).savefig(args.out / "capacity_mnist.png", dpi=90)
save_lines(args, "capacity_mnist", lines)
later = pd.DataFrame(lines).query("task > 1")  # the first task has no penalty
columns = ["signal", "task", "real_cost"]
print(later[columns].corr("spearman").real_cost)
print(later.groupby(["width", "lambda"])[columns].corr("spearman").real_cost.unstack())
