"""Serving batches by indexing tensors, in place of loading one sample at a time."""

from __future__ import annotations

import warnings
from typing import Any, Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.distributed import DistributedHelper

from .._avalanche.callback_order import OrderFreePlugin, runs_first, runs_last
from .._avalanche.decoded import CannotDecodeError, Decoded, Decoder
from .._avalanche.experiences import tasks_in_training
from .._avalanche.loaders import (
    Cycled,
    collate_for,
    collate_of,
    datasets_behind,
    epoch_of_indices,
    serves_only,
)
from .._avalanche.strategies import Strategy, device_of
from ..core.checks import check_count


class InMemoryPlugin(OrderFreePlugin):
    """Decodes each experience once, and then serves its batches from tensors.

    The strategy's loader, or that of a plugin such as ``ReplayPlugin``, still chooses
    the samples of each batch, so the results are the same as without this plugin.
    Exemplar selection and the per-sample Fisher use the decoded samples too, and so do
    other strategies on the same benchmark.

    Data that cannot be kept, as under a random transform, goes on coming from its
    loader, with a warning.

    :param augment: a function from the inputs of a training batch to new inputs, such
        as :func:`random_warp`. A batch that is a mapping is given to it whole.
    :param steps: makes an epoch this many full batches for each task, drawn from one
        shuffle of the training data after another.
    :param max_bytes: the most decoded data to keep, by default 4 GiB. More is refused
        before it is loaded.

    Example::

        plugins = [RWalkPlugin(), ExemplarReplayPlugin(10), InMemoryPlugin()]
        make_strategy(plugins=plugins).train(benchmark.train_stream)
    """

    def __init__(
        self,
        augment: Callable[[Any], Any] | None = None,
        *,
        steps: int | None = None,
        max_bytes: int = 2**32,
    ) -> None:
        super().__init__()
        if augment is not None and not callable(augment):
            raise ValueError(f"augment must be a function of a batch, got {augment!r}")
        self.augment = augment
        self.steps = None if steps is None else check_count("steps", steps, low=1)
        self.max_bytes = check_count("max_bytes", max_bytes, low=1)
        self._decoder = Decoder()
        self._warned: set[str] = set()

    @runs_last
    def before_training_exp(
        self, strategy: Strategy, *args: Any, **kwargs: Any
    ) -> None:
        """Serve the training batches from memory."""
        loader, data = strategy.dataloader, strategy.adapted_dataset
        if self.steps is None or not len(data):
            strategy.dataloader = self._from_memory(strategy, loader)
            return
        steps = self.steps * len(tasks_in_training(strategy))
        if not serves_only(loader, data):
            strategy.dataloader = Cycled(self._from_memory(strategy, loader), steps)
            return
        decoded = self._decode(strategy, loader, [data])
        collate = collate_of(loader) or collate_for(strategy, data)
        fetch = decoded.batch if decoded else _Fetcher(data, collate)
        order = _Shuffles(len(data), strategy.train_mb_size, steps)
        strategy.dataloader = _Served(loader, fetch, order)

    def before_eval_exp(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        """Serve the evaluation batches from memory."""
        strategy.dataloader = self._from_memory(strategy, strategy.dataloader)

    @runs_first
    def before_training_iteration(
        self, strategy: Strategy, *args: Any, **kwargs: Any
    ) -> None:
        """Augment the batch."""
        if self.augment is None:
            return
        if isinstance(strategy.mbatch, Mapping):
            strategy.mbatch = self.augment(strategy.mbatch)
        else:
            strategy.mbatch = [self.augment(strategy.mbatch[0]), *strategy.mbatch[1:]]

    def _from_memory(self, strategy: Strategy, loader: Any) -> Any:
        decoded = self._decode(strategy, loader, datasets_behind(loader))
        return _Served(loader, decoded.batch) if decoded else loader

    def _decode(
        self, strategy: Strategy, loader: Any, datasets: Sequence[Any] | None
    ) -> Decoded | None:
        try:
            if not datasets or not all(
                isinstance(d, AvalancheDataset) for d in datasets
            ):
                raise CannotDecodeError(
                    f"{type(loader).__name__} makes its own batches"
                )
            if collate_of(loader) is not None:
                raise CannotDecodeError("the loader has a collate function of its own")
            if not any(map(len, datasets)):
                return None
            return self._decoder.decode(datasets, device_of(strategy), self.max_bytes)
        except CannotDecodeError as error:
            if str(error) not in self._warned:
                self._warned.add(str(error))
                advice = ". To augment from memory, use augment= in its place"
                warnings.warn(
                    f"InMemoryPlugin leaves some batches to their loader, which is "
                    f"slower: {error}{advice if 'random' in str(error) else ''}",
                    stacklevel=2,
                )
            return None

    def _decode_for_pass(self, strategy: Strategy, data: Any) -> Decoded | None:
        """Called by exemplar selection and the per-sample Fisher."""
        return self._decode(strategy, None, [data])


class _Served:
    """Stands in for a loader, whose attributes it has.

    :param order: the indices of each batch. By default the loader chooses them.
    """

    def __init__(
        self, loader: Any, fetch: Callable[[Any], Any], order: _Shuffles | None = None
    ) -> None:
        self._loader, self._fetch, self._order = loader, fetch, order

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader if self._order is None else self._order)

    def __iter__(self) -> Iterator[Any]:
        return map(self._fetch, self._order or epoch_of_indices(self._loader))


class _Fetcher:
    """Loads a batch one sample at a time."""

    def __init__(self, data: Any, collate: Callable[[list[Any]], Any]) -> None:
        self._data, self._collate = data, collate

    def __call__(self, indices: Sequence[int]) -> Any:
        return self._collate([self._data[int(index)] for index in indices])


class _Shuffles:
    """Full batches of indices, from successive shuffles of this rank's samples."""

    def __init__(self, samples: int, batch_size: int, steps: int) -> None:
        first = DistributedHelper.rank % samples
        self._own = np.arange(first, samples, DistributedHelper.world_size)
        self._batch_size, self._steps = batch_size, steps

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[np.ndarray]:
        own, size = self._own, self._batch_size
        queue = own[:0]
        for _ in range(self._steps):
            if len(queue) < size:
                needed = -((len(queue) - size) // len(own))
                orders = (torch.randperm(len(own)).numpy() for _ in range(needed))
                queue = np.concatenate([queue, *(own[order] for order in orders)])
            yield queue[:size]
            queue = queue[size:]
