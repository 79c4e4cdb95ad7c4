"""Average accuracy, forgetting and intransigence as an Avalanche metric."""

from __future__ import annotations

import warnings
from functools import partial
from typing import Any, Callable, Mapping, Sequence

from avalanche.evaluation.metric_definitions import PluginMetric
from avalanche.evaluation.metric_results import MetricValue

from . import measures
from .checks import check_choice, check_number, check_stamp, stamp
from .experiences import is_online, pairs, stream_length
from .masking import HEADS
from .matrix import History, Tally, candidates


class References(list):
    """a*_k from ``reference_accuracies``, with the setting that they hold for."""

    stream: str
    head: str | None


def rwalk_metrics(
    reference: Sequence[float | None] | None = None,
    *,
    head: str | None = None,
    suffix: str = "",
) -> list[RWalkMetrics]:
    """The measures of the RWalk paper, for the ``EvaluationPlugin`` of any strategy.

    Each evaluation of a stream emits what can be computed of::

        AverageAccuracy/eval_phase/test_stream
        AverageForgetting/eval_phase/test_stream
        TaskForgetting/eval_phase/test_stream/Exp000
        Intransigence/eval_phase/test_stream

    For the rest it warns once, with the cause. Experience j of an evaluated stream is
    taken as the test set of experience j of the training stream.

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


class RWalkMetrics(PluginMetric):
    """What :func:`rwalk_metrics` returns."""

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
        self._tally: Tally | None = None

    def matrix(self, stream: str = "test") -> list[list[float | None]]:
        """Row k holds the accuracy on tasks 1 to k after task k, in training order.

        An entry is None if it was not evaluated after that task's last step.
        """
        return self._history.matrix(stream)

    def result(self) -> list[list[float | None]]:
        """The matrix of the test stream."""
        return self.matrix()

    def state_dict(self) -> dict[str, Any]:
        """The tasks and accuracies so far, as plain values."""
        return {**stamp("rwalk_metrics"), "head": self._head, **self._history.save()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what :meth:`state_dict` returned."""
        check_stamp(state, "rwalk_metrics")
        if state["head"] != self._head:
            raise ValueError(
                f"the state is for head={state['head']!r}, not {self._head!r}"
            )
        self._history.load(state)

    def _warn(self, topic: str, stream: str, message: str) -> None:
        if (topic, stream) not in self._warned:
            self._warned.add((topic, stream))
            warnings.warn(f"rwalk_metrics: {message}", stacklevel=2)

    # ------------------------------------------------------------------ training

    def before_training(self, strategy: Any) -> None:
        for other in strategy.evaluator.metrics:
            twin = isinstance(other, RWalkMetrics) and other._suffix == self._suffix
            if twin and other is not self:
                raise ValueError(
                    f"two rwalk_metrics have suffix={self._suffix!r}, and would "
                    f"overwrite each other's values: give each its own"
                )

    def before_training_exp(self, strategy: Any) -> None:
        self._history.begin_training(strategy)
        start = self._history.tasks[0]["position"] if self._history.tasks else 0
        if start:
            message = f"training began at experience {start}, which counts as task 1"
            self._warn("start", "", message)

    def before_training_iteration(self, strategy: Any) -> None:
        self._history.outdate()

    # ------------------------------------------------------------------ evaluation

    def before_eval(self, strategy: Any) -> None:
        self._streams, self._tally = {}, None

    def before_eval_exp(self, strategy: Any) -> None:
        history, experience = self._history, strategy.experience
        stream = experience.origin_stream.name
        self._tally = None
        j = history.column(experience.current_experience)
        cause = history.obstacle or (history.tasks and self._mismatch(experience, j))
        if cause:
            topic = "" if history.obstacle else stream
            self._warn("matrix", topic, f"no values for stream {stream!r}: {cause}")
            self._streams[stream] = False
            return
        if history.tasks:
            self._streams.setdefault(stream, True)
        if j:
            classes = candidates(history, j, self._head, strategy.model)
            self._tally = Tally(strategy, classes)

    def _mismatch(self, experience: Any, j: int) -> str:
        """Why this experience cannot be the test set of one task."""
        if is_online(experience):
            return "its experiences are parts of tasks"
        if stream_length(experience.origin_stream) == 1 < self._history.train_length:
            return "it has one test set for all tasks"
        if j and len(experience.dataset):
            tested = {label for _, label in pairs(experience.dataset)}
            trained = [{c for _, c in task["classes"]} for task in self._history.tasks]
            if tested.isdisjoint(trained[j - 1]):
                position = experience.current_experience
                return f"its experience {position} has none of that task's classes"
        return ""

    def after_eval_iteration(self, strategy: Any) -> None:
        if self._tally is not None:
            self._tally.add(strategy)

    def after_eval_exp(self, strategy: Any) -> None:
        accuracy = self._tally.accuracy() if self._tally else None
        self._tally = None
        if accuracy is not None:
            experience = strategy.experience
            j = self._history.column(experience.current_experience)
            self._history.record(experience.origin_stream.name, j, accuracy)

    def after_eval(self, strategy: Any) -> list[MetricValue]:
        values = {}
        for stream, usable in self._streams.items():
            values.update(self._values(stream) if usable else {})
        # eval() returns every name's last value, even that of an earlier task.
        k = len(self._history.tasks)
        for name in self._emitted - set(values):
            stream = name.split("/")[2][: -len("_stream")]
            current = k in self._history.rows.get(stream, {})
            if stream in self._streams or self._history.obstacle or not current:
                strategy.evaluator.last_metric_results.pop(name, None)
        self._emitted |= set(values)
        x = strategy.clock.train_iterations
        return [MetricValue(self, name, value, x) for name, value in values.items()]

    def _values(self, stream: str) -> dict[str, float]:
        history, matrix = self._history, self.matrix(stream)
        k = len(matrix)
        wanted: dict[tuple[str, str], Callable[[], float]] = {
            ("AverageAccuracy", ""): partial(measures.average_accuracy, matrix)
        }
        if k > 1:
            wanted["AverageForgetting", ""] = partial(measures.forgetting, matrix)
        for j, task in enumerate(history.tasks[:-1], 1):
            key = "TaskForgetting", f"/Exp{task['position']:03}"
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
        return stream == self._reference_stream
