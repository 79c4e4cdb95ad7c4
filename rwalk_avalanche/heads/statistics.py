"""Class means and one covariance: adding a task, following a drift, and solving.

h is the head's input. For a task's samples, the rows a are h before the task, and the
rows b are h after it::

    b ≈ (a − ā)·P + b̄                       by ridge regression towards P = I
    μ ← (μ − ā)·P + b̄      Σ ← Pᵀ·Σ·P + R + 4e·I
    w = (Σ + s·I)⁻¹·μ       bias = −μ·w / 2   linear discriminant analysis

R is the covariance that the fit leaves, and e its cross-validated error for a feature.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.nn import functional as F

from .._base import ranks

Function = TypeVar("Function", bound=Callable[..., object])

# The ridges that the drift's fit chooses among, as shares of a's mean variance.
_RIDGES = torch.logspace(-6, 3, 28, dtype=torch.float64, device="cpu")
# Classes without a spread of their own get this share of the spread between them.
_LEAST_SPREAD = 1e-3
# Carried means are wrong in directions that R misses, and Σ⁻¹ would magnify that. The
# old classes lie outside the fit, so their error is taken as this many times e.
_ERROR_FACTOR = 4


def _in_double(tensor: Tensor) -> Tensor:
    """Copy it for a solver. Of the accelerators, only CUDA's all have doubles."""
    return tensor.double() if tensor.is_cuda else tensor.cpu().double()


def _without_autocast(method: Function) -> Function:
    """Keep a method's products in full precision, inside a user's autocast too."""

    @wraps(method)
    def exact(holder: ClassStatistics | FeatureSums, *arguments: object) -> object:
        with torch.autocast(holder.counts.device.type, enabled=False):
            return method(holder, *arguments)

    return cast(Function, exact)


class Drift(NamedTuple):
    """An affine map from the features before a task to those after it."""

    before: Tensor  # ā
    after: Tensor  # b̄
    matrix: Tensor  # P
    residual: Tensor  # R
    error: float  # e: a feature's mean squared error, for a sample outside the fit

    def __call__(self, features: Tensor) -> Tensor:
        return (features - self.before) @ self.matrix + self.after


class ClassStatistics(NamedTuple):
    """What is kept of all tasks, by output. It is never changed in place."""

    counts: Tensor  # of each class's samples: 0 for a class that no task has had
    means: Tensor  # μ
    covariance: Tensor  # Σ, within classes, as a mean over all samples

    def to(self, like: Tensor) -> ClassStatistics:
        """Move the statistics to the device and type of some features."""
        counts = self.counts.to(like.device)
        return ClassStatistics(counts, self.means.to(like), self.covariance.to(like))

    @_without_autocast
    def carried(self, drift: Drift) -> ClassStatistics:
        """Move the statistics along with the features."""
        covariance = drift.matrix.T @ self.covariance @ drift.matrix + drift.residual
        covariance.diagonal().add_(_ERROR_FACTOR * drift.error)
        return ClassStatistics(self.counts, drift(self.means), covariance)

    @_without_autocast
    def joined(self, new: ClassStatistics) -> ClassStatistics:
        """Compute the statistics of both sets of samples. ``new`` may be longer."""
        added_rows = len(new.counts) - len(self.counts)
        old_counts = F.pad(self.counts, (0, added_rows))
        old_means = F.pad(self.means, (0, 0, 0, added_rows))
        counts = old_counts + new.counts
        new_share = (new.counts / counts.clamp(min=1))[:, None].to(old_means)
        gaps = new.means - old_means
        between = (gaps * new_share * old_counts[:, None]).T @ gaps
        within = self.covariance * old_counts.sum() + new.covariance * new.counts.sum()
        means = old_means + new_share * gaps
        return ClassStatistics(counts, means, (within + between) / counts.sum())

    def discriminant(self) -> tuple[Tensor, Tensor]:
        """Solve for the weights and biases of the classes seen, with equal priors.

        s is as if there were one more sample for each feature, of the mean variance.
        The logits have a mean of zero for any input, so the largest is never below 0.
        """
        means = _in_double(self.means[self.counts > 0])
        covariance, centre = _in_double(self.covariance), means.mean(0)
        spread = _LEAST_SPREAD * (means - centre).square().mean()
        variance = float(covariance.diagonal().mean().maximum(spread)) or 1.0
        ridge = variance * len(covariance) / int(self.counts.sum())
        shrunk = covariance.diagonal_scatter(covariance.diagonal() + ridge)
        weights = torch.linalg.solve(shrunk, (means - centre).T).T
        biases = -((means + centre) * weights).sum(1) / 2
        return weights, biases - biases.mean()


