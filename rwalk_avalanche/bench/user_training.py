"""One run of ``compare``, or its reference, wherever it is trained."""

from __future__ import annotations

import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from avalanche.models import MultiTaskModule
from avalanche.training.templates import SupervisedTemplate

from .. import LossMaskPlugin, reference_accuracies, rwalk_metrics
from ..core.no_trace import seeded
from ..core.parameters import unwrap
from .cost import carried_bytes
from .method import Method, new_strategy
from .shipping import Shipped
from .task_loop import train_tasks
from .validation import HELD_OUT, with_held_out_stream
from .workers import Progress


class Setting(NamedTuple):
    """How a run is seeded and scored."""

    seed: int
    head: str | None
    stream: str
    is_trial: bool = False


def benchmark_for(benchmark: Any, seed: int, stream: str = "") -> Any:
    """The benchmark of this seed, split if ``stream`` is the held-out one."""
    with seeded(seed):
        made = benchmark(seed) if callable(benchmark) else benchmark
        return with_held_out_stream(made) if stream == HELD_OUT else made


def train(
    method_and_options: Shipped,
    chosen: dict[str, Any],
    setting: Setting,
    benchmark: Shipped,
    configs: Any,
    checkpoint: Path,
    on_task: Progress,
) -> list[dict[str, Any]]:
    """The outcome of a method, with the ``chosen`` settings beside its own."""
    start, (method, options) = time.perf_counter(), method_and_options.open()
    seed, head, stream, is_trial = setting
    made = benchmark_for(benchmark.open(), seed, stream)
    if is_trial and options.get("eval_streams"):  # which may be the test stream
        options = {**options, "eval_streams": [made.streams[stream]]}
    method, times = Method(method.make, {**method.settings, **chosen}), list[float]()
    with seeded(seed), new_strategy(method) as strategy:
        (metric,) = rwalk_metrics(head=head, suffix="_compare")
        strategy.evaluator.metrics = [*strategy.evaluator.metrics, metric]

        def after_task(k: int, seconds: float) -> None:
            times.append(seconds)
            on_task()

        train_tasks(
            strategy, made, streams=[stream], options=options, after_task=after_task
        )
    matrix = metric.matrix(stream)
    if len(matrix) != configs[0]["tasks"] or any(None in row for row in matrix):
        raise ValueError("some accuracies could not be measured: see the warning above")
    outcome = {"accuracy": matrix, "seconds": time.perf_counter() - start}
    cost = {"training_seconds": sum(times), "carried_bytes": carried_bytes(strategy)}
    return [{**outcome, **cost, "loss_mask": _loss_mask(strategy)}]


def _loss_mask(strategy: SupervisedTemplate) -> str:
    heads = {
        own.head for own in strategy.plugins if LossMaskPlugin in type(own).__mro__
    }
    if "multi" in heads or isinstance(unwrap(strategy.model), MultiTaskModule):
        return "task"
    return "seen" if heads else "none"


def train_reference(
    method: Shipped,
    setting: Setting,
    last_only: bool,
    benchmark: Shipped,
    on_task: Progress,
) -> list[float | None]:
    """a*_k for the last task, or for each."""
    with ExitStack() as strategies:
        return reference_accuracies(
            lambda: strategies.enter_context(new_strategy(method.open())),
            benchmark_for(benchmark.open(), setting.seed),
            head=setting.head,
            last_only=last_only,
            stream=setting.stream,
            seed=setting.seed,
            progress=False,
        )
