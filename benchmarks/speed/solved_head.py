"""The end of a task under a solved head, with features that have drifted.

The backbone is one small layer, so that the time is that of the sums and the solves.
"""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks.speed.timing import parser, save, seconds
from rwalk_avalanche import SolvedHead

CLASSES, SAMPLES = 1000, 5000  # in all, and in each of the two tasks


def measure(features):
    model = nn.Sequential(
        nn.Linear(32, features), nn.ReLU(), nn.Linear(features, CLASSES)
    )
    head = SolvedHead(model)

    def task(number):
        labels = torch.arange(SAMPLES) % (CLASSES // 2) + number * CLASSES // 2
        with head.task(TensorDataset(torch.randn(SAMPLES, 32), labels)):
            model[0].weight.data += 0.01 * torch.randn_like(model[0].weight)

    task(0)
    return {"seconds": seconds(task, 1)}


if __name__ == "__main__":
    args = parser(__doc__).parse_args()
    save(args.out, "solved_head", {width: measure(width) for width in (512, 4096)})
