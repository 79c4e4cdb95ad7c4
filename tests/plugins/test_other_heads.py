"""Heads that are replaced, that move their rows, or that are more than one layer."""

import pytest
import torch
from avalanche.models import (
    FeCAMClassifier,
    IncrementalClassifier,
    NCMClassifier,
    TrainEvalModel,
)
from avalanche.models.cosine_layer import CosineIncrementalClassifier
from helpers import SGD, benchmark, blobs, gap, mlp, on, strategy, train
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from rwalk_avalanche import ExemplarReplayPlugin, RWalk, RWalkPlugin
from rwalk_avalanche.loop.datasets import OrderedSamples
from rwalk_avalanche.replay.planes import plane_distances

each_fisher = pytest.mark.parametrize("fisher", ["online", "kronecker"])
DATA = TensorDataset(*blobs(range(6)))


def one_task(rwalk, rate=0.1):
    with rwalk.task(optimizer := SGD(rwalk.model.parameters(), lr=rate), DATA):
        optimizer.zero_grad()
        F.cross_entropy(rwalk.model(DATA.tensors[0]), DATA.tensors[1]).backward()
        optimizer.step()


def replace_head(model):
    model[2] = nn.Linear(7, 8)


def reset_head(model):
    model[2].reset_parameters()


@each_fisher
@pytest.mark.parametrize("change", [replace_head, reset_head])
@pytest.mark.parametrize("is_frozen_below", [False, True])
def test_a_new_head_is_free(fisher, change, is_frozen_below):
    rwalk = RWalk(mlp(), 10, fisher=fisher)
    rwalk.model[0].requires_grad_(not is_frozen_below)
    rwalk.protect(DATA)
    one_task(rwalk, rate=0)
    change(rwalk.model)
    one_task(rwalk, rate=0)
    assert rwalk.penalty() == 0


@each_fisher
def test_the_layers_below_a_new_head_stay_held(fisher):
    rwalk = RWalk(mlp(), fisher=fisher)
    rwalk.protect(DATA)
    rwalk.model[0].weight.data += 0.05
    expected = rwalk.penalty(rwalk.model)
    reset_head(rwalk.model)
    one_task(rwalk, rate=0)
    assert rwalk.penalty() == pytest.approx(expected) and expected > 0


@each_fisher
def test_the_penalty_follows_the_rows_of_a_cosine_head(fisher):
    plugin, before, after, penalties = RWalkPlugin(fisher=fisher), [], [], []

    def of_head():
        found = plugin.importance.items()
        return torch.cat([v for n, v in found if n[0] == "2" and v.ndim == 2])

    def first_step(s):
        if s.clock.train_exp_counter and s.clock.train_exp_iterations == 0:
            penalties.append(plugin.penalty())
            after.append(plugin.importance["2.fc.fc1.weight"])

    def end_of_task(s):
        before.append(of_head()[of_head().any(1)])

    watch = on(after_backward=first_step, after_training_exp=end_of_task)
    head = CosineIncrementalClassifier(7)
    train([plugin, watch], model=lambda: mlp(head=head), train_epochs=1)
    assert penalties == [0, 0]
    for old, new in zip(before, after):
        torch.testing.assert_close(new.sum(1), old.sum(1), rtol=1e-3, atol=0)


class SeveralHeads(nn.Module):
    """The heads run in another order than their outputs have, and one is not used."""

    def __init__(self):
        super().__init__()
        self.body, self.spare = nn.Linear(5, 7), nn.Linear(7, 6)
        self.first, self.second = nn.Linear(7, 2), nn.Linear(7, 4)

    def forward(self, x):
        features = self.body(x)
        second, first, _ = (h(features) for h in (self.second, self.first, self.spare))
        return torch.cat([first, second], 1).log_softmax(1)


def test_plane_distance_is_to_the_row_that_gives_the_logit():
    model, (x, y) = SeveralHeads(), DATA.tensors
    samples = OrderedSamples(model, DataLoader(DATA, 16), range(len(y)))
    planes = torch.cat([model.first.weight, model.second.weight])[y]
    expected = (model.body(x) * planes).sum(1).double()
    torch.testing.assert_close(
        plane_distances(samples, None), expected, atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("predictor", [NCMClassifier, FeCAMClassifier])
def test_a_head_that_only_predicts_changes_no_training(predictor):
    def run(wrap):
        plugins = [RWalkPlugin(fisher="exact"), ExemplarReplayPlugin(2)]
        model = train(plugins, model=lambda: wrap(mlp())).model
        return dict(enumerate(model.parameters()))

    ours = run(lambda plain: TrainEvalModel(plain[:2], plain[2], predictor()))
    assert gap(ours, run(lambda plain: plain)) == 0


@pytest.mark.parametrize("fisher", ["online", "empirical", "exact", "kronecker"])
def test_one_class_a_task_on_a_head_that_begins_with_one_output(fisher):
    plugins = [RWalkPlugin(fisher=fisher), ExemplarReplayPlugin(5)]
    learner = strategy(plugins, lambda: mlp(head=IncrementalClassifier(7, 1)))
    learner.train(benchmark([[0], [1], [2]]).train_stream)
    x, y = blobs(range(3))
    assert (learner.model(x).argmax(1) == y).float().mean() > 0.7
