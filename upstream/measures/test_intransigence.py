import unittest

import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.evaluation.metrics.intransigence import ForgettingAndIntransigence
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin, SupervisedPlugin
from torch import nn
from torch.utils.data import TensorDataset

ACCURACIES = [[0.5, 0, 0], [1.0, 0.75, 0], [0.25, 0.5, 0.75]]  # a[k][j]


class Scripted(nn.Linear):
    """A sample is its label and a rank. It is right if that is below its accuracy."""

    accuracies = [0, 0, 0]

    def forward(self, x):
        labels = x[:, 0].long()
        is_right = x[:, 1] < torch.tensor(self.accuracies)[labels]
        return nn.functional.one_hot(labels.where(is_right, 3), 4) + 0 * self.bias


class NextRow(SupervisedPlugin):
    def after_update(self, strategy, **kwargs):
        strategy.model.accuracies = ACCURACIES[strategy.experience.current_experience]


class IntransigenceTest(unittest.TestCase):
    def run_stream(self, evaluated, **options):
        labels = torch.arange(12) // 4
        x = torch.stack([labels, torch.arange(12) % 4 / 4], 1)
        data, model = TensorDataset(x, labels), Scripted(1, 4)
        benchmark = nc_benchmark(data, data, 3, task_labels=False, shuffle=False)
        metric = ForgettingAndIntransigence(reference=[None, None, 1.0])
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        evaluator = EvaluationPlugin(metric)
        options["plugins"] = [NextRow()]
        strategy = Naive(
            model=model, optimizer=optimizer, evaluator=evaluator, **options
        )
        for k, experience in enumerate(benchmark.train_stream):
            strategy.train(experience, eval_streams=[benchmark.test_stream])
            if k in evaluated:
                strategy.eval(benchmark.test_stream)
            model.accuracies = [0, 0, 0]
            strategy.eval(benchmark.train_stream)  # another stream changes nothing
            model.accuracies = ACCURACIES[k]
        values = evaluator.get_last_metrics()
        return {name.split("/")[0]: value for name, value in values.items()}

    def test_forgetting_starts_from_the_best_accuracy(self):
        expected = dict(AverageAccuracy=0.5, AverageForgetting=0.5, Intransigence=0.25)
        self.assertEqual(self.run_stream(evaluated=[0, 1, 2]), expected)
        self.assertEqual(self.run_stream(evaluated=[], eval_every=1), expected)

    def test_forgetting_is_left_out_if_a_row_is_missing(self):
        expected = dict(AverageAccuracy=0.5, Intransigence=0.25)
        self.assertEqual(self.run_stream(evaluated=[0, 2]), expected)


if __name__ == "__main__":
    unittest.main()
