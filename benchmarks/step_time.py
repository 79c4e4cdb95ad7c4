"""Time and memory of a training step: plain Naive, Avalanche's RWalk, and ours.

The contenders take turns, a short experience each, with the penalty active. A time
ratio is the median, over those rounds, of the ratio within the round. Memory is in
multiples of the model's size.
"""

import statistics
import time

import torch
from avalanche.training import Naive
from avalanche.training.plugins import RWalkPlugin as BuiltIn
from common import naive, parser, random_stream, save, tensor_bytes
from torch import nn
from torch.profiler import profile

from rwalk_avalanche import RWalkPlugin
from rwalk_avalanche.bench.models import build_model

# sample shape, classes, steps a round (whole windows), rounds
SETUPS = {
    "mlp": ((1, 28, 28), 10, 100, 30),
    "cnn": ((3, 32, 32), 100, 10, 12),
    "resnet18": ((3, 32, 32), 100, 10, 8),
    "100m": ((2048,), 100, 10, 2),
}
CONTENDERS = {
    "plain": list,
    "built-in": lambda: [BuiltIn()],
    "ours": lambda: [RWalkPlugin()],
}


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


def peak_bytes(strategy, experience):
    """The most that an experience of two steps allocates above what is held."""
    strategy.batches = strategy.batches[:2]
    with profile(profile_memory=True) as trace:
        strategy.train(experience)
    events = trace.profiler.kineto_results.events()
    level = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        here = event.device_type().name.lower() == strategy.device.type
        if event.name() == "[memory]" and here:
            level += event.nbytes()
            peak = max(peak, level)
    return peak


def measure(name, device):
    shape, classes, steps, rounds = SETUPS[name]
    stream = random_stream((1,), tasks=2, per_class=1)
    labels = torch.randint(classes, (steps, 64), device=device)
    batches = [(torch.randn(64, *shape, device=device), y, 0 * y) for y in labels]
    strategies = {}
    for who, plugins in CONTENDERS.items():
        torch.manual_seed(0)
        model = network(name, shape, classes).to(device)
        strategies[who] = naive(model, plugins(), InMemory, device=device)
        strategies[who].batches = batches
        strategies[who].train(stream[0])
    times = {who: [] for who in strategies}
    for turn in range(rounds):
        for who in list(strategies)[:: (-1) ** turn]:
            strategies[who].train(stream[1])
            times[who].append(strategies[who].seconds)
    size = sum(p.numel() * p.element_size() for p in model.parameters())
    figures = {"parameters": size // 4}
    for who, strategy in strategies.items():
        ratios = [a / b for a, b in zip(times[who], times["plain"])]
        held = tensor_bytes(strategy.plugins[:-3])  # less Avalanche's own three
        strategy.optimizer.zero_grad()
        figures[who] = {
            "ms_a_step": round(1e3 * statistics.median(times[who]) / steps, 2),
            "time_ratio": round(statistics.median(ratios), 3),
            "quartiles": [round(q, 3) for q in statistics.quantiles(ratios)[::2]],
            "held": round(held / size, 2),
            "peak": round((held + peak_bytes(strategy, stream[1])) / size, 2),
        }
    return figures


if __name__ == "__main__":
    cli = parser(__doc__)
    cli.add_argument("--models", nargs="+", choices=SETUPS, default=list(SETUPS))
    cli.add_argument("--device", default="cpu", type=torch.device)
    args = cli.parse_args()
    for name in args.models:
        figures = measure(name, args.device)
        save(args.out, f"step_time_{name}_{args.device.type}", figures)
