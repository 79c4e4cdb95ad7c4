"""The solved head under both drivers, and beside the other plugins."""

import pickle
from copy import deepcopy
from itertools import permutations

import pytest
import torch
import transformers
from avalanche.benchmarks.scenarios.online import split_online_stream
from helpers import (
    SGD,
    Heads,
    benchmark,
    blobs,
    gap,
    growing,
    mlp,
    noisy,
    on,
    strategy,
    through_file,
    train,
)
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from rwalk_avalanche import (
    ExemplarMemory,
    ExemplarReplayPlugin,
    RWalk,
    RWalkPlugin,
    SolvedHead,
    SolvedHeadPlugin,
    rwalk_metrics,
)
from rwalk_avalanche.bench.cli import main

STREAMS = benchmark(each=60)
TASKS = [TensorDataset(*blobs([2 * k, 2 * k + 1], 60, seed=k)) for k in range(3)]


def accuracy(model, classes=range(6)):
    x, y = blobs(classes, each=50, seed=7)
    return (model.eval()(x).argmax(1) == y).float().mean()


def fit(head, data, optimizer=None):
    optimizer = optimizer or SGD(head.model.parameters())
    head.model.train()
    for x, y in [*DataLoader(data, 4)] * 2:
        optimizer.zero_grad()
        F.cross_entropy(head.adjust(head.model(x)), y).backward()
        optimizer.step()


def learn(head, tasks):
    for data in tasks:
        with head.task(data):
            fit(head, data)
    return head


@pytest.mark.parametrize("model", [mlp, growing, noisy])
def test_one_head_keeps_all_classes_without_a_sample(model):
    plugins = [RWalkPlugin(fisher="kronecker"), SolvedHeadPlugin()]
    assert accuracy(train(plugins, STREAMS.train_stream, model=model).model) > 0.6


def test_both_drivers_give_the_same_weights():
    expected = train([SolvedHeadPlugin()], STREAMS.train_stream)
    torch.manual_seed(0)
    assert gap(learn(SolvedHead(mlp()), TASKS), expected) < 1e-2


def test_a_linear_backbone_is_followed_exactly():
    model = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 6)).double()
    nn.init.eye_(model[0].weight)  # so that it loses nothing of its input
    tasks = [TensorDataset(data.tensors[0].double(), data.tensors[1]) for data in TASKS]
    learn(SolvedHead(model), tasks)
    again = SolvedHead(deepcopy(model))
    for data in tasks:
        with again.task(data):
            pass
    assert gap(again, dict(model.named_parameters())) < 1e-3


def test_a_frozen_backbone_reads_each_sample_once():
    reads = []

    class Counted(TensorDataset):
        def __getitem__(self, index):
            reads.append(index)
            return super().__getitem__(index)

    head = SolvedHead(mlp().requires_grad_(False))
    for data in TASKS:
        reads.clear()
        with head.task(Counted(*data.tensors)):
            pass
        assert [index for index in reads if index] == list(range(1, len(data)))
    assert accuracy(head.model) > 0.6


def test_the_model_predicts_only_classes_seen_and_in_a_task_only_its_own():
    head, far = SolvedHead(mlp()), 100 * torch.randn(500, 5)
    for k, data in enumerate(TASKS[:2]):
        with head.task(data):
            fit(head, data)
            assert set(head.model(far).argmax(1).tolist()) == {2 * k, 2 * k + 1}
        assert set(head.model(far).argmax(1).tolist()) == set(range(2 * k + 2))


@pytest.mark.parametrize("fisher", ["online", "kronecker"])
def test_the_penalty_does_not_take_the_write_for_drift_in_any_order(fisher):
    learners = []
    for order in permutations(range(3)):
        plugins = [RWalkPlugin(fisher=fisher), SolvedHeadPlugin(), on()]
        learners.append(train([plugins[place] for place in order]))
        assert plugins[0].penalty(learners[-1].model) == 0 < plugins[0].penalty()
    assert {gap(learner, learners[0]) for learner in learners} == {0}


@pytest.mark.parametrize("order", [1, -1])
def test_nor_does_it_in_a_plain_loop(order):
    head, rwalk = SolvedHead(model := mlp()), RWalk(model)
    for data in TASKS:
        optimizer = SGD(model.parameters())
        outer, inner = [head.task(data), rwalk.task(optimizer)][::order]
        with outer, inner:
            assert rwalk.penalty(model) == 0
            fit(head, data, optimizer)
    assert rwalk.penalty(model) == 0 < rwalk.penalty()


def test_the_evaluation_after_a_task_has_the_solved_head():
    (metric,) = rwalk_metrics()
    learner = strategy([SolvedHeadPlugin()], metrics=[metric], eval_every=0)
    learner.train(STREAMS.train_stream, eval_streams=[STREAMS.test_stream])
    periodic = metric.matrix()
    learner.eval(STREAMS.test_stream)
    assert metric.matrix() == periodic and min(periodic[-1]) > 0


@pytest.mark.parametrize("order", [1, -1])
def test_weights_restored_at_the_end_are_solved_for(order):
    saved = []
    restorer = on(
        after_training_epoch=lambda s: saved.append(deepcopy(s.model.state_dict())),
        after_training_exp=lambda s: s.model.load_state_dict(saved[-2]),
    )
    ours = train([SolvedHeadPlugin(), restorer][::order], train_epochs=3)
    assert gap(ours, train([SolvedHeadPlugin()], train_epochs=2)) == 0


