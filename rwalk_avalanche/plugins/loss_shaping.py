"""Offsets on the logits and weights on the samples, seen by training losses alone."""

from __future__ import annotations

import operator
from copy import copy
from typing import Any

import torch
from avalanche.training.losses import MaskedCrossEntropy
from torch import Tensor, nn
from torch.nn import functional as F

from .._avalanche.callback_order import OrderFreePlugin, runs_first, runs_last
from .._avalanche.strategies import (
    Strategy,
    criterion_of,
    heads_of_batch,
    install_criterion,
    installed_criterion,
    is_multi_task,
)
from .._base.hooks import Hook
from .._base.labels import Heads, is_classification, is_cross_entropy
from .._base.outputs import OutputForm
from .._base.parameters import unwrap
from .._base.types import Criterion

# A criterion that is not torch's may multiply −inf by 0, or take the logarithm of a
# softmax. So it gets a masked logit this far below the largest, which is as good.
_MASK_DEPTH = 50


def is_likelihood_loss(criterion: Criterion) -> bool:
    """Tell whether the criterion is cross-entropy in another form than torch's."""
    kinds = nn.NLLLoss, MaskedCrossEntropy
    return criterion is F.nll_loss or type(criterion) in kinds


def has_sample_losses(criterion: Criterion) -> bool:
    """Tell whether the criterion can be made to give one loss for each sample."""
    reduction = getattr(criterion, "reduction", None)
    torch_loss = isinstance(criterion, nn.modules.loss._Loss)
    return criterion is F.cross_entropy or (torch_loss and reduction in ("mean", "sum"))


class LossShaper(OrderFreePlugin):
    """Stands in for the strategy's criterion while an experience trains.

    Plugins that call that criterion, such as EWC, GEM and MIR, get the same loss as
    the step. ``strategy.mb_output`` and evaluation never change.
    """

    def _offset(
        self, logits: Tensor, heads: Heads, y: Tensor, in_loss: bool
    ) -> Tensor | None:
        """Give what to add to the logits. −inf takes a class out.

        :param in_loss: False in the passes for a Fisher or for exemplars.
        """
        return None

    def _weights(self, logits: Tensor, heads: Heads, y: Tensor) -> Tensor | None:
        """Give what to multiply each sample's loss by."""
        return None

    def _shapes_loss(self) -> bool:
        return True

    def _wrap_criterion(self, strategy: Strategy) -> None:
        installed = installed_criterion(strategy)
        if self._shapes_loss() and not isinstance(installed, _ShapedLoss):
            install_criterion(strategy, _ShapedLoss(strategy, installed))

    @runs_first
    def before_training_iteration(self, strategy: Strategy, **kwargs: object) -> None:
        """Stand in for the criterion, if an evaluation has ended that."""
        self._wrap_criterion(strategy)

    @runs_last
    def after_forward(self, strategy: Strategy, **kwargs: object) -> None:
        """Note that the next call of the criterion is for the step's own batch."""
        if self._shapes_loss():
            self._wrap_criterion(strategy)
            installed_criterion(strategy).begin_step()

    @runs_first
    def before_backward(self, strategy: Strategy, **kwargs: object) -> None:
        """Refuse a strategy whose loss went past the criterion."""
        shaped = installed_criterion(strategy)
        if isinstance(shaped, _ShapedLoss) and shaped.end_step() == 0:
            raise ValueError(
                f"{type(self).__name__} cannot change this loss: "
                f"{type(strategy).__name__} does not compute it with the criterion "
                f"that it was given"
            )

    def before_eval(self, strategy: Strategy, **kwargs: object) -> None:
        """Give the user's criterion back."""
        _unwrap_criterion(strategy)

    def _experience_ended(self, strategy: Strategy) -> None:
        _unwrap_criterion(strategy)


def _unwrap_criterion(strategy: Strategy) -> None:
    if isinstance(shaped := installed_criterion(strategy), _ShapedLoss):
        shaped.stop_watching()
        install_criterion(strategy, shaped.stands_in_for)


def _shapers(strategy: Strategy) -> list[LossShaper]:
    plugins = getattr(strategy, "plugins", ())  # isinstance is slow on Avalanche's ABCs
    return [plugin for plugin in plugins if LossShaper in type(plugin).__mro__]


