"""Time and memory of a training step: plain Naive, Avalanche's RWalk, and ours.

The contenders take turns, a short experience each, with the penalty active. A time
ratio is the median, over those rounds, of the ratio within the round. Memory is in
multiples of the model's size.
"""

import gc
import statistics
import time
from functools import cache

import torch
from avalanche.training import Naive
from avalanche.training.plugins import RWalkPlugin as BuiltIn
from torch import nn

from benchmarks.speed.timing import (
    naive,
    parser,
    peak_bytes,
    random_stream,
    save,
    tensor_bytes,
)
from rwalk_avalanche import RWalkPlugin
from rwalk_avalanche.bench.paper.models import build_model

# sample shape, classes, steps a round, times that all is built anew, rounds each time
SETUPS = {
    "mlp": ((1, 28, 28), 10, 50, 10, 4),
    "cnn": ((3, 32, 32), 100, 10, 2, 10),
    "resnet18": ((3, 32, 32), 100, 10, 1, 5),
    "100m": ((2048,), 100, 4, 1, 6),
}
CONTENDERS = {
    "plain": lambda window: [],
    "built-in": lambda window: [BuiltIn(delta_t=window)],
    "ours": lambda window: [RWalkPlugin(delta_t=window)],
    "kronecker": lambda window: [
        RWalkPlugin(delta_t=window, fisher="kronecker", fisher_samples=200)
    ],
}


@cache
def stream(name):
    """Two tasks, whose samples only a Kronecker Fisher reads."""
    return random_stream(SETUPS[name][0], tasks=2, per_class=100)


class InMemory(Naive):
    """Trains on ready batches, and times its epochs."""

    def make_train_dataloader(self, **kwargs):
        self.dataloader = self.batches

    def training_epoch(self, **kwargs):
        device = torch.get_device_module(self.device)
        device.synchronize()
        start = time.perf_counter()
        super().training_epoch(**kwargs)
        device.synchronize()
        self.seconds = time.perf_counter() - start


def network(name, shape, classes):
    if name != "100m":
        return build_model(name, shape, classes)
    layers = [m for _ in range(24) for m in (nn.Linear(2048, 2048), nn.LayerNorm(2048))]
    return nn.Sequential(*layers, nn.Linear(2048, classes))


def contender(who, name, device, batches):
    """A strategy that has learnt one task."""
    shape, classes = SETUPS[name][:2]
    torch.manual_seed(0)
    model = network(name, shape, classes).to(device)
    strategy = naive(
        model, CONTENDERS[who](min(10, len(batches))), InMemory, device=device
    )
    strategy.batches = batches
    strategy.train(stream(name)[0])
    return strategy


def memory(who, name, device, batches):
    """What the plugin holds, and the peak of the whole training, in models."""
    trained = []

    def train():
        trained.append(contender(who, name, device, batches[:2]))
        trained[0].train(stream(name)[1])

    peak = peak_bytes(train, device_type=device.type)
    (strategy,) = trained
    held = tensor_bytes(strategy.plugins[:-3])  # less Avalanche's own three
    size = 4 * sum(p.numel() for p in strategy.model.parameters())
    return dict(parameters=size // 4, held=held / size, peak=peak / size)


def measure(name, device):
    shape, classes, steps, builds, rounds = SETUPS[name]
    labels = torch.randint(classes, (steps, 64), device=device)
    batches = [(torch.randn(64, *shape, device=device), y, 0 * y) for y in labels]
    times = {who: [] for who in CONTENDERS if (name, who) != ("100m", "kronecker")}
    # Where a model's memory lies moves its time by some percent.
    for _ in range(builds):
        strategies = {who: contender(who, name, device, batches) for who in times}
        for turn in range(rounds):
            for who in list(strategies)[:: (-1) ** turn]:
                strategies[who].train(stream(name)[1])
                times[who].append(strategies[who].seconds)
        del strategies
        gc.collect()
    figures = {}
    for who in times:
        ratios = [a / b for a, b in zip(times[who], times["plain"])]
        low, median, high = statistics.quantiles(ratios, method="inclusive")
        figures[who] = {
            "ms_a_step": 1e3 * statistics.median(times[who]) / steps,
            "time_ratio": median,
            "lower_quartile": low,
            "upper_quartile": high,
            **memory(who, name, device, batches),
        }
        gc.collect()
    return figures


if __name__ == "__main__":
    cli = parser(__doc__)
    cli.add_argument("--models", nargs="+", choices=SETUPS, default=list(SETUPS))
    cli.add_argument("--device", default="cpu", type=torch.device)
    args = cli.parse_args()
    for name in args.models:
        figures = measure(name, args.device)
        save(args.out, f"step_time_{name}_{args.device.type}", figures)
