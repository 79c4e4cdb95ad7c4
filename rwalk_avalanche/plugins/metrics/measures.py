"""Average accuracy, forgetting and intransigence as an Avalanche metric."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from avalanche.evaluation.metric_definitions import PluginMetric
from avalanche.evaluation.metric_results import MetricValue

from ..._avalanche.datasets import attribute_values
from ..._avalanche.experiences import is_online, stream_length
from ..._avalanche.loaders import unpadded_length
from ..._avalanche.strategies import (
    Strategy,
    criterion_of,
    from_all_ranks,
    heads_of_batch,
)
from ..._base.checks import check_choice, check_number
from ..._base.checksums import same_checksum, weights_checksum
from ..._base.labels import NoClassesError
from ..._stored.pickles import Attributes, VersionedPickle, public
from ..._stored.states import State
from ...metrics import measures
from ...metrics.counting import Tally
from ..labels import by_head, task_class_pairs
from ..loss_mask import HEADS
from .history import History, data_checksum


@public
class References(list):
    """a*_k from ``reference_accuracies``, with the setting that they hold for.

    Example::

        reference = reference_accuracies(make_strategy, benchmark, last_only=True)
        assert isinstance(reference, References) and reference.stream == "test"
    """

    stream: str
    head: str | None


def rwalk_metrics(
    reference: Sequence[float | None] | None = None,
    *,
    head: str | None = None,
    suffix: str = "",
) -> list[RWalkMetrics]:
    """Make the RWalk paper's measures, for any strategy's ``EvaluationPlugin``.

    Each evaluation of a stream emits what can be computed of::

        AverageAccuracy/eval_phase/test_stream
        AverageIncrementalAccuracy/eval_phase/test_stream
        AverageForgetting/eval_phase/test_stream
        BackwardTransfer/eval_phase/test_stream
        TaskForgetting/eval_phase/test_stream/Exp000
        Intransigence/eval_phase/test_stream

    For the rest it warns once, with the cause. Experience j of an evaluated stream is
    taken as the test set of experience j of the training stream. A stream with one
    test set for all tasks is split by their classes, which they may share.

    :param reference: a*_1, a*_2, ... for intransigence, with None for unknown ones, or
        what :func:`reference_accuracies` returned.
    :param head: ``"single"`` predicts among the classes seen so far, ``"multi"`` among
        the task's own, and None among all of the model's outputs.
    :param suffix: added to the first part of each name, to tell two sets apart.
    :return: a list of one metric, which has ``matrix(stream="test")``, ``state_dict()``
        and ``load_state_dict(state)``.

    Example::

        from avalanche.training.plugins import EvaluationPlugin

        metrics = rwalk_metrics(head="single")
        strategy = make_strategy(evaluator=EvaluationPlugin(metrics))
        for experience in benchmark.train_stream:
            strategy.train(experience)
            results = strategy.eval(benchmark.test_stream)
        print(results["AverageForgetting/eval_phase/test_stream"], metrics[0].matrix())
    """
    return [RWalkMetrics(reference, head, suffix)]


@public
class RWalkMetrics(VersionedPickle, PluginMetric):
    """What :func:`rwalk_metrics` returns.

    Example::

        assert isinstance(rwalk_metrics()[0], RWalkMetrics)
    """

    _pickle_kind = "metrics"

    # While an experience trains: the latest rows, by the weights that they were
    # measured with. Early stopping may bring those weights back.
    _rows_by_weights: dict[str, Any] | None = None
    _column = 0  # j of the experience under evaluation, unless all tasks share it

    def __init__(self, reference: Any, head: str | None, suffix: str) -> None:
        super().__init__()
        self._head = check_choice("head", head, (None, *HEADS))
        self._suffix = suffix
        self._reference: list[float | None] | None = None
        self._reference_stream = None
        if isinstance(reference, References):
            self._reference_stream = reference.stream
            if (reference.head == "multi") != (head == "multi"):
                raise ValueError(
                    f"the reference was measured with head={reference.head!r}, which "
                    f"does not go with head={head!r}"
                )
        if reference is not None:
            self._reference = [
                a if a is None else check_number("a reference accuracy", float(a), 1)
                for a in reference
            ]
        self.reset()

    def reset(self) -> None:
        """Forget all training and evaluation."""
        self._history = History()
        self._warned: set[tuple[str, str]] = set()
        self._emitted: set[str] = set()
        self._streams: dict[str, bool] = {}  # of this evaluation: is it usable?
        self._tallies: dict[int, Tally] = {}  # by j

    def matrix(self, stream: str = "test") -> list[list[float | None]]:
        """Give the rows. Row k has the accuracy on tasks 1 to k after task k.

        An entry is None if it was not evaluated after that task's last step.
        """
        evaluated = self._history.rows
        if evaluated and stream not in evaluated:
            calls = " or ".join(f"matrix({name!r})" for name in evaluated)
            warnings.warn(
                f"rwalk_metrics: stream {stream!r} was never evaluated, so its matrix "
                f"is empty. Use {calls}.",
                stacklevel=2,
            )
        return self._history.matrix(stream)

    def result(self) -> list[list[float | None]]:
        """Give the matrix of the test stream."""
        return self.matrix()

    def state_dict(self) -> State:
        """Give the tasks and accuracies so far, as plain values."""
        return {**self._history.state_dict(), "head": self._head}

    def load_state_dict(self, state: State) -> None:
        """Restore what :meth:`state_dict` returned."""
        history = History.from_state(state)
        if state["head"] != self._head:
            raise ValueError(
                f"the state is for head={state['head']!r}, not {self._head!r}"
            )
        self._history = history

    def _helpers_as_data(self) -> Attributes:
        return {"_history": self._history.state_dict(), "_tallies": {}}

    def _helpers_from_data(self, pickled: Attributes) -> Attributes:
        return {"_history": History.from_state(pickled["_history"])}

    def _warn(self, topic: str, stream: str, message: str) -> None:
        if (topic, stream) not in self._warned:
            self._warned.add((topic, stream))
            warnings.warn(f"rwalk_metrics: {message}", stacklevel=2)

    # ------------------------------------------------------------------ training

    def before_training(self, strategy: Strategy) -> None:
        for other in strategy.evaluator.metrics:
            twin = isinstance(other, RWalkMetrics) and other._suffix == self._suffix
            if twin and other is not self:
                raise ValueError(
                    f"two rwalk_metrics have suffix={self._suffix!r}, and would "
                    f"overwrite each other's values: give each its own"
                )

    def before_training_exp(self, strategy: Strategy) -> None:
        tasks_before = len(self._history.tasks)
        self._history.begin_training(strategy)
        self._rows_by_weights = {}
        if len(self._history.tasks) > tasks_before:
            for name in self._emitted:  # early stopping would take them for this task's
                strategy.evaluator.last_metric_results.pop(name, None)
        start = self._history.tasks[0]["position"] if self._history.tasks else 0
        if start:
            message = f"training began at experience {start}, which counts as task 1"
            self._warn("start", "", message)
        if self._head == "multi" and any(
            len(t["classes"]) == 1 for t in self._history.tasks
        ):
            message = "a task has one class, so its multi-head accuracy is always 100%"
            self._warn("one class", "", message)

    def before_training_iteration(self, strategy: Strategy) -> None:
        self._history.set_latest_rows({})

    def after_training_exp(self, strategy: Strategy) -> None:
        self._follow_weights(strategy)
        self._rows_by_weights = None

    def _follow_weights(self, strategy: Strategy) -> None:
        """Make the latest rows those of the weights that the model has now."""
        if self._rows_by_weights:
            rows = self._rows_by_weights.get(
                weights_checksum(strategy.model, with_solved_head=True), {}
            )
            self._history.set_latest_rows(rows)

    # ------------------------------------------------------------------ evaluation

    def before_eval(self, strategy: Strategy) -> None:
        self._streams, self._tallies = {}, {}
        self._follow_weights(strategy)

    def before_eval_exp(self, strategy: Strategy) -> None:
        history, stream = self._history, strategy.experience.origin_stream.name
        self._tallies, self._column = {}, 0
        is_shared = (
            stream_length(strategy.experience.origin_stream) == 1 < history.train_length
        )
        check = self._check_shared if is_shared else self._find_column
        cause = history.obstacle or (history.tasks and check(strategy))
        if cause:
            self._give_up(stream, cause)
        elif history.tasks:
            self._streams.setdefault(stream, True)
            if is_shared:
                tasks = range(1, len(history.tasks) + 1)
                self._tallies = {j: self._new_tally(strategy, j, True) for j in tasks}
            elif self._column:
                self._tallies[self._column] = self._new_tally(
                    strategy, self._column, False
                )

    def _new_tally(self, strategy: Strategy, j: int, is_shared: bool) -> Tally:
        """Begin to count for task j. Of a shared test set, only its classes count."""
        model, history = strategy.model, self._history
        among = history.candidates(j, self._head, model)
        return Tally(
            among and by_head(among, model),
            criterion_of(strategy),
            unpadded_length(strategy),
            only=by_head(history.tasks[j - 1]["classes"], model) if is_shared else None,
        )

    def _check_shared(self, strategy: Strategy) -> str:
        """Say why one test set cannot be split by the tasks' classes, if it cannot."""
        model, tasks = strategy.model, self._history.tasks
        groups = [set(by_head(task["classes"], model)) for task in tasks]
        try:
            tested = set(
                by_head(task_class_pairs(strategy, strategy.experience.dataset), model)
            )
        except NoClassesError as error:
            return str(error)
        if not all(tested & group for group in groups):
            return "it has one test set for all tasks, which lacks one task's classes"
        return ""

    def _give_up(self, stream: str, cause: str) -> None:
        topic = "" if self._history.obstacle else stream
        self._warn("matrix", topic, f"no values for stream {stream!r}: {cause}")
        self._streams[stream], self._tallies = False, {}

    def _find_column(self, strategy: Strategy) -> str:
        """Set ``_column`` if this is a trained task's test set, or say why not."""
        history, experience = self._history, strategy.experience
        stream, position = experience.origin_stream.name, experience.current_experience
        if is_online(experience):
            return "its experiences are parts of tasks"
        tests = stream_length(experience.origin_stream)
        if 0 < tests < history.train_length:
            return (
                f"it has {tests} test sets for {history.train_length} experiences of "
                f"training, as when tasks come in parts. Split them as an online "
                f"stream with access_task_boundaries=True"
            )
        columns = history.columns_at(position)
        if not columns or not len(experience.dataset):
            return ""
        try:
            columns = self._sharing_a_class(strategy, columns)
        except NoClassesError as error:
            return str(error)
        if not columns:
            return f"its experience {position} has none of that task's classes"
        # With a new benchmark each day, many tasks have one position. A test set then
        # belongs to the task that had none when it was first evaluated.
        content = data_checksum(experience)
        known = {j: history.test_sets(j).get(stream) for j in columns}
        same = [
            j for j, s in known.items() if s is not None and same_checksum(s, content)
        ]
        free = [j for j, checksum in known.items() if checksum is None]
        if len(same or free) == 1:
            (self._column,) = same or free
            history.test_sets(self._column)[stream] = content
        elif len(columns) > 1:
            return (
                f"its experience {position} could be the test set of several tasks: "
                f"evaluate each benchmark right after training on it"
            )
        else:
            message = (
                f"stream {stream!r} has had two test sets for task {columns[0]}. Where "
                f"both are evaluated, the matrix has the first."
            )
            self._warn("test sets", stream, message)
            if columns[0] not in history.latest_rows().get(stream, {}):
                self._column = columns[0]
        return ""

    def _sharing_a_class(self, strategy: Strategy, columns: list[int]) -> list[int]:
        """Keep the tasks among ``columns`` that have a class of this experience.

        One task that the declared ``targets`` agree with needs no read of the samples.
        """
        data, labels = strategy.experience.dataset, self._history.labels
        declared = attribute_values(getattr(data, "targets", ()))
        is_plain = all(isinstance(label, int) for label in declared)
        if len(columns) == 1 and is_plain and {*declared} == labels(columns[0]):
            return columns
        tested = {label for _, label in task_class_pairs(strategy, data)}
        return [j for j in columns if tested & labels(j)]

    def after_eval_iteration(self, strategy: Strategy) -> None:
        try:
            for tally in self._tallies.values():
                tally.add(strategy.mb_output, heads_of_batch(strategy), strategy.mb_y)
        except NoClassesError as error:
            self._give_up(strategy.experience.origin_stream.name, str(error))

    def after_eval_exp(self, strategy: Strategy) -> None:
        tallies, self._tallies = self._tallies, {}
        for j, tally in tallies.items():
            counts = from_all_ranks((int(tally.right), int(tally.seen)))
            right, seen = map(sum, zip(*counts))
            if seen:
                self._history.record(
                    strategy.experience.origin_stream.name, j, right / seen
                )

    def after_eval(self, strategy: Strategy) -> list[MetricValue]:
        if self._rows_by_weights is not None:
            checksum = weights_checksum(strategy.model, with_solved_head=True)
            self._rows_by_weights[checksum] = self._history.latest_rows()
        values = {}
        for stream, usable in self._streams.items():
            values.update(self._values(stream) if usable else {})
        # eval() returns every name's last value, even that of an earlier task.
        for name in self._emitted - set(values):
            stream = name.split("/")[2][: -len("_stream")]
            current = stream in self._history.latest_rows()
            if stream in self._streams or self._history.obstacle or not current:
                strategy.evaluator.last_metric_results.pop(name, None)
        self._emitted |= set(values)
        x = strategy.clock.train_iterations
        return [MetricValue(self, name, value, x) for name, value in values.items()]

    def _values(self, stream: str) -> dict[str, float]:
        history, matrix = self._history, self._history.matrix(stream)
        k = len(matrix)
        wanted: dict[tuple[str, str], Callable[[], float]] = {
            ("AverageAccuracy", ""): partial(measures.average_accuracy, matrix),
            ("AverageIncrementalAccuracy", ""): partial(
                measures.average_incremental_accuracy, matrix
            ),
        }
        if k > 1:
            wanted["AverageForgetting", ""] = partial(measures.forgetting, matrix)
            wanted["BackwardTransfer", ""] = partial(measures.backward_transfer, matrix)
        positions = [task["position"] for task in history.tasks]
        numbers = positions if len(set(positions)) == k else range(k)
        for j, number in enumerate(numbers[:-1], 1):
            key = "TaskForgetting", f"/Exp{number:03}"
            wanted[key] = partial(measures.forgetting_of, matrix, k, j)
        if self._reference is not None and self._has_reference_for(stream):
            compute = partial(measures.intransigence, matrix, self._reference)
            wanted["Intransigence", ""] = compute
        values, lacking = {}, {}
        for (measure, tail), function in wanted.items():
            name = f"{measure}{self._suffix}/eval_phase/{stream}_stream{tail}"
            try:
                values[name] = function()
            except measures.MissingEntryError as error:
                if not tail:
                    lacking[measure] = error
        if lacking:
            cause = next(iter(lacking.values()))
            topic = "reference" if "reference" in str(cause) else "rows"
            message = f"no {', '.join(lacking)} for stream {stream!r} while {cause}"
            self._warn(topic, stream, message)
        return values

    def _has_reference_for(self, stream: str) -> bool:
        if self._reference_stream is None:
            return stream != self._history.train_stream
        positions = [task["position"] for task in self._history.tasks]
        if positions != list(range(len(positions))):
            message = f"no Intransigence: the reference is not for order {positions}"
            self._warn("order", "", message)
            return False
        trained = enumerate(self._reference or ())
        skipped = [position for position, accuracy in trained if accuracy is None]
        if positions and positions[-1] in skipped:  # as last_only=True asked
            return False
        return stream == self._reference_stream
