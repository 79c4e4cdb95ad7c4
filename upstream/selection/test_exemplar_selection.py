import unittest
from collections import Counter

import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.models import MTSimpleMLP
from avalanche.models.dynamic_modules import avalanche_model_adaptation
from avalanche.training import Naive
from avalanche.training.exemplar_selection import (
    EntropySelectionStrategy,
    MeanOfFeaturesSelectionStrategy,
    PlaneDistanceSelectionStrategy,
)
from avalanche.training.plugins import EvaluationPlugin, ReplayPlugin
from avalanche.training.storage_policy import ParametricBuffer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def make_strategy(model, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    options.update(train_mb_size=8, evaluator=EvaluationPlugin())
    return Naive(model=model, optimizer=optimizer, **options)


def one_class(x):
    data = TensorDataset(x, torch.zeros(len(x), dtype=torch.long))
    return nc_benchmark(data, data, 1, False).train_stream[0].dataset


class ExemplarSelectionTest(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Dropout(0.5), nn.Linear(2, 2, bias=False))
        nn.init.eye_(model[1].weight)
        self.strategy = make_strategy(model)

    def shares_of_first_picks(self, rule, x):
        data = one_class(x)
        picks = (rule.make_sorted_indices(self.strategy, data)[0] for _ in range(400))
        counts = Counter(picks)
        return torch.tensor([counts[index] / 400 for index in range(len(x))])

    def test_entropy_sets_the_odds(self):
        x = torch.tensor([[0.0, 0], [2, 0], [50, 0]])
        entropy = torch.distributions.Categorical(logits=x).entropy()
        shares = self.shares_of_first_picks(EntropySelectionStrategy(), x)
        torch.testing.assert_close(shares, entropy / entropy.sum(), atol=0.07, rtol=0)

    def test_plane_distance_sets_the_odds(self):
        rule = PlaneDistanceSelectionStrategy("1")
        for distances, expected in ([1.0, 3], [0.75, 0.25]), ([0.01, -3], [0.0, 1]):
            x = torch.tensor(distances)[:, None].repeat(1, 2)
            shares = self.shares_of_first_picks(rule, x)
            torch.testing.assert_close(
                shares, torch.tensor(expected), atol=0.07, rtol=0
            )

    def test_plane_distance_reads_the_head_of_the_task(self):
        data = TensorDataset(torch.randn(40, 6), torch.arange(40) % 4)
        task = nc_benchmark(data, data, 2, True).train_stream[1]
        model = MTSimpleMLP(input_size=6, hidden_size=5).eval()
        avalanche_model_adaptation(model, task)
        model.classifier.classifiers["0"].classifier.weight.data.fill_(torch.nan)
        weight = model.classifier.classifiers["1"].classifier.weight
        x, y, _ = next(iter(DataLoader(task.dataset, 40)))
        beyond = (model.features(x) * weight[y]).sum(1) <= 0
        rule = PlaneDistanceSelectionStrategy("classifier")
        order = rule.make_sorted_indices(make_strategy(model), task.dataset)
        self.assertTrue(0 < beyond.sum() < len(y))
        self.assertTrue(beyond[order[: beyond.sum()]].all())

    def test_herding_equals_the_plain_greedy_search(self):
        x, picks = torch.randn(20, 2), []
        unit = nn.functional.normalize(x.double())
        for _ in range(5):
            left = [index for index in range(20) if index not in picks]
            gaps = [(unit[[*picks, i]].mean(0) - unit.mean(0)).norm() for i in left]
            picks.append(left[gaps.index(min(gaps))])
        rule = MeanOfFeaturesSelectionStrategy("1", max_picks=5)
        order = rule.make_sorted_indices(self.strategy, one_class(x))
        self.assertEqual(order[:5], picks)
        self.assertEqual(sorted(order), list(range(20)))
        self.assertTrue(self.strategy.model.training)
        self.assertFalse(self.strategy.model[1]._forward_pre_hooks)

    def test_a_buffer_fills_from_a_multi_task_model(self):
        data = TensorDataset(torch.randn(40, 3), torch.arange(40) % 4)
        buffer = ParametricBuffer(8, "class", EntropySelectionStrategy())
        replay = ReplayPlugin(8, storage_policy=buffer)
        strategy = make_strategy(MTSimpleMLP(3, 5), plugins=[replay])
        strategy.train(nc_benchmark(data, data, 2, task_labels=True).train_stream)
        self.assertEqual(Counter(buffer.buffer.targets), dict.fromkeys(range(4), 2))


if __name__ == "__main__":
    unittest.main()
