"""A random function of a batch, whose gradient has the Fisher as its covariance."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..likelihood import predict_with_likelihoods
from ..samples import Samples


def probe(samples: Samples, batch: object, classes: Tensor) -> tuple[Tensor, int]:
    """The function's value, and the number of predictions that it sums over.

    - A classifier's logits get the covariance diag(p) − p·pᵀ, with p uniform over the
      ``classes`` that the loss does not mask. The penalty is then the mean squared
      change of those logits, and does not vanish for a confident model.
    - Other uses of cross-entropy, BCE with logits and MSE get the exact Fisher.
    - Under any other loss, the penalty is the mean squared change of the outputs.
    """
    (logits, targets, _, _), likelihoods = predict_with_likelihoods(samples, batch)
    if likelihoods is None:
        terms, count = [_uniform_terms(samples, logits, targets, classes)], len(logits)
    elif likelihoods.terms:
        terms, count = likelihoods.terms, int(likelihoods.predictions)
    else:
        leaves = [leaf for leaf in tree_leaves(logits) if isinstance(leaf, Tensor)]
        terms = [leaf for leaf in leaves if leaf.is_floating_point()]
        count = sum(own.numel() for own in terms)
    signed = ((own * _signs(own)).sum() for own in terms)
    return sum(signed, torch.zeros(())), count


def _signs(like: Tensor) -> Tensor:
    """Drawn on the CPU, whose random state the pass restores."""
    return (
        torch.empty(like.shape, dtype=torch.int8)
        .random_(2)
        .mul_(2)
        .sub_(1)
        .to(like.device)
    )


def _uniform_terms(
    samples: Samples, logits: Tensor, labels: Tensor, classes: Tensor
) -> Tensor:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    is_held = torch.isin(torch.arange(logits.shape[1]), classes).to(logits.device)
    is_held = is_held & samples.adjusted(logits.detach(), labels).isfinite()
    is_held &= ~samples.unused_outputs(logits, None)
    p = is_held.to(logits) / is_held.sum(1, keepdim=True).clamp(min=1)
    logits = torch.where(is_held, logits, 0)
    return p.sqrt() * (logits - (p * logits).sum(1, keepdim=True))
