"""Choosing λ for a task by short trial trainings on that task."""

from __future__ import annotations

from typing import Any, Callable

from .._avalanche.strategies import Strategy
from .._avalanche.trials import Trial, run_trial, trial_steps
from ..core.lambda_search import allowed_loss, largest_lambda

_TRIAL_LENGTH = 0.5  # of the task's steps
_FIRST_GUESS = 0.003  # λ times the mean of Ω
_WIDEST = 1e6  # how far λ may go from that guess, either way


def trial_at(
    strategy: Strategy,
    plugin: Any,
    strength: float,
    measure: Callable[..., Any],
    steps: int,
) -> Trial:
    """A trial in which the regulariser has this λ."""

    def prepare(copied: Any) -> None:
        setattr(copied, copied._lambda_name, strength)

    return run_trial(strategy, plugin, prepare, measure, steps)


def choose_lambda(strategy: Strategy, plugin: Any) -> float:
    """λ for the task that is about to start, or 0 if there is nothing to hold."""
    omega = plugin.importance.values()
    mean = sum(float(v.sum()) for v in omega) / sum(v.numel() for v in omega)
    steps = trial_steps(strategy, _TRIAL_LENGTH)
    if not mean or not steps:
        return 0.0

    def trial(strength: float) -> Trial:
        return trial_at(
            strategy, plugin, strength, lambda s: s.loss.detach().sum(), steps
        )

    guess, free = _FIRST_GUESS / mean, trial(0.0)
    start = next(filter(None, reversed(plugin.lambdas)), guess)
    start = min(max(start, guess / _WIDEST), guess * _WIDEST)
    limit = allowed_loss(free.final, free.first)
    found = largest_lambda(lambda strength: trial(strength).final, limit, start)
    return float(f"{found:.2g}")
