"""Offsets on the logits and weights on the samples, seen by training losses alone."""

from __future__ import annotations

import operator
import warnings
from copy import copy
from typing import Any, Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .._avalanche.callback_order import OrderFreePlugin, runs_first, runs_last
from .._avalanche.labels import TaskClass
from .._avalanche.strategies import (
    Strategy,
    criterion_of,
    install_criterion,
    installed_criterion,
    is_multi_task,
)
from ..core.likelihood import is_classification, is_cross_entropy


def head_rows(strategy: Strategy, table: Tensor) -> Tensor | int:
    """Each sample's row in a :func:`class_table`: its task label, or 0 for one head."""
    if not is_multi_task(strategy.model):
        return 0
    tasks, last = strategy.mb_task_id, len(table) - 1
    return min(tasks, last) if isinstance(tasks, int) else tasks.long().clamp(max=last)


def by_head(classes: Iterable[TaskClass], model: nn.Module) -> list[TaskClass]:
    """(head, label) for each (task, label): a single head is shared by all tasks."""
    multi_task = is_multi_task(model)
    return [(task if multi_task else 0, label) for task, label in classes]


def class_table(values: dict[TaskClass, Any], fill: Any, logits: Tensor) -> Tensor:
    """``values`` as a matrix with a column for each logit, on the logits' device.

    A last row of ``fill`` stands for the heads that ``values`` does not know.
    """
    heads, width = 2 + max((head for head, _ in values), default=0), logits.shape[1]
    rows = [[fill] * width for _ in range(heads)]
    for (head, label), value in values.items():
        if 0 <= label < width:
            rows[head][label] = value
    precise = torch.promote_types(logits.dtype, torch.float32)
    dtype = precise if isinstance(fill, float) else None
    on_cpu = torch.tensor(rows, dtype=dtype, device="cpu")
    return on_cpu if logits.is_cpu else on_cpu.to(logits.device, non_blocking=True)


def has_sample_losses(criterion: Any) -> bool:
    """Whether the criterion can be made to give one loss for each sample."""
    reduction = getattr(criterion, "reduction", None)
    torch_loss = isinstance(criterion, nn.modules.loss._Loss)
    return criterion is F.cross_entropy or (torch_loss and reduction in ("mean", "sum"))


class LossShaper(OrderFreePlugin):
    """Stands in for the strategy's criterion while an experience trains.

    Plugins that call that criterion, such as EWC, GEM and MIR, get the same loss as
    the step. ``strategy.mb_output`` and evaluation never change.
    """

    def _offset(self, strategy: Strategy, logits: Tensor, y: Tensor) -> Tensor | None:
        """What to add to the logits. −inf takes a class out."""
        return None

    def _weights(self, strategy: Strategy, logits: Tensor, y: Tensor) -> Tensor | None:
        """What to multiply each sample's loss by."""
        return None

    def _shapes_loss(self) -> bool:
        return True

    def _stand_in(self, strategy: Strategy) -> None:
        installed = installed_criterion(strategy)
        if self._shapes_loss() and not isinstance(installed, _ShapedLoss):
            install_criterion(strategy, _ShapedLoss(strategy, installed))

    @runs_first
    def before_training_iteration(
        self, strategy: Strategy, *args: Any, **kwargs: Any
    ) -> None:
        """Stand in for the criterion, if an evaluation has ended that."""
        self._stand_in(strategy)

    @runs_last
    def after_forward(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        """The next call of the criterion is for the step's own batch."""
        if self._shapes_loss():
            self._stand_in(strategy)
            installed_criterion(strategy).begin_step()

    @runs_first
    def before_backward(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        """Refuse a strategy whose loss went past the criterion."""
        shaped = installed_criterion(strategy)
        if isinstance(shaped, _ShapedLoss) and shaped.end_step() == 0:
            raise ValueError(
                f"{type(self).__name__} cannot change this loss: "
                f"{type(strategy).__name__} does not compute it with the criterion "
                f"that it was given"
            )

    def before_eval(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        """Give the user's criterion back."""
        install_criterion(strategy, criterion_of(strategy))

    def _experience_ended(self, strategy: Strategy) -> None:
        install_criterion(strategy, criterion_of(strategy))


def _shapers(strategy: Strategy) -> list[LossShaper]:
    plugins = getattr(strategy, "plugins", ())  # isinstance is slow on Avalanche's ABCs
    return [plugin for plugin in plugins if LossShaper in type(plugin).__mro__]


def shaped_logits(strategy: Strategy, logits: Tensor, y: Tensor) -> Tensor:
    """The logits with all that the strategy's plugins add to them in the loss."""
    offsets = (
        shaper._offset(strategy, logits, y.long()) for shaper in _shapers(strategy)
    )
    for offset in [offset for offset in offsets if offset is not None]:
        logits = logits + offset
    return logits


class _ShapedLoss:
    """The user's criterion, with its attributes, on shaped logits."""

    stands_in_for: Any
    strategy: Strategy
    calls_in_step: int | None = None  # None except while the step computes its loss

    def __init__(self, strategy: Strategy, criterion: Any) -> None:
        vars(self).update(stands_in_for=criterion, strategy=strategy)

    def begin_step(self) -> None:
        vars(self)["calls_in_step"] = 0

    def end_step(self) -> int | None:
        """How often the step has called the criterion."""
        return vars(self).pop("calls_in_step", None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stands_in_for, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.stands_in_for, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, (
            [self.stands_in_for],
            0,
        )  # a copy is the user's criterion

    def __call__(self, logits: Tensor, y: Tensor) -> Tensor:
        strategy, criterion = self.strategy, self.stands_in_for
        if self.calls_in_step is not None:
            vars(self)["calls_in_step"] += 1
        elif is_multi_task(strategy.model):
            warnings.warn(
                "another plugin, such as EWCPlugin, GEMPlugin, AGEMPlugin or "
                "MIRPlugin, computes a loss without saying each sample's task. With a "
                "multi-task model, that loss has only the heads' own masking.",
                stacklevel=1,
            )
            return criterion(logits, y)
        return shaped_loss(strategy, criterion, logits, y)


def shaped_loss(
    strategy: Strategy, criterion: Any, logits: Tensor, y: Tensor
) -> Tensor:
    """The criterion, with all the offsets and weights of the strategy's plugins."""
    if not is_classification(logits, y):
        raise ValueError(
            "masking and mixing need logits of shape (batch, classes) and integer "
            "labels; with other targets, use mixing='pooled' and no mask"
        )
    found = (
        shaper._weights(strategy, logits, y.long()) for shaper in _shapers(strategy)
    )
    weights = [weight for weight in found if weight is not None]
    logits = shaped_logits(strategy, logits, y)
    smoothed = getattr(criterion, "label_smoothing", 0) and is_cross_entropy(criterion)
    if not weights and not smoothed:
        return criterion(logits, y)
    y = y.long()
    if criterion is F.cross_entropy:
        criterion = nn.CrossEntropyLoss()
    if smoothed:
        losses = _smoothed_losses(criterion, logits, y)
    else:
        unreduced = copy(criterion)
        unreduced.reduction = "none"
        losses = unreduced(logits, y)
    for weight in weights:
        losses = losses * weight
    if criterion.reduction != "mean":
        return losses.sum() if criterion.reduction == "sum" else losses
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
