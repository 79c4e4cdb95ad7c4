"""RWalk, EWC++ and the path integral."""

import unittest

import torch
from avalanche.training.utils import ParamData
from helpers import ADAM, Heads, benchmark, gap, growing, mlp, noisy, strategy, train
from oracle import Oracle

from rwalk_avalanche import (
    EWCPlusPlusPlugin,
    PathIntegralPlugin,
    RWalkPlugin,
)


class RegulariserTests(unittest.TestCase):
    def test_weights_follow_the_equations(self):
        self.addCleanup(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float64)
        stream = benchmark(tasks=[0, 1, 2], dtype=torch.float64).train_stream
        plugins = dict(rwalk=RWalkPlugin, ewc=EWCPlusPlusPlugin, pi=PathIntegralPlugin)
        for kind, plugin in plugins.items():
            for model in mlp, noisy, growing, Heads:
                with self.subTest(kind=kind, model=model.__name__):
                    ours, expected, plain = (
                        train(chosen, stream, model=model, optimizer=ADAM)
                        for chosen in ([plugin(0.1)], [Oracle(kind, 0.1)], [])
                    )
                    self.assertLess(gap(ours, expected), 1e-6)
                    self.assertGreater(gap(ours, plain), 1e-4)

    def test_lambda_zero_is_plain_training(self):
        ours, plain = train([RWalkPlugin(0)], model=noisy), train([], model=noisy)
        self.assertEqual(gap(ours.model.state_dict(), plain.model.state_dict()), 0)

    def test_a_pickle_of_the_earlier_plugin_keeps_its_penalty(self):
        learner = strategy()

        def filled(value):
            named = learner.model.named_parameters()
            return {
                n: ParamData(n, init_tensor=torch.full_like(p, value)) for n, p in named
            }

        plugin = RWalkPlugin.__new__(RWalkPlugin)
        plugin.__setstate__(
            dict(
                ewc_lambda=0.5,
                ewc_alpha=0.9,
                delta_t=10,
                exp_params=filled(0),
                exp_penalties=filled(0.25),
                exp_importance=filled(1),
                exp_scores=filled(1),
            )
        )
        squares = sum(p.square().sum().item() for p in learner.model.parameters())
        self.assertAlmostEqual(plugin.penalty(learner.model), squares / 8, places=5)
        self.assertGreater(gap(train([plugin]), train([RWalkPlugin(0.5)])), 1e-3)


if __name__ == "__main__":
    unittest.main()
