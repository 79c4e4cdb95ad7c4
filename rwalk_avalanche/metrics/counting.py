"""Counting right answers on one experience."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._base.labels import (
    Heads,
    NoClassesError,
    TaskClass,
    class_labels,
    class_table,
    head_rows,
    is_cross_entropy,
)
from .._base.types import Criterion, Output, Targets


class Tally:
    """The samples seen, and those of them that were right.

    :param classes: the (head, label) that predictions are made among, or None for all.
    :param criterion: says what a single output means.
    :param most_samples: later ones are a loader's padding, and do not count.
    :param only: the (head, label) of the samples that count, or None for all.
    """

    def __init__(
        self,
        classes: Iterable[TaskClass] | None,
        criterion: Criterion | None,
        most_samples: int | None,
        only: Iterable[TaskClass] | None = None,
    ) -> None:
        self._allowed = None if classes is None else dict.fromkeys(classes, True)
        self._criterion, self._most_samples = criterion, most_samples
        self._table: Tensor | None = None
        self.right: Any = 0
        self.seen: Any = 0
        self._only = None if only is None else set(only)
        self._offered = 0

    def add(self, output: Output, heads: Heads, targets: Targets) -> None:
        """Count a batch.

        :raises NoClassesError: if its targets or outputs do not name classes.
        """
        labels = class_labels(targets, self._criterion)
        right = self._predictions(output, heads, len(labels)) == labels
        counts = torch.ones_like(right)
        if self._only is not None:
            own_heads = torch.as_tensor(heads).expand(len(labels)).tolist()
            keys = zip(own_heads, labels.tolist())
            counts = right.new_tensor([key in self._only for key in keys])
        if self._most_samples is not None:
            counts[max(0, self._most_samples - self._offered) :] = False
        self._offered += len(right)
        self.right = self.right + (right & counts).sum()
        self.seen = self.seen + counts.sum()

    def _predictions(self, output: Output, heads: Heads, samples: int) -> Tensor:
        criterion = self._criterion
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
                allowed = self._table[head_rows(heads, self._table)]
                output = output.masked_fill(~allowed, -torch.inf)
            return output.argmax(1)
        if not output.is_floating_point():  # the strategy gives labels
            return output[:, 0]
        if isinstance(criterion, nn.BCELoss) or criterion is F.binary_cross_entropy:
            return (output[:, 0] > 0.5).long()
        is_function = criterion is F.binary_cross_entropy_with_logits
        if isinstance(criterion, nn.BCEWithLogitsLoss) or is_function:
            return (output[:, 0] > 0).long()
        if is_cross_entropy(criterion):  # a head that has one class so far
            return output.argmax(1)
        raise NoClassesError(
            "a single output names a class only under BCEWithLogitsLoss or BCELoss"
        )
