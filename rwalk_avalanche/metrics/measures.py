"""The paper's measures, as pure functions of an accuracy matrix.

``accuracy[k - 1][j - 1]`` is a[k][j], the accuracy on task j after training task k, as
a fraction. Rows may stop at the diagonal. None or NaN marks a missing entry.
A :class:`Scored` matrix may hold another score. F and I are then above 0 for worse.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from .._base.checks import check_count

Matrix = Sequence[Sequence[float | None]]


class Score(NamedTuple):
    """A user's own score, in place of accuracy."""

    name: str
    lower_is_better: bool


class Scored:
    """A matrix that knows how it was measured."""

    score: Score | None = None
    head: str | None = None
    reference: Sequence[float | None] | None = None


class Scores(Scored, list):
    """Such a matrix, as a list of rows."""

    def __init__(
        self,
        rows: Iterable[Any] = (),
        score: Score | None = None,
        head: str | None = None,
        reference: Sequence[float | None] | None = None,
    ) -> None:
        super().__init__(rows)
        self.score, self.head, self.reference = score, head, reference


def as_scored(accuracy: Matrix) -> Scored:
    """Give what is known of a matrix. A plain one holds accuracies."""
    return accuracy if isinstance(accuracy, Scored) else Scored()


def _direction(accuracy: Matrix) -> int:
    score = as_scored(accuracy).score
    return -1 if score and score.lower_is_better else 1


class MissingEntryError(ValueError):
    """A measure needs an accuracy that is not there."""


def _number(row: Any, index: int, what: str, accuracy: Matrix) -> float:
    try:
        value = row[index] if index < len(row) else None
    except TypeError:
        raise ValueError(f"{what} needs a list of rows, and got {row!r}") from None
    try:
        number = math.nan if value is None else float(value)
    except (TypeError, ValueError):
        raise ValueError(f"{what} is not a number: {value!r}") from None
    if math.isnan(number):
        raise MissingEntryError(f"{what} is missing")
    if not 0 <= number <= 1 and not as_scored(accuracy).score:
        raise ValueError(f"{what} must be a fraction in [0, 1], got {value!r}")
    return number


def entry(accuracy: Matrix, k: int, j: int) -> float:
    """Read a[k][j], counting from 1."""
    what = f"the accuracy on task {j} after task {k}"
    return _number(accuracy[k - 1], j - 1, what, accuracy)


def _resolve(accuracy: Matrix, k: int | None) -> int:
    if not len(accuracy):
        raise ValueError("the accuracy matrix is empty")
    if k is not None and check_count("k", k, low=1) > len(accuracy):
        raise ValueError(f"k is {k}, but the matrix has {len(accuracy)} rows")
    return len(accuracy) if k is None else int(k)


def average_accuracy(accuracy: Matrix, k: int | None = None) -> float:
    """Compute A_k, the mean of a[k][j] over j ≤ k. Tasks weigh equally.

    :param k: the number of tasks trained, by default all.

    Example::

        assert average_accuracy([[1.0], [0.5, 1.0]]) == 0.75
    """
    k = _resolve(accuracy, k)
    return fmean(entry(accuracy, k, j) for j in range(1, k + 1))


def average_incremental_accuracy(accuracy: Matrix, k: int | None = None) -> float:
    """Compute the mean of A_1 to A_k (Rebuffi et al., 2017), the first task included.

    :param k: the number of tasks trained, by default all.

    Example::

        assert average_incremental_accuracy([[1.0], [0.5, 1.0]]) == 0.875
    """
    tasks = range(1, _resolve(accuracy, k) + 1)
    return fmean(average_accuracy(accuracy, trained) for trained in tasks)


def backward_transfer(accuracy: Matrix, k: int | None = None) -> float:
    """Compute the mean of a[k][j] − a[j][j] over j < k (Lopez-Paz and Ranzato, 2017).

    It is below 0 where tasks have got worse since they were trained.

    :param k: the number of tasks trained, by default all. It is undefined for one.

    Example::

        assert backward_transfer([[1.0], [0.75, 1.0]]) == -0.25
    """
    k = _resolve(accuracy, k)
    if k == 1:
        raise ValueError("backward transfer is undefined at k=1: it needs two tasks")
    changes = (entry(accuracy, k, j) - entry(accuracy, j, j) for j in range(1, k))
    return _direction(accuracy) * fmean(changes)


def forgetting_of(accuracy: Matrix, k: int, j: int) -> float:
    """Compute f_j^k = max over j ≤ l < k of a[l][j], less a[k][j]."""
    now, sign = entry(accuracy, k, j), _direction(accuracy)
    return max(sign * (entry(accuracy, past, j) - now) for past in range(j, k))


def task_forgetting(accuracy: Matrix, k: int | None = None) -> list[float]:
    """List f_j^k for each j < k: a task's best earlier accuracy, less that at k.

    :param k: the number of tasks trained, by default all.

    Example::

        assert task_forgetting([[1.0], [0.5, 0.5], [0.75, 1.0, 1.0]]) == [0.25, -0.5]
    """
    k = _resolve(accuracy, k)
    return [forgetting_of(accuracy, k, j) for j in range(1, k)]


def forgetting(accuracy: Matrix, k: int | None = None) -> float:
    """Compute F_k, the mean of :func:`task_forgetting`. Below 0 is a gain.

    :param k: the number of tasks trained, by default all. F_1 is undefined.

    Example::

        assert forgetting([[1.0], [0.75, 1.0]]) == 0.25
    """
    each = task_forgetting(accuracy, k)
    if not each:
        raise ValueError("forgetting is undefined at k=1: it needs two tasks")
    return fmean(each)


def intransigence(
    accuracy: Matrix, reference: Sequence[float | None], k: int | None = None
) -> float:
    """Compute I_k = a*_k − a[k][k]. Below 0 is positive forward transfer.

    :param reference: a*_1, a*_2, ...: the accuracy on task k of a model trained jointly
        on tasks 1 to k. Only a*_k is needed.
    :param k: the number of tasks trained, by default all.

    Example::

        assert intransigence([[1.0], [0.5, 0.75]], reference=[None, 1.0]) == 0.25
    """
    k = _resolve(accuracy, k)
    joint = _number(reference, k - 1, f"the reference accuracy of task {k}", accuracy)
    return _direction(accuracy) * (joint - entry(accuracy, k, k))
