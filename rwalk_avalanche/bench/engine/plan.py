"""What a front end tells the engine to train."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple

from ...results.files import Settings, file_stem

if TYPE_CHECKING:
    from avalanche.benchmarks import CLScenario
    from avalanche.training.templates import SupervisedTemplate

    from ... import RWalkMetrics

Progress = Callable[[float], object]  # is given the share of a task that was just done
Accuracies = Sequence[float | None]  # a*_k for each k, or None where it is not trained
# For each setting, a list of values or one of Optuna's distributions.
Space = Mapping[str, Any]
SharedData = Any  # what many runs read. A cluster's worker gets it once.


class Session(NamedTuple):
    """A new strategy, and how to train and evaluate it.

    :ivar metrics: by head, those in the strategy's evaluator that fill the matrices.
    :ivar streams: the names of the streams to evaluate on after each task.
    :ivar options: keyword arguments of ``train``.
    :ivar loss_mask: what the loss covers: ``"task"``, ``"seen"`` or ``"none"``.
    :ivar is_resumable: whether the states of its parts are all that it remembers.
    :ivar before_task: is given k, counting from 1.
    """

    strategy: SupervisedTemplate
    benchmark: CLScenario
    metrics: Mapping[str | None, RWalkMetrics]
    streams: Sequence[str]
    options: Mapping[str, object]
    loss_mask: str
    is_resumable: bool = False
    before_task: Callable[[int], None] | None = None


class Training(NamedTuple):
    """One training. Runs that differ only in how they predict share it.

    :ivar method: names it in messages, where the stem does not.
    """

    stem: str
    tasks: int
    begin: Callable[[SharedData, Progress], AbstractContextManager[Session]]
    data: SharedData
    method: str = ""


class Reference(NamedTuple):
    """The joint models for a run's intransigence: of all tasks, or of each k."""

    config: Settings
    last_only: bool
    train: Callable[[SharedData, Progress], Accuracies]
    data: SharedData

    @property
    def stem(self) -> str:
        return file_stem(self.config)

    @property
    def tasks(self) -> int:
        """Count the tasks' worth of training that it takes."""
        tasks = self.config["tasks"]
        return tasks if self.last_only else tasks * (tasks + 1) // 2

    def is_complete(self, values: Accuracies) -> bool:
        """Tell whether the values are all that is asked for."""
        return values[-1] is not None if self.last_only else None not in values


class Run(NamedTuple):
    """One result file to be.

    :ivar stream: the stream whose accuracy matrix it holds.
    :ivar seed_data: a digest of the seed's own data, where ``config`` does not fix it.
    :ivar search: the record of the search that chose its settings.
    """

    name: str
    config: Settings
    training: Training
    stream: str
    reference: Reference | None = None
    seed_data: str = ""
    search: Settings | None = None

    @property
    def stem(self) -> str:
        return file_stem(self.config)


class Row(NamedTuple):
    """A row of a table, before its search has chosen any settings.

    :ivar space: what to search, or None for no search.
    :ivar trial: gives the validation runs whose mean accuracy scores some settings.
    :ivar final: gives the run of each seed, with the chosen settings.
    """

    name: str
    space: Space | None
    trial: Callable[[Settings], list[Run]]
    final: Callable[[Settings], list[Run]]
