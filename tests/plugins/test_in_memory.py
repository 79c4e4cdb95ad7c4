import random
from collections import Counter

import numpy as np
import pytest
import torch
from avalanche.benchmarks import SplitMNIST, benchmark_from_datasets, nc_benchmark
from avalanche.benchmarks.classic.cmnist import PixelsPermutation
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.training import DER, ER_ACE, Naive
from avalanche.training.plugins import ReplayPlugin
from helpers import Heads, benchmark, blobs, gap, mlp, noisy, on, strategy
from PIL import Image
from sample_files import write_mnist
from torch import nn
from torch.utils.data import Subset, TensorDataset, default_collate
from torchvision.datasets import CIFAR10, MNIST
from torchvision.transforms import Compose, Normalize, ToTensor

from rwalk_avalanche import (
    ExemplarReplayPlugin,
    InMemoryPlugin,
    RWalkPlugin,
    rwalk_metrics,
)
from rwalk_avalanche._avalanche.batch_reader import BatchReader


class OwnIndexing(torch.utils.data.Dataset):
    def __init__(self, each=14):
        self.x, y = blobs(range(6), each)
        self.targets = y.tolist()

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index].view(1, 1, 5), self.targets[index]


def tensors():
    x, y = blobs(range(6))
    source = TensorDataset(x.view(-1, 1, 1, 5), y)
    source.x = x
    return source


def images(transform=None, source=None, task_labels=False):
    source = source or OwnIndexing()
    options = dict(train_transform=transform, eval_transform=transform, seed=0)
    return nc_benchmark(source, source, 3, task_labels, **options)


def flat_mlp():
    return nn.Sequential(nn.Flatten(), mlp())


def outcome(plugins, data, online=False, **options):
    (metric,) = rwalk_metrics()
    s = strategy(plugins, metrics=[metric], **options)
    for experience in data.train_stream:
        parts = split_online_stream(
            [experience], 7, access_task_boundaries=True, seed=0
        )
        s.train(parts if online else experience, eval_streams=[])
        s.eval(data.test_stream)
    return s, metric.matrix()


def whole_method():
    return [RWalkPlugin(1, fisher="exact"), ExemplarReplayPlugin(2, repeats=3)]


