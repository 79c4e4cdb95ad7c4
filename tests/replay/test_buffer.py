import gc
import pickle
import weakref
from collections import Counter

import pytest
import torch
from avalanche.training.plugins import ReplayPlugin
from avalanche.training.storage_policy import RandomExemplarsSelectionStrategy
from helpers import (
    Heads,
    benchmark,
    benchmark_of,
    blobs,
    dataset,
    strategy,
    through_file,
    train,
)
from oracle import herding_by_brute_force
from sample_files import JITTER, Pictures, pictures
from torch.utils.data import ConcatDataset, Subset

from rwalk_avalanche import PerClassBuffer


def filled(buffer, stream, **options):
    s = strategy(**options)
    for experience in stream:
        buffer.post_adapt(s, experience)
    return buffer


def census(buffer):
    return Counter((int(t), int(y)) for _, y, t in buffer.buffer)


def inputs(data):
    return torch.stack([sample[0] for sample in data])


def test_keeps_the_best_of_each_class_best_first():
    experience = benchmark().train_stream[0]
    kept = inputs(filled(PerClassBuffer(3), [experience]).buffer)
    for label in 0, 1:
        x = inputs(s for s in experience.dataset if s[1] == label)
        picks = herding_by_brute_force(strategy().model[:2](x).detach(), 3)
        assert torch.equal(kept[3 * label :][:3], x[picks])


@pytest.mark.parametrize(
    "budget, expected",
    [
        (dict(per_class=4), [2, 4, 2, 4, 2, 4]),
        (dict(max_size=20), [2, 4, 2, 3, 2, 3]),
        (dict(max_size=4), [1, 1, 1, 1, 0, 0]),
        (dict(per_class=1, max_size=100), [1] * 6),
        (dict(per_class=0), [0] * 6),
    ],
)
@pytest.mark.parametrize("rule", ["mof", "plane", RandomExemplarsSelectionStrategy()])
def test_budgets_in_the_stock_replay_plugin(budget, expected, rule):
    buffer = PerClassBuffer(**budget, selection=rule)
    plugin = ReplayPlugin(buffer.max_size, storage_policy=buffer)
    train([plugin], benchmark(each=[2, 9]).train_stream)
    assert [census(buffer)[0, label] for label in range(6)] == expected
    assert len(buffer.buffer) <= buffer.max_size


def test_resize_drops_the_worst():
    buffer = filled(PerClassBuffer(max_size=8), benchmark().train_stream[:1])
    before = inputs(buffer.buffer)
    buffer.resize(None, 4)
    assert torch.equal(inputs(buffer.buffer), before[[0, 1, 4, 5]])


def test_tasks_whose_labels_restart_stay_apart():
    buffer = PerClassBuffer(max_size=8)
    stream = benchmark([(0, 1)] * 2, tasks=[0, 1]).train_stream
    train([ReplayPlugin(8, storage_policy=buffer)], stream, model=Heads)
    assert census(buffer) == {(t, y): 2 for t in (0, 1) for y in (0, 1)}


def test_a_returning_class_is_chosen_from_old_and_new():
    buffer = filled(PerClassBuffer(5), benchmark([(0,), (0,)], each=3).train_stream)
    assert len(inputs(buffer.buffer).unique(dim=0)) == 5


def test_size_follows_the_budget_and_the_source_is_let_go():
    def stored(per_class, each):
        x, y = blobs([0, 1], each)
        source = weakref.ref(x)
        stream = benchmark_of(train=[dataset(x, y)]).train_stream
        buffer = filled(PerClassBuffer(per_class, selection="uniform"), stream)
        del x, stream
        gc.collect()
        assert source() is None and len(buffer.buffer) == 2 * per_class
        return len(pickle.dumps(buffer))

    assert stored(10, 2000) == pytest.approx(stored(10, 20), rel=0.02)
    assert stored(40, 2000) == pytest.approx(4 * stored(10, 2000), rel=0.1)


