"""For one sample, the terms whose squared gradients add up to its Fisher."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def is_cross_entropy(criterion: Any) -> bool:
    """Whether the criterion is torch's own softmax cross-entropy."""
    if isinstance(criterion, nn.Module):
        return type(criterion).forward is nn.CrossEntropyLoss.forward
    return criterion is F.cross_entropy


def is_classification(output: Any, target: Any) -> bool:
    """Whether there is a row of logits and one integer label for each sample."""
    if not isinstance(output, Tensor) or not isinstance(target, Tensor):
        return False
    has_classes = output.ndim == 2 and output.shape[1] > 1
    return has_classes and target.ndim == 1 and not target.is_floating_point()


def log_likelihood(logits: Tensor, labels: Tensor) -> Tensor:
    """log p(y | x) of the first sample: the one term of the empirical Fisher."""
    label = labels[:1].long()
    log_p = logits[0].log_softmax(0).gather(0, label.clamp(min=0))
    return torch.where(label >= 0, log_p, 0)  # a negative label is one to ignore


def expected_terms(output: Any, target: Any, criterion: Any) -> Tensor:
    """The first sample's terms of the exact Fisher, a mean over y ~ p(y | x)."""
    if is_classification(output, target) or is_cross_entropy(criterion):
        log_p = output[0].log_softmax(0)  # √p(c)·log p(c) for each class, and pixel
        weight = (log_p.detach() / 2).exp()
        return (weight * torch.where(weight == 0, 0, log_p)).flatten()
    if isinstance(criterion, nn.BCEWithLogitsLoss):  # √(p(1 − p))·z for each logit z
        p = output[0].detach().sigmoid()
        return ((p * (1 - p)).sqrt() * output[0]).flatten()
    if isinstance(criterion, nn.MSELoss):  # a Gaussian of unit variance
        return output[0].flatten()
    raise ValueError(
        f'fisher="exact" needs class labels, BCEWithLogitsLoss or MSELoss, and the '
        f'loss is {criterion!r}: fisher="empirical" works with any loss and targets'
    )
