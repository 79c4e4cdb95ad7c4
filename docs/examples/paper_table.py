import torch
from avalanche.benchmarks import SplitMNIST
from avalanche.models import SimpleMLP

from rwalk_avalanche import baselines, compare


class SmallLogits:  # your plugin
    def before_backward(self, strategy, **kwargs):
        strategy.loss += 0.01 * strategy.mb_output.square().mean()


def setup(lr, plugins=()):
    model = SimpleMLP(hidden_size=256, drop_rate=0)
    optimizer = torch.optim.Adam(model.parameters(), lr)
    return dict(model=model, optimizer=optimizer, train_mb_size=128, plugins=plugins)


budget = dict(head="single", exemplars=20)
methods = baselines(setup, ["vanilla", "rwalk", "er-ace", "der++"], **budget)
mine = baselines(lambda lr: setup(lr, [SmallLogits()]), ["vanilla"], **budget)
methods["Mine"] = mine["Vanilla-S"]  # plain replay, with your plugin added
compare(
    methods, lambda seed: SplitMNIST(5, seed=seed), head="single", seeds=range(5)
).report("report")
