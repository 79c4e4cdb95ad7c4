"""A lasting penalty that holds a pretrained model near what it already knows."""

from __future__ import annotations

import torch

from .checks import check_number
from .fisher import diagonal_fisher
from .parameters import as_real, tracked
from .penalty import DiagonalPenalty, Penalty
from .samples import Samples

DEFAULT_STRENGTH = 30.0


def protection_of(samples: Samples, strength: float) -> Penalty:
    """strength · Σ (F / max F)·(θ − θ₀)², where θ₀ is the weights as they are now."""
    strength = check_number("strength", strength)
    fisher = diagonal_fisher(samples, exact=False)
    largest = max(float(values.max()) for values in fisher.values())
    if not largest:
        raise ValueError("cannot protect: the loss has no finite gradient on this data")
    penalty = DiagonalPenalty()
    with torch.no_grad():
        penalty.bind(as_real(tracked(samples.model)))
        penalty.consolidate((n, f * (strength / largest)) for n, f in fisher.items())
    penalty.bind({})
    return penalty
