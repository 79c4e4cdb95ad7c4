"""What a trained strategy carries from one task to the next."""

from __future__ import annotations

import warnings
from collections import Counter, deque
from collections.abc import Mapping

import numpy as np
import torch
from avalanche.benchmarks import CLExperience, CLScenario, CLStream
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.logging import BaseLogger
from avalanche.training.plugins import EvaluationPlugin
from avalanche.training.storage_policy import ExemplarsBuffer
from avalanche.training.templates import SupervisedTemplate
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, Dataset

from ..._base.no_trace import own_randomness
from ..._base.types import Indexable

# What any strategy has of the task or the batch that it saw last.
_PASSING = {"adapted_dataset", "dataloader", "mbatch", "mb_output", "loss"}
_NOT_THE_METHODS = (
    *(CLExperience, CLStream, CLScenario, DataLoader, BaseLogger, EvaluationPlugin),
    *(torch.optim.Optimizer, type, type(torch), type(lambda: None)),
)


def carried_bytes(strategy: SupervisedTemplate) -> int | None:
    """Count the bytes of its tensors and samples, without the model and optimizer.

    A stored sample counts as the model gets it, however its buffer keeps it. So two
    methods with one budget of samples have one number. It is None, with a warning, if a
    part cannot be read.
    """
    try:
        return _count_bytes(strategy)
    except Exception as error:  # a finished run must not be lost for this
        warnings.warn(f"the bytes carried are unknown: {error!r}", stacklevel=1)
        return None


def _count_bytes(strategy: SupervisedTemplate) -> int:
    model = strategy.model
    seen = {
        id(held): held for held in (strategy, *model.parameters(), *model.buffers())
    }
    waiting = [held for name, held in vars(strategy).items() if name not in _PASSING]
    total, viewed, room = 0, Counter[int](), dict[int, int]()
    while waiting:
        part = waiting.pop()
        kinds = type(part).__mro__  # some of Avalanche's classes refuse isinstance
        if (
            id(part) in seen
            or part is model
            or any(k in kinds for k in _NOT_THE_METHODS)
        ):
            continue
        seen[id(part)] = part
        if isinstance(part, Tensor):
            dense = part.coalesce().values() if part.is_sparse else part
            storage = dense.untyped_storage()
            viewed[storage.data_ptr()] += dense.nbytes
            room[storage.data_ptr()] = storage.nbytes()
        elif isinstance(part, np.ndarray):
            total += part.nbytes
        elif ExemplarsBuffer in kinds:
            waiting.append(part.buffer)
        elif (Dataset in kinds or AvalancheDataset in kinds) and hasattr(
            part, "__len__"
        ):
            total += _bytes_of_samples(part)
        elif isinstance(part, Mapping):
            waiting += part.values()
        elif isinstance(part, (list, tuple, set, deque)):
            waiting += part
        else:
            waiting += getattr(part, "__dict__", {}).values()
    # Views of one tensor count once, and a view of the data only as what it shows.
    return total + sum(min(viewed[key], room[key]) for key in room)


def _bytes_of_samples(dataset: Indexable) -> int:
    """Count a dataset's bytes, without single numbers, whose type is an accident."""
    with own_randomness():
        leaves = (leaf for i in range(len(dataset)) for leaf in tree_leaves(dataset[i]))
        arrays = (leaf for leaf in leaves if isinstance(leaf, (Tensor, np.ndarray)))
        return sum(leaf.nbytes for leaf in arrays if leaf.ndim)
