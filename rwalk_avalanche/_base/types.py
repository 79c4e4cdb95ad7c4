"""Names for what users give this package, where torch has no type for it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeAlias

from torch import Tensor
from torch.utils.data import DataLoader, Dataset

# These take whatever form the user's dataset, collate function and model give them.
Sample: TypeAlias = Any  # such as (input, label), or a mapping
Batch: TypeAlias = Any
Output: TypeAlias = Any  # of a model: logits, or an object that has them
Targets: TypeAlias = Any

Criterion = Callable[[Output, Targets], Tensor]
Collate = Callable[[list[Sample]], Batch]
Batches = Iterable[Batch]  # a loader of torch's, of Avalanche's or of a user's
DatasetOrLoader = Dataset | DataLoader


class Indexable(Protocol):
    """A dataset with a length, whose samples can be taken by index."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Sample: ...
