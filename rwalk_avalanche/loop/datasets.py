"""Reading the classes of a plain torch dataset, and running a model on it in order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset

from .._base import ranks
from .._base.data_samples import DataSamples, target_of
from .._base.labels import NoClassesError, class_labels
from .._base.no_trace import own_randomness
from .._base.types import Output

_BATCH_SIZE = 128  # where no loader says what fits


def as_loader(data: Any) -> DataLoader:
    """Make a loader of each sample once, in order, with a given loader's collation."""
    dataset, size, collate = data, _BATCH_SIZE, None
    if isinstance(data, DataLoader):
        dataset, size, collate = data.dataset, data.batch_size or size, data.collate_fn
    check_indexable(dataset)
    if isinstance(data, DataLoader) and not isinstance(
        data.sampler, DistributedSampler
    ):
        if data.batch_sampler is None:
            raise ValueError("a loader with batch_size=None has no single samples")
        with own_randomness(seed=0):
            order = [data.sampler] if data.batch_size else data.batch_sampler
            batches: Any = deepcopy(order, {id(dataset): dataset})  # with its generator
            indices = sorted({int(index) for batch in batches for index in batch})
        dataset = Subset(dataset, indices)
    return DataLoader(dataset, size, collate_fn=collate)


def check_indexable(dataset: Any) -> None:
    """Refuse what has no samples to take by index."""
    has_indices = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if not has_indices or isinstance(dataset, (IterableDataset, Mapping, str)):
        raise ValueError(
            f"this needs a dataset with a length and indices, got a "
            f"{type(dataset).__name__}"
        )
    if not len(dataset):
        raise ValueError("the dataset has no samples")


def refuse_shards(labels: Sequence[int]) -> None:
    """Refuse ranks that have other labels, as shards of one dataset have."""
    counts = ranks.gather(Counter(labels))
    if any(of_rank != counts[0] for of_rank in counts):
        raise ValueError("the ranks have different data: give each the whole dataset")


def classes_of(dataset: Any) -> list[int]:
    """Read each sample's class from the sample itself. ``targets`` may be stale.

    :raises NoClassesError: if the samples have none, as in regression or language.
    """
    targets = []
    with own_randomness():
        for index in range(len(dataset)):
            target = target_of(dataset[index])
            if isinstance(target, str):
                raise ValueError(f"classes must be numbers, and one is {target!r}")
            if target is None or isinstance(target, Mapping):
                raise NoClassesError("the samples have no labels")
            targets.append(torch.as_tensor(target))
            if targets[-1].ndim > 1 or targets[-1].shape != targets[0].shape:
                raise NoClassesError("the samples have a label for each of their parts")
    return class_labels(torch.stack(targets), None, any_whole_number=False).tolist()


def check_outputs(logits: Output, largest_label: int) -> None:
    """Refuse a head that has no output for a class. One logit stands for two."""
    if isinstance(logits, Tensor) and logits.ndim == 2:
        width = logits.shape[1]
        if largest_label >= max(2, width):
            raise ValueError(
                f"the model has {width} outputs, and class {largest_label} needs "
                f"{largest_label + 1}: widen its head"
            )


class OrderedSamples(DataSamples):
    """Some of a loader's samples, read when they are needed.

    :param classes: those that the model has learnt. Its other outputs are unused.
    """

    def __init__(
        self,
        model: nn.Module,
        loader: DataLoader,
        indices: Sequence[int],
        classes: Sequence[int] = (),
    ) -> None:
        if not isinstance(model, nn.Module):
            raise ValueError(f"model must be a torch.nn.Module, got {model!r}")
        self._classes = torch.tensor(classes, dtype=torch.long)
        chosen = Subset(loader.dataset, indices)
        self._set_up(model, loader, F.cross_entropy, chosen, len(chosen))

    def unused_outputs(self, logits: Tensor, classifier: nn.Module | None) -> Tensor:
        is_learnt = torch.isin(torch.arange(logits.shape[1]), self._classes)
        return ~is_learnt.to(logits.device).expand_as(logits)
