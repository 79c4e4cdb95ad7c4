"""A single-head MNIST run with 10 exemplars a class: rwalk-bench against stock parts.

The stock run is SplitMNIST, ReplayPlugin, herding and the built-in RWalk, for the same
number of steps. Both include loading the data and evaluating after each task, and
neither includes Python's imports.
"""

import tempfile
from itertools import islice

from avalanche.benchmarks import SplitMNIST
from avalanche.training import Naive
from avalanche.training.plugins import ReplayPlugin, RWalkPlugin
from avalanche.training.storage_policy import HerdingSelectionStrategy, ParametricBuffer
from avalanche.training.utils import cycle
from common import naive, parser, save, seconds

from rwalk_avalanche.bench.cli import main
from rwalk_avalanche.bench.models import build_model
from rwalk_avalanche.bench.training import make_strategy  # noqa: F401  (not timed)


class FixedSteps(Naive):
    def training_epoch(self, **kwargs):
        self.dataloader = islice(cycle(self.dataloader), args.steps)
        super().training_epoch(**kwargs)


def stock():
    benchmark = SplitMNIST(5, shuffle=False, dataset_root=args.data_root)
    model = build_model("mlp", (1, 28, 28), 10)
    buffer = ParametricBuffer(100, "class", HerdingSelectionStrategy(model, "features"))
    strategy = naive(
        model, [RWalkPlugin(), ReplayPlugin(100, storage_policy=buffer)], FixedSteps
    )
    for k, experience in enumerate(benchmark.train_stream, 1):
        strategy.train(experience)
        strategy.eval(benchmark.test_stream[:k])


def ours():
    command = (
        f"run --dataset mnist --exemplars 10 --no-intransigence --steps {args.steps}"
    )
    with tempfile.TemporaryDirectory() as out:
        if main([*command.split(), "--data-root", str(args.data_root), "--out", out]):
            raise SystemExit(1)


cli = parser(__doc__)
cli.add_argument("--steps", type=int, default=500, help="a task")
args = cli.parse_args()
fast, slow = seconds(ours), seconds(stock)
figures = {
    "steps": args.steps,
    "ours_s": fast,
    "stock_s": slow,
    "speed_up": slow / fast,
}
save(args.out, "end_to_end", figures)
