"""Exemplars and Gaussians in a plain loop."""

import math
import pickle
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from helpers import benchmark, blobs, gap, mlp, noisy, on, through_file, train, weights
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset, TensorDataset

from rwalk_avalanche import (
    ExemplarMemory,
    ExemplarReplayPlugin,
    GaussianMemory,
    GaussianReplayPlugin,
    PerClassBuffer,
    RWalk,
    RWalkPlugin,
)

GROUPS = (0, 1), (2, 3), (1, 4)  # class 1 comes back


def tasks(**options):
    return [TensorDataset(*blobs(g, seed=i, **options)) for i, g in enumerate(GROUPS)]


def replayed(memory, data):
    pool = memory.join(data)
    return [pool[index] for index in range(len(data), len(pool))]


def rows(samples):
    return [(x.tolist(), int(y)) for x, y, *_ in samples]


@pytest.mark.parametrize("budget", [{"per_class": 3}, {"max_size": 7}])
@pytest.mark.parametrize("rule", ["mof", "uniform", "entropy", "plane"])
def test_it_picks_what_the_plugin_picks(rule, budget):
    plugin, memory = ExemplarReplayPlugin(repeats=1), ExemplarMemory(
        selection=rule, repeats=1, **budget
    )
    plugin.storage_policy = PerClassBuffer(selection=rule, **budget)
    data, states = iter(tasks()), []

    def add(s):
        torch.set_rng_state(states[-1])
        memory.add(s.model, item := next(data))
        assert rows(replayed(memory, item)) == rows(plugin.storage_policy.buffer)

    note = on(after_training_epoch=lambda s: states.append(torch.get_rng_state()))
    train(
        [plugin, note, on(after_training_exp=add)],
        benchmark(GROUPS).train_stream,
        model=noisy,
    )
    assert len(memory) == budget.get("max_size", 15)


@pytest.mark.parametrize("repeats", [1, 3, "auto"])
def test_the_loop_gives_the_weights_of_the_plugins(repeats):
    plugins = [RWalkPlugin(1), ExemplarReplayPlugin(3, repeats=repeats)]
    expected = train(plugins, benchmark(GROUPS).train_stream, train_epochs=1)
    torch.manual_seed(0)
    rwalk, memory = RWalk(model := mlp(), 1), ExemplarMemory(3, repeats=repeats)
    for data in tasks():
        with rwalk.task(optimizer := torch.optim.SGD(model.parameters(), 0.1)):
            for x, y in DataLoader(memory.join(data), 4):
                optimizer.zero_grad()
                F.cross_entropy(memory.adjust(model(x)), y).backward()
                optimizer.step()
        memory.add(model, data)
    assert gap(weights(rwalk), expected) < 1e-5


def test_exemplars_are_copies_with_a_transform_of_their_own():
    memory, (data, other, _) = ExemplarMemory(2, transform=torch.neg_), tasks()
    memory.add(mlp(), data)
    memory.add(mlp(), DataLoader(data, 5, shuffle=True))
    originals = (-data.tensors[0]).tolist()
    data.tensors[0].zero_()
    first, second = rows(replayed(memory, other)), rows(replayed(memory, other))
    assert first == second and all(x in originals for x, _ in first)
    assert len({tuple(x) for x, _ in first}) == 4  # none was stored twice


def test_labels_come_from_the_samples_and_a_loaders_own_subset():
    data = tasks()[0]
    data.targets = [5] * len(data)
    memory, chosen = ExemplarMemory(99, repeats=1), [0, 3, 4, 9, 11]
    memory.add(mlp(), DataLoader(data, 2, sampler=chosen, drop_last=True))
    assert sorted(rows(replayed(memory, data))) == sorted(rows(Subset(data, chosen)))


