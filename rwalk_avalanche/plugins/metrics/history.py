"""Filling accuracy matrices from Avalanche's callbacks, in whatever order they come."""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from torch import nn

from ..._avalanche.experiences import (
    Experience,
    count_chunk,
    lacks_boundaries,
    stream_length,
    task_key,
    tasks_in_training,
)
from ..._avalanche.strategies import Strategy, is_multi_task
from ..._base.checksums import same_checksum, sample_checksum
from ..._base.labels import NoClassesError
from ..._base.no_trace import own_randomness
from ..._stored.states import State, format_header, upgraded
from ..labels import task_class_pairs

_SAMPLES_IN_CHECKSUM = 8
_PLAIN = ("rows", "tasks", "obstacle", "train_stream", "train_length", "chunks_seen")


def data_checksum(experience: Experience) -> float:
    """Compute what tells an experience from one in its place in another benchmark."""
    data = experience.dataset.eval()
    spread = range(0, len(data), max(1, len(data) // _SAMPLES_IN_CHECKSUM))
    with own_randomness(seed=0):
        return sample_checksum([data[index] for index in spread])


class History:
    """The tasks in the order that they were trained, and the accuracies after each."""

    def __init__(self) -> None:
        self.tasks: list[dict[str, Any]] = []  # see begin_training
        self.rows: dict[str, dict[int, dict[int, float]]] = {}  # by stream, k and j
        self.obstacle = ""  # why there can be no matrix
        self.train_stream = ""
        self.train_length = 0
        self.chunks_seen = 0

    def begin_training(self, strategy: Strategy) -> None:
        """Note the start of an experience: a new task, or more of the last one."""
        self.chunks_seen = count_chunk(strategy.experience, self.chunks_seen)
        if lacks_boundaries(strategy.experience):
            self.obstacle = (
                "the online stream has no task boundaries (see access_task_boundaries)"
            )
        elif not self.tasks and strategy.clock.train_exp_counter:
            self.obstacle = self.obstacle or (
                "the strategy was trained before the metrics saw it (after a resume, "
                "use their load_state_dict)"
            )
        if self.chunks_seen > 1:
            return
        for experience in tasks_in_training(strategy):
            if not self.obstacle:
                self._add_task(strategy, experience)

    def _add_task(self, strategy: Strategy, experience: Experience) -> None:
        try:
            classes = sorted(set(task_class_pairs(strategy, experience.dataset)))
        except NoClassesError as error:
            self.obstacle = f"accuracy needs one class for each sample, and {error}"
            return
        position, size = task_key(experience)
        new: dict[str, Any] = {"position": position, "size": size}
        new["classes"] = [list(pair) for pair in classes]
        content = data_checksum(experience)
        same = [
            old
            for old in self.tasks
            if all(old[key] == value for key, value in new.items())
            and same_checksum(old.get("signature", content), content)
        ]
        if not same:
            self.tasks.append({**new, "signature": content})
            self.train_stream = experience.origin_stream.name
            self.train_length = stream_length(experience.origin_stream)
        elif same[-1] is not self.tasks[-1]:
            self.obstacle = (
                f"two of the trained tasks are experience {position} of their "
                f"stream, so their test sets cannot be told apart"
            )

    def columns_at(self, position: int) -> list[int]:
        """List j of each task that was this experience of its stream."""
        return [
            j for j, task in enumerate(self.tasks, 1) if task["position"] == position
        ]

    def test_sets(self, j: int) -> dict[str, float]:
        """Give the checksum of task j's test set in each stream that had it."""
        return self.tasks[j - 1].setdefault("test_sets", {})

    def labels(self, j: int) -> set[int]:
        """Give the class labels of task j."""
        return {label for _, label in self.tasks[j - 1]["classes"]}

    def candidates(self, j: int, head: str | None, model: nn.Module) -> Any:
        """List the (task, label) among which task j is predicted, or None for all."""
        if head == "multi":
            return self.tasks[j - 1]["classes"]
        if head == "single" or is_multi_task(model):  # the latter pads its heads with 0
            return [pair for task in self.tasks for pair in task["classes"]]
        return None

    def latest_rows(self) -> dict[str, dict[int, float]]:
        """Copy row k of each stream."""
        k = len(self.tasks)
        return {name: dict(rows[k]) for name, rows in self.rows.items() if k in rows}

    def set_latest_rows(self, latest: Mapping[str, dict[int, float]]) -> None:
        """Replace row k of all streams, as when the weights have changed."""
        k = len(self.tasks)
        for stream, rows in self.rows.items():
            rows.pop(k, None)
            if stream in latest:
                rows[k] = dict(latest[stream])

    def record(self, stream: str, j: int, accuracy: float) -> None:
        """Set a[k][j] for the current k."""
        self.rows.setdefault(stream, {}).setdefault(len(self.tasks), {})[j] = accuracy

    def matrix(self, stream: str) -> list[list[float | None]]:
        """Give the lower triangle, with None where nothing was evaluated."""
        rows = self.rows.get(stream, {})
        return [
            [rows.get(k, {}).get(j) for j in range(1, k + 1)]
            for k in range(1, len(self.tasks) + 1)
        ]

    def state_dict(self) -> State:
        """Copy everything, as plain values."""
        state = {name: deepcopy(getattr(self, name)) for name in _PLAIN}
        return {**format_header("rwalk_metrics"), **state}

    @classmethod
    def from_state(cls, state: State) -> History:
        """Make the history that :meth:`state_dict` was called on."""
        history, state = cls(), upgraded(state, "rwalk_metrics")
        vars(history).update({name: deepcopy(state[name]) for name in _PLAIN})
        return history
