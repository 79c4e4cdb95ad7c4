"""Training a copy of a strategy on the coming task, and leaving no trace."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy, deepcopy
from statistics import fmean
from typing import Any, NamedTuple

import torch
from avalanche.core import BasePlugin
from avalanche.logging import BaseLogger
from avalanche.training.plugins import EarlyStoppingPlugin, EvaluationPlugin
from avalanche.training.templates.base_sgd import PeriodicEval

from .._base.no_trace import own_randomness
from .callback_order import end_experience
from .loaders import Cycled, generator_restored
from .strategies import Strategy, device_of, from_all_ranks

_OBSERVERS = (EvaluationPlugin, PeriodicEval, EarlyStoppingPlugin, BaseLogger)
_SHARED = ("experience", "_experiences", "adapted_dataset", "dataloader")
_FEWEST_STEPS = 12  # of a trial, unless the task has fewer


class Trial(NamedTuple):
    """A measure over a trial, as means over the ranks, and the trained copy."""

    first: float  # at the first step
    final: float  # over the last third of the steps
    strategy: Strategy


def trial_steps(strategy: Strategy, share: float) -> int:
    """Count ``share`` of the steps that the task will train for."""
    try:
        steps = len(strategy.dataloader) * strategy.train_epochs
    except TypeError:
        raise ValueError(
            "trial trainings need a data loader that has a length"
        ) from None
    return max(round(share * steps), min(steps, _FEWEST_STEPS))


def _joins_trials(plugin: BasePlugin) -> bool:
    """Tell whether a plugin joins. A user's must ask, since it may write anywhere."""
    packages = ("avalanche", __name__.partition(".")[0])
    is_known = type(plugin).__module__.partition(".")[0] in packages
    return getattr(plugin, "in_trials", is_known and not isinstance(plugin, _OBSERVERS))


def run_trial(
    strategy: Strategy,
    plugin: BasePlugin,
    prepare: Callable[[Any], None],
    measure: Callable[[Strategy], Any],
    steps: int,
) -> Trial:
    """Train a copy of the strategy. All trials of a task have the same batches.

    :param prepare: is given the copy of ``plugin``.
    :param measure: is called before each backward pass.
    """
    shell = copy(strategy)
    shell.plugins = [p for p in strategy.plugins if p is plugin or _joins_trials(p)]
    for name in "evaluator", "_eval_streams", "mbatch", "mb_output", "loss":
        setattr(shell, name, None)
    shared = (getattr(strategy, name, None) for name in _SHARED)
    memo = {id(value): value for value in shared}
    try:
        trial = deepcopy(shell, memo)
    except (TypeError, RuntimeError) as error:
        raise ValueError(
            f"trial trainings need a strategy that can be copied: {error}"
        ) from None
    prepare(memo[id(plugin)])
    values: list[Any] = []
    trial.plugins.append(_Measuring(lambda: values.append(measure(trial))))
    trial.dataloader = Cycled(strategy.dataloader, steps)
    own_draws = own_randomness(device=device_of(strategy))
    with own_draws, generator_restored(strategy.dataloader), torch.enable_grad():
        try:
            trial._before_training_epoch()
            trial.training_epoch()
        finally:
            end_experience(trial)
    numbers = [float(value) for value in values] or [float("nan")]
    of_this_rank = numbers[0], fmean(numbers[-max(1, len(numbers) // 3) :])
    first, final = map(fmean, zip(*from_all_ranks(of_this_rank)))
    return Trial(first, final, trial)


class _Measuring:
    def __init__(self, measure: Callable[[], None]) -> None:
        self._measure = measure

    def before_backward(self, strategy: Strategy, **kwargs: object) -> None:
        with torch.no_grad():
            self._measure()
