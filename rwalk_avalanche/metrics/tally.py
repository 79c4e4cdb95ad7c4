"""Counting right answers on one experience."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from .._avalanche.labels import NoClassesError, TaskClass, class_labels
from .._avalanche.loaders import unpadded_length
from .._avalanche.strategies import Strategy, criterion_of, from_all_ranks
from ..core.likelihood import is_cross_entropy
from ..plugins.loss_shaping import by_head, class_table, head_rows


class Tally:
    """Counts each sample once over all ranks.

    :param classes: the (task, label) that predictions are made among, or None for all.
    """

    def __init__(self, strategy: Strategy, classes: list[TaskClass] | None) -> None:
        self._allowed = None
        if classes is not None:
            self._allowed = dict.fromkeys(by_head(classes, strategy.model), True)
        self._table: Tensor | None = None
        self._right: Any = 0
        self._seen = 0
        self._own_samples = unpadded_length(strategy)  # the padding comes last

    def add(self, strategy: Strategy) -> None:
        """Count the current batch.

        :raises NoClassesError: if its targets or outputs do not name classes.
        """
        labels = class_labels(strategy.mb_y, criterion_of(strategy))
        right = self._predictions(strategy, len(labels)) == labels
        if self._own_samples is not None:
            right = right[: self._own_samples - self._seen]
        self._right = self._right + right.sum()
        self._seen += len(right)

    def _predictions(self, strategy: Strategy, samples: int) -> Tensor:
        output, criterion = strategy.mb_output, criterion_of(strategy)
        if (
            not isinstance(output, Tensor)
            or output.numel() % samples
            or output.ndim > 2
        ):
            raise NoClassesError("the output is not one row of logits for each label")
        output = output.reshape(samples, -1)  # a batch of one may have been squeezed
        if output.shape[1] > 1:
            if self._allowed is not None:
                if self._table is None:
                    self._table = class_table(self._allowed, False, output)
                allowed = self._table[head_rows(strategy, self._table)]
                output = output.masked_fill(~allowed, -torch.inf)
            return output.argmax(1)
        if not output.is_floating_point():  # the strategy gives labels
            return output[:, 0]
        if isinstance(criterion, (nn.BCEWithLogitsLoss, nn.BCELoss)):
            threshold = 0.5 if isinstance(criterion, nn.BCELoss) else 0
            return (output[:, 0] > threshold).long()
        if is_cross_entropy(criterion):  # a head that has one class so far
            return output.argmax(1)
        raise NoClassesError(
            "a single output names a class only under BCEWithLogitsLoss or BCELoss"
        )

    def accuracy(self) -> float | None:
        """The fraction right, or None if there was no sample."""
        right, seen = map(sum, zip(*from_all_ranks((int(self._right), self._seen))))
        return right / seen if seen else None
