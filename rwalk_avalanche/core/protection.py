"""A lasting penalty that holds a pretrained model near what it already knows."""

from __future__ import annotations

from typing import Mapping

import torch
from torch import Tensor

from .equations import Importance

DEFAULT_STRENGTH = 30.0


@torch.no_grad()
def add_protection(
    protection: Importance,
    parameters: Mapping[str, Tensor],
    fisher: Mapping[str, Tensor],
    strength: float,
) -> None:
    """Add strength · Σ (F / max F)·(θ − θ₀)², where θ₀ is the weights as they are now.

    Two such terms are one, up to a constant: their weights add, and their anchors are
    averaged by those weights.
    """
    largest = max((float(values.max()) for values in fisher.values()), default=0)
    if not largest:
        raise ValueError("cannot protect: the loss has no finite gradient on this data")
    protection.buffers.fit(parameters)
    views = protection.buffers.views
    for name, values in fisher.items():
        root, anchor = views["sqrt_importance"][name], views["anchor"][name]
        added = values * (strength / largest)
        total = root.square() + added
        anchor.lerp_(
            parameters[name].to(anchor), (added / total).nan_to_num(1).to(anchor)
        )
        root.copy_(total.sqrt())
