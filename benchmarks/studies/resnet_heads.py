"""A BatchNorm ResNet with a head for each task, under Adam and under SGD.

SlimResNet18 learns the first five tasks of CIFAR-100. Each penalty gets two values of
λ on validation data. The diagonal is then tested at its best, and the Kronecker penalty
at its default. Lines already in the output are not run again.
"""

from functools import cache, partial

import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.training.plugins import LRSchedulerPlugin
from torch.utils.data import TensorDataset

from benchmarks.mnist import naive
from benchmarks.runs import Lines, parse
from rwalk_avalanche import (
    InMemoryPlugin,
    LossMaskPlugin,
    RWalkPlugin,
    average_accuracy,
    forgetting,
    random_shift_flip,
    rwalk_metrics,
)
from rwalk_avalanche.bench.paper.data import load_data
from rwalk_avalanche.bench.paper.models import build_model

TASKS, STEPS, DEFAULT_LAMBDA, VALIDATION_SEED = 5, 300, 0.1, 100
OPTIMIZERS = {
    "adam": partial(torch.optim.Adam, lr=0.002),
    "sgd": partial(torch.optim.SGD, lr=0.05, momentum=0.9),
}
TRIALS = {"kronecker": [0.1, 0.03], "online": [1.0, 30.0]}

args = parse(__doc__, seeds=["10"], dataset="cifar100")
settings = "optimizer", "fisher", "lambda", "split", "seed"
lines = Lines(args.out / "resnet_heads.csv", settings, ["accuracy", "forgetting"])


@cache
def benchmark(split):
    """Hold out a tenth of the training data for validation."""
    data = load_data("cifar100", args.data_root)
    x, y = (torch.as_tensor(data.x).float() - 122) / 68, torch.as_tensor(data.y)
    size = data.train_size
    bounds = (size, len(y)) if split == "test" else (size * 9 // 10, size)
    places, is_used = torch.arange(len(y)), y < 10 * TASKS
    in_train = is_used & (places < bounds[0])
    in_test = is_used & (places >= bounds[0]) & (places < bounds[1])
    train, test = (TensorDataset(x[rows], y[rows]) for rows in (in_train, in_test))
    return nc_benchmark(train, test, TASKS, task_labels=False, shuffle=False)


def train(optimizer, fisher, strength, split, seed):
    streams = benchmark(split)
    torch.manual_seed(seed)
    model = build_model("slim-resnet18", (3, 32, 32), 10 * TASKS)
    model.to(memory_format=torch.channels_last).bf16 = args.bf16
    (metric,) = rwalk_metrics(head="multi")
    plugins = [RWalkPlugin(strength, fisher=fisher), LossMaskPlugin("multi")]
    plugins.append(InMemoryPlugin(random_shift_flip, steps=STEPS))
    strategy = naive(model, plugins, [metric], eval_mb_size=250)
    strategy.optimizer = OPTIMIZERS[optimizer](model.parameters())
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(strategy.optimizer, STEPS)
    strategy.plugins.append(LRSchedulerPlugin(cosine, step_granularity="iteration"))
    for k, experience in enumerate(streams.train_stream, 1):
        strategy.train(experience, reset_optimizer_state=True)
        strategy.eval(streams.test_stream[:k])
    return 100 * average_accuracy(metric.matrix()), 100 * forgetting(metric.matrix())


torch.set_num_threads(1)
for fisher, trials in TRIALS.items():
    for optimizer in OPTIMIZERS:
        run = partial(lines.result, train, optimizer, fisher)
        scores = {t: run(t, "validation", VALIDATION_SEED)["accuracy"] for t in trials}
        best = DEFAULT_LAMBDA if fisher == "kronecker" else max(scores, key=scores.get)
        for seed in args.seeds:
            print(optimizer, fisher, best, run(best, "test", int(seed)))
