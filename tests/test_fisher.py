import pytest
import torch
from avalanche.training import Naive
from helpers import Heads, benchmark, gap, growing, mlp, noisy, strategy, train
from oracle import fisher_by_loop
from torch import nn

from rwalk_avalanche import EWCPlusPlusPlugin, LossMaskPlugin, RWalkPlugin, fisher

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


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.out = nn.LSTM(1, 4, batch_first=True), nn.Linear(4, 6)

    def forward(self, x):
        return self.out(self.rnn(x[..., None])[0][:, -1])


def check(plugin, s, data, kind, logits_of):
    s.model.eval()
    expected = fisher_by_loop(s.model, logits_of, list(data), kind == "exact")
    assert max(f.max() for f in expected.values()) > 1e-3
    for name, value in plugin.fisher.items():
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
        monkeypatch.setattr(fisher, "_MAX_ELEMENTS", limit)
        results.append(fisher.per_sample_fisher(s, kind == "exact", 20, seed=0))
    assert max(gap(results[0], other) for other in results) < 1e-6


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
    s, rows = strategy([RWalkPlugin(fisher="empirical", fisher_samples=9)]), []
    s.model.register_forward_hook(lambda m, x, _: rows.append(len(x[0])))
    s.train(benchmark().train_stream[0])
    assert max(rows) == 9
