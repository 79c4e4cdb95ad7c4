"""Finding the largest λ that costs a task little, from short trials."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

# The loss may be this many times the free one, plus this share of the first loss.
LOSS_FACTOR, FIRST_LOSS_SHARE = 1.15, 0.005
MOST_TRIALS = 4  # besides the first

DEFAULT_LAMBDA = 0.1
ACCURACY_LOSS = 0.01  # with replay, the most that a harmless λ costs beside the default


def allowed_loss(free_loss: float, first_loss: float) -> float:
    """Compute the highest loss that counts as near ``free_loss``."""
    return (
        free_loss
        + (LOSS_FACTOR - 1) * abs(free_loss)
        + FIRST_LOSS_SHARE * abs(first_loss)
    )


def largest_lambda(
    loss_at: Callable[[float], float], limit: float, start: float
) -> float:
    """Find where the loss passes ``limit``, from ``start`` by factors of ten.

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


class Outcome(NamedTuple):
    """What a trial with replay showed."""

    final_loss: float
    accuracies: list[float]  # on the task's samples, and on the stored ones


def largest_harmless_lambda(
    outcome_at: Callable[[float], Outcome], guess: float
) -> float:
    """Raise the default λ for as long as nothing gets worse, under replay.

    A penalty lowers the loss on stored samples, which hides what it costs the new
    classes. So each accuracy has to hold too. The trials reach ten times ``guess``.
    """
    factor = max(10**0.5, (10 * guess / DEFAULT_LAMBDA) ** (1 / MOST_TRIALS))
    strength, default = DEFAULT_LAMBDA, outcome_at(DEFAULT_LAMBDA)
    for _ in range(MOST_TRIALS):
        loss, accuracies = outcome_at(strength * factor)
        lost = max(old - new for old, new in zip(default.accuracies, accuracies))
        if not loss <= default.final_loss or lost > ACCURACY_LOSS:
            break
        strength *= factor
    return strength
