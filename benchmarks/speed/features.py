"""Each feature through each interface, on a small and a large input.

With --beside PACKAGE, another copy of the package takes turns with this one, such as an
earlier release that is importable under another name. The best round counts.
"""

import importlib
import tempfile
import warnings
from typing import NamedTuple

import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.training.plugins import EvaluationPlugin
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import rwalk_avalanche
from benchmarks.speed.timing import naive, parser, save, seconds


class Size(NamedTuple):
    inputs: int
    width: int
    classes: int  # in three tasks
    per_class: int
    rounds: int

    def model(self):
        hidden = nn.Linear(self.width, self.width)
        layers = nn.Linear(self.inputs, self.width), nn.ReLU(), hidden, nn.ReLU()
        return nn.Sequential(*layers, nn.Linear(self.width, self.classes))

    def data(self):
        y = torch.arange(self.classes).repeat(self.per_class)
        return (
            torch.randn(self.classes, self.inputs)[y]
            + torch.randn(len(y), self.inputs),
            y,
        )


SIZES = {"small": Size(20, 48, 6, 300, 5), "large": Size(900, 700, 60, 80, 2)}
FISHERS = "online", "empirical", "exact", "kronecker"


def as_benchmark(x, y):
    data = TensorDataset(x, y)
    return nc_benchmark(data, data, 3, task_labels=False, shuffle=False)


def with_plugins(make_plugins, make_metrics=lambda rw: []):
    def train(rw, size, x, y):
        benchmark = as_benchmark(x, y)
        strategy = naive(size.model(), [*make_plugins(rw), rw.InMemoryPlugin()])
        strategy.evaluator.metrics = EvaluationPlugin(make_metrics(rw)).metrics
        for experience in benchmark.train_stream:
            strategy.train(experience)
            if strategy.evaluator.metrics:
                strategy.eval(benchmark.test_stream)

    return train


def in_a_loop(make_regulariser=None, make_memory=None, evaluates=False):
    def train(rw, size, x, y):
        model, tasks = size.model(), y * 3 // size.classes
        tasks = [TensorDataset(x[tasks == k], y[tasks == k]) for k in range(3)]
        regulariser = (make_regulariser or (lambda rw, m: rw.RWalk(m, 0)))(rw, model)
        memory, scores = make_memory and make_memory(rw), rw.AccuracyMatrix()
        for k, data in enumerate(tasks, 1):
            optimizer = torch.optim.Adam(model.parameters())
            with regulariser.task(optimizer, data):
                for inputs, labels in DataLoader(
                    memory.join(data) if memory is not None else data, 64
                ):
                    optimizer.zero_grad()
                    logits = (
                        model(inputs)
                        if memory is None
                        else memory.adjust(model(inputs))
                    )
                    F.cross_entropy(logits, labels).backward()
                    optimizer.step()
            if memory is not None:
                memory.add(model, data)
            if evaluates:
                scores.evaluate(model, tasks[:k])

    return train


def compare_and_report(rw, size, x, y):
    methods = {"A": lambda: naive(size.model()), "B": lambda: naive(size.model())}
    with tempfile.TemporaryDirectory() as out:
        rw.compare(methods, as_benchmark(x, y), out=out, progress=False).report(out)


# One repeat of each exemplar makes the steps the same in every release.
FEATURES = {
    **{
        f"plugin, {fisher}": with_plugins(
            lambda rw, f=fisher: [rw.RWalkPlugin(fisher=f)]
        )
        for fisher in FISHERS
    },
    "plugin, path integral": with_plugins(lambda rw: [rw.PathIntegralPlugin()]),
    "plugin, auto": with_plugins(lambda rw: [rw.RWalkPlugin("auto")]),
    "plugin, mask": with_plugins(lambda rw: [rw.LossMaskPlugin()]),
    "plugin, exemplars": with_plugins(lambda rw: [rw.ExemplarReplayPlugin(repeats=1)]),
    "plugin, Gaussians": with_plugins(lambda rw: [rw.GaussianReplayPlugin()]),
    "plugin, metrics": with_plugins(lambda rw: [], lambda rw: rw.rwalk_metrics()),
    **{
        f"loop, {fisher}": in_a_loop(
            lambda rw, model, f=fisher: rw.RWalk(model, fisher=f)
        )
        for fisher in FISHERS
    },
    "loop, exemplars": in_a_loop(make_memory=lambda rw: rw.ExemplarMemory(repeats=1)),
    "loop, Gaussians": in_a_loop(make_memory=lambda rw: rw.GaussianMemory()),
    "loop, metrics": in_a_loop(evaluates=True),
    "compare and report": compare_and_report,
}

if __name__ == "__main__":
    cli = parser(__doc__)
    cli.add_argument("--beside", metavar="PACKAGE", type=importlib.import_module)
    cli.add_argument("--only", default="", help="the features whose name has this")
    args, figures = cli.parse_args(), {}
    packages = list(filter(None, [rwalk_avalanche, args.beside]))
    warnings.simplefilter("ignore")
    for size_name, size in SIZES.items():
        data = size.data()
        for name in (name for name in FEATURES if args.only in name):
            rounds = [
                [seconds(FEATURES[name], package, size, *data) for package in packages]
                for _ in range(size.rounds)
            ]
            ours, *others = map(min, zip(*rounds))
            figures[f"{name}, {size_name}"] = {"seconds": ours}
            if others:
                figures[f"{name}, {size_name}"]["over_the_other"] = ours / others[0]
    save(args.out, "features", figures)
