"""Confining the training loss to the logits of the current task, or of those seen."""

from __future__ import annotations

import math

from torch import Tensor

from .._avalanche.callback_order import runs_first
from .._avalanche.experiences import lacks_boundaries, tasks_in_training
from .._avalanche.strategies import Strategy
from .._base.checks import Setting, check_choice
from .._base.labels import Heads, TaskClass, class_table, head_rows
from .._stored.pickles import VersionedPickle, public
from .._stored.states import State, format_header, upgraded
from .labels import by_head, classes_needed_by
from .loss_shaping import LossShaper

HEADS = ("single", "multi")


@public
class LossMaskPlugin(VersionedPickle, LossShaper):
    """Takes classes out of the training loss, by giving the criterion −inf for them.

    ``strategy.mb_output`` and evaluation are not changed.

    :param head: ``"multi"`` leaves each sample the classes of its own experience, which
        for a replayed sample is the latest one that had its label. ``"single"`` leaves
        all classes seen so far.

    Example::

        strategy = make_strategy(plugins=[RWalkPlugin(), LossMaskPlugin("multi")])
        strategy.train(benchmark.train_stream)
    """

    _pickle_kind = "mask"
    head = Setting(check_choice, HEADS)

    def __init__(self, head: str = "multi") -> None:
        super().__init__()
        self.head = head
        self._tasks: list[list[TaskClass]] = []  # by head, the latest task last
        self._tables: tuple[Tensor, Tensor] | None = None

    @runs_first
    def before_training_exp(self, strategy: Strategy, **kwargs: object) -> None:
        """Learn the classes of the task that begins."""
        self._wrap_criterion(strategy)
        if not self._begins_task and self._tasks:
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
            raise ValueError(
                "LossMaskPlugin('multi') needs task boundaries: split the online "
                "stream with access_task_boundaries=True, or use head='single'"
            )
        last = self._tasks.pop() if self._tasks else []
        self._tasks.append(sorted({*last, *classes}))

    @runs_first
    def after_training_exp(self, strategy: Strategy, **kwargs: object) -> None:
        """Stand in for the criterion, which other plugins may call now."""
        self._wrap_criterion(strategy)

    def _build_tables(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Tabulate the group of each (head, label), and each group's offsets."""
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

    def _offset(
        self, logits: Tensor, heads: Heads, y: Tensor, in_loss: bool
    ) -> Tensor | None:
        known = self._tables
        if (
            known is None
            or known[0].shape[1] != logits.shape[1]
            or known[0].device != logits.device
        ):
            known = self._tables = self._build_tables(logits)
        groups, offsets = known
        return offsets[groups[head_rows(heads, groups), y.clamp(min=0)]]

    def state_dict(self) -> State:
        """Give the classes of the experiences so far."""
        tasks = [[list(pair) for pair in task] for task in self._tasks]
        return {
            **format_header("LossMaskPlugin"),
            "tasks": tasks,
            "chunks_seen": self._chunks_seen,
        }

    def load_state_dict(self, state: State) -> None:
        """Restore what :meth:`state_dict` returned."""
        state = upgraded(state, "LossMaskPlugin")
        self._tasks = [[(h, label) for h, label in task] for task in state["tasks"]]
        self._chunks_seen, self._tables = state["chunks_seen"], None