@pytest.mark.parametrize("groups", [[[0], [1], [2]], [[0, 1], [1, 2], [2, 0]]])
def test_one_class_a_task_and_classes_that_return(groups):
    learner = train([SolvedHeadPlugin()], benchmark(groups, each=40).train_stream)
    assert accuracy(learner.model, range(3)) > 0.75


def test_an_online_task_is_solved_once():
    plugin = SolvedHeadPlugin()
    parts = split_online_stream(STREAMS.train_stream, 40, access_task_boundaries=True)
    strategy([plugin]).train(parts)
    assert plugin.state_dict()["statistics"]["counts"].tolist() == [60] * 6


def test_beside_replay_the_old_classes_stay_in_the_loss():
    gradients = []
    note = on(after_backward=lambda s: gradients.append(s.model[2].bias.grad.clone()))
    plugins = [SolvedHeadPlugin(), ExemplarReplayPlugin(5), note]
    learner = train(plugins, STREAMS.train_stream)
    assert gradients[-1].all() and accuracy(learner.model) > 0.6


def test_exemplars_count_for_the_drift_and_not_for_the_classes():
    def statistics(is_joined):
        torch.manual_seed(0)
        head, memory = learn(SolvedHead(mlp()), TASKS[:1]), ExemplarMemory(10)
        memory.add(head.model, TASKS[0])
        with head.task(memory.join(TASKS[1]) if is_joined else TASKS[1]):
            head.model[0].weight.data *= 2
        actual = head.model[:2](x)[y == 0].mean(0)
        found = head.state_dict()["statistics"]
        return found["counts"].tolist(), (found["means"][0] - actual).norm()

    x, y = TASKS[0].tensors
    (counts, error), (expected_counts, error_alone) = map(statistics, (True, False))
    assert counts == expected_counts and error < error_alone


@pytest.mark.parametrize("through", ["state", "pickle"])
def test_a_resumed_run_equals_an_uninterrupted_one(through):
    def resume(s, k):
        if through == "pickle":
            s.plugins[0] = pickle.loads(pickle.dumps(s.plugins[0]))
        else:
            state, s.plugins[0] = s.plugins[0].state_dict(), SolvedHeadPlugin()
            s.plugins[0].load_state_dict(through_file(state))

    whole = train([SolvedHeadPlugin()], model=noisy)
    assert gap(train([SolvedHeadPlugin()], before=resume, model=noisy), whole) == 0


def test_an_interrupted_task_goes_on_from_its_state():
    head = learn(SolvedHead(mlp()), TASKS[:1])
    with head.task(TASKS[1]):
        fit(head, TASKS[1])
        resumed = SolvedHead(deepcopy(head.model))
        resumed.load_state_dict(through_file(head.state_dict()))
        fit(head, TASKS[1])
    assert gap(learn(resumed, TASKS[1:2]), head) == 0


def test_a_state_is_refused_with_other_weights():
    other = SolvedHead(mlp())
    other.load_state_dict(learn(SolvedHead(mlp()), TASKS[:1]).state_dict())
    with pytest.raises(ValueError, match="of other features"):
        learn(other, TASKS[1:])


def test_mixed_precision_changes_little():
    with torch.autocast("cpu", cache_enabled=False):
        head = learn(SolvedHead(mlp()), TASKS)
    assert head.state_dict()["statistics"]["covariance"].dtype == torch.float32
    torch.manual_seed(0)
    expected = accuracy(learn(SolvedHead(mlp()), TASKS).model)
    assert abs(accuracy(head.model) - expected) < 0.03


def test_a_tokenizers_batches():
    sizes = dict(hidden_size=8, intermediate_size=8, vocab_size=9, num_hidden_layers=1)
    config = transformers.BertConfig(num_attention_heads=2, num_labels=4, **sizes)
    head = SolvedHead(transformers.BertForSequenceClassification(config))
    rows = [{"input_ids": [c + 1] * (3 + c), "label": c} for c in range(4)]
    for task in rows[:2], rows[2:]:
        with head.task(task * 3):
            pass
    for row in rows:
        logits = head.model.eval()(torch.tensor([row["input_ids"]])).logits
        assert logits.argmax() == row["label"]


class Negated(nn.Module):
    def forward(self, x):
        return -x


@pytest.mark.parametrize(
    "model, cause",
    [
        (
            lambda: mlp(head=nn.Linear(7, 6, bias=False)),
            "needs a plain weight and a bias",
        ),
        (lambda: mlp(head=nn.Linear(7, 1)), "it has 1 outputs"),
        (lambda: mlp().append(Negated()), "does not predict by its largest"),
        (lambda: mlp().append(nn.ConstantPad1d(1, 0)), "not the model's logits"),
        (Heads, "one for each task"),
    ],
)
def test_a_head_that_cannot_be_solved_is_refused_before_training(model, cause):
    learner = strategy([SolvedHeadPlugin()], model)
    with pytest.raises(ValueError, match=cause):
        learner.train(STREAMS.train_stream)
    assert learner.clock.train_iterations == 0


def test_the_runner_has_it(tmp_path, capsys):
    flags = "run --solved-head --fisher kronecker --steps 5 --no-intransigence"
    assert main([*flags.split(), "--out", str(tmp_path)]) == 0
    assert "RWalk-K-H, single-head" in capsys.readouterr().out