@pytest.mark.parametrize(
    "sample",
    [
        lambda i: {"input_ids": [i] * (1 + i % 3), "labels": [i] * (1 + i % 3)},
        lambda i: {"input_ids": torch.tensor([i, i])},
        lambda i: [i, i + 1, i + 2],
        lambda i: (torch.ones(2) * i, i + 0.5),
    ],
)
def test_samples_without_a_class_are_kept_evenly_for_each_task(sample):
    memory, data = ExemplarMemory(max_size=6, repeats=1), [*map(sample, range(60))]
    for start in 0, 20, 40:
        memory.add(mlp(), data[start : start + 20])
    loaded = ExemplarMemory(max_size=6, repeats=1)
    loaded.load_state_dict(through_file(memory.state_dict()))
    places = [[*map(repr, data)].index(repr(item)) for item in replayed(loaded, data)]
    assert [place // 20 for place in places] == [0, 0, 1, 1, 2, 2]
    assert loaded.adjust(logits := torch.ones(2, 3, 4)) is logits


def test_gaussians_are_the_plugins_and_are_drawn_afresh():
    plugin, memory = GaussianReplayPlugin(2, 2), GaussianMemory(2, 2)
    train([plugin], benchmark(GROUPS).train_stream)
    for data in tasks():
        memory.add(mlp(), data)
    torch.testing.assert_close(
        memory.state_dict()["classes"], plugin.state_dict()["classes"]
    )
    x, y = blobs([5], each=1000)
    pool = memory.join([(a.double().numpy(), int(b)) for a, b in zip(x, y)])
    assert not np.array_equal(pool[1000][0], pool[1000][0])
    x, y = next(iter(DataLoader(pool, 2000)))
    assert x.dtype == torch.float64 and all(
        150 < Counter(y.tolist())[c] < 250 for c in range(5)
    )
    assert (x[y == 3].mean(0) - blobs([3], each=999)[0].mean(0)).norm() < 1
    expected = [math.log(200)] * 5 + [math.log(1000), -math.inf]
    assert memory.adjust(torch.zeros(1, 7))[0].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("kind", [ExemplarMemory, GaussianMemory])
def test_a_saved_memory_goes_on_as_the_original(kind):
    memory, loaded, model, (first, second, _) = kind(), kind(), mlp(), tasks()
    memory.add(model, first)
    loaded.load_state_dict(through_file(memory.state_dict()))
    found = []
    for item in memory, loaded, pickle.loads(pickle.dumps(memory)):
        torch.manual_seed(0)
        item.add(model, second)
        found.append(rows(replayed(item, first)))
    assert found[0] == found[1] == found[2] != []


def joined(memory):
    memory.join(tasks()[1])
    return memory


def filled(memory):
    memory.add(mlp(), tasks()[0])
    return memory


@pytest.mark.parametrize(
    "misuse, cause",
    [
        (lambda: ExemplarMemory().adjust(torch.ones(1, 4)), "call join first"),
        (
            lambda: joined(ExemplarMemory()).adjust(torch.ones(1, 3)),
            "3 outputs, and class 3",
        ),
        (lambda: joined(GaussianMemory()).adjust(torch.ones(4)), r"\(batch, classes\)"),
        (lambda: ExemplarMemory().add(nn.Linear(5, 3), tasks()[1]), "widen its head"),
        (lambda: ExemplarMemory().add(tasks()[0], tasks()[0]), "model must be"),
        (lambda: ExemplarMemory().join(DataLoader(tasks()[0])), "got a DataLoader"),
        (lambda: (m := GaussianMemory()).add(mlp(), m.join(tasks()[0])), "own data"),
        (lambda: ExemplarMemory().join([]), "no samples"),
        (lambda: ExemplarMemory().join([(torch.ones(5), "cat")]), "must be numbers"),
        (lambda: ExemplarMemory(selection="best"), "selection must be"),
        (
            lambda: filled(ExemplarMemory()).join([{"text": "a"}]),
            "only one has classes",
        ),
        (lambda: GaussianMemory().join([(torch.ones(2).long(), 0)] * 3), "floats"),
        (lambda: GaussianMemory().join([(torch.ones(2), 0)]), "would give away"),
        (lambda: filled(GaussianMemory()).join([(torch.ones(2), 0)]), "of shape"),
        (
            lambda: GaussianMemory().load_state_dict(ExemplarMemory().state_dict()),
            "its kind",
        ),
    ],
)
def test_a_misuse_is_named(misuse, cause):
    with pytest.raises(ValueError, match=cause):
        misuse()


def test_the_plain_loop_does_not_import_avalanche():
    names = "AccuracyMatrix, ExemplarMemory, GaussianMemory, RWalk, save_result"
    code = f"import sys; from rwalk_avalanche import {names}; "
    code += "sys.exit('avalanche' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
