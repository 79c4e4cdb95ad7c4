"""Filling accuracy matrices from Avalanche's callbacks, in whatever order they come."""

from __future__ import annotations

from copy import deepcopy
from typing import Any, Mapping

import torch
from avalanche.distributed import DistributedHelper
from torch import Tensor
from torch.utils.data import DistributedSampler

from .experiences import (
    count_part,
    identity,
    is_online,
    is_part_of_task,
    pairs,
    stream_length,
    tasks_in_training,
)
from .parameters import is_multi_task
from .shaping import by_head, head_of, table


class History:
    """The tasks in the order that they were trained, and the accuracies after each.

    Everything here is plain data: ``vars`` of it is the stored state.
    """

    def __init__(self) -> None:
        self.tasks: list[dict[str, Any]] = []  # position, size and classes of each
        self.rows: dict[str, dict[int, dict[int, float]]] = {}  # stream, k, j
        self.obstacle = ""  # why there can be no matrix
        self.train_stream = ""
        self.train_length = 0
        self.parts = 0

    def begin_training(self, strategy: Any) -> None:
        """Note the start of an experience: a new task, or more of the last one."""
        experience = strategy.experience
        self.parts = count_part(experience, self.parts)
        if is_online(experience) and not is_part_of_task(experience):
            self.obstacle = (
                "the online stream has no task boundaries (see access_task_boundaries)"
            )
        elif not self.tasks and strategy.clock.train_exp_counter:
            self.obstacle = self.obstacle or (
                "the strategy was trained before the metrics saw it (after a resume, "
                "use their load_state_dict)"
            )
        if self.obstacle or self.parts > 1:
            return
        for task in tasks_in_training(strategy):
            classes = [list(pair) for pair in sorted(set(pairs(task.dataset)))]
            position, size = identity(task)
            new = {"position": position, "size": size, "classes": classes}
            if self.tasks[-1:] == [new]:
                continue
            if self.column(position):
                self.obstacle = (
                    f"two of the trained tasks are experience {position} of their "
                    f"stream, so their test sets cannot be told apart"
                )
                return
            self.tasks.append(new)
            self.train_stream = task.origin_stream.name
            self.train_length = stream_length(task.origin_stream)

    def column(self, position: int) -> int:
        """j of the task that is this experience of its stream, or 0 if not trained."""
        found = (j for j, t in enumerate(self.tasks, 1) if t["position"] == position)
        return next(found, 0)

    def outdate(self) -> None:
        """The weights have changed, so the current row no longer holds."""
        for rows in self.rows.values():
            rows.pop(len(self.tasks), None)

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


class Tally:
    """Counts right answers on one experience, each sample once over all ranks.

    :param classes: the (task, label) that predictions are made among, or None for all.
    """

    def __init__(self, strategy: Any, classes: list[Any] | None) -> None:
        self._allowed = None
        if classes is not None:
            self._allowed = dict.fromkeys(by_head(classes, strategy.model), True)
        self._table: Tensor | None = None
        self._right: Any = 0
        self._seen = 0
        self._share: int | None = None
        loader = strategy.dataloader
        if getattr(loader, "distributed_sampling", False) or isinstance(
            getattr(loader, "sampler", None), DistributedSampler
        ):  # it pads the shards to one length with repeats, which come last
            ranks = DistributedHelper.rank, DistributedHelper.world_size
            self._share = len(range(ranks[0], len(strategy.adapted_dataset), ranks[1]))

    def add(self, strategy: Any) -> None:
        """Count the current batch."""
        logits, y = strategy.mb_output, strategy.mb_y
        if logits.ndim == 2 and self._allowed is not None:
            if self._table is None:
                self._table = table(self._allowed, False, logits)
            allowed = self._table[head_of(strategy, self._table)]
            logits = logits.masked_fill(~allowed, -torch.inf)
        predicted = logits.argmax(1) if logits.ndim == 2 else logits
        right = predicted == (y.argmax(1) if y.ndim == 2 else y)
        if self._share is not None:
            right = right[: self._share - self._seen]
        self._right = self._right + right.sum()
        self._seen += len(right)

    def accuracy(self) -> float | None:
        """The fraction right, or None if there was no sample."""
        counts = torch.tensor([[int(self._right), self._seen]])
        right, seen = DistributedHelper.cat_all(counts).sum(0).tolist()
        return right / seen if seen else None


def candidates(history: History, j: int, head: str | None, model: Any) -> Any:
    """The (task, label) among which task j is predicted, or None for all outputs."""
    if head == "multi":
        return history.tasks[j - 1]["classes"]
    if head == "single" or is_multi_task(model):  # the latter pads its heads with 0
        return [pair for task in history.tasks for pair in task["classes"]]
    return None
