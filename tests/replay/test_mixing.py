"""Mixing, and the loss mask, which share the way that they change the loss."""

from collections import Counter

import pytest
import torch
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.training import Naive
from helpers import (
    Heads,
    at_step,
    benchmark,
    gap,
    growing,
    interrupt,
    mlp,
    on,
    strategy,
    train,
)
from torch import nn
from torch.nn import functional as F

from rwalk_avalanche import ExemplarReplayPlugin, LossMaskPlugin, RWalkPlugin

MIXINGS = ["pooled", "weighted", "logit-adjusted"]
MODELS = {"fixed": (mlp, None), "growing": (growing, None), "heads": (Heads, [0, 1, 2])}


def last_experience(plugins, model="fixed", **options):
    """(logits, labels, task labels, loss) of each step of the third experience."""
    steps = []

    def record(s):
        if s.clock.train_exp_counter == 2:
            steps.append((s.mb_output.detach(), s.mb_y, s.mb_task_id, s.loss.item()))

    network, tasks = MODELS[model]
    stream = benchmark(tasks=tasks, each=[14, 10]).train_stream
    plugins = [on(before_backward=record), *plugins]
    train(plugins, stream, model=network, train_epochs=1, **options)
    return steps


COUNTS = torch.tensor([2.0, 2, 2, 2, 14, 10])


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("mixing", MIXINGS)
def test_loss_equals_a_hand_calculation(mixing, model):
    steps = last_experience([ExemplarReplayPlugin(2, mixing=mixing, repeats=1)], model)
    labels = torch.cat([y for _, y, _, _ in steps])
    assert labels.bincount().tolist() == COUNTS.tolist()  # each once: no oversampling
    for logits, y, tasks, loss in steps:
        if mixing == "logit-adjusted":
            offsets = COUNTS.log()
            if model == "heads":  # padding is in the loss only where it would win
                is_own = torch.arange(6) // 2 == tasks[:, None]
                best = logits.where(is_own, -torch.inf).amax(1, keepdim=True)
                offsets = offsets.where(is_own, -torch.inf)
                offsets = offsets.where(logits <= best, offsets.amax(1, keepdim=True))
            logits = logits + offsets
        losses = F.cross_entropy(logits, y, reduction="none")
        weights = 14 / COUNTS[y] if mixing == "weighted" else 1
        assert loss == pytest.approx((losses * weights).mean().item(), rel=1e-5)


def test_repeated_exemplars_count_in_the_pool_but_are_stored_once():
    replay = ExemplarReplayPlugin(2, repeats=3)
    steps, counts = last_experience([replay]), torch.tensor([6, 6, 6, 6, 14, 10])
    assert torch.equal(torch.cat([step[1] for step in steps]).bincount(), counts)
    logits, y, _, loss = steps[0]
    assert loss == pytest.approx(F.cross_entropy(logits + counts.log(), y).item())
    assert len(replay.storage_policy.buffer) == 12


