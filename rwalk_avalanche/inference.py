"""Extra passes over a dataset that leave the model and the strategy as they were."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Iterator, Sequence

import torch
from avalanche.models import avalanche_forward
from torch import Tensor, nn
from torch.utils.data import DataLoader

from .experiences import group_indices, task_labels
from .parameters import is_multi_task, unwrap

_DEFAULT_BATCH_SIZE = 256  # for an Agent, which has no batch size


@contextmanager
def evaluating(strategy: Any) -> Iterator[nn.Module]:
    """Put the bare model in eval mode, and let :func:`batches` set ``mbatch``."""
    model = strategy.model
    modes = [(module, module.training) for module in model.modules()]
    before = {k: v for k, v in vars(strategy).items() if k in ("model", "mbatch")}
    try:
        # Not setattr, on which an Agent registers the model once more.
        vars(strategy)["model"] = unwrap(model).eval()
        yield strategy.model
    finally:
        vars(strategy).pop("mbatch", None)
        vars(strategy).update(before)
        for module, mode in modes:
            module.training = mode


def batch_size(strategy: Any) -> int:
    """The largest batch that the strategy is known to have room for."""
    sizes = [getattr(strategy, k, None) for k in ("eval_mb_size", "train_mb_size")]
    return max(filter(None, sizes), default=_DEFAULT_BATCH_SIZE)


def batches(strategy: Any, data: Any, size: int) -> Iterator[Sequence[int]]:
    """Load each batch into ``strategy.mbatch`` and yield the indices of its samples.

    Evaluation transforms apply. A multi-task model gets one task a batch. The global
    random state is not used.
    """
    tasks = task_labels(data) if is_multi_task(strategy.model) else [0] * len(data)
    chunks = [
        indices[start : start + size]
        for indices in group_indices(tasks).values()
        for start in range(0, len(indices), size)
    ]
    loader = DataLoader(
        data.eval(),
        batch_sampler=chunks,
        collate_fn=data.collate_fn,
        generator=torch.Generator(),
    )
    device = next(strategy.model.parameters()).device
    for indices, batch in zip(chunks, loader):
        strategy.mbatch = batch
        if hasattr(strategy, "_unpack_minibatch"):
            strategy._unpack_minibatch()
        else:
            strategy.mbatch = [part.to(device) for part in batch]
        yield indices


def labels(strategy: Any) -> Tensor:
    """The class labels of ``strategy.mbatch``."""
    return strategy.mb_y if hasattr(strategy, "mb_y") else strategy.mbatch[1]


def predict(strategy: Any) -> Tensor:
    """The logits of ``strategy.mbatch``, through a custom ``forward`` if there is one.

    The stock ``forward`` is passed over: between experiences it omits task labels.
    """
    forward = getattr(strategy, "forward", None)
    if forward and getattr(forward, "__qualname__", "") != "SupervisedProblem.forward":
        return forward()
    x = strategy.mb_x if hasattr(strategy, "mb_x") else strategy.mbatch[0]
    if not is_multi_task(strategy.model):
        return strategy.model(x)
    return avalanche_forward(strategy.model, x, strategy.mbatch[-1])
