"""Choosing λ for a task by short trial trainings on that task."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.core import BasePlugin

from .._avalanche.strategies import Strategy, buffers_of, from_all_ranks
from .._avalanche.trials import Trial, run_trial, trial_steps
from .._base.labels import is_classification
from ..regularisers.lambda_search import (
    Outcome,
    allowed_loss,
    largest_harmless_lambda,
    largest_lambda,
)
from .replay.gaussian_replay import GaussianReplayPlugin
from .strategy_samples import StrategySamples

_TRIAL_LENGTH = 0.5  # of the task's steps
_WIDEST = 1e6  # how far λ may go from that guess, either way
_SCORED_SAMPLES = 1000  # the most of the task, and of each buffer


def trial_at(
    strategy: Strategy,
    plugin: BasePlugin,
    strength: float,
    measure: Callable[..., Any],
    steps: int,
) -> Trial:
    """Run a trial in which the regulariser has this λ."""

    def prepare(copied: Any) -> None:
        copied._regulariser.method.strength = strength

    return run_trial(strategy, plugin, prepare, measure, steps)


def choose_lambda(strategy: Strategy, plugin: BasePlugin) -> float:
    """Choose λ for the task that is about to start, or 0 if nothing is protected."""
    omega = plugin.importance.values()
    mean = sum(float(v.sum()) for v in omega) / sum(v.numel() for v in omega)
    steps = trial_steps(strategy, _TRIAL_LENGTH)
    if not mean or not steps:
        return 0.0
    guess = plugin._regulariser.method.curvature.usual_lambda(mean)
    buffers = buffers_of(strategy)

    def trial(strength: float) -> Trial:
        return trial_at(
            strategy, plugin, strength, lambda s: s.loss.detach().sum(), steps
        )

    def outcome(strength: float) -> Outcome:
        _, final, trained = trial(strength)
        datasets = strategy.experience.dataset, *filter(len, buffers)
        return Outcome(final, [_accuracy(trained, data) for data in datasets])

    if buffers or any(isinstance(p, GaussianReplayPlugin) for p in strategy.plugins):
        found = largest_harmless_lambda(outcome, guess)
    else:
        free = trial(0.0)
        start = next(filter(None, reversed(plugin.lambdas)), guess)
        start = min(max(start, guess / _WIDEST), guess * _WIDEST)
        limit = allowed_loss(free.final, free.first)
        found = largest_lambda(lambda strength: trial(strength).final, limit, start)
    return float(f"{found:.2g}")


@torch.no_grad()
def _accuracy(strategy: Strategy, data: AvalancheDataset) -> float:
    """Measure the accuracy as at test time, or give 0 if there are no classes."""
    order = torch.randperm(len(data), generator=torch.Generator().manual_seed(0))
    chosen = order[:_SCORED_SAMPLES].tolist()
    samples, right = StrategySamples(strategy, data.subset(chosen), task_as_int=True), 0
    with samples.running():
        for _, batch in samples.all_batches():
            logits, labels, *_ = samples.predict(batch)
            if is_classification(logits, labels):
                right += int((logits.argmax(1) == labels).sum())
    return from_all_ranks(right)[0] / len(chosen)
