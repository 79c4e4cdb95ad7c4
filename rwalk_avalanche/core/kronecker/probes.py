"""A random function of a batch, whose gradient has the Fisher as its covariance."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..likelihood import predict_with_likelihoods
from ..samples import Samples


class Probe(NamedTuple):
    """The function's value for one batch.

    :ivar predictions: how many it sums over, such as samples or tokens.
    :ivar widths: the sizes of the axes that may hold the model's outputs.
    :ivar logit_variance: a classifier's, over its classes, summed over the batch.
    """

    value: Tensor
    predictions: int
    widths: set[int]
    logit_variance: Tensor | None


def probe(samples: Samples, batch: object, classes: Tensor | None) -> Probe:
    """Run the model on the batch, and weigh its outputs with random signs.

    - A classifier's logits get the covariance diag(p) − p·pᵀ, with p uniform over the
      ``classes`` (None for all) that the loss does not mask. The penalty is then the
      mean squared change of those logits, and does not vanish for a confident model.
    - Other uses of cross-entropy, BCE with logits and MSE get the exact Fisher.
    - Under any other loss, the penalty is the mean squared change of the outputs.
    """
    (logits, targets, _, _), likelihoods = predict_with_likelihoods(samples, batch)
    leaves = [leaf for leaf in tree_leaves(logits) if isinstance(leaf, Tensor)]
    outputs = [leaf for leaf in leaves if leaf.is_floating_point()]
    if likelihoods is None:
        terms, count = [_uniform_terms(samples, logits, targets, classes)], len(logits)
    elif likelihoods.terms:
        terms, count = likelihoods.terms, int(likelihoods.predictions)
    else:
        terms, count = outputs, sum(output.numel() for output in outputs)
    value = sum(((term * _signs(term)).sum() for term in terms), torch.zeros(()))
    # A model with one output may have squeezed its axis away.
    widths = {1, *(size for tensor in outputs + terms for size in tensor.shape[1:])}
    variance = terms[0].detach().square().sum() if likelihoods is None else None
    return Probe(value, count, widths, variance)


def _signs(like: Tensor) -> Tensor:
    return like.new_empty(like.shape).bernoulli_().mul_(2).sub_(1)


def _uniform_terms(
    samples: Samples, logits: Tensor, labels: Tensor, classes: Tensor | None
) -> Tensor:
    logits = samples.masked_logits(logits, labels, None)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    is_held = ~logits.isneginf()
    if classes is not None:
        is_held &= torch.isin(torch.arange(logits.shape[1]), classes).to(logits.device)
    p = is_held.to(logits) / is_held.sum(1, keepdim=True).clamp(min=1)
    logits = torch.where(is_held, logits, 0)
    return p.sqrt() * (logits - (p * logits).sum(1, keepdim=True))