CASES = {
    "plain": (
        whole_method,
        benchmark,
        dict(model=noisy, eval_every=1),
    ),
    "heads": (whole_method, lambda: benchmark(tasks=[0, 1, 2]), dict(model=Heads)),
    "online": (whole_method, benchmark, dict(online=True)),
    "stock replay": (lambda: [ReplayPlugin(8)], benchmark, {}),
    "normalised": (
        whole_method,
        lambda: images(Compose([Normalize([0.3], [2])]), task_labels=True),
        dict(model=flat_mlp),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_results_are_those_without_it_in_any_order(case):
    plugins, data, options = CASES[case]
    expected, expected_matrix = outcome(plugins(), data(), **options)
    for order in 1, -1:
        s, matrix = outcome([InMemoryPlugin(), *plugins()][::order], data(), **options)
        assert gap(s, expected) == 0 and matrix == expected_matrix


def outcomes_agree(make_data, *others, model=flat_mlp):
    ours, expected = (
        outcome([*more, *others], make_data(), model=model)[0]
        for more in ([InMemoryPlugin()], [])
    )
    return gap(ours, expected) == 0


@pytest.mark.parametrize("source", [OwnIndexing, tensors])
def test_edits_and_schedules_count_from_the_next_batch(source):
    latest = {}

    def make_data():
        latest.update(source=source(), normalise=Normalize([0.0], [1.0]))
        latest["steps"] = Compose([latest["normalise"]])
        return images(latest["steps"], latest["source"])

    def edit(s):
        step = s.clock.train_iterations
        latest["source"].x[step % 84] += 1
        latest["normalise"].mean = [step / 50]
        if step == 9:
            latest["steps"].transforms.append(torch.neg)

    assert outcomes_agree(make_data, on(after_training_iteration=edit))


def test_known_sources_and_transforms_are_read_by_the_batch(tmp_path, monkeypatch):
    write_mnist(tmp_path)
    colour = CIFAR10.__new__(CIFAR10)
    colour.data = np.random.RandomState(0).randint(256, size=(9, 4, 4, 3), dtype="u1")
    colour.targets, colour.target_transform = list(range(9)), None
    colour.transform = Compose([ToTensor(), Normalize([0.5] * 3, [0.2] * 3)])
    grey = Subset(MNIST(tmp_path, transform=ToTensor()), [5, 1, 3, 7, 2, 0])
    split = SplitMNIST(
        2, dataset_root=tmp_path, class_ids_from_zero_in_each_exp=True, seed=1
    )
    datasets = [
        AvalancheDataset([colour]),
        AvalancheDataset([grey]),
        split.train_stream[1].dataset.concat(split.train_stream[0].dataset),
    ]
    for data in datasets:
        places = torch.randperm(len(data)).tolist()
        reader = BatchReader([data])
        expected = default_collate([data[place] for place in places])
        with monkeypatch.context() as patch:
            patch.setattr(Image, "fromarray", None)
            torch.testing.assert_close(reader.batch(places), expected, atol=0, rtol=0)
        assert reader.is_sliced and reader.targets() == [y for _, y, *_ in data]


def test_permuted_pixels_are_read_by_the_batch():
    order = PixelsPermutation(torch.randperm(5))
    assert outcomes_agree(lambda: images(order, tensors()))
    assert BatchReader([images(order, tensors()).train_stream[0].dataset]).is_sliced


@pytest.mark.parametrize("kind", [ER_ACE, DER])
def test_a_strategys_stored_samples_are_augmented(kind):
    s, inputs = (
        strategy([InMemoryPlugin(torch.zeros_like)], cls=kind, batch_size_mem=4),
        [],
    )
    s.plugins.append(on(after_forward=lambda s: inputs.append(latest.copy())))
    latest = []
    s.model.register_forward_pre_hook(lambda _, given: latest.extend(given))
    s.plugins.append(on(before_training_iteration=lambda s: latest.clear()))
    s.train(benchmark().train_stream[:2])
    assert sum(map(len, inputs[-1])) == 8 and not torch.cat(sum(inputs, [])).any()


def rarely_flipped(x):
    return -x if torch.rand(()) < 0.02 else x


@pytest.mark.parametrize("source", [OwnIndexing, tensors])
def test_a_random_transform_is_called_as_the_loader_would_call_it(source):
    assert outcomes_agree(lambda: images(rarely_flipped, source()))

    def with_own_generator():
        generator = random.Random(0)
        return images(lambda x: -x if generator.random() < 0.05 else x, source())

    assert outcomes_agree(with_own_generator)


def test_a_loader_of_another_kind_is_left_and_still_augmented():
    class Listing(Naive):
        def make_train_dataloader(self, **kwargs):
            self.dataloader = [(*blobs([0, 1]), torch.zeros(28))]

    seen = []
    plugins = [
        on(before_forward=lambda s: seen.append(s.mb_x)),
        InMemoryPlugin(torch.neg),
    ]
    strategy(plugins, cls=Listing).train(benchmark().train_stream[0])
    assert len(seen) == 2 and torch.equal(seen[0], -blobs([0, 1])[0])


def test_augmenting_in_place_spares_the_memory_and_evaluation():
    def spoil(x):
        return x.add_(100)

    means = {True: [], False: []}

    def record(s):
        means[s.is_training].append(round(s.mb_x.mean().item() / 100))

    plugins = [
        InMemoryPlugin(spoil),
        on(before_forward=record, before_eval_forward=record),
    ]
    outcome(plugins, benchmark())
    assert set(means[True]) == {1} and set(means[False]) == {0}


@pytest.mark.parametrize("transform", [None, rarely_flipped])
def test_steps_are_full_batches_that_cover_the_data_evenly(transform):
    seen = Counter()
    spy = on(before_forward=lambda s: seen.update(s.mb_x.abs().sum((1, 2, 3)).tolist()))
    s = strategy(
        [InMemoryPlugin(steps=7), spy], flat_mlp, train_epochs=1, train_mb_size=12
    )
    s.train(images(transform).train_stream[0])
    assert s.clock.train_iterations == 7 and list(seen.values()) == [3] * 28


def test_steps_keep_the_batches_of_the_stock_replay_plugin():
    old = []
    spy = on(before_forward=lambda s: old.append(int((s.mb_y < 2).sum())))
    s = strategy([InMemoryPlugin(steps=20), ReplayPlugin(8), spy], train_epochs=1)
    s.train(benchmark().train_stream[:2])
    assert old == [4] * 40


def test_mappings_from_a_list():
    samples = [{"x": torch.full((5,), float(i)), "y": i % 2} for i in range(9)]
    data = benchmark_from_datasets(train=[AvalancheDataset([samples])])
    s = strategy([InMemoryPlugin()])
    s.experience = data.train_stream[0]
    s._before_training_exp(shuffle=False)
    assert [batch["y"].tolist() for batch in s.dataloader] == [[0, 1, 0, 1]] * 2 + [[0]]
