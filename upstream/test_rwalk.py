"""RWalk, its exemplars and its metrics."""

import unittest

import torch
from helpers import ADAM, Heads, benchmark, gap, growing, mlp, noisy, strategy, train
from oracle import Oracle, fisher_by_loop, herding_by_brute_force

from rwalk_avalanche import (
    EntropySelectionStrategy,
    EWCPlusPlusPlugin,
    ExemplarReplayPlugin,
    LossMaskPlugin,
    MeanOfFeaturesSelectionStrategy,
    PathIntegralPlugin,
    PerClassBuffer,
    PlaneDistanceSelectionStrategy,
    RWalkPlugin,
    UniformSelectionStrategy,
    reference_accuracies,
    rwalk_metrics,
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

    def test_exact_fisher_equals_a_loop(self):
        plugin, first = RWalkPlugin(fisher="exact"), benchmark().train_stream[0]
        model = train([plugin], [first]).model
        expected = fisher_by_loop(
            model, lambda s: model(s[0]), list(first.dataset), True
        )
        self.assertLess(gap(plugin.fisher, expected), 1e-6)


class ExemplarTests(unittest.TestCase):
    def test_mean_of_features_equals_brute_force(self):
        learner, data = strategy(), benchmark().train_stream[0].dataset
        features = learner.model[:2](torch.stack([x for x, _, _ in data])).detach()
        order = MeanOfFeaturesSelectionStrategy().make_sorted_indices(learner, data)
        self.assertEqual(order[:5], herding_by_brute_force(features, 5))

    def test_each_rule_fills_each_class(self):
        for rule in (
            UniformSelectionStrategy,
            EntropySelectionStrategy,
            PlaneDistanceSelectionStrategy,
        ):
            with self.subTest(rule=rule.__name__):
                policy = PerClassBuffer(2, selection=rule(seed=0))
                policy.post_adapt(strategy(), benchmark().train_stream[1])
                self.assertEqual(list(policy.buffer.targets), [2, 2, 3, 3])


class MetricTests(unittest.TestCase):
    def test_measures_of_the_whole_method(self):
        data = benchmark()
        reference = reference_accuracies(strategy, data, head="single", progress=False)
        (metric,) = rwalk_metrics(reference, head="single")
        plugins = [RWalkPlugin(), ExemplarReplayPlugin(5), LossMaskPlugin("single")]
        learner = strategy(plugins, metrics=[metric], eval_every=0)
        values = learner.train(data.train_stream, eval_streams=[data.test_stream])
        first, second, last = metric.matrix()
        drops = max(first[0], second[0]) - last[0], second[1] - last[1]
        for name, expected in {
            "AverageAccuracy": sum(last) / 3,
            "AverageForgetting": sum(drops) / 2,
            "Intransigence": reference[2] - last[2],
        }.items():
            self.assertAlmostEqual(values[f"{name}/eval_phase/test_stream"], expected)


if __name__ == "__main__":
    unittest.main()
