"""The discriminant against scikit-learn's, and the drift against a known one."""

import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from rwalk_avalanche.heads.statistics import Drift, FeatureSums

WIDTH = 6


def correlated(labels):
    generator = torch.Generator().manual_seed(0)
    centres, mixing = torch.randn(2, WIDTH, WIDTH, generator=generator).double()
    return 5 + centres[labels] + torch.randn(len(labels), WIDTH).double() @ mixing


def sums_of(after, labels, before=None):
    sums = FeatureSums(after[0], WIDTH, has_drift=before is not None)
    for rows in torch.arange(len(labels)).split(17):
        sums.add(None if before is None else before[rows], after[rows], labels[rows])
    return sums


@pytest.mark.parametrize("seed", range(3))
def test_tasks_whose_classes_return_give_scikit_learns_discriminant(seed):
    torch.manual_seed(seed)
    y = torch.tensor([0] * 30 + [1] * 10 + [1] * 20 + [3] * 30)
    x = correlated(y)
    first, second = (
        sums_of(x[s], y[s]).statistics() for s in (slice(40), slice(40, 90))
    )
    weights, biases = first.joined(second).discriminant()

    class Shrunk:
        """The same ridge for each class, as a share of the pooled variance."""

        def fit(self, rows):
            pooled = sum(x[y == c].var(0, correction=0).mean() for c in (0, 1, 3)) / 3
            ridge = pooled * WIDTH / len(y) * torch.eye(WIDTH).double()
            self.covariance_ = (torch.tensor(rows).T.cov(correction=0) + ridge).numpy()

    oracle = LinearDiscriminantAnalysis("lsqr", covariance_estimator=Shrunk())
    expected = oracle.fit(x.numpy(), y.numpy()).predict_proba(x.numpy())
    torch.testing.assert_close(
        (x @ weights.T + biases).softmax(1), torch.tensor(expected)
    )


def test_a_known_drift_carries_the_old_classes_to_where_they_are():
    y = torch.arange(400) % 2
    old, new = correlated(y), correlated(y + 2)
    matrix, shift = torch.randn(WIDTH, WIDTH).double(), torch.randn(WIDTH).double()
    drift = sums_of(new @ matrix + shift, y + 2, before=new).drift()
    carried = sums_of(old, y).statistics().carried(drift)
    expected = sums_of(old @ matrix + shift, y).statistics()
    torch.testing.assert_close(carried.means[:2], expected.means[:2], atol=0.01, rtol=0)
    torch.testing.assert_close(
        carried.covariance, expected.covariance, atol=0.01, rtol=0
    )


def test_a_drift_that_is_noise_is_fitted_as_none_and_widens_the_classes():
    y = torch.arange(2000) % 2
    before = correlated(y)
    drift = sums_of(before + torch.randn_like(before), y, before).drift()
    identity = torch.eye(WIDTH).double()
    torch.testing.assert_close(drift.matrix, identity, atol=0.02, rtol=0)
    torch.testing.assert_close(drift.residual, identity, atol=0.15, rtol=0)


def test_the_drifts_error_is_that_of_samples_outside_its_fit():
    def drifted(count):
        before = correlated(torch.arange(count) % 2)
        return before, before @ matrix + torch.randn_like(before)

    matrix, estimated, measured = torch.randn(WIDTH, WIDTH).double(), [], []
    for _ in range(30):
        before, after = drifted(4 * WIDTH)
        drift = sums_of(after, torch.arange(4 * WIDTH) % 2, before).drift()
        before, after = drifted(500)
        estimated.append(drift.error)
        measured.append((drift(before) - after).square().mean().item())
    assert sum(estimated) == pytest.approx(sum(measured), rel=0.15)


def test_a_drifts_error_widens_the_old_classes_in_every_direction():
    y = torch.arange(50) % 2
    statistics = sums_of(correlated(y), y).statistics()
    zero, identity = torch.zeros(WIDTH).double(), torch.eye(WIDTH).double()
    carried = statistics.carried(Drift(zero, zero, identity, 0 * identity, error=0.5))
    torch.testing.assert_close(carried.covariance, statistics.covariance + 2 * identity)


def test_one_sample_a_class_gives_the_nearest_mean():
    y = torch.arange(4)
    means, points = correlated(y), correlated(y.repeat(9))
    weights, biases = sums_of(means, y).statistics().discriminant()
    nearest = torch.cdist(points, means).argmin(1)
    assert (points @ weights.T + biases).argmax(1).equal(nearest)
