"""One training of ``rwalk-bench``, resumable after each task, and its references."""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .. import reference_accuracies, rwalk_metrics
from ..results.cells import setting_text
from . import checkpoints
from .config import Config
from .cost import carried_bytes
from .data import Data
from .methods import make_strategy
from .streams import make_benchmark
from .task_loop import DivergedError, train_tasks
from .workers import Progress


@contextmanager
def _environment(config: Config) -> Iterator[None]:
    cudnn, threads = torch.backends.cudnn, torch.get_num_threads()
    before = cudnn.deterministic, cudnn.benchmark
    cudnn.deterministic, cudnn.benchmark = True, False
    # The order of a sum depends on the threads. The MLP gains little from them, so one
    # thread makes its result the same for any --jobs.
    torch.set_num_threads(1 if config.is_mlp else threads)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "training diverged")
            # The command has said this once, for the rows that it concerns.
            warnings.filterwarnings("ignore", "rwalk_metrics: a task has one class")
            warnings.showwarning = partial(
                _show_unless_deprecation, warnings.showwarning
            )
            yield
    except DivergedError as error:
        strength = f" and λ={setting_text(config.strength)}" if config.strength else ""
        raise ValueError(f"{error}, with lr={config.lr:g}{strength}") from None
    finally:
        torch.set_num_threads(threads)
        cudnn.deterministic, cudnn.benchmark = before


def _show_unless_deprecation(
    show: Any, message: Any, category: type, *more: Any
) -> None:
    """Avalanche's own methods call its deprecated parts, which override any filter."""
    if category is not DeprecationWarning:
        show(message, category, *more)


def _seed(config: Config, stage: int) -> None:
    """Each task starts from its own seed, so a checkpoint needs no random state."""
    state = np.random.SeedSequence([config.seed, stage]).generate_state(1)
    torch.manual_seed(int(state[0]))


def train(
    config: Config, data: Data, rows: Sequence[Any], checkpoint: Path, on_step: Progress
) -> list[dict[str, Any]]:
    """The outcome of each of ``rows``, which differ only in how they predict."""
    start = time.perf_counter()
    with _environment(config):
        benchmark = make_benchmark(data, config)
        # All ways of predicting are tracked, so that any row can use the checkpoint.
        metrics = {h: rwalk_metrics(head=h, suffix=h)[0] for h in ("single", "multi")}
        _seed(config, 0)
        strategy = make_strategy(config, data, benchmark, on_step, [*metrics.values()])
        parts = [strategy.model, *metrics.values()]
        parts += [
            plugin for plugin in strategy.plugins if hasattr(plugin, "state_dict")
        ]
        done, seconds, training_seconds = checkpoints.resume(checkpoint, parts)
        start -= seconds

        def after_task(k: int, taken: float) -> None:
            nonlocal training_seconds
            training_seconds = (
                None if training_seconds is None else training_seconds + taken
            )
            if config.can_resume:
                times = time.perf_counter() - start, training_seconds
                checkpoints.save(checkpoint, parts, checkpoints.Position(k, *times))

        train_tasks(
            strategy,
            benchmark,
            streams=["test", "means"] if config.is_icarl else ["test"],
            options={"eval_streams": [], "reset_optimizer_state": True},
            done=done,
            before_task=partial(_seed, config),
            after_task=after_task,
        )
    shared = {
        "seconds": time.perf_counter() - start,
        "training_seconds": training_seconds,
        "carried_bytes": carried_bytes(strategy),
        "loss_mask": config.loss_mask,
    }
    if config.strength == "auto":
        shared["lambdas"] = strategy.plugins[0].lambdas
    streams = ["means" if row["method"] == "icarl" else "test" for row in rows]
    return [
        {"accuracy": metrics[row["head"]].matrix(stream), **shared}
        for row, stream in zip(rows, streams)
    ]


def train_references(
    config: Config, last_only: bool, data: Data, on_step: Progress
) -> list[float | None]:
    """a*_k for a configuration whose method is ``joint``."""
    with _environment(config):
        benchmark = make_benchmark(data, config)
        return reference_accuracies(
            partial(make_strategy, config, data, benchmark, on_step),
            benchmark,
            head=config.head,
            last_only=last_only,
            seed=config.seed,
            progress=False,
        )
