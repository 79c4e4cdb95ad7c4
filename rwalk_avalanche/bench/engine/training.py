"""One training, task by task, with a checkpoint after each if it can resume."""

from __future__ import annotations

import pickle
import time
import zipfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

import torch

from ... import EWCPlusPlusPlugin, PathIntegralPlugin, RWalkPlugin
from ..._base.files import atomic_write
from ..._stored.states import Stateful, format_header, upgraded
from .cost import carried_bytes
from .plan import Progress, Session, SharedData

_CHECKPOINT = "rwalk-bench checkpoint"
_DAMAGE = (
    OSError,
    RuntimeError,
    EOFError,
    ValueError,
    pickle.UnpicklingError,
    zipfile.BadZipFile,
)


class DivergedError(ValueError):
    """The weights are no longer finite."""


@dataclass
class _Position:
    """The tasks done, and the time that they took: in all, and to train, if known."""

    done: int = 0
    seconds: float = 0.0
    training_seconds: float | None = 0.0


def train(
    begin: Callable[[SharedData, Progress], AbstractContextManager[Session]],
    scorings: Sequence[tuple[str | None, str]],
    checkpoint: Path | None,
    data: SharedData,
    on_progress: Progress,
) -> list[dict[str, object]]:
    """Train each task, and evaluate on the tasks so far.

    :param scorings: the head and the stream of each run that shares this training.
    :return: for each of those, keyword arguments of ``new_result``.
    """
    start = time.perf_counter()
    with begin(data, on_progress) as session:
        strategy, parts = session.strategy, _stateful_parts(session)
        if not session.is_resumable:
            checkpoint = None
        position = _Position()
        if checkpoint and checkpoint.exists():
            position = _resume(checkpoint, parts)
        start -= position.seconds
        tasks, steps = list(session.benchmark.train_stream), []
        for k in range(position.done + 1, len(tasks) + 1):
            steps_before = strategy.clock.train_iterations
            seconds = _train_task(session, tasks[k - 1], k)
            steps.append(strategy.clock.train_iterations - steps_before)
            position.done, position.seconds = k, time.perf_counter() - start
            if position.training_seconds is not None:
                position.training_seconds += seconds
            if checkpoint:
                _save(checkpoint, parts, position)
    shared = {
        "seconds": time.perf_counter() - start,
        "training_seconds": position.training_seconds,
        "steps_a_task": fmean(steps) if steps else None,
        "carried_bytes": carried_bytes(strategy),
        "loss_mask": session.loss_mask,
    }
    for plugin in strategy.plugins:
        is_ours = type(plugin) in (RWalkPlugin, EWCPlusPlusPlugin, PathIntegralPlugin)
        if is_ours and plugin.lambdas:
            shared["lambdas"] = plugin.lambdas
    matrices = [session.metrics[head].matrix(stream) for head, stream in scorings]
    if any(len(m) != len(tasks) or any(None in row for row in m) for m in matrices):
        raise ValueError("some accuracies could not be measured: see the warning above")
    return [{"accuracy": matrix, **shared} for matrix in matrices]


def _train_task(session: Session, experience: object, k: int) -> float:
    """Train and evaluate task k. Return the seconds that the training took."""
    strategy = session.strategy
    if session.before_task:
        session.before_task(k)
    start = time.perf_counter()
    strategy.train(experience, **session.options)
    if not all(weight.isfinite().all() for weight in strategy.model.parameters()):
        raise DivergedError(f"training diverged in task {k}")
    seconds = time.perf_counter() - start  # reading the weights has waited for a GPU
    for name in session.streams:
        strategy.eval(list(session.benchmark.streams[name])[:k])
    return seconds


def _stateful_parts(session: Session) -> list[Stateful]:
    """List what a checkpoint holds the states of, in its order."""
    strategy = session.strategy
    plugins = [plugin for plugin in strategy.plugins if hasattr(plugin, "state_dict")]
    return [strategy.model, *session.metrics.values(), *plugins]


def _save(path: Path, parts: Sequence[Stateful], position: _Position) -> None:
    states = [part.state_dict() for part in parts]
    content = {**format_header(_CHECKPOINT), **asdict(position), "states": states}
    with atomic_write(path) as file:
        torch.save(content, file)


def _resume(path: Path, parts: Sequence[Stateful]) -> _Position:
    try:
        with zipfile.ZipFile(path) as archive:  # torch writes checksums, and reads none
            if damaged := archive.testzip():
                raise ValueError(f"{damaged} fails its checksum")
        saved = torch.load(path, map_location="cpu", weights_only=True)
        saved = upgraded(saved, _CHECKPOINT)
    except _DAMAGE as error:
        cause = str(error).split("\n")[0]
        raise ValueError(f"delete the unreadable checkpoint {path} ({cause})") from None
    for part, state in zip(parts, saved["states"]):
        part.load_state_dict(state)
    return _Position(saved["done"], saved["seconds"], saved["training_seconds"])
