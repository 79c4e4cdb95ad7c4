"""Confining the training loss to the logits of the current task, or of those seen."""

from __future__ import annotations

import math
import warnings
from typing import Any, Mapping

from torch import Tensor

from .._avalanche.callback_order import runs_first
from .._avalanche.experiences import count_part, lacks_boundaries, tasks_in_training
from .._avalanche.labels import TaskClass, classes_needed_by
from .._avalanche.strategies import Strategy
from ..core.checks import check_choice, check_stamp, stamp
from .loss_shaping import LossShaper, by_head, class_table, head_rows

HEADS = ("single", "multi")


class LossMaskPlugin(LossShaper):
    """Takes classes out of the training loss, by giving the criterion −inf for them.

    ``strategy.mb_output`` and evaluation are not changed.

    :param head: ``"multi"`` leaves each sample the classes of its own experience, which
        for a replayed sample is the latest one that had its label. ``"single"`` leaves
        all classes seen so far.

    Example::

        strategy = make_strategy(plugins=[RWalkPlugin(), LossMaskPlugin("multi")])
        strategy.train(benchmark.train_stream)
    """

    def __init__(self, head: str = "multi") -> None:
        super().__init__()
        self.head = check_choice("head", head, HEADS)
        self._parts = 0
        self._tasks: list[list[TaskClass]] = (
            []
        )  # the (head, label) of each, latest last
        self._tables: tuple[Tensor, Tensor] | None = None

    @runs_first
    def before_training_exp(
        self, strategy: Strategy, *args: Any, **kwargs: Any
    ) -> None:
        """Learn the classes of the task that begins."""
        self._stand_in(strategy)
        self._parts = count_part(strategy.experience, self._parts)
        if self._parts > 1 and self._tasks:
            return
        for task in tasks_in_training(strategy):
            found = classes_needed_by(self, strategy, task.dataset)
            classes = sorted(set(by_head(found, strategy.model)))
            if lacks_boundaries(task):
                self._join_the_last_task(classes)
            else:
                self._tasks = [old for old in self._tasks if old != classes] + [classes]
        self._tables = None

    def _join_the_last_task(self, classes: list[TaskClass]) -> None:
        if self.head == "multi":
            warnings.warn(
                "the online stream has no task boundaries (see "
                "access_task_boundaries), so LossMaskPlugin takes all of it as one "
                "task",
                stacklevel=1,
            )
        last = self._tasks.pop() if self._tasks else []
        self._tasks.append(sorted({*last, *classes}))

    @runs_first
    def after_training_exp(self, strategy: Strategy, *args: Any, **kwargs: Any) -> None:
        """Stand in for the criterion, which other plugins may call now."""
        self._stand_in(strategy)

    def _build_tables(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The group of each (head, label), and each group's offsets."""
        numbers: dict[TaskClass, int] = {}
        groups, offsets = {}, {}
        for position, classes in enumerate(self._tasks):
            for head, label in classes:
                key = (position if self.head == "multi" else 0, head)
                group = groups[head, label] = numbers.setdefault(key, len(numbers))
                offsets[group, label] = 0.0
        by_group = class_table(offsets, -math.inf, logits)
        by_group[-1] = 0  # a label that no experience had keeps every class
        return class_table(groups, -1, logits), by_group

    def _offset(self, strategy: Strategy, logits: Tensor, y: Tensor) -> Tensor | None:
        known = self._tables
        if (
            known is None
            or known[0].shape[1] != logits.shape[1]
            or known[0].device != logits.device
        ):
            known = self._tables = self._build_tables(logits)
        groups, offsets = known
        return offsets[groups[head_rows(strategy, groups), y.clamp(min=0)]]

    def state_dict(self) -> dict[str, Any]:
        """The classes of the experiences so far."""
        tasks = [[list(pair) for pair in task] for task in self._tasks]
        return {**stamp("LossMaskPlugin"), "tasks": tasks, "parts": self._parts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what :meth:`state_dict` returned."""
        check_stamp(state, "LossMaskPlugin")
        self._tasks = [[(h, label) for h, label in task] for task in state["tasks"]]
        self._parts, self._tables = state["parts"], None
