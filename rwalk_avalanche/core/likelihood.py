"""For one sample, the terms whose squared gradients add up to its Fisher."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from .outputs import OutputForm
from .samples import Prediction, Samples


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


def is_softmax_loss(prediction: Prediction) -> bool:
    """Whether the loss is −log p(y | x), up to class weights and label smoothing."""
    logits, targets, criterion, _ = prediction
    if not is_cross_entropy(criterion):
        return False
    has_one_class = isinstance(logits, Tensor) and logits.shape[1:] == (1,)
    return is_classification(logits.expand(-1, 2) if has_one_class else logits, targets)


def batch_loss(samples: Samples, prediction: Prediction) -> Tensor:
    """The mean loss of a batch, under the offsets and masks that training has."""
    logits, targets, criterion, loss = prediction
    if is_classification(logits, targets):
        logits = samples.adjusted(logits, targets)
    if not is_softmax_loss(prediction):
        return loss(logits).mean()
    labels = targets.long()[:, None]
    counts = (labels >= 0) & (labels != getattr(criterion, "ignore_index", -1))
    log_p = logits.log_softmax(1).gather(1, torch.where(counts, labels, 0))
    return -torch.where(counts, log_p, 0).mean()


def empirical_terms(samples: Samples, batch: Any) -> Tensor:
    """The one term of the empirical Fisher: the loss of the true target."""
    return batch_loss(samples, samples.predict(batch))[None]


def predict_with_likelihoods(
    samples: Samples, batch: Any
) -> tuple[Prediction, Likelihoods | None]:
    """A batch's prediction, and the terms of its loss unless it is a classification."""
    with Likelihoods() as likelihoods:
        logits, targets, _, loss = prediction = samples.predict(batch)
        if is_classification(logits, targets):
            return prediction, None
        loss(logits)
    return prediction, likelihoods


def exact_terms(samples: Samples, batch: Any) -> Tensor:
    """The terms of the exact Fisher, a mean over y ~ p(y | x)."""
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
    """√p(c)·log p(c) for each class, which is on axis 1, and each position."""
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
