"""A dataset's samples, loaded and run as a strategy would load and run them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.models import IncrementalClassifier, MultiHeadClassifier
from torch import Tensor, nn
from torch.utils.data import default_collate

from .._avalanche.batch_reader import BatchReader
from .._avalanche.datasets import task_labels
from .._avalanche.experiences import is_part_of_task, whole_task
from .._avalanche.loaders import collate_for
from .._avalanche.strategies import (
    Strategy,
    criterion_of,
    heads_of_batch,
    install_criterion,
    is_multi_task,
    overrides,
    restored_afterwards,
    run_model,
    set_batch,
    targets_of_batch,
)
from .._base import ranks
from .._base.labels import group_indices
from .._base.samples import Prediction, Samples, in_chunks, logits_of
from .._base.types import Batch, Output, Sample, Targets
from .loss_shaping import shaped_logits

_MASKING_HEADS = (IncrementalClassifier, MultiHeadClassifier)
_DEFAULT_BATCH_SIZE = 256  # for an Agent, which has no batch size


class StrategySamples(Samples):
    """``data`` under its evaluation transforms. A multi-task batch has one task.

    :param task_as_int: whether to give a multi-task model the task as one number, with
        which it does not pad a narrow head with zeros.
    :param count: how many of the first samples are drawn. The others are spare.
    """

    def __init__(
        self,
        strategy: Strategy,
        data: AvalancheDataset,
        task_as_int: bool = False,
        count: int | None = None,
    ) -> None:
        self.model, self._strategy, self._data = strategy.model, strategy, data.eval()
        self._task_as_int = task_as_int and is_multi_task(self.model)
        self._collate = collate_for(strategy, self._data)
        self.is_stacked = self._collate is default_collate
        reader = BatchReader([self._data]) if self.is_stacked else None
        self._reader = reader if reader and reader.is_sliced else None
        sizes = [getattr(strategy, k, None) for k in ("eval_mb_size", "train_mb_size")]
        size = max(filter(None, sizes), default=_DEFAULT_BATCH_SIZE)
        tasks = task_labels(data) if is_multi_task(self.model) else [0] * len(data)
        self.chunks = _chunks_by_task(tasks[:count], 0, size)
        drawn = len(tasks[:count])
        self.spare_chunks = _chunks_by_task(tasks[drawn:], drawn, size)

    @contextmanager
    def running(self) -> Iterator[nn.Module]:
        strategy = self._strategy
        with restored_afterwards(strategy), super().running() as model:
            vars(strategy)["model"] = model  # on setattr, an Agent registers it again
            install_criterion(strategy, criterion_of(strategy))
            yield model

    def read(self, index: int) -> Sample:
        return self._data[index]

    def collate(self, samples: list[Sample]) -> Batch:
        return self._on_device(self._collate(samples))

    def _on_device(self, batch: Batch) -> Batch:
        batch = set_batch(self._strategy, batch)
        if self._task_as_int and isinstance(batch, list):
            return [*batch[:-1], int(batch[-1][0])]
        return batch

    def load(self, indices: Sequence[int]) -> Batch:
        if self._reader is None:
            return super().load(indices)
        return self._on_device(self._reader.batch(indices))

    def batches(self, chunk: list[int]) -> Iterator[tuple[list[int], Batch]]:
        if self._reader is None:
            return super().batches(chunk)
        return ((alike, self.load(alike)) for alike in self._reader.by_segment(chunk))

    def targets(self, batch: Batch) -> Targets:
        self._strategy.mbatch = batch
        try:
            return targets_of_batch(self._strategy)
        except LookupError:  # a strategy with a loss of its own may have none
            return None

    def predict(self, batch: Batch) -> Prediction:
        strategy = self._strategy
        strategy.mbatch = batch
        output = run_model(strategy)
        targets = self.targets(strategy.mbatch)
        criterion = None if overrides(strategy, "criterion") else criterion_of(strategy)
        loss = partial(self._loss, output)
        return Prediction(logits_of(output), targets, criterion, loss)

    def _loss(self, output: Output, logits: Output) -> Tensor:
        self._strategy.mb_output = logits if isinstance(output, Tensor) else output
        return self._strategy.criterion()

    def adjusted(self, logits: Tensor, labels: Tensor) -> Tensor:
        strategy = self._strategy
        return shaped_logits(
            strategy, logits, heads_of_batch(strategy), labels, in_loss=False
        )

    def unused_outputs(self, logits: Tensor, classifier: Any) -> Tensor:
        unused = super().unused_outputs(logits, classifier)
        for layer in self.model.modules():
            if isinstance(layer, _MASKING_HEADS) and layer.masking:
                unused |= (logits == layer.mask_value).all(0)
        if is_multi_task(self.model) and classifier is not None:
            unused[:, len(classifier.weight) :] = True
        return unused


def _chunks_by_task(tasks: Sequence[int], start: int, size: int) -> list[list[int]]:
    """Group the samples from index ``start`` on, whose task labels these are."""
    groups = ([start + i for i in group] for group in group_indices(tasks).values())
    return [chunk for group in groups for chunk in in_chunks(group, size)]


def samples_of_task(strategy: Strategy, count: int, seed: int) -> Samples:
    """Draw this rank's share of samples of what is training, exemplars included."""
    data = strategy.adapted_dataset
    if is_part_of_task(strategy.experience):
        data = whole_task(strategy.experience).dataset
    order = torch.randperm(len(data), generator=torch.Generator().manual_seed(seed))
    share = data.subset(ranks.own_share(order.tolist()))
    drawn = len(ranks.own_share(list(range(count))))
    return StrategySamples(strategy, share, task_as_int=True, count=drawn)
