from collections import Counter
from itertools import permutations

import pytest
import torch
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.core import Agent
from avalanche.training.plugins import ReplayPlugin
from avalanche.training.storage_policy import ParametricBuffer
from helpers import (
    Heads,
    benchmark,
    blobs,
    dataset,
    growing,
    mlp,
    noisy,
    strategy,
    train,
)
from oracle import herding_by_brute_force
from torch import nn

from rwalk_avalanche import (
    EntropySelectionStrategy,
    LossMaskPlugin,
    MeanOfFeaturesSelectionStrategy,
    PlaneDistanceSelectionStrategy,
    UniformSelectionStrategy,
)
from rwalk_avalanche.plugins.replay.selection import RULES
from rwalk_avalanche.replay import ranking

ALL_RULES = pytest.mark.parametrize("rule", RULES.values())


def descending(values):
    return values.argsort(descending=True).tolist()


def entropy(logits):
    return torch.distributions.Categorical(logits=logits.double()).entropy()


@pytest.mark.parametrize("seed", range(10))
def test_mean_of_features_equals_brute_force(seed):
    torch.manual_seed(seed)
    features = torch.randn(15, 2 + seed) + seed % 2
    features[3] = 0
    assert ranking.mean_of_features(features, 99) == herding_by_brute_force(
        features, 15
    )


@pytest.mark.parametrize("layer, depth", [(None, 2), ("0", 1)])
def test_features_are_the_classifiers_input_or_a_named_layers_output(layer, depth):
    s, (x, y) = strategy(model=lambda: mlp(nn.ReLU(inplace=True))), blobs([0], 30)
    order = MeanOfFeaturesSelectionStrategy(layer).make_sorted_indices(s, dataset(x, y))
    features = s.model[: 3 if depth == 2 else 1](x).detach()
    assert order[:5] == herding_by_brute_force(features, 5)
    assert sorted(order) == list(range(30)) and order[-1] == list(order)[-1]


def test_an_unknown_layer_is_named():
    with pytest.raises(ValueError, match="no layer 'fc'; it has 0, 1, 2"):
        rule = MeanOfFeaturesSelectionStrategy("fc")
        rule.make_sorted_indices(strategy(), dataset(*blobs([0])))


@pytest.mark.parametrize("name", ["uniform", "entropy", "plane"])
def test_frequencies_of_the_first_two_picks(name):
    s, (x, y) = strategy(model=lambda: nn.Linear(5, 6)), blobs([0], 3)
    s.model.weight.data[0], x = 1, x.abs() * torch.tensor([[0.2], [0.5], [1]])
    odds = {
        "uniform": torch.ones(3),
        "entropy": entropy(s.model(x)),
        "plane": 1 / x.sum(1),
    }[name].tolist()
    rule, data, draws = RULES[name](seed=1), dataset(x, y), 1000
    counts = Counter(tuple(rule.make_sorted_indices(s, data)[:2]) for _ in range(draws))
    for a, b in permutations(range(3), 2):
        p = odds[a] / sum(odds) * odds[b] / (sum(odds) - odds[a])
        assert abs(counts[a, b] / draws - p) < 4 * (p * (1 - p) / draws) ** 0.5


def test_samples_beyond_the_boundary_come_first_and_certain_ones_last():
    weights = ranking.inverse_distance(torch.tensor([1e-9, -3.0, 5.0, 0.0]))
    orders = [ranking.sampled_order(weights, None).tolist() for _ in range(40)]
    assert {tuple(order[:2]) for order in orders} == {(1, 3), (3, 1)}
    weights = ranking.entropy(torch.tensor([[0, -1e4], [0, -30.0], [-1e4, 0]]))
    orders = [ranking.sampled_order(weights, None).tolist() for _ in range(40)]
    assert set(map(tuple, orders)) == {(1, 0, 2), (1, 2, 0)}


@pytest.mark.parametrize("case", ["masked", "padded", "loss mask"])
def test_top_picks_ignore_logits_that_are_out(case):
    data = benchmark([(0, 1, 2, 3), (0, 1)], tasks=[0, 1])
    small = data.train_stream[1].dataset
    x, y = (torch.stack([sample[i] for sample in small]) for i in (0, 1))
    if case == "padded":
        s = train([], data.train_stream, model=Heads)
        features, head = s.model.trunk(x), s.model.heads.classifiers["1"].classifier
    elif case == "masked":
        s = train([], data.train_stream[1:], model=growing)
        s.model[2].mask_value = 0
        s.eval(data.test_stream)
        features, head = s.model[:2](x), s.model[2].classifier
    else:
        s = train([LossMaskPlugin()], data.train_stream[1:])
        features, head = s.model[:2](x), s.model[2]
    top = EntropySelectionStrategy(sample=False).make_sorted_indices(s, small)
    assert top == descending(entropy(head(features)[:, :2]))
    top = PlaneDistanceSelectionStrategy(sample=False).make_sorted_indices(s, small)
    assert top == descending(-(features * head.weight[y]).sum(1))


