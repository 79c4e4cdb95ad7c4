"""An Avalanche benchmark over the loaded arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from avalanche.benchmarks import CLScenario, benchmark_from_datasets
from avalanche.benchmarks.utils import DataAttribute, TaskLabels
from avalanche.benchmarks.utils.classification_dataset import (
    TaskAwareClassificationDataset,
)
from torch.utils.data import TensorDataset

from .config import Config
from .data import Data


def held_out(data: Data) -> np.ndarray:
    """Mark a tenth of each class's training samples, the same ones every time."""
    order = np.random.RandomState(0).permutation(data.train_size)
    held, labels = np.zeros(len(data.y), bool), data.y[order]
    for label in range(data.classes):
        members = order[labels == label]
        if len(members) < 2:
            raise ValueError("validation needs two training samples of each class")
        held[members[: max(1, len(members) // 10)]] = True
    return held


def _classes_of_tasks(data: Data, config: Config) -> list[np.ndarray]:
    order = np.arange(data.classes)
    if data.is_permuted:
        return [order] * config.tasks
    if config.class_order_seed is not None:  # as Avalanche's benchmarks shuffle
        generator = torch.Generator().manual_seed(config.class_order_seed)
        order = torch.randperm(data.classes, generator=generator).numpy()
    return np.array_split(order, config.tasks)


def make_benchmark(data: Data, config: Config) -> CLScenario:
    """Make the streams ``train`` and ``test``, and its twin ``means`` for iCaRL."""
    shape = (-1, *[1] * (data.x.ndim - 2))
    mean, deviation = (
        row.view(shape) for row in torch.tensor(data.statistics()).float()
    )
    groups = _classes_of_tasks(data, config)
    labelled = config.has_task_heads or data.is_permuted
    labels = [number if labelled else 0 for number in range(config.tasks)]

    def datasets(members: np.ndarray) -> list[Any]:
        made = []
        permutations = np.random.RandomState(config.class_order_seed or 0)
        for classes, label in zip(groups, labels):
            rows = np.flatnonzero(members & np.isin(data.y, classes))
            x, y = data.x[rows], data.y[rows]
            if data.is_permuted:  # as Avalanche's PermutedMNIST does for this seed
                order = permutations.permutation(x[0].size)
                x = x.reshape(len(x), -1).take(order, 1).reshape(x.shape)
            inputs = torch.from_numpy(x).float().sub_(mean).div_(deviation)
            attributes = [
                DataAttribute(y.tolist(), "targets"),
                TaskLabels([label] * len(y)),
            ]
            samples = TensorDataset(inputs, torch.from_numpy(y))
            made.append(
                TaskAwareClassificationDataset([samples], data_attributes=attributes)
            )
        return made

    train = np.arange(len(data.y)) < data.train_size
    test = held_out(data) if config.validation else ~train
    tests = datasets(test)
    benchmark = benchmark_from_datasets(
        train=datasets(train & ~test), test=tests, means=tests
    )
    for stream in benchmark.streams.values():
        for experience, classes, label in zip(stream, groups, labels):
            experience.task_labels = [label]
            experience.classes_in_this_experience = sorted(classes.tolist())
    return benchmark
