"""Each sample's class, as the training loss sees it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from itertools import islice
from typing import Any

from avalanche.benchmarks.utils import AvalancheDataset
from torch import Tensor, nn
from torch.utils.data import default_collate

from .._avalanche.batch_reader import BatchReader
from .._avalanche.datasets import task_labels
from .._avalanche.loaders import datasets_behind, draws_in_an_epoch
from .._avalanche.strategies import (
    Strategy,
    criterion_of,
    has_stock_batches,
    heads_of_batch,
    is_multi_task,
    restored_afterwards,
    set_batch,
    targets_of_batch,
)
from .._base.labels import NoClassesError, TaskClass, class_labels
from .._base.types import Targets
from .strategy_samples import StrategySamples


def task_class_pairs(strategy: Strategy, data: AvalancheDataset) -> list[TaskClass]:
    """List each sample's task label, and the class that it has in a batch.

    A dataset's ``targets`` are not used, since a transform may change the labels.

    :raises NoClassesError: with the cause.
    """
    if not len(data):
        return []
    samples, labels = StrategySamples(strategy, data), [0] * len(data)

    def classes_in(targets: Targets) -> list[int]:
        is_declared = hasattr(data, "targets")
        return class_labels(targets, criterion_of(strategy), is_declared).tolist()

    with restored_afterwards(strategy):
        first = samples.load([0])
        classes_in(targets_of_batch(strategy))  # a refusal comes before the long read
        if samples.is_stacked and has_stock_batches(strategy) and len(first) > 1:
            labels = classes_in(default_collate(BatchReader([data.eval()]).targets()))
        else:
            for indices, _ in samples.all_batches():
                for index, label in zip(
                    indices, classes_in(targets_of_batch(strategy))
                ):
                    labels[index] = label
    return list(zip(task_labels(data), labels))


def classes_needed_by(
    owner: object, strategy: Strategy, data: AvalancheDataset
) -> list[TaskClass]:
    """Do as :func:`task_class_pairs`, and name ``owner`` in a refusal."""
    try:
        return task_class_pairs(strategy, data)
    except NoClassesError as error:
        message = f"{type(owner).__name__} needs one class for each sample, and {error}"
        raise NoClassesError(message) from None


def classes_drawn(strategy: Strategy, loader: Any) -> Counter[TaskClass] | None:
    """Count each class in an epoch, or give None if the loader can run only once."""
    counts: Any = Counter()
    if (datasets := datasets_behind(loader)) is not None:
        classes = [
            pair for data in datasets for pair in task_class_pairs(strategy, data)
        ]
        for pair, draws in zip(classes, draws_in_an_epoch(loader)):
            counts[pair] += draws
        return counts
    if not hasattr(loader, "__len__") or hasattr(loader, "__next__"):
        return None
    with restored_afterwards(strategy):
        for batch in islice(loader, len(loader)):
            set_batch(strategy, batch)
            labels = class_labels(targets_of_batch(strategy), None).tolist()
            heads = heads_of_batch(strategy)
            tasks = (
                heads.tolist() if isinstance(heads, Tensor) else [heads] * len(labels)
            )
            counts.update(zip(tasks, labels))
    return counts


def by_head(classes: Iterable[TaskClass], model: nn.Module) -> list[TaskClass]:
    """Turn each (task, label) into (head, label). A single head serves all tasks."""
    multi_task = is_multi_task(model)
    return [(task if multi_task else 0, label) for task, label in classes]