def test_the_dataset_does_not_deepen_over_100_experiences():
    groups = [(2 * k, 2 * k + 1) for k in range(100)]
    options = dict(transform_groups={"train": torch.neg})
    stream = benchmark(groups, options=options, each=2).train_stream
    early, late = (filled(PerClassBuffer(1), part) for part in (stream[:2], stream))
    assert len(late.buffer) == 200
    assert late.buffer._tree_depth() == early.buffer._tree_depth()


def assert_augments_the_originals(buffer, stream):
    data = buffer.buffer
    assert not torch.equal(inputs(data.train()), inputs(data.train()))
    originals = [(x.tolist(), y, t) for e in stream for x, y, t in e.dataset.eval()]
    assert len(data) == 12
    assert all((x.tolist(), y, t) in originals for x, y, t in data.eval())


def test_replayed_samples_are_augmented_afresh():
    assert_augments_the_originals(filled(PerClassBuffer(2), pictures()), pictures())


@pytest.mark.parametrize(
    "wrap", [lambda d: d, lambda d: Subset(ConcatDataset([d]), range(24))]
)
def test_so_are_those_of_a_torchvision_dataset_with_its_own_transform(wrap):
    data = filled(
        PerClassBuffer(2), pictures(wrap(Pictures(JITTER)), shuffle=False)
    ).buffer
    assert not torch.equal(inputs(data), inputs(data))


def test_state_comes_back_with_its_transforms():
    state = through_file(filled(PerClassBuffer(2), pictures()).state_dict())
    buffer = PerClassBuffer(2)
    buffer.load_state_dict(state)
    with pytest.raises(ValueError, match=r"load_state_dict\(state, benchmark.train_s"):
        len(buffer.buffer)
    buffer.load_state_dict(state, pictures()[2:])
    assert_augments_the_originals(buffer, pictures())
    with pytest.raises(ValueError, match="another stream"):
        buffer.load_state_dict(state, benchmark().train_stream)


def test_each_experience_keeps_its_own_transform():
    x, y = blobs([0], 1)
    sets = [
        dataset(x, y + k, frozen_transform_groups={"train": lambda x, k=k: x + k})
        for k in range(3)
    ]
    stream = benchmark_of(train=sets).train_stream
    buffer, loaded = filled(PerClassBuffer(1), stream), PerClassBuffer(1)
    loaded.load_state_dict(through_file(buffer.state_dict()), stream)
    for data in buffer.buffer, loaded.buffer:
        assert torch.equal(inputs(data), x + torch.arange(3)[:, None])


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({}, "per_class or max_size"),
        (dict(per_class=-1), "per_class .* -1"),
        (dict(max_size=2.5), "max_size .* 2.5"),
        (dict(per_class=1, selection="herd"), "'mof', got 'herd'"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        PerClassBuffer(**arguments)


def test_a_transform_that_works_in_place_spares_the_exemplars():
    x, y = blobs([0], 1)
    stream = benchmark_of(train=[dataset(x, y)]).train_stream
    data = filled(PerClassBuffer(1), stream).buffer.replace_current_transform_group(
        torch.Tensor.neg_
    )
    assert torch.equal(inputs(data), -x) and torch.equal(inputs(data), -x)


def test_loaded_exemplars_find_their_own_day_and_refuse_another():
    x, y = blobs([0], 1)
    days = [
        benchmark_of(
            train=[dataset(x, y, transform_groups={"train": scale})]
        ).train_stream[0]
        for scale in (torch.neg, torch.exp)
    ]
    state, loaded = filled(PerClassBuffer(2), days).state_dict(), PerClassBuffer(2)
    loaded.load_state_dict(state, days)
    assert sorted(inputs(loaded.buffer).tolist()) == sorted(
        torch.cat([-x, x.exp()]).tolist()
    )
    loaded.load_state_dict(state)
    with pytest.raises(ValueError, match="another stream"):
        filled(loaded, days[1:])


def test_the_buffer_can_be_set_as_in_its_base_class():
    (x, y), buffer = blobs([0, 1], 5), PerClassBuffer(2)
    buffer.buffer = dataset(x, y)
    assert torch.equal(inputs(buffer.buffer), torch.cat([x[y == 0][:2], x[y == 1][:2]]))
