"""An Avalanche benchmark over arrays, whose batches can be sliced from one tensor."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import DataAttribute, TaskLabels
from avalanche.benchmarks.utils.classification_dataset import (
    TaskAwareClassificationDataset,
)
from torch import Tensor
from torch.utils.data import TensorDataset

from .config import Config
from .data import Data


class Split(NamedTuple):
    """Each dataset of ``benchmark`` has ``rows``, its places in the tensors."""

    benchmark: Any
    x: Tensor
    y: Tensor
    task: Tensor  # the number of the task that has the sample's class


def _held_out(data: Data) -> np.ndarray:
    """Marks a tenth of each class's training samples, the same ones every time."""
    order = np.random.RandomState(0).permutation(data.train_size)
    held = np.zeros(len(data.y), bool)
    for label in range(data.classes):
        members = order[data.y[order] == label]
        if len(members) < 2:
            raise ValueError("validation needs two training samples of each class")
        held[members[: max(1, len(members) // 10)]] = True
    return held


def make_split(data: Data, config: Config) -> Split:
    """The streams ``train``, ``test`` and its twin ``means``, which iCaRL uses."""
    mean, std = torch.tensor(data.statistics()).float()
    shape = (-1, *[1] * (data.x.ndim - 2))
    x = torch.tensor(data.x).float().sub_(mean.view(shape)).div_(std.view(shape))
    y = torch.tensor(data.y)
    order = np.arange(data.classes)
    if config.class_order_seed is not None:  # as Avalanche's benchmarks shuffle
        generator = torch.Generator().manual_seed(config.class_order_seed)
        order = torch.randperm(data.classes, generator=generator).numpy()
    groups = np.array_split(order, config.tasks)
    task = np.zeros(len(y), np.int64)
    for number, classes in enumerate(groups):
        task[np.isin(data.y, classes)] = number
    train = np.arange(len(y)) < data.train_size
    test = _held_out(data) if config.validation else ~train
    labels = [n if config.has_task_heads else 0 for n in range(config.tasks)]

    def datasets(members: np.ndarray) -> list[Any]:
        parts = [np.flatnonzero(members & (task == n)) for n in range(config.tasks)]
        return [_dataset(x, y, rows.tolist(), t) for rows, t in zip(parts, labels)]

    tests = datasets(test)
    benchmark = benchmark_from_datasets(
        train=datasets(train & ~test), test=tests, means=tests
    )
    for stream in benchmark.streams.values():
        for experience, classes, label in zip(stream, groups, labels):
            experience.task_labels = [label]
            experience.classes_in_this_experience = sorted(classes.tolist())
    tensors = (t.to(config.device) for t in (x, y, torch.tensor(task)))
    return Split(benchmark, *tensors)


def _dataset(x: Tensor, y: Tensor, rows: list[int], task_label: int) -> Any:
    attributes = [
        DataAttribute(y[rows].tolist(), "targets"),
        DataAttribute(rows, "rows"),
        TaskLabels([task_label] * len(rows)),
    ]
    samples = TensorDataset(x[rows], y[rows])
    return TaskAwareClassificationDataset([samples], data_attributes=attributes)
