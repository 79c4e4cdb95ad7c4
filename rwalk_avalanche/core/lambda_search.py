"""Finding the largest λ that keeps a task's loss near that of free training."""

from __future__ import annotations

import math
from typing import Callable

# The loss may be this many times the free one, plus this share of the first loss.
LOSS_FACTOR, FIRST_LOSS_SHARE = 1.15, 0.005
MOST_TRIALS = 4  # besides the free one


def allowed_loss(free_loss: float, first_loss: float) -> float:
    """The highest loss that counts as near ``free_loss``."""
    return (
        free_loss
        + (LOSS_FACTOR - 1) * abs(free_loss)
        + FIRST_LOSS_SHARE * abs(first_loss)
    )


def largest_lambda(
    loss_at: Callable[[float], float], limit: float, start: float
) -> float:
    """Where the loss passes ``limit``, moving from ``start`` by factors of ten.

    Between the last two trials it interpolates. If it runs out of trials first, it
    gives the last λ that held, or the next one down.
    """
    held: tuple[float, float] | None = None  # λ and its loss
    failed: tuple[float, float] | None = None
    strength = start
    for _ in range(MOST_TRIALS):
        loss = loss_at(strength)
        if loss <= limit:
            held, strength = (strength, loss), strength * 10
        else:
            failed, strength = (strength, loss), strength / 10
        if held and failed:
            share = (limit - held[1]) / (failed[1] - held[1])
            return held[0] * 10 ** (share if math.isfinite(share) else 0)
    return held[0] if held else strength
