import math
from functools import partial

import pytest
import torch
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.checkpointing import maybe_load_checkpoint
from avalanche.evaluation.metrics import loss_metrics
from avalanche.training.plugins import EvaluationPlugin, LRSchedulerPlugin, LwFPlugin
from helpers import ADAM, benchmark, gap, noisy, on, strategy, through_file
from sample_files import rows

from rwalk_avalanche import (
    EWCPlusPlusPlugin,
    ExemplarReplayPlugin,
    InMemoryPlugin,
    PathIntegralPlugin,
    RWalk,
    RWalkPlugin,
    TidyCSVLogger,
    save_checkpoint,
)
from rwalk_avalanche.regularisers.lambda_search import (
    Outcome,
    largest_harmless_lambda,
    largest_lambda,
)

STREAM = benchmark().train_stream


def run(plugin, log, by_hand=()):
    calls = []
    others = [
        ExemplarReplayPlugin(2),
        InMemoryPlugin(),
        LwFPlugin(),
        on(after_update=calls.append),
    ]
    evaluator = EvaluationPlugin(
        loss_metrics(minibatch=True), loggers=[TidyCSVLogger(log)]
    )
    s = strategy([plugin, *others], noisy, ADAM, evaluator=evaluator)
    s.plugins.insert(
        0, LRSchedulerPlugin(torch.optim.lr_scheduler.ExponentialLR(s.optimizer, 0.5))
    )
    for k, experience in enumerate(STREAM):
        if by_hand:
            setattr(
                plugin,
                "si_lambda" if hasattr(plugin, "si_lambda") else "ewc_lambda",
                by_hand[k],
            )
        s.train(experience)
    assert len(calls) == s.clock.train_iterations
    return s, torch.rand(1).item(), rows(log)


@pytest.mark.parametrize("cls", [RWalkPlugin, EWCPlusPlusPlugin, PathIntegralPlugin])
def test_equals_a_run_with_the_chosen_values_set_by_hand(cls, tmp_path):
    auto = cls("auto")
    s, draw, logged = run(auto, tmp_path / "a")
    assert auto.lambdas[0] == 0 and len(auto.lambdas) == 3 and all(auto.lambdas[1:])
    expected, expected_draw, expected_log = run(cls(), tmp_path / "b", auto.lambdas)
    assert gap(s.model.state_dict(), expected.model.state_dict()) == 0
    assert draw == expected_draw
    assert [row for row in logged if "Lambda" not in row["metric"]] == expected_log
    assert [
        float(r["value"]) for r in logged if "Lambda" in r["metric"]
    ] == auto.lambdas


def test_choices_survive_a_checkpoint_within_four_times_the_steps(tmp_path):
    make, steps = partial(strategy, optimizer=ADAM, train_epochs=4), []
    counter = on(after_update=lambda s: steps.append(1))
    counter.in_trials = True
    whole = make([RWalkPlugin("auto"), counter])
    whole.train(STREAM)
    assert whole.clock.train_iterations < len(steps) <= 4 * whole.clock.train_iterations
    first = make([RWalkPlugin("auto")])
    first.train(STREAM[:2])
    save_checkpoint(first, tmp_path / "s.pt")
    resumed, _ = maybe_load_checkpoint(make(), tmp_path / "s.pt")
    resumed.train(STREAM[2])
    loaded = RWalkPlugin("auto")
    loaded.load_state_dict(through_file(resumed.plugins[0].state_dict()))
    assert loaded.lambdas == whole.plugins[0].lambdas and gap(resumed, whole) == 0


@pytest.mark.parametrize("start", [0.1, 10, 1000])
def test_the_search_finds_where_the_loss_passes_the_limit(start):
    assert largest_lambda(math.log10, 1.5, start) == pytest.approx(10**1.5)
    assert largest_lambda(
        lambda s: 0 if s < 50 else math.nan, 1, start
    ) == pytest.approx(10)


@pytest.mark.parametrize("harm", ["loss", "new", "stored", "nan"])
def test_with_replay_any_harm_ends_the_search(harm):
    def outcome(strength):
        worse = {harm: 0.1} if strength > 2 else {}
        loss = math.nan if "nan" in worse else 1 + worse.get("loss", -strength / 100)
        return Outcome(loss, [0.9 - worse.get(key, 0) for key in ("new", "stored")])

    found = largest_harmless_lambda(outcome, guess=0.1)
    assert found == pytest.approx(1)


@pytest.mark.parametrize("slope, expected", [(-1e-3, 10), (1e-3, 0.1)])
def test_with_replay_the_loss_may_not_rise(slope, expected):
    def outcome(strength):
        return Outcome(1 + slope * strength, [0.9])

    found = largest_harmless_lambda(outcome, guess=0.1)
    assert found == pytest.approx(expected)


def test_what_cannot_be_tried_is_refused():
    with pytest.raises(ValueError, match="for the plugins alone"):
        RWalk(noisy(), "auto")
    with pytest.raises(ValueError, match="not an online stream"):
        strategy([RWalkPlugin("auto")]).train(
            split_online_stream(STREAM, 4), eval_streams=[]
        )
