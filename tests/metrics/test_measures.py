import random

import numpy as np
import pytest
import torch

from rwalk_avalanche import (
    average_accuracy,
    average_incremental_accuracy,
    backward_transfer,
    forgetting,
    intransigence,
    task_forgetting,
)
from rwalk_avalanche.metrics.measures import Score, Scores

MATRIX = [[0.7], [0.8, 0.9], [0.6, 0.9, 0.5], [0.5, 1.0, 0.4, 0.7]]


def test_average_accuracy_is_the_mean_of_a_row():
    accuracies = [average_accuracy(MATRIX, k) for k in (1, 2, 3, None)]
    assert accuracies == pytest.approx([0.7, 0.85, 2 / 3, 0.65])


def test_forgetting_starts_from_the_best_accuracy_and_not_from_the_first():
    assert task_forgetting(MATRIX) == pytest.approx([0.3, -0.1, 0.1])
    assert task_forgetting(MATRIX, 1) == []
    assert [forgetting(MATRIX, k) for k in (2, 3, 4)] == pytest.approx([-0.1, 0.1, 0.1])


def test_intransigence_is_the_reference_less_the_diagonal():
    gaps = [intransigence(MATRIX, [0.7, 0.8, 0.9, 0.95], k) for k in (1, 2, 3, None)]
    assert gaps == pytest.approx([0, -0.1, 0.4, 0.25])


def test_incremental_accuracy_is_the_mean_of_each_average():
    assert average_incremental_accuracy(MATRIX, 2) == pytest.approx((0.7 + 0.85) / 2)
    expected = (0.7 + 0.85 + 2 / 3 + 0.65) / 4
    assert average_incremental_accuracy(MATRIX) == pytest.approx(expected)


def test_backward_transfer_starts_from_the_diagonal_and_not_from_the_best():
    assert backward_transfer(MATRIX) == pytest.approx((-0.2 + 0.1 - 0.1) / 3)


def test_a_loss_that_has_fallen_is_positive_backward_transfer():
    losses = Scores([[3.0], [2.0, 5.0]], Score("loss", lower_is_better=True))
    assert backward_transfer(losses) == 1


def random_square(seed):
    size = 2 + seed % 7
    return np.random.default_rng(seed).random((size, size))


@pytest.mark.parametrize("seed", range(10))
def test_arrays_tensors_and_triangles_give_the_same_floats(seed):
    square = random_square(seed)
    triangle = [row[: k + 1].tolist() for k, row in enumerate(square)]
    k = random.Random(seed).randint(2, len(square))
    best = np.tril(square)[: k - 1, : k - 1].max(0)
    for form in square, torch.tensor(square), triangle, triangle[:k]:
        assert type(forgetting(form, k)) is type(average_accuracy(form, k)) is float
        assert average_accuracy(form, k) == pytest.approx(square[k - 1, :k].mean())
        assert task_forgetting(form, k) == pytest.approx(best - square[k - 1, : k - 1])


@pytest.mark.parametrize("seed", range(10))
def test_forgetting_is_at_least_the_loss_that_backward_transfer_shows(seed):
    square = random_square(seed)
    assert forgetting(square) >= -backward_transfer(square) - 1e-12


@pytest.mark.parametrize("seed", range(10))
def test_accuracies_that_only_rise_show_no_forgetting(seed):
    assert forgetting(np.sort(random_square(seed), axis=0)) <= 0


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: average_accuracy([]), "empty"),
        (lambda: average_accuracy([[0.5], [0.5]]), "task 2 after task 2 is missing"),
        (lambda: forgetting([[None], [0.5, 0.5]]), "task 1 after task 1 is missing"),
        (lambda: forgetting([[np.nan], [0.5, 0.5]]), "task 1 after task 1 is missing"),
        (lambda: average_accuracy([[97.0]]), r"in \[0, 1\], got 97.0"),
        (lambda: average_accuracy([["high"]]), "not a number: 'high'"),
        (lambda: average_accuracy([0.5, 0.7]), "list of rows"),
        (lambda: forgetting([[0.5]]), "undefined at k=1"),
        (lambda: backward_transfer([[0.5]]), "undefined at k=1"),
        (lambda: forgetting(MATRIX, 5), "k is 5, but the matrix has 4 rows"),
        (lambda: average_accuracy(MATRIX, 0), "k must be .* got 0"),
        (
            lambda: intransigence(MATRIX, [0.9]),
            "reference accuracy of task 4 is missing",
        ),
        (lambda: intransigence(MATRIX, [-0.1], 1), "got -0.1"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
