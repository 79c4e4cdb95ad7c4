"""The Split MNIST example with and without InMemoryPlugin, and on stock parts.

The stock run has ReplayPlugin, herding and the built-in RWalk. Each run makes its own
benchmark, trains for five epochs a task and evaluates after each. Imports are not
timed.
"""

import runpy
import time
from functools import partial
from pathlib import Path

import torch._dynamo  # noqa: F401  (the first optimizer would import it)
from avalanche.benchmarks import SplitMNIST
from avalanche.core import SupervisedPlugin
from avalanche.training.plugins import ReplayPlugin, RWalkPlugin
from avalanche.training.storage_policy import HerdingSelectionStrategy, ParametricBuffer

import rwalk_avalanche as rw
from benchmarks.speed.timing import parser, save

EXAMPLE = runpy.run_path(Path(__file__).parents[2] / "docs/examples/split_mnist.py")


class TimedRule:
    """Adds up the time of a selection rule, as far as its first ten picks."""

    def __init__(self, make_rule):
        self.make_rule, self.seconds = make_rule, []

    def make_sorted_indices(self, strategy, data):
        start = time.perf_counter()
        order = self.make_rule(strategy.model).make_sorted_indices(strategy, data)
        list(order[:10])
        if len(data) > 1000:  # a whole class, and not a buffer that shrinks
            self.seconds.append(time.perf_counter() - start)
        return order


class Augmenting(SupervisedPlugin):
    def before_training_iteration(self, strategy, **kwargs):
        strategy.mbatch[0] = rw.random_warp(strategy.mbatch[0])


def ours(last_plugin, rule="mof"):
    replay = rw.ExemplarReplayPlugin(10, rule)
    return [rw.RWalkPlugin(), replay, last_plugin]


def run(plugins):
    start = time.perf_counter()
    accuracy = EXAMPLE["train"](split_mnist(), 0, plugins)
    return {"seconds": time.perf_counter() - start, "accuracy": accuracy}


args = parser(__doc__).parse_args()
split_mnist = partial(SplitMNIST, 5, shuffle=False, dataset_root=args.data_root)
in_memory = partial(rw.InMemoryPlugin, rw.random_warp)
mean_of_features = TimedRule(lambda model: rw.MeanOfFeaturesSelectionStrategy())
herding = TimedRule(lambda model: HerdingSelectionStrategy(model, "features"))
buffer = ParametricBuffer(100, "class", herding)

runs = {}
runs["ours"] = run(ours(in_memory(), mean_of_features))
runs["without InMemoryPlugin"] = run(ours(Augmenting()))
runs["stock"] = run([RWalkPlugin(), ReplayPlugin(100, storage_policy=buffer)])
for figures in runs.values():
    figures["time_ratio"] = figures["seconds"] / runs["ours"]["seconds"]
quick, slow = (sum(r.seconds) / len(r.seconds) for r in (mean_of_features, herding))
runs["selection, a class"] = {
    "ours_s": quick,
    "herding_s": slow,
    "speed_up": slow / quick,
}
save(args.out, "end_to_end", runs)