class FeatureSums:
    """Sums over batches, which give a task's statistics and its drift.

    :param origin: any typical h, the same on all ranks. Sums around it lose no digits.
    :param has_drift: whether a differs from b. If not, a is not needed.
    :param is_share: whether each rank adds only its share of the samples.
    """

    def __init__(
        self, origin: Tensor, classes: int, has_drift: bool, is_share: bool = True
    ) -> None:
        self._origin, self._is_share = origin, is_share
        width = len(origin)
        self.counts = origin.new_zeros(classes, dtype=torch.long)
        self._class_sums = origin.new_zeros(classes, width)
        # Of the columns 1, a and b − a, side by side, with each other.
        self._products = origin.new_zeros(2 * [1 + width * (1 + has_drift)])

    @_without_autocast
    def add(self, before: Tensor | None, after: Tensor, labels: Tensor | None) -> None:
        """Add a batch. Without labels, it counts for the drift alone."""
        b = after - self._origin
        columns = [b] if before is None else [before - self._origin, after - before]
        rows = F.pad(torch.cat(columns, 1), (1, 0), value=1)
        self._products.addmm_(rows.T, rows)
        if labels is not None:
            self.counts.index_add_(0, labels, torch.ones_like(labels))
            self._class_sums.index_add_(0, labels, b)

    def _over_ranks(self, *tensors: Tensor) -> list[Tensor]:
        if not self._is_share or ranks.world_size() == 1:
            return list(tensors)
        totals = [tensor.clone() for tensor in tensors]
        ranks.sum_in_place(totals)
        return totals

    @_without_autocast
    def statistics(self) -> ClassStatistics:
        """Compute those of b. Call it while all batches so far have had labels."""
        totals = self._over_ranks(self.counts, self._class_sums, self._products)
        (counts, sums, products), width = totals, len(self._origin)
        squares = products[1:, 1:].unflatten(0, (-1, width)).unflatten(2, (-1, width))
        means = sums / counts.clamp(min=1)[:, None]
        scatter = squares.sum((0, 2)) - sums.T @ means  # since b = a + (b − a)
        return ClassStatistics(counts, means + self._origin, scatter / counts.sum())

    @_without_autocast
    def drift(self) -> Drift:
        """Fit the map, with the ridge that generalised cross-validation prefers."""
        (products,), width = self._over_ranks(self._products), len(self._origin)
        count = float(products[0, 0])
        means = products[0, 1:] / count
        covariance = (products[1:, 1:] / count).addr_(means, means, alpha=-1)
        of_a, cross = covariance[:width].split(width, 1)
        of_change = covariance[width:, width:]
        variances, axes = torch.linalg.eigh(_in_double(of_a))
        variances = variances.clamp(min=0)
        along_axes = axes.to(cross).T @ cross
        ridges = (float(variances.mean()) or 1.0) * _RIDGES.to(variances)[:, None]
        inverses = 1 / (variances + ridges)  # a row for each ridge
        gains = inverses * (2 - variances * inverses)
        explained = gains @ _in_double(along_axes.square().sum(1))
        free_share = 1 - (1 + (variances * inverses).sum(1)) / count
        noise = torch.finfo(cross.dtype).eps * float(of_change.trace())
        unexplained = (float(of_change.trace()) - explained).clamp(min=noise)
        errors = unexplained / free_share.clamp(min=1e-9) ** 2
        best = int(errors.argmin())
        change = (axes * inverses[best]).to(cross) @ along_axes
        residual = of_change - (along_axes.T * gains[best].to(cross)) @ along_axes
        change.diagonal().add_(1)
        before = self._origin + means[:width]
        error = float(errors[best]) / width
        return Drift(before, before + means[width:], change, residual, error)
