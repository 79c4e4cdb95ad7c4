"""The selection rules, and what they measure of each sample."""

from __future__ import annotations

import torch
from torch import Tensor

from ..core.samples import Samples
from . import ranking
from .features import observe
from .planes import plane_distances

NAMES = ("uniform", "plane", "entropy", "mof")


def best(rule: str, samples: Samples, count: int, layer_name: str | None) -> list[int]:
    """The first ``count`` picks of a rule. Draws come from torch's random state."""
    if rule == "mof":
        return ranking.mean_of_features(features(samples, layer_name), count)
    if rule == "plane":
        odds = ranking.inverse_distance(plane_distances(samples, layer_name))
    elif rule == "entropy":
        odds = entropies(samples)
    else:
        odds = torch.ones(sum(map(len, samples.chunks)))
    return ranking.sampled_order(odds, None)[:count].tolist()


def entropies(samples: Samples) -> Tensor:
    """The entropy of each sample's softmax."""
    return observe(samples, lambda seen: ranking.entropy(seen.logits), None)


def features(samples: Samples, layer_name: str | None) -> Tensor:
    """φ(x) of each sample."""
    return observe(samples, lambda seen: seen.features, layer_name)
