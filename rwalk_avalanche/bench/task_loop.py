"""The training loop of ``compare`` and of ``rwalk-bench``."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from avalanche.training.templates import SupervisedTemplate


class DivergedError(ValueError):
    """The weights are no longer finite."""


def train_tasks(
    strategy: SupervisedTemplate,
    benchmark: Any,
    *,
    streams: Sequence[str],
    options: Mapping[str, Any],
    done: int = 0,
    before_task: Callable[[int], Any] = lambda k: None,
    after_task: Callable[[int], Any],
) -> None:
    """Train each task k, counting from 1, and evaluate on the tasks so far.

    :param streams: the names of the streams to evaluate on.
    :param options: keyword arguments of ``train``.
    :param done: the number of tasks that the strategy has had already.
    """
    tests = [list(benchmark.streams[name]) for name in streams]
    for k, experience in enumerate(benchmark.train_stream, 1):
        if k > done:
            before_task(k)
            _train_task(strategy, experience, [own[:k] for own in tests], options, k)
            after_task(k)


def _train_task(
    strategy: SupervisedTemplate,
    experience: Any,
    tests: list[list[Any]],
    options: Mapping[str, Any],
    k: int,
) -> None:
    strategy.train(experience, **options)
    if not all(weight.isfinite().all() for weight in strategy.model.parameters()):
        raise DivergedError(f"training diverged in task {k}")
    for experiences in tests:
        strategy.eval(experiences)
