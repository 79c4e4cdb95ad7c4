"""The per-sample Fisher of a strategy's current task, under that strategy's loss."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from avalanche.distributed import DistributedHelper
from torch import Tensor

from .._avalanche.experiences import is_part_of_task, whole_task
from .._avalanche.extra_passes import BatchReader, batch_targets, evaluating, predict
from .._avalanche.strategies import (
    Strategy,
    criterion_of,
    install_criterion,
    is_multi_task,
    overrides,
)
from ..core.fisher import per_sample_fisher
from ..core.likelihood import (
    expected_terms,
    is_classification,
    is_cross_entropy,
    log_likelihood,
)
from .loss_shaping import shaped_logits


def fisher_of_task(
    strategy: Strategy, exact: bool, samples: int, seed: int
) -> dict[str, Tensor]:
    """The Fisher on random samples of the data that is training, exemplars included.

    :param exact: take the expectation over y ~ p(y | x), in place of the true target.
    """
    data = strategy.adapted_dataset
    if is_part_of_task(strategy.experience):
        data = whole_task(strategy.experience).dataset
    order = torch.randperm(len(data), generator=torch.Generator().manual_seed(seed))
    share = order[:samples][DistributedHelper.rank :: DistributedHelper.world_size]
    reader = BatchReader(strategy, data.subset(share.tolist()))
    criterion = criterion_of(strategy)
    softmax_loss = is_cross_entropy(criterion) and not overrides(strategy, "criterion")

    def load(indices: Sequence[int]) -> Any:
        batch = reader.load(indices)
        if is_multi_task(strategy.model) and isinstance(batch, list):
            # With the task as an int, a narrow head is not padded with zeros.
            return [*batch[:-1], int(strategy.mb_task_id[0])]
        return batch

    def forward(batch: Any) -> Any:
        strategy.mbatch = batch
        return predict(strategy)

    def terms(batch: Any, output: Any) -> Tensor:
        # A strategy with a loss of its own may have no targets at all.
        targets = _targets_if_any(strategy)
        has_classes = is_classification(output, targets)
        if has_classes:
            output = shaped_logits(strategy, output, targets)
        if exact:
            return expected_terms(output, targets, criterion)
        if has_classes and softmax_loss:
            return log_likelihood(output, targets)
        strategy.mb_output = output
        return strategy.criterion().mean()[None]

    with evaluating(strategy) as model:
        install_criterion(strategy, criterion)
        return per_sample_fisher(
            model,
            load,
            forward,
            terms,
            reader.chunks(),
            stackable=reader.stackable,
            distributed=DistributedHelper.is_distributed,
        )


def _targets_if_any(strategy: Strategy) -> Any:
    try:
        return batch_targets(strategy)
    except LookupError:
        return None
