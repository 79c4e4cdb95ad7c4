"""The selection rules. They compute in float64 on the CPU: some devices lack it."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from .._base.samples import Samples
from .features import observe
from .planes import plane_distances


def entropy(logits: Tensor) -> Tensor:
    """Compute the entropy of each row's softmax. A logit of −inf takes no part."""
    return torch.special.entr(logits.cpu().double().softmax(1)).sum(1)


def inverse_distance(distances: Tensor) -> Tensor:
    """Compute 1/d, and infinity at or beyond the boundary, where d ≤ 0."""
    return torch.where(distances > 0, 1 / distances, torch.inf)


def sampled_order(weights: Tensor, generator: torch.Generator | None) -> Tensor:
    """Order the samples by draws without replacement, with odds ∝ ``weights``.

    Each sample waits an exponential time of rate w. Infinite weights come first and
    zero weights last, each in random order.
    """
    shuffle = torch.randperm(len(weights), generator=generator)
    waits = torch.empty(len(weights), dtype=torch.float64)
    waits.exponential_(generator=generator).div_(weights.cpu()[shuffle].abs())
    return shuffle[waits.argsort(stable=True)]


def mean_of_features(features: Tensor, count: int) -> list[int]:
    """Pick ``count`` samples greedily, keeping their mean closest to the class's.

    With unit-length features φ of mean μ, pick k minimises |Σ picked + φ − kμ|², or
    equally |φ|² − 2φᵀ(kμ − Σ picked). That is one matrix-vector product a pick.
    """
    unit = F.normalize(features.cpu().double(), dim=1)
    mean = unit.mean(0)
    lengths = unit.square().sum(1)  # 1, or 0 for an all-zero feature
    shortfall = torch.zeros_like(mean)
    picks = []
    for _ in range(min(count, len(unit))):
        shortfall += mean
        pick = int(torch.addmv(lengths, unit, shortfall, alpha=-2).argmin())
        shortfall -= unit[pick]
        lengths[pick] = torch.inf
        picks.append(pick)
    return picks


def uniform_merge(
    kept: int, seen: int, new: int, count: int, generator: torch.Generator | None = None
) -> list[int]:
    """Choose ``count`` uniformly from all samples of a class that comes in parts.

    ``kept`` samples, in random order, stand for the ``seen`` earlier ones. In the
    result, the new samples have the indices below ``new``, and the kept ones follow.
    """
    arrivals = iter(torch.randperm(new, generator=generator).tolist())
    picks, old_left, new_left, old_taken = [], seen, new, 0
    for draw in torch.rand(min(count, kept + new), generator=generator).tolist():
        if old_taken < kept and draw * (old_left + new_left) < old_left:
            picks.append(new + old_taken)
            old_left, old_taken = old_left - 1, old_taken + 1
        elif new_left:
            picks.append(next(arrivals))
            new_left -= 1
    return picks


NAMES = ("uniform", "plane", "entropy", "mof")


def best(rule: str, samples: Samples, count: int, layer_name: str | None) -> list[int]:
    """Give the first ``count`` picks of a rule. It draws from torch's random state."""
    if rule == "mof":
        return mean_of_features(features(samples, layer_name), count)
    if rule == "plane":
        odds = inverse_distance(plane_distances(samples, layer_name))
    elif rule == "entropy":
        odds = entropies(samples)
    else:
        odds = torch.ones(sum(map(len, samples.chunks)))
    return sampled_order(odds, None)[:count].tolist()


def entropies(samples: Samples) -> Tensor:
    """Compute the entropy of each sample's softmax."""
    return observe(samples, lambda seen: entropy(seen.logits), None)


def features(samples: Samples, layer_name: str | None) -> Tensor:
    """Compute φ(x) of each sample."""
    return observe(samples, lambda seen: seen.features, layer_name)
