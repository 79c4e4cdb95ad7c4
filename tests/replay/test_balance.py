"""Replay beside samplers, class weights, returning classes and BatchNorm."""

import math

import pytest
import torch
from avalanche.benchmarks import benchmark_from_datasets, nc_benchmark
from avalanche.benchmarks.scenarios.online import split_online_stream
from avalanche.benchmarks.utils import AvalancheDataset, DataAttribute
from avalanche.training import DER, Naive
from avalanche.training.plugins import ReplayPlugin
from helpers import (
    Heads,
    benchmark,
    benchmark_of,
    blobs,
    dataset,
    mlp,
    on,
    strategy,
    through_file,
    train,
)
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from rwalk_avalanche import (
    ExemplarReplayPlugin,
    GaussianReplayPlugin,
    LossMaskPlugin,
    RWalkPlugin,
)

UNEVEN = benchmark_of(
    train=[dataset(*blobs([0, 1], [24, 6])), dataset(*blobs([2, 3], [20, 4]))]
).train_stream


def offsets(plugins, **options):
    """What the last loss adds to the logits of classes 1 to 3, beyond class 0."""
    found = []

    def note(s):
        logits = torch.zeros(1, 6, requires_grad=True)
        s._criterion(logits, torch.tensor([0])).backward()
        odds = logits.grad[0] + torch.eye(6)[0]
        found[:] = (odds[1:4] / odds[0]).log().tolist()

    train([*plugins, on(before_training_iteration=note)], UNEVEN, **options)
    return found


def logs(*counts):
    return pytest.approx([math.log(n / counts[0]) for n in counts[1:]], abs=1e-4)


class Weighted(Naive):
    def make_train_dataloader(self, **kwargs):
        y = torch.tensor(list(self.adapted_dataset.targets))
        sampler = WeightedRandomSampler(1 / y.bincount()[y], len(y))
        self.dataloader = DataLoader(self.adapted_dataset, 4, sampler=sampler)


class FiveOfEach(Naive):
    listed = False

    def make_train_dataloader(self, **kwargs):
        data = self.adapted_dataset
        indices = [part[0] for part in data.targets.val_to_idx.values()] * 5
        loader = DataLoader(data, 4, sampler=indices)
        self.dataloader = list(loader) if self.listed else loader


class ListedFiveOfEach(FiveOfEach):
    listed = True


def test_offsets_are_the_pools_counts():
    assert offsets([ExemplarReplayPlugin(2, repeats=1)]) == logs(2, 2, 20, 4)
    assert offsets([GaussianReplayPlugin(1, 1)]) == logs(12, 12, 20, 4)


@pytest.mark.parametrize("cls", [Weighted, FiveOfEach, ListedFiveOfEach])
@pytest.mark.parametrize("plugin", [ExemplarReplayPlugin, GaussianReplayPlugin])
def test_a_balanced_sampler_leaves_nothing_to_correct(plugin, cls):
    assert offsets([plugin(2)], cls=cls) == logs(1, 1, 1, 1)


def test_another_plugins_memory_counts():
    found = offsets(
        [ExemplarReplayPlugin(2, repeats=1), ReplayPlugin(30)], train_mb_size=24
    )
    assert found[1] < math.log(20 / 2) - 1


def test_weights_beside_another_plugins_memory_even_out_the_classes():
    totals = torch.zeros(6)

    def add_weights(s):
        if s.clock.train_exp_counter == 1:
            logits = torch.zeros(len(s.mb_y), 6, requires_grad=True)
            (slopes,) = torch.autograd.grad(s._criterion(logits, s.mb_y), logits)
            totals.index_add_(0, s.mb_y, -slopes[range(len(logits)), s.mb_y])

    plugins = [ExemplarReplayPlugin(2, mixing="weighted", repeats=1), ReplayPlugin(30)]
    plugins.append(on(before_backward=add_weights))
    train(plugins, UNEVEN[:2], train_mb_size=28, train_epochs=20)
    assert totals[:4].max() < 2 * totals[:4].min()


def test_under_class_weights_only_the_lost_samples_are_made_up_for():
    criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 4, 1, 5, 1, 1]))
    found = offsets([ExemplarReplayPlugin(2, repeats=1)], criterion=criterion)
    assert found == logs(2 / 24, 2 / 6, 1, 1)


