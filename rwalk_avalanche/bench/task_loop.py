"""The training loop of ``compare`` and of ``rwalk-bench``."""

from __future__ import annotations

import time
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
    after_task: Callable[[int, float], Any],
) -> None:
    """Train each task k, counting from 1, and evaluate on the tasks so far.

    :param streams: the names of the streams to evaluate on.
    :param options: keyword arguments of ``train``.
    :param done: the number of tasks that the strategy has had already.
    :param after_task: is given k, and the seconds that ``train`` took.
    """
    tests = [list(benchmark.streams[name]) for name in streams]
    for k, experience in enumerate(benchmark.train_stream, 1):
        if k > done:
            before_task(k)
            so_far = [own[:k] for own in tests]
            after_task(k, _train_task(strategy, experience, so_far, options, k))


def _train_task(
    strategy: SupervisedTemplate,
    experience: Any,
    tests: list[list[Any]],
    options: Mapping[str, Any],
    k: int,
) -> float:
    start = time.perf_counter()
    strategy.train(experience, **options)
    if not all(weight.isfinite().all() for weight in strategy.model.parameters()):
        raise DivergedError(f"training diverged in task {k}")
    seconds = time.perf_counter() - start  # reading the weights has waited for a GPU
    for experiences in tests:
        strategy.eval(experiences)
    return seconds
