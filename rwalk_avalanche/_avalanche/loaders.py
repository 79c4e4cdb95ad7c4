"""Reading and replacing the data loaders that strategies make."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import copy, deepcopy
from itertools import chain, islice, repeat
from typing import Any

import torch
from avalanche.benchmarks.utils import AvalancheDataset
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
    WeightedRandomSampler,
    default_collate,
)

from .._base.no_trace import own_randomness
from .._base.types import Batch, Batches, Collate
from .strategies import Strategy, overrides

# The template's make_train_dataloader passes all of these, as nobody does by hand.
_STOCK_OPTIONS = {"num_workers", "shuffle", "pin_memory", "drop_last"}


def is_stock_balanced(loader: Any) -> bool:
    """Tell whether the template, and not the user, made this loader balance tasks."""
    balanced = type(loader) is TaskBalancedDataLoader
    return balanced and loader.loader_kwargs.keys() >= _STOCK_OPTIONS


def use_plain_loader(strategy: Strategy) -> None:
    """Swap a task-balanced loader for one that gives each sample once an epoch."""
    options = strategy.dataloader.loader_kwargs
    strategy.dataloader = SingleDatasetDataLoader(
        strategy.adapted_dataset, strategy.train_mb_size, **options
    )


def collate_of(loader: Any) -> Any:
    """Give the function that makes this loader's batches, or None for the default."""
    collate = loader_option(loader, "collate_fn")
    return None if collate is default_collate else collate


def collate_for(strategy: Strategy, data: AvalancheDataset) -> Collate:
    """Find the function that makes batches of ``data`` for this strategy."""
    for_evaluation = None
    if overrides(strategy, "make_eval_dataloader"):
        before = strategy.adapted_dataset, strategy.dataloader
        try:
            strategy.adapted_dataset = data
            strategy.make_eval_dataloader()
            for_evaluation = collate_of(strategy.dataloader)
        finally:
            strategy.adapted_dataset, strategy.dataloader = before
    in_use = collate_of(getattr(strategy, "dataloader", None))
    return for_evaluation or collate_of(data) or in_use or default_collate


def unpadded_length(strategy: Strategy) -> int | None:
    """Count this rank's real samples, if the loader pads its shards."""
    loader = strategy.dataloader
    sharded = isinstance(getattr(loader, "sampler", None), DistributedSampler)
    if not sharded and not getattr(loader, "distributed_sampling", False):
        return None
    rank, ranks = DistributedHelper.rank, DistributedHelper.world_size
    return len(range(rank, len(strategy.adapted_dataset), ranks))


def datasets_behind(loader: Batches) -> list[AvalancheDataset] | None:
    """List the datasets that the loader indexes, if that is all that it does."""
    if type(loader) is DataLoader and loader.batch_sampler is not None:
        return [loader.dataset]
    if isinstance(loader, MultiDatasetDataLoader) and all(
        getattr(type(loader), method) is getattr(MultiDatasetDataLoader, method)
        for method in ("__iter__", "_get_loader", "_make_pytorch_loader")
    ):
        return loader.datasets
    return None


def epoch_of_indices(loader: Any) -> Iterable[list[int]]:
    """Draw the batches that a loader with :func:`datasets_behind` would load next."""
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


def loader_option(loader: Batches, name: str) -> Any:
    """Read an argument of a ``DataLoader`` or of Avalanche's loaders, or give None."""
    return getattr(loader, "loader_kwargs", {}).get(name, getattr(loader, name, None))


@contextmanager
def generator_restored(loader: Batches) -> Iterator[None]:
    """Keep epochs inside the block from changing the loader's later shuffles."""
    generator = loader_option(loader, "generator")
    state = generator and generator.get_state()
    try:
        yield
    finally:
        if generator:
            generator.set_state(state)


def draws_in_an_epoch(loader: Any) -> list[float]:
    """Count how often an epoch gives each sample of :func:`datasets_behind`."""
    sampler = getattr(loader, "sampler", None)
    if type(sampler) is WeightedRandomSampler and sampler.replacement:
        return (sampler.weights * len(sampler) / sampler.weights.sum()).tolist()
    if isinstance(loader, DataLoader):  # a copy, since a sampler may have a state
        memo = {id(loader.dataset): loader.dataset}
        loader = copy(loader)
        vars(loader)["batch_sampler"] = deepcopy(loader.batch_sampler, memo)
    draws = [0.0] * sum(map(len, datasets_behind(loader) or ()))
    with own_randomness(), generator_restored(loader):
        for batch in islice(epoch_of_indices(loader), len(loader)):
            for index in batch:
                draws[index] += 1
    return draws


def serves_only(loader: Any, data: Any) -> bool:
    """Tell whether the loader gives ``data`` with no sampling of the user's own."""
    if is_stock_balanced(loader):
        return sum(map(len, loader.datasets)) == len(data)
    plain_samplers = (RandomSampler, SequentialSampler, DistributedSampler)
    if type(loader) is DataLoader:
        return loader.dataset is data and type(loader.sampler) in plain_samplers
    return type(loader) is SingleDatasetDataLoader and loader.datasets[0] is data


class StandIn:
    """Gives batches in place of a loader, whose attributes it has."""

    def __init__(self, loader: Batches) -> None:
        self._loader: Any = loader

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)


def behind_stand_ins(loader: Batches) -> Batches:
    """Give the loader that the strategy, or another plugin, made."""
    return behind_stand_ins(loader._loader) if isinstance(loader, StandIn) else loader


class Served(StandIn):
    """Reads the batches in its own way.

    :param order: the indices of each batch. By default the loader chooses them.
    """

    def __init__(
        self, loader: Batches, read: Callable[[Any], Any], order: Any = None
    ) -> None:
        super().__init__(loader)
        self._read, self._order = read, order

    def __len__(self) -> int:
        return len(self._loader if self._order is None else self._order)

    def __iter__(self) -> Iterator[Batch]:
        return map(self._read, self._order or epoch_of_indices(self._loader))


class Cycled(StandIn):
    """A fixed number of batches, from as many epochs of a loader as that takes."""

    def __init__(self, loader: Iterable[Any], steps: int) -> None:
        super().__init__(loader)
        self._steps = steps

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[Batch]:
        return islice(
            chain.from_iterable(repeat(self._loader, self._steps)), self._steps
        )
