"""Reading and replacing the data loaders that strategies make."""

from __future__ import annotations

from itertools import chain, islice, repeat
from typing import Any, Iterable, Iterator

import torch
from avalanche.benchmarks.utils.data_loader import (
    MultiDatasetDataLoader,
    MultiDatasetSampler,
    SingleDatasetDataLoader,
    TaskBalancedDataLoader,
)
from avalanche.distributed import DistributedHelper
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from .strategies import Strategy, overrides

# The template's make_train_dataloader passes all of these, as nobody does by hand.
_STOCK_OPTIONS = {"num_workers", "shuffle", "pin_memory", "drop_last"}


def is_stock_balanced(loader: Any) -> bool:
    """Whether the template, and not the user, chose to balance this loader's tasks."""
    balanced = type(loader) is TaskBalancedDataLoader
    return balanced and loader.loader_kwargs.keys() >= _STOCK_OPTIONS


def use_plain_loader(strategy: Strategy) -> None:
    """Swap a task-balanced loader for one that gives each sample once an epoch."""
    options = strategy.dataloader.loader_kwargs
    strategy.dataloader = SingleDatasetDataLoader(
        strategy.adapted_dataset, strategy.train_mb_size, **options
    )


def task_sampling_rates(loader: Any) -> dict[int, float]:
    """How often a sample of each task is drawn, if the loader balances tasks."""
    if (
        type(loader) is not TaskBalancedDataLoader
        or not loader.oversample_small_datasets
    ):
        return {}
    return {
        int(data.targets_task_labels[0]): size * len(loader) / len(data)
        for data, size in zip(loader.datasets, loader.batch_sizes)
    }


def collate_of(loader: Any) -> Any:
    """The function that makes this loader's batches, or None if it is the default."""
    options = getattr(loader, "loader_kwargs", {})
    collate = options.get("collate_fn", getattr(loader, "collate_fn", None))
    return None if collate is default_collate else collate


def collate_for(strategy: Strategy, data: Any) -> Any:
    """The function that makes batches of ``data`` which this strategy understands."""
    own = None
    if overrides(strategy, "make_eval_dataloader"):
        before = strategy.adapted_dataset, strategy.dataloader
        try:
            strategy.adapted_dataset = data
            strategy.make_eval_dataloader()
            own = collate_of(strategy.dataloader)
        finally:
            strategy.adapted_dataset, strategy.dataloader = before
    in_use = collate_of(getattr(strategy, "dataloader", None))
    return own or collate_of(data) or in_use or default_collate


def unpadded_length(strategy: Strategy) -> int | None:
    """How many of this rank's samples are its own, if the loader pads its shards."""
    loader = strategy.dataloader
    sharded = isinstance(getattr(loader, "sampler", None), DistributedSampler)
    if not sharded and not getattr(loader, "distributed_sampling", False):
        return None
    rank, ranks = DistributedHelper.rank, DistributedHelper.world_size
    return len(range(rank, len(strategy.adapted_dataset), ranks))


def datasets_behind(loader: Any) -> list[Any] | None:
    """The datasets whose concatenation the loader indexes, if that is all it does."""
    if type(loader) is DataLoader and loader.batch_sampler is not None:
        return [loader.dataset]
    if isinstance(loader, MultiDatasetDataLoader) and all(
        getattr(type(loader), method) is getattr(MultiDatasetDataLoader, method)
        for method in ("__iter__", "_get_loader", "_make_pytorch_loader")
    ):
        return loader.datasets
    return None


def epoch_of_indices(loader: Any) -> Iterable[list[int]]:
    """The batches that a loader with :func:`datasets_behind` would load next."""
    if isinstance(loader, DataLoader):
        sampler, generator = loader.batch_sampler or (), loader.generator
    else:  # as its _get_loader does, less a search for FFCV that reads every index
        options = loader.loader_kwargs
        samplers = loader._create_samplers(
            loader.datasets, loader.batch_sizes, loader.distributed_sampling, options
        )
        sampler = MultiDatasetSampler(
            loader.datasets,
            samplers,
            loader.termination_dataset,
            loader.oversample_small_datasets,
            loader.never_ending,
        )
        generator = options.get("generator")
    # A DataLoader draws a seed for its workers, which moves all later draws.
    torch.empty((), dtype=torch.int64).random_(generator=generator)
    return sampler


def serves_only(loader: Any, data: Any) -> bool:
    """Whether the loader gives ``data`` with no sampling that anyone asked for."""
    if is_stock_balanced(loader):
        return sum(map(len, loader.datasets)) == len(data)
    plain_samplers = (RandomSampler, SequentialSampler, DistributedSampler)
    if type(loader) is DataLoader:
        return loader.dataset is data and type(loader.sampler) in plain_samplers
    return type(loader) is SingleDatasetDataLoader and loader.datasets[0] is data


class Cycled:
    """A fixed number of batches, from as many epochs of a loader as that takes."""

    def __init__(self, loader: Iterable[Any], steps: int) -> None:
        self._loader, self._steps = loader, steps

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[Any]:
        return islice(
            chain.from_iterable(repeat(self._loader, self._steps)), self._steps
        )
