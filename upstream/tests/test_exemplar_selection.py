"""The selection rules and the per-class buffer."""

import unittest

import torch
from avalanche.training.plugins import ReplayPlugin
from helpers import benchmark, strategy, train
from oracle import herding_by_brute_force

from rwalk_avalanche import (
    EntropySelectionStrategy,
    MeanOfFeaturesSelectionStrategy,
    PerClassBuffer,
    PlaneDistanceSelectionStrategy,
    UniformSelectionStrategy,
)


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

    def test_the_buffer_works_in_replay_and_can_be_set(self):
        policy = PerClassBuffer(max_size=6)
        train([ReplayPlugin(6, storage_policy=policy)])
        self.assertEqual(list(policy.buffer.targets), [0, 1, 2, 3, 4, 5])
        policy.buffer = policy.buffer.subset([1, 4])
        self.assertEqual(list(policy.buffer.targets), [1, 4])


if __name__ == "__main__":
    unittest.main()
