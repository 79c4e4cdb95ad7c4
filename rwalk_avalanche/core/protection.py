"""A lasting penalty that holds a pretrained model near what it already knows."""

from __future__ import annotations

import torch

from .fisher import diagonal_fisher
from .kronecker.estimate import kronecker_fisher
from .kronecker.penalty import KroneckerPenalty
from .parameters import as_real, tracked
from .penalty import DiagonalPenalty, Penalty
from .samples import Samples

DEFAULT_STRENGTHS = {"diagonal": 30.0, "kronecker": 20.0}


def diagonal_protection(samples: Samples, strength: float) -> Penalty:
    """strength · Σ (F / max F)·(θ − θ₀)², where θ₀ is the weights as they are now."""
    fisher = diagonal_fisher(samples, exact=False)
    largest = max((float(values.max()) for values in fisher.values()), default=0)
    if not largest:
        raise ValueError("cannot protect: the loss has no finite gradient on this data")
    penalty = DiagonalPenalty()
    with torch.no_grad():
        penalty.bind(as_real(tracked(samples.model)), samples.model)
        penalty.consolidate((n, f * (strength / largest)) for n, f in fisher.items())
    penalty.bind({}, None)
    return penalty


def kronecker_protection(samples: Samples, strength: float) -> Penalty:
    """strength · ½ (θ − θ₀)ᵀ F (θ − θ₀): that many times a KL divergence."""
    estimate = kronecker_fisher(samples, seed=0, holds_all_classes=True)
    with torch.no_grad():
        penalty = KroneckerPenalty().with_task(
            samples.model, estimate, {}, task_weight=strength / 2
        )
    if strength and not penalty.held_names(samples.model):
        raise ValueError("cannot protect: the outputs have no gradient on this data")
    penalty.rest_fisher = {}  # no task will add to it
    return penalty
