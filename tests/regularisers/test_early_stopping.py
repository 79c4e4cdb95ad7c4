"""After early stopping, all is as if training had ended at the best weights."""

from copy import deepcopy
from functools import partial

import pytest
from avalanche.evaluation.metrics import loss_metrics
from avalanche.training.plugins import EarlyStoppingPlugin
from helpers import SGD, benchmark, gap, on, strategy

from rwalk_avalanche import ExemplarReplayPlugin, RWalkPlugin, rwalk_metrics
from rwalk_avalanche.regularisers import rollback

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


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("fisher", ["online", "exact", "kronecker"])
def test_any_plugin_that_restores_a_state_dict_is_followed(fisher, order):
    saved = []
    restorer = on(
        after_training_epoch=lambda s: saved.append(deepcopy(s.model.state_dict())),
        after_training_exp=lambda s: s.model.load_state_dict(saved[1]),
    )
    ours, *rest = outcome([restorer], 4, order, fisher=fisher)
    expected, *expected_rest = outcome([], 2, fisher=fisher)
    assert gap(ours.importance, expected.importance) == 0 and rest == expected_rest


def test_weights_that_come_back_without_a_kept_state_are_refused():
    saved = []
    restorer = on(
        after_training_epoch=lambda s: saved.append(deepcopy(s.model)),
        after_training_exp=lambda s: s.model.load_state_dict(saved[1].state_dict()),
    )
    with pytest.raises(ValueError, match="step 14 of this task were restored"):
        outcome([restorer], 4)


def test_the_best_state_outlasts_the_limit_on_copies(monkeypatch):
    monkeypatch.setattr(rollback, "_MOST_BYTES", 0)
    saver = on(after_training_epoch=lambda s: s.model.state_dict())
    ours, expected = outcome([stock(), saver], 6)[0], outcome([], 2)[0]
    assert gap(ours.importance, expected.importance) == 0


def test_weights_that_stand_still_have_not_come_back():
    plugin = RWalkPlugin()
    frozen = strategy([plugin], optimizer=partial(SGD, lr=0), train_epochs=3)
    frozen.train(benchmark().train_stream[0])
    assert plugin.importance["0.weight"].any()
