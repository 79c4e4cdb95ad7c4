"""The selection rules, and what they measure of each sample."""

from __future__ import annotations

import torch
from torch import Tensor

from ..core.samples import Samples
from . import ranking
from .features import Observation, observe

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


def plane_distances(samples: Samples, layer_name: str | None) -> Tensor:
    """d = φ(x)ᵀw_y of each sample."""
    return observe(samples, _plane_distance, layer_name)


def _plane_distance(seen: Observation) -> Tensor:
    phi = seen.features
    if seen.classifier is None:
        raise ValueError("plane distance needs a model with a linear classifier")
    weight = seen.classifier.weight.flatten(1)
    if len(weight) == 1:  # one logit for two classes
        weight = torch.cat([-weight, weight])
    if phi.shape[1] != weight.shape[1]:
        raise ValueError(
            f"plane distance needs features as wide as the classifier's input, "
            f"{weight.shape[1]}, and got {phi.shape[1]} "
            f"(layer_name={seen.layer_name!r})"
        )
    return ranking.plane_distance(phi, weight, seen.labels)
