"""After early stopping, all is as if training had ended at the best weights."""

from copy import deepcopy

import pytest
from avalanche.evaluation.metrics import loss_metrics
from avalanche.training.plugins import EarlyStoppingPlugin
from helpers import benchmark, gap, on, strategy

from rwalk_avalanche import ExemplarReplayPlugin, RWalkPlugin, rwalk_metrics

pytestmark = pytest.mark.filterwarnings("ignore:Metric Loss_Stream")


def spoil_after_two_epochs(s):
    if s.clock.train_exp_epochs == 2:
        s.optimizer.param_groups[0].update(maximize=True, lr=0.5)


def stock(patience=2):
    return EarlyStoppingPlugin(patience, "train_stream", "Loss_Stream", mode="min")


def restoring_at_the_end():
    stopper = stock(patience=99)
    stopper.after_training_exp = lambda s, **_: s.model.load_state_dict(
        stopper.best_state
    )
    return stopper


def outcome(others, epochs, order=1, **arguments):
    rwalk, replay = RWalkPlugin(1, delta_t=3, **arguments), ExemplarReplayPlugin(3)
    (metric,), data = rwalk_metrics(), benchmark()
    plugins = [rwalk, replay, on(before_training_epoch=spoil_after_two_epochs), *others]
    metrics = [metric, *loss_metrics(stream=True)]
    s = strategy(plugins[::order], metrics=metrics, train_epochs=epochs, eval_every=1)
    first = data.train_stream[0]
    s.train(first, eval_streams=[[first], data.test_stream], shuffle=False)
    assert rwalk.penalty(s.model) == 0
    kept = [x.tolist() for x, *_ in replay.storage_policy.buffer]
    return rwalk, kept, metric.matrix()


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("stopper", [stock, restoring_at_the_end])
def test_equals_a_run_that_ended_at_the_best_epoch(stopper, order):
    (ours, *rest), (expected, *expected_rest) = outcome([stopper()], 6, order), outcome(
        [], 2
    )
    assert gap(ours.importance, expected.importance) == 0
    assert rest == expected_rest and rest[1] != [[None]]


def test_an_unknown_restorer_gets_a_warning_and_the_right_per_sample_fisher():
    saved = []
    restorer = on(
        after_training_epoch=lambda s: saved.append(deepcopy(s.model.state_dict())),
        after_training_exp=lambda s: s.model.load_state_dict(saved[1]),
    )
    with pytest.warns(UserWarning, match="earlier epoch were restored"):
        ours, *rest = outcome([restorer], 4, fisher="exact")
    expected, *expected_rest = outcome([], 2, fisher="exact")
    assert gap(ours.fisher, expected.fisher) == 0 and rest == expected_rest
