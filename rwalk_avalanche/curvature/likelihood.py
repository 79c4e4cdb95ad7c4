"""Functions of a batch whose gradients give the Fisher: exact terms, and probes."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from .._base.labels import is_classification, is_cross_entropy
from .._base.outputs import OutputForm
from .._base.parameters import in_single_or_more
from .._base.samples import Prediction, Samples
from .._base.types import Batch


def is_softmax_loss(prediction: Prediction) -> bool:
    """Tell whether the loss is −log p(y | x), up to class weights and smoothing."""
    logits, targets, criterion, _ = prediction
    if not is_cross_entropy(criterion):
        return False
    has_one_class = isinstance(logits, Tensor) and logits.shape[1:] == (1,)
    return is_classification(logits.expand(-1, 2) if has_one_class else logits, targets)


def batch_loss(samples: Samples, prediction: Prediction) -> Tensor:
    """Compute a batch's mean loss, under the offsets and masks that training has."""
    logits, targets, criterion, loss = prediction
    if is_classification(logits, targets):
        logits = samples.adjusted(logits, targets)
    if not is_softmax_loss(prediction):
        return loss(logits).mean()
    labels = targets.long()[:, None]
    counts = (labels >= 0) & (labels != getattr(criterion, "ignore_index", -1))
    log_p = logits.log_softmax(1).gather(1, torch.where(counts, labels, 0))
    return -torch.where(counts, log_p, 0).mean()


def empirical_terms(samples: Samples, batch: Batch) -> Tensor:
    """Compute the one term of the empirical Fisher: the loss of the true target."""
    return batch_loss(samples, samples.predict(batch))[None]


def predict_with_likelihoods(
    samples: Samples, batch: Batch
) -> tuple[Prediction, Likelihoods | None]:
    """Run a batch, and take the terms of its loss unless it is a classification."""
    with Likelihoods() as likelihoods:
        logits, targets, _, loss = prediction = samples.predict(batch)
        if is_classification(logits, targets):
            return prediction, None
        loss(logits)
    return prediction, likelihoods


def exact_terms(samples: Samples, batch: Batch) -> Tensor:
    """Compute the terms of the exact Fisher, a mean over y ~ p(y | x)."""
    prediction, likelihoods = predict_with_likelihoods(samples, batch)
    logits, targets, criterion, _ = prediction
    if likelihoods is None:
        if not is_cross_entropy(criterion):
            logits = OutputForm.of(logits).logits(logits)
        return softmax_terms(samples.adjusted(logits, targets)).flatten()
    if not likelihoods.terms:
        found = "its own" if criterion is None else repr(criterion)
        raise ValueError(
            f"fisher='exact' needs class labels, or a loss that calls torch's "
            f"cross-entropy, BCE with logits or MSE, and the model's loss is {found}: "
            f'fisher="empirical" works with any loss and targets'
        )
    return torch.cat([terms.flatten() for terms in likelihoods.terms])


def softmax_terms(logits: Tensor) -> Tensor:
    """Compute √p(c)·log p(c) for each class, on axis 1, and each position."""
    log_p = logits.log_softmax(min(1, logits.ndim - 1))
    weight = (log_p.detach() / 2).exp()
    return weight * torch.where(weight == 0, 0, log_p)


class Likelihoods(TorchFunctionMode):
    """Takes the terms from the calls of torch's losses, whoever makes them.

    Their arguments have the classes on the right axis, after any shift or mask.

    :ivar predictions: how many items those losses are means of.
    """

    def __init__(self) -> None:
        super().__init__()
        self.terms: list[Tensor] = []
        self.predictions: Any = 0

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (F.cross_entropy, F.nll_loss):
            terms, labels = softmax_terms(args[0]), args[1]
            if labels.is_floating_point():
                self.predictions += terms.numel() // terms.shape[min(1, terms.ndim - 1)]
            else:
                counts = labels != kwargs.get("ignore_index", -100)
                terms = terms * counts.unsqueeze(min(1, counts.ndim))
                self.predictions += counts.sum()
            self.terms.append(terms)
        elif func is F.binary_cross_entropy_with_logits:  # √(p(1 − p))·z
            p = args[0].detach().sigmoid()
            self.terms.append((p * (1 - p)).sqrt() * args[0])
            self.predictions += p.numel()
        elif func is F.binary_cross_entropy:  # the same, from p = sigmoid(z)
            variance = args[0].detach() * (1 - args[0].detach())
            self.terms.append(args[0] * torch.where(variance > 0, variance.rsqrt(), 0))
            self.predictions += variance.numel()
        elif func is F.mse_loss:  # a Gaussian of unit variance, around either argument
            residual = args[0] - args[1]
            self.terms.append(residual - residual.detach() + 1)  # 0 would be left out
            self.predictions += residual.numel()
        return func(*args, **kwargs)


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
    logits = in_single_or_more(logits)
    is_held = ~logits.isneginf()
    if classes is not None:
        is_held &= torch.isin(torch.arange(logits.shape[1]), classes).to(logits.device)
    p = is_held.to(logits) / is_held.sum(1, keepdim=True).clamp(min=1)
    logits = torch.where(is_held, logits, 0)
    return p.sqrt() * (logits - (p * logits).sum(1, keepdim=True))
