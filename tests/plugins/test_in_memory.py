import pickle
import random
from collections import Counter

import pytest
import torch
from avalanche.benchmarks import benchmark_from_datasets, nc_benchmark
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.training import Naive
from avalanche.training.plugins import ReplayPlugin
from helpers import Heads, benchmark, blobs, gap, mlp, noisy, on, strategy
from torch import nn
from torchvision.transforms import Compose, Normalize

from rwalk_avalanche import (
    ExemplarReplayPlugin,
    InMemoryPlugin,
    RWalkPlugin,
    reference_accuracies,
    rwalk_metrics,
)

NO_FALLBACK = pytest.mark.filterwarnings("error:InMemoryPlugin")


class Counted(torch.utils.data.Dataset):
    def __init__(self, each=14):
        self.x, y = blobs(range(6), each)
        self.targets, self.reads = y.tolist(), 0

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        self.reads += 1
        return self.x[index].view(1, 1, 5), self.targets[index]


def images(transform=None, source=None, task_labels=False):
    source = source or Counted()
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


def fixed_rotation(x):
    return x.roll(random.randint(1, 1), -1) + 0 * torch.rand(())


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


@NO_FALLBACK
@pytest.mark.parametrize("case", CASES)
def test_results_are_those_without_it_in_any_order(case):
    plugins, data, options = CASES[case]
    expected, expected_matrix = outcome(plugins(), data(), **options)
    for order in 1, -1:
        s, matrix = outcome([InMemoryPlugin(), *plugins()][::order], data(), **options)
        assert gap(s, expected) == 0 and matrix == expected_matrix


@NO_FALLBACK
def test_a_transform_that_draws_but_never_varies_is_kept():
    outcome([InMemoryPlugin()], images(fixed_rotation), model=flat_mlp)


@NO_FALLBACK
def test_one_decoding_serves_training_selection_references_and_other_strategies():
    source = Counted(each=600)
    data = images(Normalize([0.3], [2]), source)

    def make(*plugins):
        return strategy([InMemoryPlugin(), *plugins], flat_mlp, train_mb_size=256)

    make(*whole_method()).train(data.train_stream)
    assert len(source) <= source.reads < len(source) + 512 + 500  # the rest are checks
    source.reads = 0
    make(*whole_method()).train(data.train_stream)
    reference_accuracies(make, data, last_only=True, progress=False)
    assert source.reads < 500
    assert len(pickle.dumps(make().plugins[0])) < 1000


def test_a_source_that_was_edited_is_decoded_again():
    source = Counted()
    data = images(source=source)
    outcome([InMemoryPlugin()], data, model=flat_mlp)
    source.x.neg_()
    ours, expected = (
        outcome(p, data, model=flat_mlp)[0] for p in ([InMemoryPlugin()], [])
    )
    assert gap(ours, expected) == 0


def rarely_flipped(x):
    return -x if torch.rand(()) < 0.02 else x


def test_a_random_transform_is_left_to_its_loader():
    with pytest.warns(UserWarning, match="random transform. To augment from memory"):
        ours, _ = outcome([InMemoryPlugin()], images(rarely_flipped), model=flat_mlp)
    assert gap(ours, outcome([], images(rarely_flipped), model=flat_mlp)[0]) == 0
    own = random.Random(0)
    with pytest.warns(UserWarning, match="random transform"):
        data = images(lambda x: -x if own.random() < 0.05 else x)
        outcome([InMemoryPlugin()], data, model=flat_mlp)


def test_a_loader_of_another_kind_is_left_and_still_augmented():
    class Listing(Naive):
        def make_train_dataloader(self, **kwargs):
            self.dataloader = [(*blobs([0, 1]), torch.zeros(28))]

    seen = []
    plugins = [
        on(before_forward=lambda s: seen.append(s.mb_x)),
        InMemoryPlugin(torch.neg),
    ]
    with pytest.warns(UserWarning, match="list makes its own batches"):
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
@pytest.mark.filterwarnings("ignore:InMemoryPlugin")
def test_steps_are_full_batches_that_cover_the_data_evenly(transform):
    seen = Counter()
    spy = on(before_forward=lambda s: seen.update(s.mb_x.abs().sum((1, 2, 3)).tolist()))
    s = strategy(
        [InMemoryPlugin(steps=7), spy], flat_mlp, train_epochs=1, train_mb_size=12
    )
    s.train(images(transform).train_stream[0])
    assert s.clock.train_iterations == 7 and list(seen.values()) == [3] * 28


@NO_FALLBACK
def test_steps_keep_the_batches_of_the_stock_replay_plugin():
    old = []
    spy = on(before_forward=lambda s: old.append(int((s.mb_y < 2).sum())))
    s = strategy([InMemoryPlugin(steps=20), ReplayPlugin(8), spy], train_epochs=1)
    s.train(benchmark().train_stream[:2])
    assert old == [4] * 40


@NO_FALLBACK
def test_mappings_from_a_list():
    samples = [{"x": torch.full((5,), float(i)), "y": i % 2} for i in range(9)]
    data = benchmark_from_datasets(train=[AvalancheDataset([samples])])
    s = strategy([InMemoryPlugin()])
    s.experience = data.train_stream[0]
    s._before_training_exp(shuffle=False)
    assert [batch["y"].tolist() for batch in s.dataloader] == [[0, 1, 0, 1]] * 2 + [[0]]


def test_too_much_data_is_refused_before_it_is_loaded():
    source = Counted(each=100)
    with pytest.raises(
        ValueError, match="would take 5,600 bytes, and max_bytes is 5,000"
    ):
        strategy([InMemoryPlugin(max_bytes=5000)]).train(
            images(source=source).train_stream
        )
    assert source.reads == 1
