"""Offsets on the logits and weights on the samples, seen by the training loss alone."""

from __future__ import annotations

from copy import copy
from typing import Any, Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .experiences import Pair
from .ordering import OrderFreePlugin
from .parameters import is_multi_task


def head_of(strategy: Any, rows: Tensor) -> Tensor | int:
    """Each sample's row in a :func:`table`: its task label, or 0 for a single head."""
    if not is_multi_task(strategy.model):
        return 0
    return strategy.mb_task_id.clamp(max=len(rows) - 1)


def by_head(classes: Iterable[Pair], model: nn.Module) -> list[Pair]:
    """(head, label) for each (task, label): a single head is shared by all tasks."""
    multi_task = is_multi_task(model)
    return [(task if multi_task else 0, label) for task, label in classes]


def table(values: dict[Pair, Any], fill: Any, logits: Tensor) -> Tensor:
    """``values`` as a matrix with a column for each logit, on the logits' device.

    A last row of ``fill`` stands for the heads that ``values`` does not know.
    """
    rows = 2 + max((row for row, _ in values), default=0)
    dtype = _precise(logits) if isinstance(fill, float) else None
    result = torch.full((rows, logits.shape[1]), fill, dtype=dtype)
    for (row, label), value in values.items():
        if 0 <= label < logits.shape[1]:
            result[row, label] = value
    return result.to(logits.device, non_blocking=True)


def _precise(logits: Tensor) -> torch.dtype:
    return torch.promote_types(logits.dtype, torch.float32)


def is_cross_entropy(criterion: Any) -> bool:
    """Whether the criterion is torch's own softmax cross-entropy."""
    if isinstance(criterion, nn.Module):
        return type(criterion).forward is nn.CrossEntropyLoss.forward
    return criterion is F.cross_entropy


def has_sample_losses(criterion: Any) -> bool:
    """Whether the criterion can be made to give one loss for each sample."""
    reduction = getattr(criterion, "reduction", None)
    torch_loss = isinstance(criterion, nn.modules.loss._Loss)
    return criterion is F.cross_entropy or (torch_loss and reduction in ("mean", "sum"))


class LossShaper(OrderFreePlugin):
    """Stands a :class:`_ShapedLoss` in for the criterion while the loss is computed.

    ``strategy.mb_output`` never changes, and no other callback sees the stand-in.
    """

    def _offset(self, strategy: Any, logits: Tensor, y: Tensor) -> Tensor | None:
        """What to add to the logits. −inf takes a class out."""
        return None

    def _weights(self, strategy: Any, logits: Tensor, y: Tensor) -> Tensor | None:
        """What to multiply each sample's loss by."""
        return None

    def _shapes_loss(self) -> bool:
        return True

    def _last_after_forward(self, strategy: Any, **kwargs: Any) -> None:
        if self._shapes_loss() and not isinstance(strategy._criterion, _ShapedLoss):
            strategy._criterion = _ShapedLoss(strategy)

    def _first_before_backward(self, strategy: Any, **kwargs: Any) -> None:
        shaped = _restore_criterion(strategy)
        if shaped is not None and not shaped.called:
            raise ValueError(
                f"{type(self).__name__} cannot change this loss: "
                f"{type(strategy).__name__} does not compute it with the criterion "
                f"that it was given"
            )

    def _first_before_training(self, strategy: Any, **kwargs: Any) -> None:
        super()._first_before_training(strategy)
        _restore_criterion(strategy)

    def _first_before_eval(self, strategy: Any, **kwargs: Any) -> None:
        _restore_criterion(strategy)


def _restore_criterion(strategy: Any) -> _ShapedLoss | None:
    shaped = strategy._criterion
    if not isinstance(shaped, _ShapedLoss):
        return None
    strategy._criterion = shaped.criterion
    return shaped


def _shapers(strategy: Any) -> list[LossShaper]:
    return [p for p in getattr(strategy, "plugins", ()) if isinstance(p, LossShaper)]


def logit_offset(strategy: Any, logits: Tensor, y: Tensor) -> Tensor:
    """All that the strategy's plugins add to these logits in the training loss."""
    total = torch.zeros_like(logits, dtype=_precise(logits))
    for shaper in _shapers(strategy):
        offset = shaper._offset(strategy, logits, y)
        if offset is not None:
            total = total + offset
    return total


class _ShapedLoss:
    def __init__(self, strategy: Any) -> None:
        self.strategy = strategy
        self.criterion = strategy._criterion
        self.called = False

    def __call__(self, logits: Tensor, y: Tensor) -> Tensor:
        self.called = True
        if logits.ndim != 2 or y.ndim != 1 or y.is_floating_point():
            raise ValueError(
                f"masking and mixing need logits of shape (batch, classes) and integer "
                f"labels, got {tuple(logits.shape)} and {y.dtype} {tuple(y.shape)}"
            )
        strategy, criterion = self.strategy, self.criterion
        found = (shaper._weights(strategy, logits, y) for shaper in _shapers(strategy))
        weights = [w for w in found if w is not None]
        logits = logits + logit_offset(strategy, logits, y)
        smoothing = getattr(criterion, "label_smoothing", 0)
        smoothed = smoothing > 0 and is_cross_entropy(criterion)
        if not weights and not smoothed:
            return criterion(logits, y)
        if criterion is F.cross_entropy:
            criterion = nn.CrossEntropyLoss()
        if smoothed:
            losses = _smoothed_losses(criterion, logits, y)
        else:
            each = copy(criterion)
            each.reduction = "none"
            losses = each(logits, y)
        for weight in weights:
            losses = losses * weight
        if criterion.reduction == "sum":
            return losses.sum()
        if isinstance(criterion, (nn.CrossEntropyLoss, nn.NLLLoss)):
            counted = y != criterion.ignore_index
            share = 1 if criterion.weight is None else criterion.weight[y * counted]
            return losses.sum() / (counted * share).sum()  # torch's own mean
        return losses.mean()


def _smoothed_losses(criterion: Any, logits: Tensor, y: Tensor) -> Tensor:
    """Cross-entropy whose label smoothing is spread over the classes still in."""
    out = logits.isneginf()
    log_p = logits.log_softmax(1).masked_fill(out, 0)
    weight, ignored = criterion.weight, criterion.ignore_index
    hit = F.nll_loss(log_p, y, weight, ignore_index=ignored, reduction="none")
    spread = -(log_p if weight is None else log_p * weight).sum(1) / (~out).sum(1)
    return torch.lerp(hit, spread * (y != ignored), criterion.label_smoothing)
