import pytest
import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.training import Naive
from helpers import (
    Heads,
    Recurrent,
    benchmark,
    gap,
    growing,
    mlp,
    noisy,
    strategy,
    train,
)
from oracle import fisher_by_loop
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from rwalk_avalanche import (
    EWCPlusPlusPlugin,
    ExemplarReplayPlugin,
    LossMaskPlugin,
    RWalkPlugin,
)
from rwalk_avalanche._base.data_samples import DataSamples
from rwalk_avalanche.curvature import diagonal, vectorised
from rwalk_avalanche.plugins.strategy_samples import samples_of_task

KINDS = pytest.mark.parametrize("kind", ["empirical", "exact"])


def convolutional():
    layers = nn.Conv1d(1, 3, 2), nn.ReLU(inplace=True), nn.Linear(4, 2), nn.Flatten()
    return nn.Sequential(nn.Unflatten(1, (1, 5)), *layers, nn.Linear(6, 6))


class Tied(nn.Module):
    """Weights that look like a plain linear layer's, but are used again."""

    def __init__(self):
        super().__init__()
        self.twice, self.tied, self.net = nn.Linear(5, 5), nn.Linear(5, 5), mlp()
        self.idle = nn.Linear(2, 2)

    def forward(self, x):
        h = self.tied(self.twice(self.twice(x).tanh())).relu_()
        return self.net(h @ self.tied.weight)


def check(plugin, s, data, kind, logits_of):
    s.model.eval()
    expected = fisher_by_loop(s.model, logits_of, list(data), kind == "exact")
    assert max(f.max() for f in expected.values()) > 1e-3
    for name, value in plugin.fisher.items():
        if name.startswith("heads.classifiers.0"):  # unused, and so kept
            assert value.any()
            continue
        torch.testing.assert_close(value, expected[name], atol=1e-7, rtol=1e-4)


@KINDS
@pytest.mark.parametrize("model", [mlp, noisy, growing, convolutional, Tied, Recurrent])
def test_equals_a_loop_over_samples(kind, model):
    plugin, data = RWalkPlugin(fisher=kind), benchmark().train_stream[:2]
    s = train([plugin], data, model=model)
    check(plugin, s, data[1].dataset, kind, lambda sample: s.model(sample[0][None])[0])


@KINDS
def test_several_heads_of_different_widths(kind):
    plugin = EWCPlusPlusPlugin(fisher=kind)
    data = benchmark([(0, 1, 2), (0, 1)], tasks=[0, 1]).train_stream
    s = train([plugin], data, model=Heads)
    check(
        plugin, s, data[1].dataset, kind, lambda sample: s.model(sample[0][None], 1)[0]
    )
    top = max(f.max() for f in plugin.fisher.values())
    assert gap(plugin.importance, {k: f / top for k, f in plugin.fisher.items()}) < 1e-6


@KINDS
def test_follows_a_custom_forward_and_the_loss_mask(kind):
    class Doubled(Naive):
        def forward(self):
            return self.model(2 * self.mb_x)

    plugin, data = RWalkPlugin(fisher=kind), benchmark().train_stream[:1]
    s = train([plugin, LossMaskPlugin()], data, cls=Doubled)
    check(plugin, s, data[0].dataset, kind, lambda sample: s.model(2 * sample[0])[:2])


@KINDS
def test_batch_size_and_memory_limit_do_not_matter(kind, monkeypatch):
    s = train([], model=convolutional, train_mb_size=1)
    s.experience = benchmark().train_stream[0]
    s.adapted_dataset, results = s.experience.dataset, []
    for s.eval_mb_size, limit in (1, 2**24), (5, 2**24), (64, 2**24), (64, 1):
        monkeypatch.setattr(vectorised, "_MAX_ELEMENTS", limit)
        results.append(
            diagonal.diagonal_fisher(samples_of_task(s, 20, 0), exact=kind == "exact")
        )
    assert max(gap(results[0], other) for other in results) < 1e-6


@KINDS
@pytest.mark.parametrize("model", [mlp, growing, convolutional, Tied, Heads])
def test_ordinary_models_take_the_vectorised_route(kind, model, monkeypatch):
    calls, loop = [], diagonal._squares_of_one_sample
    monkeypatch.setattr(
        diagonal, "_squares_of_one_sample", lambda *a: calls.append(1) or loop(*a)
    )
    plugins = [RWalkPlugin(fisher=kind), LossMaskPlugin(), ExemplarReplayPlugin(2)]
    train(plugins, benchmark().train_stream[:1], model=model)
    assert not calls


