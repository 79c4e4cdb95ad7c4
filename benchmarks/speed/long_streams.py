"""Step time and memory as experiences add up: RWalk over 1,000, replay over 100.

Each time is a ratio to plain Naive, which trains the same experience right before.
"""

import io
import statistics
import time

import torch
from avalanche.training import Naive

from benchmarks.speed.timing import naive, parser, random_stream, save, tensor_bytes
from rwalk_avalanche import ExemplarReplayPlugin, RWalkPlugin
from rwalk_avalanche.bench.paper.models import build_model


class Timed(Naive):
    def training_epoch(self, **kwargs):
        start = time.perf_counter()
        super().training_epoch(**kwargs)
        self.step_seconds = (time.perf_counter() - start) / len(self.dataloader)


def stored_bytes(plugin):
    file = io.BytesIO()
    torch.save(plugin.state_dict(), file)
    return file.tell()


def follow(plugin, stream, classes, marks):
    plain, ours = (
        naive(build_model("mlp", (784,), classes), plugins, Timed)
        for plugins in ([], [plugin])
    )
    ratios, figures = [], {}
    for count, experience in enumerate(stream, 1):
        for strategy in plain, ours:
            strategy.train(experience, eval_streams=[], drop_last=True)
        ratios.append(ours.step_seconds / plain.step_seconds)
        if count in marks:
            figures[f"after {count}"] = {
                "time_ratio": statistics.median(ratios[-marks[0] + 1 :]),
                "held_bytes": tensor_bytes(plugin),
                "state_dict_bytes": stored_bytes(plugin),
            }
    return figures


def replay(**budget):
    plugin = ExemplarReplayPlugin(budget.get("per_class", 10**6), repeats=1)
    if "total" in budget:
        plugin.storage_policy.resize(None, budget["total"])
    return plugin


args = parser(__doc__).parse_args()
ten = list(random_stream((784,), tasks=10, per_class=96))
hundred = random_stream((784,), tasks=100, per_class=128)
figures = {
    "rwalk": follow(RWalkPlugin(), ten * 100, 20, (100, 500, 1000)),
    "replay, 400 in all": follow(replay(total=400), hundred, 200, (20, 50, 100)),
    "replay, 2 a class": follow(replay(per_class=2), hundred, 200, (20, 50, 100)),
}
save(args.out, "long_streams", figures)