def test_another_plugins_loss_on_a_multi_task_model_has_its_samples_heads():
    x, y, tasks, checked = torch.randn(2, 5), torch.tensor([0, 3]), torch.arange(2), []

    def call(s):
        if s.clock.train_exp_counter == 1:
            logits = s.model(x, tasks)
            part = torch.stack([logits[0, :2], logits[1, 2:4]])
            torch.testing.assert_close(
                s._criterion(logits, y), F.cross_entropy(part, y % 2)
            )
            with pytest.raises(ValueError, match="their heads are unknown"):
                s._criterion(logits[:1], y[:1])
            checked.append(True)

    stream = benchmark(tasks=[0, 1, 2]).train_stream[:2]
    s = train([LossMaskPlugin(), on(after_training_epoch=call)], stream, model=Heads)
    assert checked and not s.model._forward_pre_hooks


def test_a_multi_head_mask_without_boundaries_is_refused():
    chunks = split_online_stream(UNEVEN, 4, access_task_boundaries=False)
    with pytest.raises(ValueError, match="needs task boundaries"):
        strategy([LossMaskPlugin()]).train(chunks, eval_streams=[])


def domains(count):
    sets = [blobs([0, 1], 8 + 8 * k, seed=k) for k in range(count)]
    shifted = [dataset(x + 100 * k, y) for k, (x, y) in enumerate(sets)]
    return benchmark_of(train=shifted).train_stream


def kept_domains(replay, count):
    places = [round(x.mean().item() / 100) for x, *_ in replay.storage_policy.buffer]
    return [places.count(k) for k in range(count)]


@pytest.mark.parametrize("rule", ["mof", "entropy", "plane"])
def test_domains_share_a_class_evenly_also_after_a_load(rule):
    first, second = (ExemplarReplayPlugin(8, rule) for _ in range(2))
    train([first], domains(4)[:2], train_epochs=1)
    second.load_state_dict(through_file(first.state_dict()))
    train([second], domains(4)[2:], train_epochs=1)
    assert kept_domains(first, 2) == [8, 8] and kept_domains(second, 4) == [4] * 4


def test_a_small_quota_is_spread_over_a_long_stream():
    train(
        [replay := ExemplarReplayPlugin(4)],
        domains(12),
        train_epochs=1,
        train_mb_size=99,
    )
    kept = kept_domains(replay, 12)
    assert max(kept) == 2 and all(any(kept[k : k + 4]) for k in (0, 4, 8))


def test_an_experience_that_trains_twice_is_stored_once():
    train([replay := ExemplarReplayPlugin(4)], [UNEVEN[0], UNEVEN[0]])
    assert len({x.sum().item() for x, *_ in replay.storage_policy.buffer}) == 8


def test_the_buffer_joins_avalanches_own_datasets():
    data = TensorDataset(*blobs(range(4), 5))
    first, second = nc_benchmark(data, data, 2, False, shuffle=False).train_stream
    train([replay := ExemplarReplayPlugin(2, repeats=1)], [first])
    joined = replay.storage_policy.buffer.subset([0, 3]).concat(second.dataset)
    assert [int(y) for _, y, _ in joined] == [0, 1, *second.dataset.targets]


def test_labels_are_read_and_not_taken_from_targets():
    class Noisy(TensorDataset):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x, 5 if index == 13 else int(y)

    data = Noisy(*blobs([0, 1], 30))
    targets = DataAttribute(data.tensors[1].tolist(), "targets")
    declared = AvalancheDataset([data], data_attributes=[targets])
    stream = benchmark_from_datasets(train=[declared]).train_stream
    train([replay := ExemplarReplayPlugin(1)], stream)
    assert [y for _, y in replay.storage_policy.buffer] == [0, 1, 5]


@pytest.mark.parametrize("frozen", [False, True])
def test_batch_norm_below_the_gaussians_keeps_its_statistics(frozen):
    def model():
        below = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5))
        return nn.Sequential(below.requires_grad_(not frozen), mlp(nn.BatchNorm1d(7)))

    s = train([GaussianReplayPlugin(1, 1, layer_name="0")], model=model)
    below, above = s.model[0][1], s.model[1][1]
    assert below.num_batches_tracked == (0 if frozen else 14) and below.training
    assert above.num_batches_tracked == 42


def test_what_gaussians_cannot_join_is_named():
    with pytest.raises(ValueError, match="cannot join the batches of DER"):
        train([GaussianReplayPlugin(1, 1)], cls=DER, batch_size_mem=4)
    crops = dict(transform_groups={"train": lambda x: x[:3], "eval": lambda x: x})
    with pytest.raises(ValueError, match=r"training has shape \[3\]"):
        train([GaussianReplayPlugin(1, 1)], benchmark(options=crops).train_stream)


def test_automatic_lambda_with_replay_starts_at_the_default():
    train([rwalk := RWalkPlugin("auto"), ReplayPlugin(8)])
    assert rwalk.lambdas[0] == 0 and all(
        0.1 <= part < 100 for part in rwalk.lambdas[1:]
    )
