"""The measures of Chaudhry et al. (2018, https://arxiv.org/abs/1801.10112).

With a[k][j] the accuracy on experience j after training k of them::

    average accuracy = mean over j <= k of a[k][j]
    forgetting       = mean over j < k of (max over l < k of a[l][j]) - a[k][j]
    intransigence    = reference[k] - a[k][k]

`Forgetting` takes an experience's first accuracy, where this takes its best.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from avalanche.evaluation import PluginMetric
from avalanche.evaluation.metric_results import MetricValue
from avalanche.evaluation.metrics.accuracy import Accuracy


class ForgettingAndIntransigence(PluginMetric):
    """Emits the three measures after each evaluation of one stream.

    Experience j of that stream is taken as the test set of training experience j.
    Forgetting needs an evaluation after each experience. A measure is left out
    while an accuracy that it needs is missing.
    """

    def __init__(
        self, reference: Sequence[float | None] | None = None, stream: str = "test"
    ):
        """
        :param reference: for each k, the accuracy on the k-th experience of a model
            that was trained on the first k at once, or None if that is unknown.
        :param stream: the name of the stream to measure on.
        """
        super().__init__()
        self.reference = list(reference or [])
        self.stream = stream
        self._accuracy = Accuracy()
        self.reset()

    def reset(self):
        """Forgets all training and evaluation."""
        self._trained: list[int] = []  # the experiences' numbers, in training order
        self._rows: dict[int, dict[int, float]] = defaultdict(dict)  # by k and number
        self._has_evaluated = False

    def result(self) -> dict[str, float]:
        """The measures that can be computed now, by name."""
        k, found = len(self._trained), {}
        if not k:
            return found
        now = [self._rows[k].get(number) for number in self._trained]
        if None not in now:
            found["AverageAccuracy"] = fmean(now)
        earlier = [
            [self._rows[row].get(number) for row in range(j, k)]
            for j, number in enumerate(self._trained[:-1], 1)
        ]
        if earlier and not any(
            None in accuracies for accuracies in (now[:-1], *earlier)
        ):
            falls = (max(past) - last for past, last in zip(earlier, now))
            found["AverageForgetting"] = fmean(falls)
        joint = self.reference[k - 1] if k <= len(self.reference) else None
        if joint is not None and now[-1] is not None:
            found["Intransigence"] = joint - now[-1]
        return found

    def before_training_exp(self, strategy):
        number = strategy.experience.current_experience
        if number in self._trained[:-1]:
            raise ValueError(f"experience {number} has been trained before others")
        if number not in self._trained:
            self._trained.append(number)

    def before_training_iteration(self, strategy):
        self._rows[len(self._trained)].clear()  # it was measured with other weights

    def before_eval(self, strategy):
        self._has_evaluated = False

    def before_eval_exp(self, strategy):
        self._accuracy.reset()

    def after_eval_iteration(self, strategy):
        self._accuracy.update(strategy.mb_output, strategy.mb_y)

    def after_eval_exp(self, strategy):
        experience = strategy.experience
        if experience.origin_stream.name == self.stream and len(experience.dataset):
            row = self._rows[len(self._trained)]
            row[experience.current_experience] = self._accuracy.result()
            self._has_evaluated = True

    def after_eval(self, strategy):
        found = self.result() if self._has_evaluated else {}
        x, tail = strategy.clock.train_iterations, f"eval_phase/{self.stream}_stream"
        return [MetricValue(self, f"{n}/{tail}", v, x) for n, v in found.items()]

    def __str__(self):
        return "ForgettingAndIntransigence"


__all__ = ["ForgettingAndIntransigence"]
