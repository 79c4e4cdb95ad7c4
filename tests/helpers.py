"""Small data, models and strategies."""

import io
import random
from functools import partial

import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import DataAttribute, TaskLabels
from avalanche.benchmarks.utils.classification_dataset import (
    TaskAwareClassificationDataset,
)
from avalanche.core import SupervisedPlugin
from avalanche.models import IncrementalClassifier, MultiHeadClassifier, MultiTaskModule
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from torch import nn
from torch.utils.data import TensorDataset

WIDTH = 5
SGD = partial(torch.optim.SGD, lr=0.1)
ADAM = partial(torch.optim.Adam, lr=0.02)


def blobs(classes, each=14, seed=0, dtype=torch.float32):
    """Overlapping Gaussian clouds, one for each class, in a fixed random order."""
    generator = torch.Generator().manual_seed(seed)
    centres = torch.randn(300, WIDTH, generator=torch.Generator().manual_seed(99))
    counts = torch.tensor(each).expand(len(classes))
    y = torch.tensor(list(classes)).repeat_interleave(counts)
    y = y[torch.randperm(len(y), generator=generator)]
    return (centres[y] + torch.randn(len(y), WIDTH, generator=generator)).to(dtype), y


def dataset(x, y, task=0, kind=TensorDataset, **options):
    attributes = [DataAttribute(y.tolist(), "targets"), TaskLabels([task] * len(y))]
    return TaskAwareClassificationDataset(
        [kind(x, y)], data_attributes=attributes, **options
    )


def benchmark_of(**streams):
    benchmark = benchmark_from_datasets(**streams)
    for stream in benchmark.streams.values():
        for experience in stream:
            data = experience.dataset
            if len(data):  # Avalanche's task-aware loader cannot be empty
                experience.task_labels = sorted(set(data.targets_task_labels))
            experience.classes_in_this_experience = sorted(set(data.targets))
    return benchmark


def benchmark(groups=((0, 1), (2, 3), (4, 5)), tasks=None, options=None, **data):
    """Streams train, test and valid, with an experience for each group of classes."""
    tasks = tasks or [0] * len(groups)
    return benchmark_of(
        **{
            name: [
                dataset(*blobs(group, seed=start + i, **data), task, **(options or {}))
                for i, (group, task) in enumerate(zip(groups, tasks))
            ]
            for name, start in {"train": 0, "test": 1000, "valid": 2000}.items()
        }
    )


def mlp(*middle, head=None):
    return nn.Sequential(
        nn.Linear(WIDTH, 7), *middle, nn.Tanh(), head or nn.Linear(7, 6)
    )


def noisy():
    return mlp(nn.BatchNorm1d(7), nn.Dropout(0.3))


def growing():
    return mlp(head=IncrementalClassifier(7))


class Heads(MultiTaskModule):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(WIDTH, 7), nn.Tanh())
        self.heads = MultiHeadClassifier(7)

    def forward(self, x, task_labels):
        return self.heads(self.trunk(x), task_labels)


def strategy(plugins=(), model=mlp, optimizer=SGD, cls=Naive, metrics=(), **options):
    torch.manual_seed(0)
    random.seed(0)
    network = model()
    defaults = dict(train_mb_size=4, train_epochs=2, eval_mb_size=16)
    defaults["evaluator"] = EvaluationPlugin(list(metrics))
    return cls(
        model=network,
        optimizer=optimizer(network.parameters()),
        plugins=list(plugins),
        **{**defaults, **options},
    )


def train(plugins=(), stream=None, before=None, **options):
    """A strategy after one train() call for each experience, without shuffling."""
    result = strategy(plugins, **options)
    for k, experience in enumerate(stream or benchmark().train_stream):
        if before:
            before(result, k)
        result.train(experience, shuffle=False)
    return result


def on(**callbacks):
    """A plugin from functions of the strategy."""
    methods = {k: lambda _, s, f=f, **kw: f(s) for k, f in callbacks.items()}
    return type("On", (SupervisedPlugin,), methods)()


class Saving(SupervisedPlugin):
    """Calls ``save(strategy)`` after each experience. A stored strategy names it."""

    save = None  # set on the class, so that it is no part of a pickle

    def after_training_exp(self, strategy, **kwargs):
        if Saving.save:
            Saving.save(strategy)


def at_step(number, action):
    """Does ``action(strategy)`` on its call with this number, counting from 0."""
    calls = iter(range(10**9))
    return lambda strategy: action(strategy) if next(calls) == number else None


def interrupt(*_):
    raise KeyboardInterrupt


def weights(owner):
    return {k: p.detach().clone() for k, p in owner.model.named_parameters()}


def gap(a, b):
    a, b = (x if isinstance(x, dict) else weights(x) for x in (a, b))
    assert a.keys() == b.keys()
    return torch.stack([(a[k] - b[k]).abs().max().double() for k in a]).max().item()


def through_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.out = nn.LSTM(1, 4, batch_first=True), nn.Linear(4, 6)

    def forward(self, x):
        return self.out(self.rnn(x[..., None])[0][:, -1])
