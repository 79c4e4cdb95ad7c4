"""Filling accuracy matrices from Avalanche's callbacks, in whatever order they come."""

from __future__ import annotations

from copy import deepcopy
from typing import Any, Mapping

from torch import nn

from .._avalanche.experiences import (
    Experience,
    count_part,
    lacks_boundaries,
    stream_length,
    task_key,
    tasks_in_training,
)
from .._avalanche.labels import NoClassesError, task_class_pairs
from .._avalanche.strategies import Strategy, is_multi_task
from ..core.no_trace import own_randomness
from ..core.samples import same_signature, signature

_SAMPLES_IN_SIGNATURE = 8


def data_signature(experience: Experience) -> float:
    """Tells an experience from one in the same place of another benchmark."""
    data = experience.dataset.eval()
    spread = range(0, len(data), max(1, len(data) // _SAMPLES_IN_SIGNATURE))
    with own_randomness(seed=0):
        return signature([data[index] for index in spread])


class History:
    """The tasks in the order that they were trained, and the accuracies after each.

    Everything here is plain data: ``vars`` of it is the stored state.
    """

    def __init__(self) -> None:
        self.tasks: list[dict[str, Any]] = []  # see begin_training
        self.rows: dict[str, dict[int, dict[int, float]]] = {}  # stream, k, j
        self.obstacle = ""  # why there can be no matrix
        self.train_stream = ""
        self.train_length = 0
        self.parts = 0

    def begin_training(self, strategy: Strategy) -> None:
        """Note the start of an experience: a new task, or more of the last one."""
        self.parts = count_part(strategy.experience, self.parts)
        if lacks_boundaries(strategy.experience):
            self.obstacle = (
                "the online stream has no task boundaries (see access_task_boundaries)"
            )
        elif not self.tasks and strategy.clock.train_exp_counter:
            self.obstacle = self.obstacle or (
                "the strategy was trained before the metrics saw it (after a resume, "
                "use their load_state_dict)"
            )
        for experience in tasks_in_training(strategy) if self.parts == 1 else ():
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
        content = data_signature(experience)
        same = [
            old
            for old in self.tasks
            if all(old[key] == value for key, value in new.items())
            and same_signature(old.get("signature", content), content)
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
        """j of each task that was this experience of its stream."""
        return [
            j for j, task in enumerate(self.tasks, 1) if task["position"] == position
        ]

    def test_sets(self, j: int) -> dict[str, float]:
        """The signature of task j's test set, in each stream that has evaluated it."""
        return self.tasks[j - 1].setdefault("test_sets", {})

    def labels(self, j: int) -> set[int]:
        """The class labels of task j."""
        return {label for _, label in self.tasks[j - 1]["classes"]}

    def candidates(self, j: int, head: str | None, model: nn.Module) -> Any:
        """The (task, label) among which task j is predicted, or None for all."""
        if head == "multi":
            return self.tasks[j - 1]["classes"]
        if head == "single" or is_multi_task(model):  # the latter pads its heads with 0
            return [pair for task in self.tasks for pair in task["classes"]]
        return None

    def latest_rows(self) -> dict[str, dict[int, float]]:
        """A copy of row k of each stream."""
        k = len(self.tasks)
        return {
            stream: dict(rows[k]) for stream, rows in self.rows.items() if k in rows
        }

    def set_latest_rows(self, latest: Mapping[str, dict[int, float]]) -> None:
        """Replace row k of all streams, as when the weights have changed."""
        for stream, rows in self.rows.items():
            rows.pop(len(self.tasks), None)
            if stream in latest:
                rows[len(self.tasks)] = dict(latest[stream])

    def record(self, stream: str, j: int, accuracy: float) -> None:
        """Set a[k][j] for the current k."""
        self.rows.setdefault(stream, {}).setdefault(len(self.tasks), {})[j] = accuracy

    def matrix(self, stream: str) -> list[list[float | None]]:
        """The lower triangle, with None where nothing was evaluated."""
        rows = self.rows.get(stream, {})
        return [
            [rows.get(k, {}).get(j) for j in range(1, k + 1)]
            for k in range(1, len(self.tasks) + 1)
        ]

    def save(self) -> dict[str, Any]:
        """A copy of the state."""
        return deepcopy(vars(self))

    def load(self, state: Mapping[str, Any]) -> None:
        """Restore what :meth:`save` returned."""
        vars(self).update({key: deepcopy(state[key]) for key in vars(self)})
