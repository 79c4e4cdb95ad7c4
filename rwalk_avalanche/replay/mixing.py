"""What the replay plugins share: when they remember, and how they mix classes."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections import Counter
from typing import Any, Mapping

import torch
from torch import Tensor

from .._avalanche.callback_order import runs_first
from .._avalanche.experiences import ends_task
from .._avalanche.labels import TaskClass
from .._avalanche.strategies import Strategy, criterion_of
from ..core.checks import check_choice
from ..core.likelihood import is_cross_entropy
from ..core.parameters import weights_fingerprint
from ..plugins.loss_shaping import (
    LossShaper,
    by_head,
    class_table,
    has_sample_losses,
    head_rows,
)

MIXINGS = ("logit-adjusted", "weighted", "pooled")


class ClassMixer(LossShaper):
    """Remembers each task, and makes up in the loss for how often each class trains."""

    _remembered_with: Any = None  # the weights, and the contents before that

    def __init__(self, mixing: str) -> None:
        super().__init__()
        self.mixing = check_choice("mixing", mixing, MIXINGS)
        self._counts: dict[TaskClass, float] = {}  # by head and label
        self._table: Tensor | None = None
        self._parts = 0  # of the task, if it comes in parts

    @abstractmethod
    def _remember(self, strategy: Strategy) -> None:
        """Add the task that has just ended to the contents."""

    @abstractmethod
    def _contents(self) -> Any:
        """All that :meth:`_remember` replaces."""

    @abstractmethod
    def _set_contents(self, contents: Any) -> None:
        """Go back to what :meth:`_contents` returned."""

    @runs_first
    def after_training_exp(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        """At the end of a task, remember it."""
        self._stand_in(strategy)
        if ends_task(strategy.experience, self._parts):
            contents = self._contents()
            self._remember(strategy)
            self._remembered_with = weights_fingerprint(strategy.model), contents

    def _experience_ended(self, strategy: Strategy) -> None:
        """Remember it again if another plugin has changed the weights since."""
        super()._experience_ended(strategy)
        earlier, self._remembered_with = self._remembered_with, None
        if earlier and earlier[0] != weights_fingerprint(strategy.model):
            self._set_contents(earlier[1])
            self._remember(strategy)

    def before_training(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        """Refuse a criterion that the mixing does not work with."""
        criterion = criterion_of(strategy)
        if self.mixing == "logit-adjusted" and not is_cross_entropy(criterion):
            needed = "class labels, and torch.nn.CrossEntropyLoss"
        elif self.mixing == "weighted" and not has_sample_losses(criterion):
            needed = "a torch.nn loss whose reduction is 'mean' or 'sum'"
        else:
            return
        raise ValueError(
            f"mixing={self.mixing!r} needs {needed} as the criterion, got "
            f"{criterion!r}; mixing='pooled' works with any"
        )

    def _shapes_loss(self) -> bool:
        return self.mixing != "pooled"

    def _set_counts(
        self, strategy: Strategy, counts: Mapping[TaskClass, float]
    ) -> None:
        """Say how many samples of each (task, label) the experience will train on."""
        merged: Any = Counter()
        for key, count in zip(by_head(counts, strategy.model), counts.values()):
            merged[key] += count
        self._counts, self._table = merged, None
        self._stand_in(strategy)

    def _lookup(self, logits: Tensor) -> Tensor:
        """The offset, or the weight, of each (head, label)."""
        known, counts = self._table, self._counts
        if known is None or known.shape[1] != logits.shape[1]:
            if self.mixing == "weighted":
                weights = {key: max(counts.values()) / n for key, n in counts.items()}
                known = class_table(weights, 1.0, logits)
            else:
                offsets = {key: math.log(n) for key, n in counts.items()}
                known = class_table(offsets, -math.inf, logits)
        self._table = known.to(logits.device)
        return self._table

    def _offset(self, strategy: Strategy, logits: Tensor, y: Tensor) -> Tensor | None:
        if self.mixing != "logit-adjusted" or not self._counts:
            return None
        known = self._lookup(logits)
        offset = known[head_rows(strategy, known)]
        # A label that the pool lacks, which another plugin may add, counts once.
        own = torch.arange(logits.shape[1], device=y.device) == y[:, None]
        return torch.where(own, offset.nan_to_num(neginf=0), offset)

    def _weights(self, strategy: Strategy, logits: Tensor, y: Tensor) -> Tensor | None:
        if self.mixing != "weighted":
            return None
        known = self._lookup(logits)
        return known[head_rows(strategy, known), y.clamp(min=0)]
