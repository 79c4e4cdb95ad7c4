"""MNIST as Avalanche benchmarks, with a validation split, for plain scripts."""

import torch
from avalanche.benchmarks import benchmark_from_datasets, nc_benchmark
from avalanche.benchmarks.datasets.external_datasets.mnist import get_mnist_dataset
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from avalanche.models import SimpleMLP
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from torch.utils.data import TensorDataset


def tensors(args, validation):
    """Training and test pixels in [0, 1], with labels. Validation holds out a tenth."""
    train, test = (
        (data.data[:, None] / 255, data.targets)
        for data in get_mnist_dataset(args.data_root.expanduser())
    )
    if not validation:
        return train, test
    order = torch.randperm(len(train[1]), generator=torch.Generator().manual_seed(0))
    return ([part[rows] for part in train] for rows in order.split([54_000, 6_000]))


def split_mnist(args, validation):
    """As SplitMNIST(5, shuffle=False) has it."""
    train, test = (
        TensorDataset((x - 0.1307) / 0.3081, y) for x, y in tensors(args, validation)
    )
    return nc_benchmark(train, test, 5, task_labels=False, shuffle=False)


def dataset(x, y):
    targets = DataAttribute(y.tolist(), "targets")
    return AvalancheDataset([TensorDataset(x, y)], data_attributes=[targets])


def permuted(train, test, tasks, seed):
    """For each task, its training experience, and its test pixels and labels."""
    generator = torch.Generator().manual_seed(seed)
    for _ in range(tasks):
        order = torch.randperm(784, generator=generator)
        data = dataset(train[0].flatten(1)[:, order], train[1])
        (experience,) = benchmark_from_datasets(train=[data]).train_stream
        yield experience, (test[0].flatten(1)[:, order], test[1])


def mlp(width=256):
    return SimpleMLP(hidden_size=width, hidden_layers=2, drop_rate=0)


def naive(model, plugins, metrics=(), **options):
    """Adam at 0.001, and batches of 64."""
    return Naive(
        model=model,
        optimizer=torch.optim.Adam(model.parameters(), fused=True),
        plugins=plugins,
        evaluator=EvaluationPlugin(list(metrics), collect_all=False),
        **{"train_mb_size": 64, "eval_mb_size": 1000, **options},
    )


@torch.no_grad()
def accuracy(model, x, y):
    return (model(x).argmax(1) == y).float().mean().item()
