"""Average accuracy, forgetting from the best accuracy, and intransigence."""

import unittest

from helpers import benchmark, strategy
from oracle import by_hand

from rwalk_avalanche import rwalk_metrics


class MetricTests(unittest.TestCase):
    def test_values_equal_a_hand_calculation(self):
        data, truth = benchmark(), []
        learner = strategy(metrics=rwalk_metrics([0.9, 0.8, 0.7]))
        for experience in data.train_stream:
            learner.train(experience)
            values = learner.eval(data.test_stream)
            truth.append([by_hand(learner.model, test) for test in data.test_stream])
        first, second, last = truth
        drops = max(first[0], second[0]) - last[0], second[1] - last[1]
        for name, expected in {
            "AverageAccuracy": sum(last) / 3,
            "AverageForgetting": sum(drops) / 2,
            "Intransigence": 0.7 - last[2],
        }.items():
            self.assertAlmostEqual(values[f"{name}/eval_phase/test_stream"], expected)


if __name__ == "__main__":
    unittest.main()