def shaped_logits(
    strategy: Strategy, outputs: Tensor, heads: Heads, y: Tensor, in_loss: bool
) -> Tensor:
    """Give the outputs with all that the strategy's plugins add to the logits."""
    found = (s._offset(outputs, heads, y.long(), in_loss) for s in _shapers(strategy))
    offsets = [offset for offset in found if offset is not None]
    takes_logits = not offsets or is_cross_entropy(criterion_of(strategy))
    form = OutputForm.LOGITS if takes_logits else OutputForm.of(outputs)
    for offset in offsets:
        outputs = form.shifted(outputs, offset)
    return outputs


class _ShapedLoss:
    """The user's criterion, with its attributes, on shaped logits."""

    stands_in_for: Any
    strategy: Strategy
    calls_in_step: int | None = None  # None except while the step computes its loss
    latest_tasks: Heads | None = None  # that a multi-task model was called with
    hook: Any = None

    def __init__(self, strategy: Strategy, criterion: Criterion) -> None:
        vars(self).update(stands_in_for=criterion, strategy=strategy)
        if is_multi_task(strategy.model):
            model, hook = unwrap(strategy.model), Hook(self._note_tasks)
            vars(self)["hook"] = model.register_forward_pre_hook(hook, with_kwargs=True)

    def _note_tasks(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        vars(self)["latest_tasks"] = args[1] if args[1:] else kwargs.get("task_labels")

    def stop_watching(self) -> None:
        if self.hook is not None:
            self.hook.remove()

    def begin_step(self) -> None:
        vars(self)["calls_in_step"] = 0

    def end_step(self) -> int | None:
        """Count the step's calls of the criterion."""
        return vars(self).pop("calls_in_step", None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stands_in_for, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.stands_in_for, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Copy and pickle as the user's criterion."""
        return operator.getitem, ([self.stands_in_for], 0)

    def __call__(self, logits: Tensor, y: Tensor) -> Tensor:
        strategy, criterion = self.strategy, self.stands_in_for
        if self.calls_in_step is not None:
            vars(self)["calls_in_step"] += 1
        if self.calls_in_step is not None or self.hook is None:
            return shaped_loss(strategy, criterion, logits, heads_of_batch(strategy), y)
        heads = self.latest_tasks  # another plugin calls, for a batch of its own
        if heads is None or (isinstance(heads, Tensor) and heads.numel() != len(y)):
            raise ValueError(
                "another plugin computes a loss on logits that are not those of the "
                "multi-task model's latest call, so their heads are unknown: use "
                "mixing='pooled' and no mask"
            )
        return shaped_loss(strategy, criterion, logits, heads, y)


def shaped_loss(
    strategy: Strategy, criterion: Any, logits: Tensor, heads: Heads, y: Tensor
) -> Tensor:
    """Apply the criterion, with the offsets and weights of the strategy's plugins."""
    has_one_output = isinstance(logits, Tensor) and logits.shape[1:] == (1,)
    if has_one_output and is_cross_entropy(criterion):  # a head of one class so far
        return criterion(logits, y)
    if not is_classification(logits, y):
        raise ValueError(
            "masking and mixing need logits of shape (batch, classes) and integer "
            "labels; with other targets, use mixing='pooled' and no mask"
        )
    found = (shaper._weights(logits, heads, y.long()) for shaper in _shapers(strategy))
    weights = [weight for weight in found if weight is not None]
    logits = shaped_logits(strategy, logits, heads, y, in_loss=True)
    if not is_cross_entropy(criterion):
        floor = logits.detach().amax(1, keepdim=True) - _MASK_DEPTH
        logits = torch.where(logits.isneginf(), floor, logits)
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
    """Compute cross-entropy whose label smoothing covers only unmasked classes."""
    out = logits.isneginf()
    log_p = logits.log_softmax(1).masked_fill(out, 0)
    weight, ignored = criterion.weight, criterion.ignore_index
    hit = F.nll_loss(log_p, y, weight, ignore_index=ignored, reduction="none")
    spread = -(log_p if weight is None else log_p * weight).sum(1) / (~out).sum(1)
    return torch.lerp(hit, spread * (y != ignored), criterion.label_smoothing)
