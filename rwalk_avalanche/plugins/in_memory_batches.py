"""Serving batches by indexing tensors, in place of loading one sample at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.distributed import DistributedHelper
from avalanche.training import DER, ER_ACE, ER_AML
from torch.utils.data import default_collate

from .._avalanche.batch_reader import BatchReader
from .._avalanche.callback_order import OrderFreePlugin, runs_first, runs_last
from .._avalanche.experiences import tasks_in_training
from .._avalanche.loaders import (
    Cycled,
    Served,
    collate_for,
    collate_of,
    datasets_behind,
    loader_option,
    serves_only,
)
from .._avalanche.strategies import Strategy
from .._base.checks import Setting, check_count, check_function, optional
from .._base.types import Batch, Batches, Collate
from .._stored.pickles import VersionedPickle, public


@public
class InMemoryPlugin(VersionedPickle, OrderFreePlugin):
    """Reads each batch at once from the tensors that the dataset has in memory.

    It keeps no sample, so an edit of the data or of a transform always counts. The
    strategy's loader, or that of a plugin such as ``ReplayPlugin``, still chooses the
    samples of each batch, so the results are the same as without this plugin.

    It is quickest on ``TensorDataset``, MNIST and CIFAR, under ``ToTensor``,
    ``Normalize`` and Avalanche's permutations. Any other dataset or transform is called
    for each sample.

    :param augment: a function from the inputs of a training batch to new inputs, such
        as :func:`random_warp`. A batch that is a mapping is given to it whole.
    :param steps: makes an epoch this many full batches for each task, drawn from one
        shuffle of the training data after another.

    Example::

        plugins = [RWalkPlugin(), ExemplarReplayPlugin(10), InMemoryPlugin()]
        make_strategy(plugins=plugins).train(benchmark.train_stream)
    """

    _pickle_kind = "in memory"
    augment = Setting(check_function)
    steps = Setting(optional(check_count), 1)

    def __init__(
        self,
        augment: Callable[[Any], Any] | None = None,
        *,
        steps: int | None = None,
    ) -> None:
        super().__init__()
        self.augment = augment
        self.steps = steps

    @runs_last
    def before_training_exp(self, strategy: Strategy, **kwargs: object) -> None:
        """Serve the training batches."""
        loader, data = strategy.dataloader, strategy.adapted_dataset
        if isinstance(strategy, DER) and strategy.replay_loader is not None:
            strategy.replay_loader = map(self._augmented, strategy.replay_loader)
        if self.steps is None or not len(data):
            strategy.dataloader = _served(loader)
            return
        steps = self.steps * len(tasks_in_training(strategy))
        if not serves_only(loader, data):
            strategy.dataloader = Cycled(_served(loader), steps)
            return
        collate = collate_of(loader) or collate_for(strategy, data)
        read: Any = partial(_load_one_by_one, data, collate)
        order = _Shuffles(len(data), strategy.train_mb_size, steps)
        if collate is default_collate and _is_plain(data):
            read = BatchReader([data]).batch
        strategy.dataloader = Served(loader, read, order)

    def before_eval_exp(self, strategy: Strategy, **kwargs: object) -> None:
        """Serve the evaluation batches."""
        strategy.dataloader = _served(strategy.dataloader)

    @runs_first
    def before_training_iteration(self, strategy: Strategy, **kwargs: object) -> None:
        """Augment the batch."""
        strategy.mbatch = self._augmented(strategy.mbatch)

    @runs_first
    def before_forward(self, strategy: Strategy, **kwargs: object) -> None:
        """Augment the stored samples that a strategy runs beside the batch."""
        if self.augment is None or getattr(strategy, "replay_loader", None) is None:
            return
        if isinstance(strategy, (ER_ACE, ER_AML)):
            strategy.mb_buffer_x = self.augment(strategy.mb_buffer_x)

    def _augmented(self, batch: Batch) -> Batch:
        if self.augment is None:
            return batch
        if isinstance(batch, Mapping):
            return self.augment(batch)
        return [self.augment(batch[0]), *batch[1:]]


def _is_plain(data: AvalancheDataset) -> bool:
    """Tell whether its samples come through Avalanche's own indexing."""
    return type(data).__getitem__ is AvalancheDataset.__getitem__


def _served(loader: Batches) -> Batches:
    """Make a quicker stand-in for a loader, unless it makes batches its own way."""
    datasets = datasets_behind(loader)
    if not datasets or collate_of(loader) or not all(map(_is_plain, datasets)):
        return loader
    reader = BatchReader(datasets)
    if loader_option(loader, "num_workers") and not reader.is_sliced:
        return loader
    return Served(loader, reader.batch)


def _load_one_by_one(
    data: AvalancheDataset, collate: Collate, indices: Sequence[int]
) -> Batch:
    return collate([data[int(index)] for index in indices])


class _Shuffles:
    """Full batches of indices, from successive shuffles of this rank's samples."""

    def __init__(self, samples: int, batch_size: int, steps: int) -> None:
        first = DistributedHelper.rank % samples
        self._share = np.arange(first, samples, DistributedHelper.world_size)
        self._batch_size, self._steps = batch_size, steps

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[np.ndarray]:
        share, size = self._share, self._batch_size
        queue = share[:0]
        for _ in range(self._steps):
            if len(queue) < size:
                needed = -((len(queue) - size) // len(share))
                orders = (torch.randperm(len(share)).numpy() for _ in range(needed))
                queue = np.concatenate([queue, *(share[order] for order in orders)])
            yield queue[:size]
            queue = queue[size:]