@pytest.mark.parametrize("mixing", MIXINGS)
def test_others_see_plain_logits_and_evaluation_the_plain_criterion(mixing):
    criterion, checked = nn.CrossEntropyLoss(), []

    def check(s):
        assert s.is_training or s._criterion is criterion
        assert torch.equal(s.mb_output, s.model(s.mb_x))
        checked.append(s.is_training)

    def spy():
        return on(
            after_forward=check, before_backward=check, after_eval_iteration=check
        )

    plugins = [spy(), ExemplarReplayPlugin(2, mixing=mixing, repeats=1), spy()]
    train(plugins, criterion=criterion, eval_every=1)
    assert set(checked) == {True, False}


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_options_of_the_criterion_hold_under_a_mask_and_weights(reduction, smoothing):
    weight = torch.arange(1.0, 7)
    criterion = nn.CrossEntropyLoss(
        weight, reduction=reduction, label_smoothing=smoothing
    )
    plugins = [
        LossMaskPlugin("multi"),
        ExemplarReplayPlugin(2, mixing="weighted", repeats=1),
    ]
    for logits, y, _, loss in last_experience(plugins, criterion=criterion):
        total = 0
        for row, label in zip(logits, y):
            of_task = slice(label // 2 * 2, label // 2 * 2 + 2)
            options = dict(reduction="sum", label_smoothing=smoothing)
            alone = F.cross_entropy(
                row[None, of_task], label[None] % 2, weight[of_task], **options
            )
            total += alone * [7, 5, 7, 5, 1, 1][label]  # samples, over those left
        expected = total / (weight[y].sum() if reduction == "mean" else 1)
        assert loss == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize(
    "head, columns", [("multi", slice(2, 4)), ("single", slice(4))]
)
def test_mask_confines_the_loss_and_the_gradient(head, columns):
    checked = []

    def check(s):
        if s.clock.train_exp_counter == 1:
            expected = F.cross_entropy(
                s.mb_output[:, columns], s.mb_y - (columns.start or 0)
            )
            assert s.loss.item() == pytest.approx(expected.item(), rel=1e-5)
            checked.append(s.model[2].bias.grad.nonzero().flatten().tolist())

    train([LossMaskPlugin(head), on(after_backward=check)])
    assert checked == [list(range(6))[columns]] * 14


def test_the_order_of_plugins_does_not_matter():
    def plugins():
        return [
            RWalkPlugin(fisher="exact"),
            ExemplarReplayPlugin(2, repeats=1),
            LossMaskPlugin("single"),
        ]

    assert gap(train(plugins()), train(plugins()[::-1])) == 0


@pytest.mark.parametrize("model", MODELS)
def test_the_whole_method_remembers(model):
    network, tasks = MODELS[model]
    data = benchmark(tasks=tasks, each=60)
    s = strategy(
        [RWalkPlugin(), ExemplarReplayPlugin(10)], model=network, train_mb_size=8
    )
    s.train(data.train_stream)
    x, y, t = (
        torch.stack([torch.as_tensor(v) for v in part])
        for part in zip(*data.test_stream[0].dataset)
    )
    logits = s.model(x, 0) if tasks else s.model(x)
    assert (logits.argmax(1) == y).float().mean() > 0.5  # 0 for one head without replay


def test_more_tasks_than_the_batch_size():
    replay = ExemplarReplayPlugin(1)
    stream = benchmark([(0, 1)] * 6, tasks=range(6), each=2).train_stream
    train([replay], stream, model=Heads)
    assert len(replay.storage_policy.buffer) == 12


def test_online_streams_store_at_the_boundaries():
    replay, sizes = ExemplarReplayPlugin(3), []
    spy = on(
        after_training_exp=lambda s: sizes.append(len(replay.storage_policy.buffer))
    )
    parts = split_online_stream(
        benchmark().train_stream, 14, access_task_boundaries=True
    )
    strategy([spy, replay]).train(parts, eval_streams=[])
    assert sizes == [0, 6, 6, 12, 12, 18]


def test_replayed_samples_get_the_training_transform():
    groups = {"train": lambda x: x + 100, "eval": lambda x: x}
    seen = Counter()
    spy = on(
        before_forward=lambda s: seen.update((s.mb_x.mean(1) // 50).round().tolist())
    )
    stream = benchmark(options=dict(transform_groups=groups)).train_stream
    train([ExemplarReplayPlugin(2, repeats=1), spy], stream, train_epochs=1)
    assert set(seen) <= {1, 2} and seen.total() == 28 + 32 + 36


@pytest.mark.parametrize(
    "mixing, criterion",
    [
        ("logit-adjusted", nn.MultiMarginLoss()),
        ("weighted", lambda logits, y: F.cross_entropy(logits, y)),
    ],
)
def test_a_criterion_that_cannot_be_served_is_refused_before_training(
    mixing, criterion
):
    s = strategy(
        [ExemplarReplayPlugin(2, mixing=mixing, repeats=1)], criterion=criterion
    )
    with pytest.raises(ValueError, match=f"mixing='{mixing}' needs"):
        s.train(benchmark().train_stream)
    assert s.clock.train_iterations == 0
    train([ExemplarReplayPlugin(2, mixing="pooled")], criterion=criterion)


def test_a_strategy_that_goes_past_its_criterion_is_refused():
    class Own(Naive):
        def criterion(self):
            return F.cross_entropy(self.mb_output, self.mb_y)

    with pytest.raises(ValueError, match="Own does not compute it with the criterion"):
        train([ExemplarReplayPlugin(2, repeats=1)], cls=Own)


def test_an_interruption_inside_the_criterion_leaves_no_trace():
    fail = at_step(0, interrupt)
    criterion = lambda logits, y: fail(None) or F.cross_entropy(logits, y)  # noqa: E731
    s, data = strategy([LossMaskPlugin()], criterion=criterion), benchmark()
    with pytest.raises(KeyboardInterrupt):
        s.train(data.train_stream[0])
    s.eval(data.test_stream)
    assert s._criterion is criterion


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("event", ["before_training_iteration", "after_training_exp"])
def test_other_plugins_calls_of_the_criterion_are_masked(event, reduction):
    logits, y, losses = torch.randn(3, 6), torch.tensor([0, 1, 1]), []

    def call(s):  # as MIR does
        before, s._criterion.reduction = s._criterion.reduction, reduction
        losses.append(s._criterion(logits, y))
        s._criterion.reduction = before

    plugins = [on(**{event: call}), LossMaskPlugin("single")]
    train(
        plugins,
        benchmark().train_stream[:1],
        criterion=nn.CrossEntropyLoss(),
        eval_every=1,
    )
    for loss in losses:
        torch.testing.assert_close(
            loss, F.cross_entropy(logits[:, :2], y, reduction=reduction)
        )
    assert losses


@pytest.mark.parametrize("boundaries", [True, False])
def test_an_online_part_is_joined_by_at_most_as_many_exemplars(boundaries):
    sizes, losses = [], []
    spy = on(
        before_backward=lambda s: (sizes.append(len(s.mb_y)), losses.append(s.loss))
    )
    stream = benchmark().train_stream
    parts = split_online_stream(stream, 1, access_task_boundaries=boundaries, seed=0)
    s = strategy(
        [spy, ExemplarReplayPlugin(10), LossMaskPlugin("single")], train_epochs=1
    )
    s.train(parts, eval_streams=[])
    assert len(sizes) == 84 and set(sizes) == {1, 2}
    assert all(loss > 0 for loss in losses[0 if boundaries else 8 :])


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="mixing .* got 'balanced'"):
        ExemplarReplayPlugin(mixing="balanced")
    with pytest.raises(ValueError, match="head .* got 'task'"):
        LossMaskPlugin("task")


def test_automatic_repeats_follow_the_class_counts():
    sizes = []
    spy = on(before_training_epoch=lambda s: sizes.append(len(s.adapted_dataset)))
    plugins = [ExemplarReplayPlugin(2, repeats="auto"), spy]
    train(plugins, benchmark(each=32).train_stream, train_epochs=1, train_mb_size=64)
    assert sizes == [64, 64 + 4 * 4, 64 + 8 * 4]  # √(32 / 2) = 4