def test_samples_of_several_tasks_keep_their_places():
    stream = benchmark([(0, 1)] * 2, tasks=[0, 1]).train_stream
    s = train([], stream, model=Heads)
    mixed = stream[0].dataset.concat(stream[1].dataset).subset([30, 1, 40, 2, 3, 50])
    logits = torch.cat([s.model(x[None], t) for x, _, t in mixed])
    top = EntropySelectionStrategy(sample=False).make_sorted_indices(s, mixed)
    assert top == descending(entropy(logits))


@pytest.mark.parametrize("name", ["uniform", "entropy", "plane"])
def test_a_seed_repeats_the_draws_and_spares_the_global_state(name):
    s, data = strategy(), dataset(*blobs([0]))
    before, draws = torch.get_rng_state(), []
    for seed in 1, 1, 2:
        rule = RULES[name](seed=seed)
        draws.append([rule.make_sorted_indices(s, data) for _ in range(2)])
    assert draws[0] == draws[1] != draws[2] and draws[0][0] != draws[0][1]
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("name", ["entropy", "plane", "mof"])
@pytest.mark.parametrize("fails", [False, True])
def test_one_eval_pass_that_leaves_the_model_as_it_was(name, fails):
    s, seen = strategy(model=noisy), []
    groups = {"train": lambda x: x * torch.nan, "eval": lambda x: x}
    data = dataset(*blobs([0], 40), transform_groups=groups)
    s.model[2].eval()

    def watch(module, args, output):
        seen.append((len(output), module.training))
        if fails:
            raise MemoryError

    s.model[1].register_forward_hook(watch)

    def snapshot():
        modules = [(m.training, len(m._forward_hooks)) for m in s.model.modules()]
        return modules, s.model[1].running_mean.tolist(), s.mbatch

    before = snapshot()
    if fails:
        with pytest.raises(MemoryError):
            RULES[name]().make_sorted_indices(s, data)
    else:
        RULES[name]().make_sorted_indices(s, data)
        assert seen == [(16, False), (16, False), (8, False)]
    assert snapshot() == before


@ALL_RULES
@pytest.mark.parametrize("size", [12, 2])  # 2 leaves most classes a quota of zero
def test_in_the_stock_parametric_buffer(rule, size):
    buffer = ParametricBuffer(size, "class", rule())
    stream = benchmark(tasks=[0, 1, 2]).train_stream
    train([ReplayPlugin(size, storage_policy=buffer)], stream, model=Heads)
    assert len(buffer.buffer) == size


def test_parametric_buffer_ranks_no_more_than_it_keeps(monkeypatch):
    counts, rank = [], ranking.mean_of_features
    monkeypatch.setattr(
        ranking,
        "mean_of_features",
        lambda f, count: counts.append(count) or rank(f, count),
    )
    buffer = ParametricBuffer(6, "class", MeanOfFeaturesSelectionStrategy())
    buffer.post_adapt(strategy(), benchmark(each=100).train_stream[0])
    assert set(counts) == {3}


@ALL_RULES
def test_with_an_agent(rule):
    agent = Agent()
    agent.model = growing()
    order = rule().make_sorted_indices(agent, dataset(*blobs([0])))
    assert sorted(order) == list(range(14)) and not hasattr(agent, "mbatch")


def test_nan_outputs_are_refused():
    s = strategy()
    s.model[0].bias.data[0] = torch.nan
    with pytest.raises(ValueError, match="not finite"):
        EntropySelectionStrategy().make_sorted_indices(s, dataset(*blobs([0])))


def test_a_bad_seed_is_named():
    with pytest.raises(ValueError, match="seed .* got -1"):
        UniformSelectionStrategy(seed=-1)


def test_a_class_that_comes_in_parts_is_sampled_uniformly():
    counts = Counter()
    for _ in range(1500):
        kept = []
        for start in range(0, 12, 3):
            pool = [*range(start, start + 3), *kept]
            kept = [
                pool[i] for i in ranking.uniform_merge(len(kept), start, 3, 2, None)
            ]
        counts.update(kept)
    assert all(counts[sample] == pytest.approx(250, abs=55) for sample in range(12))


def test_samples_of_several_lengths_and_a_model_with_two_outputs():
    class Pooled(nn.Linear):
        pair = False

        def forward(self, x):
            logits = super().forward(x.amax(1))
            return (logits, x) if self.pair else logits

    samples = [(3 * torch.randn(length, 5), 0) for length in (2, 3, 2, 4, 3)]
    s, data = strategy(model=lambda: Pooled(5, 3)), AvalancheDataset([samples])
    rows = torch.cat([s.model(x[None]) for x, _ in samples])
    expected = torch.distributions.Categorical(logits=rows).entropy().neg().argsort()
    rule = EntropySelectionStrategy(sample=False)
    assert rule.make_sorted_indices(s, data) == expected.tolist()
    s.model.pair = True
    with pytest.raises(
        ValueError, match="needs logits, and the model's output is a tuple"
    ):
        rule.make_sorted_indices(s, data)
