"""One training, resumable after each task, and one set of reference models."""

from __future__ import annotations

import pickle
import time
import warnings
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence

import numpy as np
import torch

from .. import ExemplarReplayPlugin, reference_accuracies, rwalk_metrics
from .._atomic import atomic_write
from ..core.checks import check_stamp, stamp
from .config import Config
from .data import Data
from .icarl import nearest_mean_classifier
from .methods import make_strategy
from .streams import make_split

Progress = Callable[[], Any]


@contextmanager
def _environment(config: Config) -> Iterator[None]:
    threads = torch.get_num_threads()
    # The order of a sum depends on the threads. The MLP gains little from them, so one
    # thread makes its result the same for any --jobs.
    torch.set_num_threads(1 if config.model == "mlp" else threads)
    exact = torch.backends.cudnn.flags(enabled=True, deterministic=True)
    try:
        with warnings.catch_warnings(), exact:
            warnings.filterwarnings("error", "training diverged")
            yield
    finally:
        torch.set_num_threads(threads)


def _seed(config: Config, stage: int) -> None:
    """Each task starts from its own seed, so a checkpoint needs no random state."""
    state = np.random.SeedSequence([config.seed, stage]).generate_state(1)
    torch.manual_seed(int(state[0]))


def _stream(row: Config) -> str:
    return "means" if row.method == "icarl" else "test"


def train(
    rows: Sequence[Config], data: Data, checkpoint: Path, on_step: Progress
) -> tuple[list[Any], float]:
    """The matrix of each of ``rows``, which share a training, and its seconds."""
    config, start = rows[0].training, time.perf_counter()
    with _environment(config):
        split = make_split(data, config)
        # All ways of predicting are tracked, so that any row can use the checkpoint.
        metrics = {h: rwalk_metrics(head=h, suffix=h)[0] for h in ("single", "multi")}
        _seed(config, 0)
        strategy = make_strategy(config, split, list(metrics.values()))
        strategy.on_step = on_step
        parts = [strategy.model, *metrics.values()]
        parts += [p for p in strategy.plugins if hasattr(p, "state_dict")]
        done, seconds = _resume(checkpoint, parts) if checkpoint.exists() else (0, 0.0)
        start -= seconds
        for k in range(done + 1, config.tasks + 1):
            _seed(config, k)
            _train_task(strategy, k)
            if config.method != "builtin":  # its state cannot be saved without pickle
                _save(checkpoint, parts, k, time.perf_counter() - start)
    matrices = [metrics[row.head].matrix(_stream(row)) for row in rows]
    return matrices, time.perf_counter() - start


def _train_task(strategy: Any, k: int) -> None:
    benchmark = strategy.split.benchmark
    experience = benchmark.train_stream[k - 1]
    strategy.train(experience, eval_streams=[], reset_optimizer_state=True)
    _check_finite(strategy)
    strategy.eval(benchmark.test_stream[:k])
    if strategy.config.is_icarl:
        replay = next(
            p for p in strategy.plugins if isinstance(p, ExemplarReplayPlugin)
        )
        exemplars = replay.storage_policy.buffer
        strategy.nearest_mean = nearest_mean_classifier(strategy, exemplars)
        strategy.eval(benchmark.means_stream[:k])


def _check_finite(strategy: Any) -> None:
    if not all(p.isfinite().all() for p in strategy.model.parameters()):
        config = strategy.config
        strength = f" and λ={config.strength:g}" if config.strength else ""
        raise ValueError(f"training diverged with lr={config.lr:g}{strength}")


def _save(path: Path, parts: Sequence[Any], done: int, seconds: float) -> None:
    states = [part.state_dict() for part in parts]
    with atomic_write(path) as file:
        saved = {"done": done, "seconds": seconds, "states": states}
        torch.save({**stamp("rwalk-bench checkpoint"), **saved}, file)


def _resume(path: Path, parts: Sequence[Any]) -> tuple[int, float]:
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
        check_stamp(saved, "rwalk-bench checkpoint")
    except (OSError, RuntimeError, EOFError, ValueError, pickle.UnpicklingError) as e:
        cause = str(e).split("\n")[0]
        raise ValueError(f"delete the unreadable checkpoint {path} ({cause})") from None
    for part, state in zip(parts, saved["states"]):
        part.load_state_dict(state)
    return saved["done"], saved["seconds"]


def train_references(
    config: Config, data: Data, last_only: bool, on_step: Progress
) -> list[float | None]:
    """a*_k for a configuration whose method is ``joint``."""
    strategies: list[Any] = []

    def new_strategy() -> Any:
        strategies[:] = [make_strategy(config, split)]
        strategies[0].on_step = on_step
        return strategies[0]

    with _environment(config):
        split = make_split(data, config)
        reference = reference_accuracies(
            new_strategy,
            split.benchmark,
            head=config.head,
            last_only=last_only,
            seed=config.seed,
            progress=False,
        )
    _check_finite(strategies[0])
    return list(reference)