@KINDS
def test_leaves_statistics_modes_and_random_state_alone(kind):
    ends = []
    for plugins in [RWalkPlugin(0, fisher=kind)], []:
        s = strategy(plugins, model=noisy)
        s.train(benchmark().train_stream)
        assert all(module.training for module in s.model.modules())
        ends.append(s.model.state_dict())
    assert gap(*ends) == 0


def test_takes_only_the_chosen_number_of_samples():
    plugin, data = RWalkPlugin(fisher="empirical", fisher_samples=9), benchmark()
    s = train([plugin], data.train_stream[:1])
    chosen = torch.randperm(28, generator=torch.Generator().manual_seed(0))[:9]
    samples = data.train_stream[0].dataset.subset(chosen.tolist())
    check(plugin, s, samples, "empirical", lambda sample: s.model(sample[0]))


class SignWithIdentityGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, weight):
        return weight.sign()

    @staticmethod
    def backward(context, gradient):
        return gradient


class Awkward(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.hidden, self.layer, self.out = hidden, nn.Linear(5, 5), nn.Linear(5, 6)
        self.alias, self.log = self.layer, []
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.latest = self.hidden(self.layer, x)
        self.log.append(self.latest.detach())
        self.calls += 1
        return self.out(self.latest.tanh())


AWKWARD = {
    "keeps state": lambda layer, x: layer(x),
    "squeezes": lambda layer, x: layer(x).squeeze(),
    "branches": lambda layer, x: layer(x) * (2 if x[0, 0] > 0 else 1),
    "hides a use": lambda layer, x: layer(x)
    @ SignWithIdentityGradient.apply(layer.weight),
    "recomputes": lambda layer, x: checkpoint(layer, x, use_reentrant=False),
    "reenters": lambda f, x: checkpoint(
        f, x.clone().requires_grad_(), use_reentrant=True
    ),
}


@KINDS
@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_models_are_right_and_left_as_they_were(kind, name):
    plugin, data = RWalkPlugin(fisher=kind), benchmark().train_stream[:1]
    s = train([plugin], data, model=lambda: Awkward(AWKWARD[name]))
    assert len(s.model.log) == s.model.calls == 14 and len(s.model.latest) == 4
    assert s.model.layer.weight is s.optimizer.param_groups[0]["params"][0]
    check(
        plugin,
        s,
        data[0].dataset,
        kind,
        lambda sample: s.model(sample[0][None]).view(6),
    )


@KINDS
def test_a_sample_without_a_finite_gradient_is_left_out(kind):
    model, x, y = mlp(), torch.randn(9, 5), torch.arange(9) % 6
    x[4] = torch.nan

    def estimate(rows):
        samples = DataSamples(model, TensorDataset(x[rows], y[rows]), None, 9, seed=0)
        return diagonal.diagonal_fisher(samples, exact=kind == "exact")

    assert gap(estimate(torch.arange(9)), estimate(torch.arange(9) != 4)) < 1e-6


@KINDS
@pytest.mark.parametrize("criterion", [nn.MSELoss(), nn.BCEWithLogitsLoss()])
def test_real_targets_against_the_closed_form(kind, criterion):
    x, y, plugin = torch.randn(20, 5), torch.rand(20, 1), EWCPlusPlusPlugin(fisher=kind)
    stream = benchmark_from_datasets(train=[AvalancheDataset([TensorDataset(x, y)])])
    s = train(
        [plugin],
        stream.train_stream,
        model=lambda: nn.Linear(5, 1),
        criterion=criterion,
    )
    z = s.model(x).detach()
    if isinstance(criterion, nn.MSELoss):
        weight = 1 if kind == "exact" else (2 * (z - y)) ** 2
    else:
        weight = (
            z.sigmoid() * (-z).sigmoid() if kind == "exact" else (z.sigmoid() - y) ** 2
        )
    torch.testing.assert_close(plugin.fisher["weight"][0], (weight * x**2).mean(0))


def test_the_exact_fisher_of_an_unknown_likelihood_is_refused():
    data = AvalancheDataset([TensorDataset(torch.randn(4, 5), torch.randn(4, 6))])
    stream = benchmark_from_datasets(train=[data]).train_stream
    with pytest.raises(ValueError, match='fisher="empirical" works with any loss'):
        train([RWalkPlugin(fisher="exact")], stream, criterion=nn.L1Loss())
