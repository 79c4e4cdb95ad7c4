"""Plain Naive with and without InMemoryPlugin, on Avalanche's own MNIST benchmarks.

Each run trains one epoch a task and evaluates after each. The two take turns, and the
speed-up is the median over the rounds. It fails if their weights differ.
"""

import statistics
from functools import partial

import torch
import torch._dynamo  # noqa: F401  (the first optimizer would import it)
from avalanche.benchmarks import PermutedMNIST, SplitMNIST
from avalanche.models import SimpleMLP

from benchmarks.speed.timing import naive, parser, save, seconds
from rwalk_avalanche import InMemoryPlugin

ROUNDS = 3
BENCHMARKS = {
    "SplitMNIST": partial(SplitMNIST, 5, seed=0),
    "PermutedMNIST": partial(PermutedMNIST, 2, seed=0),
}


def train(strategy, benchmark):
    for experience in benchmark.train_stream:
        strategy.train(experience)
        strategy.eval(benchmark.test_stream)


def speed_up(benchmark):
    times, weights = [], []
    for plugins in [], [InMemoryPlugin()]:
        torch.manual_seed(0)
        strategy = naive(SimpleMLP(), plugins)
        times.append(seconds(train, strategy, benchmark))
        weights.append(strategy.model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    return times[0] / times[1]


if __name__ == "__main__":
    args = parser(__doc__).parse_args()
    figures = {}
    for name, make in BENCHMARKS.items():
        ratios = [speed_up(make(dataset_root=args.data_root)) for _ in range(ROUNDS)]
        figures[name] = {"speed_up": statistics.median(ratios), "rounds": ratios}
    save(args.out, "in_memory", figures)
