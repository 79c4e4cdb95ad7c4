"""The table of methods, on a user's own model."""

from functools import partial

import pytest
import torch
from avalanche.training import Naive
from helpers import ADAM, Heads, benchmark, growing, mlp, on
from torch.nn import functional as F

from rwalk_avalanche import (
    ExemplarReplayPlugin,
    InMemoryPlugin,
    baselines,
    compare,
    load_results,
)
from rwalk_avalanche.bench import methods
from rwalk_avalanche.bench.cli import main

REPLAYING = [*methods.METHODS, "rwalk-k", "ewc-k-h", "pi-g"]
ONE_RATE = {"lr": [0.02]}
STEPS = 3 * 4  # three epochs of 28 samples, in batches of 8


def setup(lr, model=mlp, plugins=list):
    network = model()
    return dict(
        model=network,
        optimizer=ADAM(network.parameters(), lr=lr),
        train_mb_size=8,
        train_epochs=3,
        plugins=plugins(),
    )


def made(name, setup=setup, **options):
    (method,) = baselines(setup, [name], **{"head": "single", **options}).values()
    torch.manual_seed(0)
    chosen = {key: values.low for key, values in method.search.items()}
    return method.make(**{**method.settings, **chosen, "lr": 0.02})


@pytest.mark.parametrize("name", REPLAYING)
def test_each_method_trains_the_steps_of_the_tasks_own_samples(name):
    strategy = made(name, exemplars=3)
    strategy.train(benchmark().train_stream)
    assert strategy.clock.train_iterations == 3 * STEPS


@pytest.mark.parametrize("name", [n for n in REPLAYING if not n.endswith("-g")])
def test_each_method_stores_the_same_number_of_samples(name):
    strategy = made(name, exemplars=3)
    strategy.train(benchmark().train_stream)
    owners = [strategy, *strategy.plugins]
    (policy,) = (o.storage_policy for o in owners if hasattr(o, "storage_policy"))
    assert sorted(policy.buffer.targets) == sorted(3 * [*range(6)])


@pytest.mark.parametrize("exemplars", [2, 20, 50])
def test_gaussians_take_no_more_room_than_the_exemplars(exemplars):
    gaussians = made("vanilla-g", exemplars=exemplars).plugins[0]
    assert exemplars - 2 < gaussians.parts * (gaussians.rank + 2) <= exemplars


def test_a_users_own_batches_keep_their_steps_and_augmentation():
    augmented = []

    def batches():
        return [InMemoryPlugin(lambda x: augmented.append(len(x)) or x, steps=3)]

    strategy = made("vanilla", partial(setup, plugins=batches), exemplars=1)
    strategy.train(benchmark().train_stream)
    assert augmented == [8] * (3 * 3 * 3)


def test_each_search_has_the_same_trials_with_or_without_a_lambda(tmp_path):
    rivals = baselines(setup, ["vanilla", "rwalk", "icarl"], head="single", exemplars=2)
    results = compare(rivals, benchmark(), head="single", trials=2, out=tmp_path)
    assert [run["config"]["method"] for run in results] == [*rivals]
    assert [*rivals] == ["Vanilla-S", "RWalk-S", "iCaRL"]
    assert [run["search"]["trials"] for run in results] == [2, 2, 2]
    assert results[1]["search"]["searched"] == ["lr", "lambda"]
    assert f"Each row trained {STEPS} steps a task" in str(results)


def test_an_unequal_budget_shows_in_the_table(tmp_path):
    def mine():
        return Naive(**setup(0.02, plugins=lambda: [ExemplarReplayPlugin(14)]))

    rivals = baselines(setup, ["vanilla"], head="single", search=ONE_RATE)
    results = compare({**rivals, "Mine": mine}, benchmark(), out=tmp_path)
    assert results.to_pandas().steps_a_task.tolist() == [STEPS, (12 + 21 + 33) / 3]
    assert "Steps a task" in str(results)


@pytest.mark.parametrize(
    "name, options, cause",
    [
        ("rwlak", {}, "no method 'rwlak'"),
        ("er-ace", {}, "needs a single head, and exemplars"),
        ("der++", {"head": "multi", "exemplars": 1}, "needs a single head"),
        ("icarl-g", {"exemplars": 1}, "takes no Gaussians"),
        ("lwf-k", {}, "no Fisher"),
        ("rwalk-h", {"head": "multi"}, "solved head needs a single head"),
        ("rwalk", {"head": None}, "head must be"),
    ],
)
def test_a_row_that_cannot_be_is_refused(name, options, cause):
    with pytest.raises(ValueError, match=cause):
        baselines(setup, [name], **{"head": "single", **options})


def test_a_new_entry_reaches_both_front_ends(monkeypatch, tmp_path):
    steps = []
    counter = partial(on, after_update=steps.append)
    entry = methods.Entry("Counted", lambda row: methods.Parts([counter()]))
    monkeypatch.setitem(methods.METHODS, "counted", entry)
    made("counted").train(benchmark().train_stream[0])
    flags = "run --method counted --steps 1 --tasks 2 --no-intransigence"
    assert main([*flags.split(), "--out", str(tmp_path)]) == 0
    assert len(steps) == STEPS + 2
    assert "Counted, multi-head" in str(load_results(tmp_path))


def distillation_at_the_third_task(**options):
    strategy = made("lwf", **options)
    strategy.train(benchmark().train_stream[:2])
    lwf, x = strategy.plugins[0].lwf, torch.randn(5, 5)
    logits = torch.randn(5, 6)
    return lwf(x, logits, strategy.model) / lwf.alpha, logits, lwf.prev_model(x)


def divergence(logits, teachers, classes):
    p, q = ((each[:, classes] / 2).softmax(1) for each in (teachers, logits))
    return (p * (p / q).log()).sum(1).mean()


def test_lwf_has_a_softmax_for_each_old_head():
    loss, *both = distillation_at_the_third_task(head="multi")
    expected = divergence(*both, [0, 1]) + divergence(*both, [2, 3])
    torch.testing.assert_close(loss, expected)


def test_lwf_with_replay_has_one_softmax_over_the_old_classes():
    loss, *both = distillation_at_the_third_task(exemplars=2)
    torch.testing.assert_close(loss, divergence(*both, [0, 1, 2, 3]))


def test_lwf_trains_a_multi_task_model():
    strategy = made("lwf", partial(setup, model=Heads), head="multi")
    strategy.train(benchmark([(0, 1)] * 3, tasks=[0, 1, 2]).train_stream)
    assert strategy.plugins[0].lwf.heads == [[0, 1]]


@pytest.mark.parametrize("model", [mlp, growing])
def test_er_ace_predicts_by_ten_times_the_cosine(model):
    strategy = made("er-ace", partial(setup, model=model), exemplars=2)
    strategy.train(benchmark().train_stream)
    x, (*_, weight, _) = torch.randn(4, 5), strategy.model.parameters()
    cosines = F.cosine_similarity(strategy.model[:-1](x)[:, None], weight, dim=2)
    torch.testing.assert_close(strategy.model(x), 10 * cosines)


@pytest.mark.parametrize("name", ["er-ace", "der++", "gdumb"])
def test_avalanches_rivals_train_without_its_deprecation_warnings(name, recwarn):
    made(name, exemplars=3).train(benchmark().train_stream)
    assert not [w for w in recwarn if "deprecated function" in str(w.message)]
