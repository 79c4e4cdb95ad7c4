"""Samples that are not tuples of tensors, and targets that are not one int64 label."""

from collections import UserDict

import pytest
import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.training import Naive
from helpers import blobs, dataset, gap, strategy, through_file, train
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from rwalk_avalanche import (
    ExemplarReplayPlugin,
    LossMaskPlugin,
    RWalkPlugin,
    rwalk_metrics,
)

AVERAGE = "AverageAccuracy/eval_phase/test_stream"
TASKS = [blobs([0, 1]), blobs([2, 3])]


def whole_method(datasets, **options):
    replay, (metric,) = ExemplarReplayPlugin(2, "plane"), rwalk_metrics(head="multi")
    plugins = [RWalkPlugin(1, fisher="empirical"), replay, LossMaskPlugin("single")]
    data = benchmark_from_datasets(train=datasets, test=datasets)
    s = strategy(plugins, metrics=[metric], **options)
    for k, experience in enumerate(data.train_stream):
        torch.manual_seed(k)
        s.train(experience, shuffle=False)
        s.eval(data.test_stream)
    return s, metric.matrix(), replay


def as_mapping(samples):
    return UserDict(
        {key: torch.tensor([s[key] for s in samples]) for key in samples[0]}
    )


class MappingNaive(Naive):
    mb_x = property(lambda self: self.mbatch["x"])
    mb_y = property(lambda self: self.mbatch["y"])

    def _unpack_minibatch(self):
        pass

    def make_train_dataloader(self, **kwargs):
        self.dataloader = DataLoader(self.adapted_dataset, 4, collate_fn=as_mapping)

    make_eval_dataloader = make_train_dataloader


def mappings(x, y):
    return AvalancheDataset([[dict(x=a.tolist(), y=int(b)) for a, b in zip(x, y)]])


def relabelled(x, y):
    return dataset(
        x, 3 - y, transform_groups={"train": (None, lambda label: 3 - label)}
    )


@pytest.mark.parametrize(
    "make, options",
    [
        (mappings, dict(cls=MappingNaive)),
        (relabelled, {}),
        (lambda x, y: dataset(x, y.to(torch.uint8)), {}),
        (lambda x, y: AvalancheDataset([TensorDataset(x, y)]), {}),
    ],
    ids=["mappings", "target transform", "uint8", "no targets"],
)
def test_each_form_gives_the_plain_result(make, options):
    s, matrix, _ = whole_method([make(*task) for task in TASKS], **options)
    expected, expected_matrix, _ = whole_method([dataset(*task) for task in TASKS])
    assert gap(s, expected) < 1e-5 and matrix == expected_matrix


def test_lists_stay_lists_through_a_state():
    *_, replay = whole_method([mappings(*TASKS[0])], cls=MappingNaive)
    loaded = ExemplarReplayPlugin(2)
    loaded.load_state_dict(through_file(replay.state_dict()))
    assert loaded.storage_policy.buffer[0]["x"] in TASKS[0][0].tolist()


def evaluated(x, y, model, criterion):
    data = benchmark_from_datasets(
        **dict.fromkeys(["train", "test"], [AvalancheDataset([TensorDataset(x, y)])])
    )
    s = train(
        [], data.train_stream, model=model, criterion=criterion, metrics=rwalk_metrics()
    )
    return s.model(x), s.eval(data.test_stream)


def test_accuracy_of_one_logit_and_of_one_hot_labels():
    x, y = TASKS[0]
    z, values = evaluated(
        x, y[:, None].float(), lambda: nn.Linear(5, 1), nn.BCEWithLogitsLoss()
    )
    assert 0.5 < values[AVERAGE] == ((z[:, 0] > 0) == y).sum().item() / len(y)
    z, values = evaluated(
        x, F.one_hot(y).float(), lambda: nn.Linear(5, 2), nn.CrossEntropyLoss()
    )
    assert values[AVERAGE] == (z.argmax(1) == y).sum().item() / len(y)


@pytest.mark.parametrize(
    "y, criterion, cause",
    [
        (torch.arange(8.0)[:, None] % 2, nn.MSELoss(), "as in regression"),
        (torch.ones(8, 3), nn.BCEWithLogitsLoss(), "several labels"),
        (torch.zeros(8, 2, 2), nn.BCEWithLogitsLoss(), "each pixel"),
    ],
)
def test_targets_without_one_class_are_refused_with_the_cause(y, criterion, cause):
    def model():
        return nn.Sequential(nn.Linear(5, y[0].numel()), nn.Unflatten(1, y[0].shape))

    x = torch.randn(8, 5)
    with pytest.warns(UserWarning, match=cause):
        assert evaluated(x, y, model, criterion)[1] == {}
    stream = benchmark_from_datasets(
        train=[AvalancheDataset([TensorDataset(x, y)])]
    ).train_stream
    s = strategy([ExemplarReplayPlugin(mixing="pooled")], model, criterion=criterion)
    with pytest.raises(ValueError, match=f"ExemplarReplayPlugin needs .*{cause}"):
        s.train(stream)
    assert s.clock.train_iterations == 0
